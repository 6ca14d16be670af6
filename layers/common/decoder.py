"""Loads a decoder layer onto a device, and runs it. Serving, conversion and evaluation all go through `load_layer`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import DenseOps, Device, Gating, Matrix, OverlapCallback
from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.common.spec import Carried, Entries, Paged, StateSpec, TensorSpecs, is_matrix, table_name
from rapidmoe.layers.common.streams import ATTENTION_BRANCH, MLP_BRANCH
from rapidmoe.layers.ffn import PRESET_EXPERTS
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.plan import KvBits

# Computes a layer's routed experts, from their input and the router. It calls the callback once.
ExpertsForward = Callable[[Tensor, Gating, Batch, OverlapCallback], Tensor]


class HostWeights(Protocol):
    """Holds weights that are not yet on a device: the contents of a bundle's file, or a source's tensors."""

    @property
    def matrices(self) -> Mapping[str, Any]: ...

    @property
    def arrays(self) -> Mapping[str, NDArray[Any]]: ...


@dataclass(frozen=True, kw_only=True)
class StateCapacity:
    """Says how much sequence state a layer has room for."""

    pages: int
    kv_bits: KvBits = 16
    slots: int = 0  # Without slots, a sequence must pass through a recurrent layer in one step.

    def allocate(self, ops: DenseOps, spec: StateSpec) -> Any:
        """Allocates on the device the KV pages, the entries, or the slots of recurrent state, that `spec` declares."""
        if isinstance(spec, Paged):
            return ops.new_cache(self.pages, spec.width, self.kv_bits)
        if isinstance(spec, Entries):
            return ops.new_entries(self.pages, spec.width, spec.group_tokens)
        return ops.new_state(self.slots, spec.shape)


class LayerOutput(NamedTuple):
    """Holds a layer's outputs, and what is needed to add to them routed experts that were left for later."""

    values: Intermediates[Tensor]
    write_weights: Tensor | None  # [T, streams]: how much each stream gets of those. One stream needs none.


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Runs a decoder layer on a device.

    Its blocks find their weights and state here, by the names that they declared.
    """

    ops: DenseOps
    config: ModelConfig
    number: int  # It counts all of the model's layers.
    blocks: LayerConfig
    matrices: Mapping[str, Matrix]
    tensors: Mapping[str, Tensor]
    state: Mapping[str, Any]
    gating: Gating | None  # A layer without routed experts has no router.
    experts: ExpertsForward | None = None

    def __call__(self, inputs: Intermediates[Tensor], batch: Batch) -> Intermediates[Tensor]:
        """Returns the next layer's inputs."""
        return self.run(inputs, batch).values

    def run(self, inputs: Intermediates[Tensor], batch: Batch) -> LayerOutput:
        """Runs attention and then the feed-forward block on a step's rows, and updates their sequences' state."""
        residual = self.config.residual
        hidden = inputs.hidden
        carried = dict(inputs.carried)
        if self.blocks.injection is not None:
            hidden = self.ops.add(hidden, self.blocks.injection.forward(self, hidden, batch, carried))

        attended = residual.block_input(self, ATTENTION_BRANCH, hidden)
        y = self.blocks.attention.forward(self, attended.x, batch, carried)
        hidden, (x, write_weights, mix) = residual.add_and_read(self, hidden, y, attended, MLP_BRANCH)
        y = self.blocks.feed_forward.forward(self, x, batch, carried)
        hidden = residual.add_output(self, hidden, y, write_weights, mix)
        return LayerOutput(Intermediates(hidden, carried), write_weights)

    def looked_up(self, name: str, carried: Carried) -> Tensor:
        """Returns each token's rows [T, width] from the table that one of its blocks declares under this name."""
        return carried[table_name(name, self.number)]

    def step_gating(self, carried: Carried) -> Gating:
        """Returns its router for one step, with the rows' experts if those are preset."""
        assert self.gating is not None
        if not self.gating.router.preset:
            return self.gating
        return self.gating._replace(preset_experts=self.looked_up(PRESET_EXPERTS, carried).view(torch.int32))

    def with_experts(self, experts: ExpertsForward) -> "Layer":
        """Returns a layer that shares this one's weights and state, and computes its routed experts in this way."""
        return replace(self, experts=experts)

    def add_expert_output(self, output: LayerOutput, from_experts: Tensor) -> Intermediates[Tensor]:
        """Completes the output of a `run` in which the routed experts were left for later."""
        hidden = self.config.residual.add_output(self, output.values.hidden, from_experts, output.write_weights)
        return replace(output.values, hidden=hidden)

    def copy_page(self, source: int, target: int) -> None:
        """Copies the KV page numbered `source` over `target`. A layer without a KV cache does nothing."""
        for name, spec in self.blocks.state().items():
            if isinstance(spec, Paged):
                self.ops.copy_page(self.state[name], source, target)
            elif isinstance(spec, Entries):
                pages = self.state[name].values
                pages[target] = pages[source]


def load_weights(
    device: Device, specs: TensorSpecs, weights: HostWeights
) -> tuple[dict[str, Matrix], dict[str, Tensor]]:
    """Loads the declared weights onto a device. Returns the matrices, and the other tensors."""
    matrices = {}
    tensors = {}
    for name, spec in specs.items():
        if is_matrix(spec):
            matrices[name] = device.dense.load_matrix(weights.matrices[name])
        else:
            tensors[name] = device.load_array(weights.arrays[name])
    return matrices, tensors


def load_layer(device: Device, config: ModelConfig, layer: int, weights: HostWeights, capacity: StateCapacity) -> Layer:
    """Loads what a layer declares, and allocates its state. An MoE layer also needs `with_experts` before it runs."""
    blocks = config.decoder_layers[layer]
    matrices, tensors = load_weights(device, config.layer_tensors(layer), weights)
    for block in blocks.blocks:
        for name, constant in block.constants().items():
            tensors[name] = device.load_array(constant.numpy())

    gating = None
    if layer in config.moe_blocks:
        gating = Gating(tensors["router"], tensors["router_bias"], config.moe_blocks[layer].router)
    return Layer(
        ops=device.dense,
        config=config,
        number=layer,
        blocks=blocks,
        matrices=matrices,
        tensors=tensors,
        state={name: capacity.allocate(device.dense, spec) for name, spec in blocks.state().items()},
        gating=gating,
    )
