"""Implements the gated residual, in which a gate for each element says what a block reads from several streams.

Each stream is normalised on its own. A low-rank projection of them all gives the gates, and the block's input is the
mean of the gated streams, with no further norm. Its output is added to each stream, times one more gate for the stream.
"""

from typing import TYPE_CHECKING, Self

from rapidmoe.kernels.streams import BlockInput
from rapidmoe.layers.common.spec import KernelUse, LayerSource, LazyTensors, TensorSpecs, matrix, require_whole_groups
from rapidmoe.layers.common.streams import Branch, Loaded, ResidualStreams
from rapidmoe.protocols.keys import Size
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Device


class GatedResidual(ResidualStreams, frozen=True, kw_only=True, tag="gated"):
    """Declares and applies the gates of each branch.

    One matrix, `hc_down`, gives the low-rank projection and then, for a block, the logit of each stream's write weight.
    """

    rank: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        require_whole_groups("residual gates' rank", self.rank)

    def block_input(self, owner: Loaded, branch: Branch, hidden: "Tensor") -> BlockInput:
        ops = owner.ops
        normed = ops.rms_norm(self.by_stream(hidden), owner.tensors[f"{branch.prefix}hc_norm"], owner.config.norm_eps)
        down = ops.linear(normed.flatten(1), owner.matrices[f"{branch.prefix}hc_down"])
        low_rank, write_weights = ops.stream_gates(down, self.rank, scale=1 / self.streams)
        gates = ops.linear(low_rank, owner.matrices[f"{branch.prefix}hc_up"])
        x = ops.average_streams(normed, self.by_stream(gates))
        return BlockInput(x, write_weights if branch.writes else None)

    def tensors(self, branch: Branch, hidden_size: int) -> TensorSpecs:
        width = self.streams * hidden_size
        return {
            f"{branch.prefix}hc_norm": floats(self.streams, hidden_size),
            f"{branch.prefix}hc_down": matrix(self.rank + self.streams if branch.writes else self.rank, width),
            f"{branch.prefix}hc_up": matrix(width, self.rank),
        }

    def read(self, source: LayerSource, branch: Branch, hidden_size: int) -> LazyTensors:
        width = self.streams * hidden_size
        return {
            f"{branch.prefix}hc_norm": source.tensor(f"{branch.streams_role}_norm", width),
            f"{branch.prefix}hc_down": self._read_down(source, branch, width),
            f"{branch.prefix}hc_up": source.tensor(f"{branch.streams_role}_up", width, self.rank),
        }

    def scratch_floats(self, hidden_size: int) -> int:
        """Counts the streams before the layer and between its blocks, their normalised copy, and the gates."""
        return 4 * self.streams * hidden_size

    def multiply_adds(self, hidden_size: int) -> int:
        """Counts the two matrices."""
        return (2 * self.rank + self.streams) * self.streams * hidden_size

    @classmethod
    def samples(cls) -> list[Self]:
        return [cls(streams=4, rank=320)]

    def kernel_uses(self, hidden_size: int) -> list[KernelUse]:
        def activate(device: "Device", batch: "Batch", state: None, down: "Tensor") -> tuple["Tensor", "Tensor"]:
            return device.dense.stream_gates(down, self.rank, scale=1 / self.streams)

        def average(device: "Device", batch: "Batch", state: None, streams: "Tensor", gates: "Tensor") -> "Tensor":
            return device.dense.average_streams(streams, gates)

        def write(device: "Device", batch: "Batch", state: None, *inputs: "Tensor") -> "Tensor":
            streams, y, weights = inputs
            return device.dense.write_streams(streams, y, weights, mix=None, scale=1.0)

        by_stream = (self.streams, hidden_size)
        return [
            KernelUse(name="stream_gates", row_shapes=[(self.rank + self.streams,)], call=activate),
            KernelUse(name="average_streams", row_shapes=[by_stream, by_stream], call=average),
            KernelUse(name="write_streams", row_shapes=[by_stream, (hidden_size,), (self.streams,)], call=write),
        ]

    def _read_down(self, source: LayerSource, branch: Branch, width: int) -> LazyTensor:
        """Returns the rows of the low-rank projection, and then any of the write weights. A GGUF may join them."""
        role = branch.streams_role
        if not branch.writes:
            return source.tensor(f"{role}_down", self.rank, width)
        if source.has(f"{role}_down_inject"):
            return source.tensor(f"{role}_down_inject", self.rank + self.streams, width)
        down = source.tensor(f"{role}_down", self.rank, width)
        return LazyTensor.concatenate([down, source.tensor(f"{role}_inject", self.streams, width)])
