"""Implements the usual residual connection: a block reads one stream through an RMS norm, and adds its output to it."""

from typing import TYPE_CHECKING

from rapidmoe.kernels.streams import BlockInput
from rapidmoe.layers.common.spec import LayerSource, LazyTensors, TensorSpecs, require
from rapidmoe.layers.common.streams import Branch, Loaded, ResidualStreams
from rapidmoe.weights.tensor_spec import floats

if TYPE_CHECKING:
    from torch import Tensor


class SingleStream(ResidualStreams, frozen=True, kw_only=True, tag="single"):
    """Declares and applies the norm before each block and before the head."""

    streams: int = 1

    def __post_init__(self) -> None:
        require(self.streams == 1, f"nothing connects its blocks to its {self.streams} residual streams")

    def block_input(self, owner: Loaded, branch: Branch, hidden: "Tensor") -> BlockInput:
        return BlockInput(owner.ops.rms_norm(hidden, owner.tensors[f"{branch.prefix}norm"], owner.config.norm_eps))

    def add_and_read(
        self, owner: Loaded, hidden: "Tensor", y: "Tensor", written: BlockInput, branch: Branch
    ) -> tuple["Tensor", BlockInput]:
        weight = owner.tensors[f"{branch.prefix}norm"]
        hidden, x = owner.ops.add_rms_norm(hidden, y, owner.config.branch_scale, weight, owner.config.norm_eps)
        return hidden, BlockInput(x)

    def tensors(self, branch: Branch, hidden_size: int) -> TensorSpecs:
        return {f"{branch.prefix}norm": floats(hidden_size)}

    def read(self, source: LayerSource, branch: Branch, hidden_size: int) -> LazyTensors:
        return {f"{branch.prefix}norm": source.tensor(branch.norm_role, hidden_size)}
