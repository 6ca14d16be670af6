"""Implements Kimi Delta Attention (KDA; Kimi Team, 2025): Gated DeltaNet with a decay for each key channel."""

from typing import TYPE_CHECKING, Self

import numpy as np

from rapidmoe.kernels.delta_weights import LEAST_LOWER_BOUND, DeltaWeights
from rapidmoe.layers.common.kernel_uses import convolution_use, ramp, sigmoid_gate_use
from rapidmoe.layers.common.spec import (
    Attention,
    Carried,
    KernelUse,
    LayerSource,
    LazyTensors,
    Recurrent,
    StateSpec,
    TensorSpecs,
    matrix,
    require,
    require_whole_groups,
)
from rapidmoe.protocols.keys import Size
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Device
    from rapidmoe.layers.common.decoder import Layer


class KimiDeltaAttention(Attention, frozen=True, kw_only=True, tag="kda"):
    """Declares and runs a KDA block.

    Each head keeps a state S [head_dim, head_dim]. With k and q of unit length, a token does this:

        S = diag(exp(lower_bound * sigmoid(-decay_rate * (a + dt_bias)))) S
        S = S + outer(k, sigmoid(b) * (v - k S))
        out = rms_norm(q S / sqrt(head_dim)) * sigmoid(z)

    a and z come through projections of rank `head_dim`. One matrix, `delta_input`, gives q, k, v, the latents of a and
    z, and b, in that order. q, k and v then pass a short causal convolution, whose last inputs are state too.
    """

    heads: Size
    head_dim: Size
    conv_taps: Size
    lower_bound: float  # The logarithm of a token's decay lies between this and 0.

    def __post_init__(self) -> None:
        require_whole_groups("linear attention's head size", self.head_dim)
        require(
            LEAST_LOWER_BOUND <= self.lower_bound < 0,
            f"its decay's lower bound, {self.lower_bound:g}, is not between {LEAST_LOWER_BOUND:g} and 0",
        )

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        ops = layer.ops
        by_head = (len(x), self.heads, self.head_dim)
        projected = ops.linear(x, layer.matrices["delta_input"])
        qkv, a_latent, z_latent, b = projected.split_with_sizes(self._input_widths, 1)
        q, k, v = ops.causal_conv(qkv, layer.tensors["delta_conv"], layer.state["conv"], batch).chunk(3, 1)
        out = ops.gated_delta(
            q=q.view(by_head),
            k=k.view(by_head),
            v=v.view(by_head),
            a=ops.linear(a_latent, layer.matrices["delta_decay_up"]).view(by_head),
            b=b,
            weights=self._weights(layer.tensors["delta_decay_rate"], layer.tensors["delta_dt_bias"]),
            state=layer.state["delta"],
            batch=batch,
        )
        out = ops.rms_norm(out, layer.tensors["delta_norm"], layer.config.norm_eps)
        out = ops.sigmoid_gate(out.flatten(1), ops.linear(z_latent, layer.matrices["delta_gate_up"]))
        return ops.linear(out, layer.matrices["attention_output"])

    def tensors(self, hidden_size: int) -> TensorSpecs:
        return {
            "delta_input": matrix(sum(self._input_widths), hidden_size, Kind.Q5_0),
            "delta_conv": floats(self.conv_taps, 3 * self._width),
            "delta_decay_up": matrix(self._width, self.head_dim),
            "delta_decay_rate": floats(self.heads),
            "delta_dt_bias": floats(self.heads, self.head_dim),
            "delta_gate_up": matrix(self._width, self.head_dim),
            "delta_norm": floats(self.heads, self.head_dim),
            "attention_output": matrix(hidden_size, self._width, Kind.Q5_0),
        }

    def state(self) -> dict[str, StateSpec]:
        return {
            "conv": Recurrent((self.conv_taps - 1, 3 * self._width)),
            "delta": Recurrent((self.heads, self.head_dim, self.head_dim)),
        }

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts q, k and v before and after the convolution, a, z, and three forms of the output.

        A GPU's chunked prefill holds about five more vectors for each head.
        """
        return 16 * self._width

    def multiply_adds(self, hidden_size: int) -> int:
        """Adds four passes over the state, which is decayed, read with k, updated, and read with q."""
        return super().multiply_adds(hidden_size) + 4 * self.head_dim * self._width

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the block's tensors, and joins its input projections into one matrix.

        The convolution's weights are transposed to [taps, channels]. A source has one norm weight for all the heads,
        which is repeated for each.
        """
        inputs = [
            self._read_qkv(source, joined_role="attn_qkv", stem="attn_", columns=hidden_size),
            source.tensor("ssm_f_a", self.head_dim, hidden_size),
            source.tensor("ssm_g_a", self.head_dim, hidden_size),
            source.tensor("ssm_beta", self.heads, hidden_size),
        ]
        conv = self._read_qkv(source, joined_role="ssm_conv1d", stem="ssm_conv1d_", columns=self.conv_taps)
        return {
            "delta_input": LazyTensor.concatenate(inputs),
            "delta_conv": conv.map(lambda flat: flat.reshape(-1, self.conv_taps).T),
            "delta_decay_up": source.tensor("ssm_f_b", self._width, self.head_dim),
            "delta_decay_rate": self._read_decay_rate(source),
            "delta_dt_bias": source.tensor("ssm_dt.bias", self._width),
            "delta_gate_up": source.tensor("ssm_g_b", self._width, self.head_dim),
            "delta_norm": LazyTensor.concatenate([source.tensor("ssm_norm", self.head_dim)] * self.heads),
            "attention_output": source.tensor("attn_output", hidden_size, self._width),
        }

    @classmethod
    def samples(cls) -> list[Self]:
        return [cls(heads=1, head_dim=128, conv_taps=4, lower_bound=-5.0)]

    def kernel_uses(self) -> list[KernelUse]:
        """Lists the convolution, the delta rule and the gate for the self-test. Ramps stand in for weights."""

        def recur(device: "Device", batch: "Batch", state: "Tensor", *inputs: "Tensor") -> "Tensor":
            q, k, v, a, b = inputs
            weights = self._weights(ramp(device, -1, -2, self.heads), ramp(device, -8, 2, self.heads, self.head_dim))
            return device.dense.gated_delta(q, k, v, a, b, weights=weights, state=state, batch=batch)

        by_head = (self.heads, self.head_dim)
        row_shapes: list[tuple[int, ...]] = [by_head, by_head, by_head, by_head, (self.heads,)]
        return [
            convolution_use(self.conv_taps, 3 * self._width),
            KernelUse(name="gated_delta", row_shapes=row_shapes, state=self.state()["delta"], call=recur),
            sigmoid_gate_use(self._width),
        ]

    def _weights(self, decay_rate: "Tensor", dt_bias: "Tensor") -> DeltaWeights:
        return DeltaWeights(decay_rate=decay_rate, dt_bias=dt_bias, tiled_heads=False, lower_bound=self.lower_bound)

    def _read_decay_rate(self, source: LayerSource) -> LazyTensor:
        """Returns each head's rate, which is negative. A source has either that, or the logarithm of its magnitude."""
        if source.has("ssm_a"):
            return source.tensor("ssm_a", self.heads)
        return source.tensor("kda_a_log", self.heads).map(lambda a_log: -np.exp(a_log))

    def _read_qkv(self, source: LayerSource, *, joined_role: str, stem: str, columns: int) -> LazyTensor:
        """Returns the rows of q, k and v. A source has them in one tensor, or in three whose roles share a `stem`."""
        if source.has(joined_role):
            return source.tensor(joined_role, 3 * self._width, columns)
        return LazyTensor.concatenate([source.tensor(stem + part, self._width, columns) for part in "qkv"])

    @property
    def _input_widths(self) -> list[int]:
        return [3 * self._width, self.head_dim, self.head_dim, self.heads]

    @property
    def _width(self) -> int:
        """Returns the size of all heads together, which each of q, k, v, a and z has."""
        return self.heads * self.head_dim
