"""Defines the feed-forward blocks: a dense MLP, and a mixture of experts (MoE)."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rapidmoe.kernels.router_config import Router
from rapidmoe.layers.common.spec import (
    Block,
    Carried,
    LayerSource,
    LazyTensors,
    Table,
    TensorSpecs,
    matrix,
    require,
    require_whole_groups,
)
from rapidmoe.moe.shape import DOWN_BIASES, GATE_UP_BIASES
from rapidmoe.protocols.keys import Size
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor, StoredColumns, StoredMatrix, StoredRows
from rapidmoe.weights.narrow_types import FP4
from rapidmoe.weights.tensor_spec import TensorSpec, floats
from rapidmoe.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.layers.common.decoder import Layer

PRESET_EXPERTS = "preset_experts"  # This names the table of a preset router.


class Mlp(Block, frozen=True, kw_only=True, tag="mlp"):
    """Computes down(activation(gate(x), up(x))). One matrix holds the rows of gate, and then those of up."""

    width: Size

    def __post_init__(self) -> None:
        require_whole_groups("dense or shared MLP's width", self.width)

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        return layer.ops.linear(self._activations(layer, x), layer.matrices["mlp_down"])

    def add_output(self, layer: "Layer", x: "Tensor", onto: "Tensor") -> "Tensor":
        """Returns `onto` plus what `forward` gives."""
        return layer.ops.add_linear(onto, self._activations(layer, x), layer.matrices["mlp_down"])

    def tensors(self, hidden_size: int) -> TensorSpecs:
        return {
            "mlp_gate_up": matrix(2 * self.width, hidden_size, Kind.Q5_0),
            "mlp_down": matrix(hidden_size, self.width, Kind.Q5_0),
        }

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts gate, up and the activations."""
        return 3 * self.width

    def read(self, source: LayerSource, hidden_size: int, suffix: str = "") -> LazyTensors:
        """Finds the MLP's tensors in a source. A shared expert's roles end in a `suffix`."""
        gate = source.tensor(f"ffn_gate{suffix}", self.width, hidden_size)
        up = source.tensor(f"ffn_up{suffix}", self.width, hidden_size)
        return {
            "mlp_gate_up": LazyTensor.concatenate([gate, up]),
            "mlp_down": source.tensor(f"ffn_down{suffix}", hidden_size, self.width),
        }

    def _activations(self, layer: "Layer", x: "Tensor") -> "Tensor":
        gate, up = layer.ops.linear(x, layer.matrices["mlp_gate_up"]).chunk(2, 1)
        return layer.ops.activate(gate, up, gain=1.0, activation=layer.config.activation)


class MixtureOfExperts(Block, frozen=True, kw_only=True, tag="moe"):
    """Sends each token to the experts that its router chooses, and to the shared expert if there is one.

    The routed experts are not among its tensors: the model's recipe stores and computes them.
    """

    num_experts: Size
    expert_width: Size
    router: Router
    shared_expert: Mlp | None = None
    shared_gate: bool = False  # The shared expert's output is multiplied by the sigmoid of one more projection.
    vocab_size: Size = 1  # The table of a preset router has this many rows, one for each token.
    expert_bias: bool = False  # The routed experts' gate, up and down have biases.

    def __post_init__(self) -> None:
        router = self.router
        require(
            self.num_experts % router.groups == 0,
            f"{self.num_experts} experts do not make {router.groups} equal groups",
        )
        require(router.kept_groups <= router.groups, f"it keeps {router.kept_groups} of {router.groups} groups")
        candidates = self.num_experts // router.groups * router.kept_groups
        require(router.top_k <= candidates, f"it routes to {router.top_k} of {candidates} experts")

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        """Runs the routed experts. They call back for the shared expert while the CPU refines."""
        assert layer.experts is not None
        return layer.experts(x, layer.step_gating(carried), batch, partial(self.add_shared_expert, layer, x, batch))

    def add_shared_expert(self, layer: "Layer", x: "Tensor", batch: "Batch", out: "Tensor") -> "Tensor":
        """Returns `out` plus the shared expert's output for x, or `out` itself if there is no shared expert."""
        if self.shared_expert is None:
            return out
        if not self.shared_gate:
            return self.shared_expert.add_output(layer, x, onto=out)
        shared = self.shared_expert.forward(layer, x, batch, carried={})
        return layer.ops.add(out, layer.ops.gate(shared, x, layer.tensors["shared_gate"]))

    def tensors(self, hidden_size: int) -> TensorSpecs:
        tensors = self.shared_expert.tensors(hidden_size) if self.shared_expert else {}
        tensors["router"] = floats(self.num_experts, hidden_size)
        tensors["router_bias"] = floats(self.num_experts)
        if self.shared_gate:
            tensors["shared_gate"] = floats(hidden_size)
        return tensors

    def tables(self) -> dict[str, Table]:
        if not self.router.preset:
            return {}
        spec = TensorSpec(Kind.I32, (self.vocab_size, self.router.top_k))
        return {PRESET_EXPERTS: Table(role="ffn_gate_tid2eid", spec=spec, index_limit=self.num_experts)}

    def scratch_floats(self, hidden_size: int) -> int:
        """Allows each routed expert an output row and five values a neuron, such as gate, up and the score."""
        shared = self.shared_expert.scratch_floats(hidden_size) if self.shared_expert else 0
        return self.router.top_k * (5 * self.expert_width + hidden_size) + shared

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the router and the shared expert. A router without a bias gets zeros."""
        tensors = self.shared_expert.read(source, hidden_size, suffix="_shexp") if self.shared_expert else {}
        tensors["router"] = source.tensor("ffn_gate_inp", self.num_experts, hidden_size)
        if self.router.logit_bias:
            tensors["router_bias"] = source.tensor("ffn_gate_inp.bias", self.num_experts)
        elif self.router.selection_bias:
            tensors["router_bias"] = source.tensor("exp_probs_b.bias", self.num_experts)
        else:
            tensors["router_bias"] = LazyTensor.zeros(self.num_experts)
        if self.shared_gate:
            tensors["shared_gate"] = source.tensor("ffn_gate_inp_shexp", hidden_size)
        return tensors

    def find_expert(self, source: LayerSource, hidden_size: int, expert: int) -> list[StoredMatrix]:
        """Finds a routed expert's gate [width, hidden], up [width, hidden] and down [hidden, width].

        Each may be a tensor of its own, or stacked with the other experts'. Stacked gate and up may also be fused,
        or interleaved.
        """
        if source.has("ffn_interleaved_exps"):
            return self._find_interleaved_expert(source, hidden_size, expert)

        def nth_matrix(stack: StoredTensor, index: int, rows: int) -> StoredRows:
            return StoredRows(stack, range(index * rows, (index + 1) * rows))

        def find(part: str, rows: int, columns: int) -> StoredRows:
            if source.has(f"ffn_{part}_exps"):
                return nth_matrix(source.stored(f"ffn_{part}_exps", self.num_experts, rows, columns), expert, rows)
            return nth_matrix(source.stored(f"ffn_{part}.{{expert}}", rows, columns, expert=expert), 0, rows)

        width = self.expert_width
        if source.has("ffn_gate_up_exps"):
            fused = source.stored("ffn_gate_up_exps", self.num_experts, 2 * width, hidden_size)
            gate = nth_matrix(fused, 2 * expert, width)
            up = nth_matrix(fused, 2 * expert + 1, width)
        else:
            gate = find("gate", width, hidden_size)
            up = find("up", width, hidden_size)
        return [gate, up, find("down", hidden_size, width)]

    def read_expert_biases(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the tensors of `ExpertShape.bias_tensors`. Gate's and up's biases may be apart or interleaved."""
        if not self.expert_bias:
            return {}
        experts = self.num_experts
        width = self.expert_width
        if source.has("ffn_interleaved_exps.bias"):
            interleaved = source.tensor("ffn_interleaved_exps.bias", experts, 2 * width)
            gate_up = interleaved.map(lambda flat: flat.reshape(experts, width, 2).swapaxes(1, 2))
        else:
            apart = [source.tensor(f"ffn_{part}_exps.bias", experts, width) for part in ("gate", "up")]
            gate_up = LazyTensor.concatenate(apart).map(lambda flat: flat.reshape(2, experts, width).swapaxes(0, 1))
        return {GATE_UP_BIASES: gate_up, DOWN_BIASES: source.tensor("ffn_down_exps.bias", experts, hidden_size)}

    def _find_interleaved_expert(self, source: LayerSource, hidden_size: int, expert: int) -> list[StoredMatrix]:
        """Finds an expert in stacks where gate's outputs alternate with up's.

        In MXFP4 such a stack is [experts, outputs, inputs]. In any other type it is [experts, inputs, outputs].
        """

        def find(role: str, outputs: int, inputs: int, wanted: slice) -> StoredMatrix:
            if source.kind(role) == FP4:
                stack = source.stored(role, self.num_experts, outputs, inputs)
                return StoredRows(stack, range(expert * outputs, (expert + 1) * outputs), np.arange(outputs)[wanted])
            stack = source.stored(role, self.num_experts, inputs, outputs)
            return StoredColumns(stack, range(expert * inputs, (expert + 1) * inputs), wanted)

        width = self.expert_width
        return [
            find("ffn_interleaved_exps", outputs=2 * width, inputs=hidden_size, wanted=slice(0, None, 2)),
            find("ffn_interleaved_exps", outputs=2 * width, inputs=hidden_size, wanted=slice(1, None, 2)),
            find("ffn_down_exps", outputs=hidden_size, inputs=width, wanted=slice(None)),
        ]
