"""Implements Gated DeltaNet (Yang et al., 2024): linear attention, with a matrix per head in place of a KV cache."""

from itertools import accumulate
from typing import TYPE_CHECKING, Self

import numpy as np

from rapidmoe.kernels.delta_weights import DeltaWeights
from rapidmoe.layers.common.kernel_uses import convolution_use, ramp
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


class GatedDeltaNet(Attention, frozen=True, kw_only=True, tag="gated-delta"):
    """Declares and runs a Gated DeltaNet block.

    Each value head keeps a state S [key_dim, value_dim]. With k and q of unit length, a token does this:

        S = exp(decay_rate * softplus(a + dt_bias)) * S
        S = S + outer(k, sigmoid(b) * (v - k S))
        out = rms_norm(q S / sqrt(key_dim)) * silu(z)

    One matrix, `delta_input`, gives q, k, v, z, b and a, in that order. q, k and v then pass a short causal
    convolution, whose last inputs are state too.
    """

    key_heads: Size
    value_heads: Size
    key_dim: Size
    value_dim: Size
    conv_taps: Size
    # Value head j uses key head j % key_heads if this is set, and otherwise j // (value_heads / key_heads). Both orders
    # run as they are, because the output matrix's columns cannot be reordered within its quantized blocks.
    tiled_heads: bool = False
    sigmoid_gate: bool = False  # The output is multiplied by sigmoid(z) in place of silu(z).

    def __post_init__(self) -> None:
        require_whole_groups("linear attention's key size", self.key_dim)
        require_whole_groups("linear attention's value size", self.value_dim)
        require(
            self.value_heads % self.key_heads == 0,
            f"{self.value_heads} value heads do not divide among {self.key_heads} key heads",
        )

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        ops = layer.ops
        tokens = len(x)
        projected = ops.linear(x, layer.matrices["delta_input"])
        widths = [self._conv_width, self._value_width, self.value_heads, self.value_heads]
        qkv, z, b, a = projected.split_with_sizes(widths, 1)
        qkv = ops.causal_conv(qkv, layer.tensors["delta_conv"], layer.state["conv"], batch)
        q, k, v = qkv.split_with_sizes([self._key_width, self._key_width, self._value_width], 1)
        out = ops.gated_delta(
            q=q.view(tokens, self.key_heads, self.key_dim),
            k=k.view(tokens, self.key_heads, self.key_dim),
            v=v.view(tokens, self.value_heads, self.value_dim),
            a=a,
            b=b,
            weights=DeltaWeights(layer.tensors["delta_decay_rate"], layer.tensors["delta_dt_bias"], self.tiled_heads),
            state=layer.state["delta"],
            batch=batch,
        )
        out = ops.rms_norm(out, layer.tensors["delta_norm"], layer.config.norm_eps).flatten(1)
        out = ops.sigmoid_gate(out, z) if self.sigmoid_gate else ops.activate(z, out, 1.0)
        return ops.linear(out, layer.matrices["attention_output"])

    def tensors(self, hidden_size: int) -> TensorSpecs:
        return {
            "delta_input": matrix(self._conv_width + self._value_width + 2 * self.value_heads, hidden_size, Kind.Q5_0),
            "delta_conv": floats(self.conv_taps, self._conv_width),
            "delta_decay_rate": floats(self.value_heads),
            "delta_dt_bias": floats(self.value_heads),
            "delta_norm": floats(self.value_heads, self.value_dim),
            "attention_output": matrix(hidden_size, self._value_width, Kind.Q5_0),
        }

    def state(self) -> dict[str, StateSpec]:
        return {
            "conv": Recurrent((self.conv_taps - 1, self._conv_width)),
            "delta": Recurrent((self.value_heads, self.key_dim, self.value_dim)),
        }

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts the projections before and after the convolution, and the outputs.

        That includes about four more vectors for each value head, which a GPU's chunked prefill holds.
        """
        return 2 * self._conv_width + 8 * self._value_width

    def multiply_adds(self, hidden_size: int) -> int:
        """Adds four passes over the state, which is decayed, read with k, updated, and read with q."""
        return super().multiply_adds(hidden_size) + 4 * self.key_dim * self._value_width

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds the block's tensors, and joins its input projections into one matrix.

        The convolution's weights are transposed to [taps, channels]. A source has one norm weight for all the value
        heads, which is repeated for each.
        """
        conv = source.tensor("ssm_conv1d", self._conv_width, self.conv_taps)
        return {
            "delta_input": LazyTensor.concatenate(
                [self._read_qkvz(source, hidden_size), self._read_ba(source, hidden_size)]
            ),
            "delta_conv": conv.map(lambda flat: flat.reshape(-1, self.conv_taps).T),
            "delta_decay_rate": source.tensor("ssm_a", self.value_heads),
            "delta_dt_bias": source.tensor("ssm_dt.bias", self.value_heads),
            "delta_norm": LazyTensor.concatenate([source.tensor("ssm_norm", self.value_dim)] * self.value_heads),
            "attention_output": source.tensor("ssm_out", hidden_size, self._value_width),
        }

    @classmethod
    def samples(cls) -> list[Self]:
        return [cls(key_heads=1, value_heads=2, key_dim=128, value_dim=128, conv_taps=4)]

    def kernel_uses(self) -> list[KernelUse]:
        """Lists the convolution and the delta rule for the self-test. Evenly spaced values stand in for weights."""

        def recur(device: "Device", batch: "Batch", state: "Tensor", *inputs: "Tensor") -> "Tensor":
            q, k, v, a, b = inputs
            weights = DeltaWeights(
                decay_rate=ramp(device, -0.01, -2, self.value_heads),
                dt_bias=ramp(device, -1, 1, self.value_heads),
                tiled_heads=self.tiled_heads,
            )
            return device.dense.gated_delta(q, k, v, a, b, weights=weights, state=state, batch=batch)

        key_shape = (self.key_heads, self.key_dim)
        gate_shape = (self.value_heads,)
        row_shapes = [key_shape, key_shape, (self.value_heads, self.value_dim), gate_shape, gate_shape]
        return [
            convolution_use(self.conv_taps, self._conv_width),
            KernelUse(name="gated_delta", row_shapes=row_shapes, state=self.state()["delta"], call=recur),
        ]

    def _read_qkvz(self, source: LayerSource, hidden_size: int) -> LazyTensor:
        """Returns the rows of q, k, v and z, in that order. A source has them in one matrix, or has z apart."""
        if source.has("ssm_in"):
            widths = [self._key_width, self._key_width, self._value_width, self._value_width]
            return self._read_grouped(source, "ssm_in", widths, hidden_size)
        if source.has("attn_qkv_gate"):
            return source.tensor("attn_qkv_gate", self._conv_width + self._value_width, hidden_size)
        qkv = source.tensor("attn_qkv", self._conv_width, hidden_size)
        return LazyTensor.concatenate([qkv, source.tensor("attn_gate", self._value_width, hidden_size)])

    def _read_ba(self, source: LayerSource, hidden_size: int) -> LazyTensor:
        """Returns the rows of b and then those of a. A source has them in one matrix or in two."""
        if source.has("ssm_ba"):
            return self._read_grouped(source, "ssm_ba", [self.value_heads, self.value_heads], hidden_size)
        if source.has("ssm_beta_alpha"):
            return source.tensor("ssm_beta_alpha", 2 * self.value_heads, hidden_size)
        beta = source.tensor("ssm_beta", self.value_heads, hidden_size)
        return LazyTensor.concatenate([beta, source.tensor("ssm_alpha", self.value_heads, hidden_size)])

    def _read_grouped(self, source: LayerSource, role: str, widths: list[int], hidden_size: int) -> LazyTensor:
        """Reads a matrix that holds several projections, and reorders its rows so that each projection is whole.

        The source has the first key head's rows of every projection, then the second key head's, and so on. `widths`
        gives each projection's number of rows, over all heads.
        """
        rows = np.arange(sum(widths)).reshape(self.key_heads, -1)
        ends = list(accumulate(width // self.key_heads for width in widths))
        order = np.concatenate([part.ravel() for part in np.split(rows, ends[:-1], axis=1)])
        return source.tensor(role, rows.size, hidden_size).select_rows(order, rows.size)

    @property
    def _key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def _value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def _conv_width(self) -> int:
        """Returns the number of channels in the convolution, which are those of q, k and v."""
        return 2 * self._key_width + self._value_width
