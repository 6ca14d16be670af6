"""Pools each group of consecutive tokens into one vector, which is called an entry."""

from typing import TYPE_CHECKING

from msgspec import Struct

from rapidmoe.layers.common.kernel_uses import ramp
from rapidmoe.layers.common.spec import KernelUse, LayerSource, LazyTensors, Recurrent, StateSpec, TensorSpecs
from rapidmoe.protocols.keys import Size
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Device
    from rapidmoe.layers.common.decoder import Layer


class Pooling(Struct, frozen=True, kw_only=True):
    """Declares and runs `DenseOps.pool` for the block that embeds it.

    A block may pool several things. So its methods take a `name`, such as `attn_compressor`, with which the names of
    its tensor and its state begin. `width` is the number of values in an entry.

    Attributes:
        gated: The tokens are weighted, column by column, by a softmax of their gates plus a learned bias for each
            place in the group. Otherwise they are averaged.
        overlapping: An entry also covers the group before its own. A token then gives twice `width` values: the first
            half for the next group's entry, and the second half for that of its own group.
    """

    group_tokens: Size
    gated: bool = False
    overlapping: bool = False

    def apply(self, layer: "Layer", name: str, values: "Tensor", gates: "Tensor | None", batch: "Batch") -> "Tensor":
        """Returns [T, width], in which a row that ends a group has its entry. Both inputs are [T, `value_width`]."""
        bias = layer.tensors[f"{name}_bias"] if self.gated else None
        return layer.ops.pool(values, gates, bias, layer.state[f"{name}_tokens"], batch, self.group_tokens)

    def value_width(self, width: int) -> int:
        """Returns how many values a token gives. If there are gates, it gives as many of those."""
        return self._groups * width

    def tensors(self, name: str, width: int) -> TensorSpecs:
        return {f"{name}_bias": floats(self.group_tokens, self.value_width(width))} if self.gated else {}

    def read(self, source: LayerSource, name: str, width: int) -> LazyTensors:
        """Finds the bias, whose role is `name` followed by `_ape`, for "absolute position embedding"."""
        if not self.gated:
            return {}
        return {f"{name}_bias": source.tensor(f"{name}_ape", self.group_tokens, self.value_width(width))}

    def state(self, name: str, width: int) -> dict[str, StateSpec]:
        return {f"{name}_tokens": self._latest_tokens(width)}

    def kernel_use(self, width: int) -> KernelUse:
        """Describes a call for the self-test. Evenly spaced values stand in for the bias."""
        columns = self.value_width(width)

        def call(
            device: "Device", batch: "Batch", state: "Tensor", values: "Tensor", gates: "Tensor | None" = None
        ) -> "Tensor":
            bias = ramp(device, -1, 1, self.group_tokens, columns) if self.gated else None
            return device.dense.pool(values, gates, bias, state, batch, self.group_tokens)

        row_shapes: list[tuple[int, ...]] = [(columns,), (columns,)] if self.gated else [(columns,)]
        return KernelUse(name="pool", row_shapes=row_shapes, state=self._latest_tokens(width), call=call)

    def _latest_tokens(self, width: int) -> Recurrent:
        """Declares the values and any gates of the tokens that the next entry may cover."""
        columns = self.value_width(width)
        return Recurrent((self._groups * self.group_tokens, 2 * columns if self.gated else columns))

    @property
    def _groups(self) -> int:
        """Returns how many groups an entry covers."""
        return 2 if self.overlapping else 1
