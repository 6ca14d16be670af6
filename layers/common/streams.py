"""Defines how blocks are connected to the residual streams: the hidden states that pass from layer to layer.

Most models have one stream, which a block reads through a norm and adds its output to. Some have several. Their hidden
states are [T, streams x hidden], and each stream starts as a copy of the embedding.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from msgspec import Struct

from rapidmoe.kernels.streams import MAX_STREAMS, BlockInput
from rapidmoe.layers.common.spec import KernelUse, LayerSource, LazyTensors, TensorSpecs, require

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.device import DenseOps, Matrix
    from rapidmoe.layers.common.config import ModelConfig


class Branch(NamedTuple):
    """Names a place at which the streams are read: one of a layer's two blocks, or the head."""

    prefix: str  # The names of its tensors in a bundle begin with this.
    norm_role: str
    streams_role: str  # The roles of the tensors that connect it to several streams begin with this.
    writes: bool  # Its output goes back into the streams.


ATTENTION_BRANCH = Branch(prefix="attention_", norm_role="attn_norm", streams_role="hc_attn", writes=True)
MLP_BRANCH = Branch(prefix="mlp_", norm_role="ffn_norm", streams_role="hc_ffn", writes=True)
HEAD_BRANCH = Branch(prefix="", norm_role="output_norm", streams_role="output_hc", writes=False)


class Loaded(Protocol):
    """Stands for a layer or the head on a device. It holds its weights under the names that were declared."""

    @property
    def ops(self) -> "DenseOps": ...

    @property
    def config(self) -> "ModelConfig": ...

    @property
    def matrices(self) -> Mapping[str, "Matrix"]: ...

    @property
    def tensors(self) -> Mapping[str, "Tensor"]: ...


class ResidualStreams(Struct, frozen=True, kw_only=True):
    """Serves as the base of the kinds of residual connection. Every direct subclass in `rapidmoe.layers` is found.

    One of them applies to a whole model. Like a block, it is stored in bundles under its tag, and may compute only with
    device operations and views.
    """

    streams: int

    def __post_init__(self) -> None:
        require(1 <= self.streams <= MAX_STREAMS, f"it has {self.streams} residual streams, and not 1 to {MAX_STREAMS}")

    def tensors(self, branch: Branch, hidden_size: int) -> TensorSpecs:
        """Returns its tensors for one branch, by their names in a bundle. Any norm of the branch's input is one."""
        raise NotImplementedError

    def read(self, source: LayerSource, branch: Branch, hidden_size: int) -> LazyTensors:
        """Finds each of `tensors` in a source."""
        raise NotImplementedError

    def block_input(self, owner: Loaded, branch: Branch, hidden: "Tensor") -> BlockInput:
        """Reads a branch's normalised input from the hidden states [T, streams x hidden]."""
        raise NotImplementedError

    def add_output(
        self, owner: Loaded, hidden: "Tensor", y: "Tensor", write_weights: "Tensor | None", mix: "Tensor | None" = None
    ) -> "Tensor":
        """Writes a block's output y [T, hidden] back as its `BlockInput` says, and returns the new hidden states.

        This is linear in y, so a part of the output can be added later, by a second call without the `mix`.
        """
        scale = owner.config.branch_scale
        if write_weights is None:
            return owner.ops.add(hidden, y, scale)
        return owner.ops.write_streams(self.by_stream(hidden), y, write_weights, mix=mix, scale=scale).flatten(1)

    def add_and_read(
        self, owner: Loaded, hidden: "Tensor", y: "Tensor", written: BlockInput, branch: Branch
    ) -> tuple["Tensor", BlockInput]:
        """Adds the output y of the block that took `written`. Returns the hidden states, and the input of `branch`."""
        hidden = self.add_output(owner, hidden, y, written.write_weights, written.mix)
        return hidden, self.block_input(owner, branch, hidden)

    def by_stream(self, hidden: "Tensor") -> "Tensor":
        """Views hidden states as [T, streams, hidden]."""
        return hidden.view(len(hidden), self.streams, -1)

    def scratch_floats(self, hidden_size: int) -> int:
        """Estimates how many more temporary values a layer holds for each token than it would with one stream."""
        return 0

    def multiply_adds(self, hidden_size: int) -> int:
        """Estimates how much more work one block takes for a token than it would with one stream."""
        return 0

    def kernel_uses(self, hidden_size: int) -> list[KernelUse]:
        """Returns its calls of the operations on streams."""
        return []

    @classmethod
    def samples(cls) -> list[Self]:
        """Returns instances of realistic sizes that between them make all its `kernel_uses`, for `rapidmoe doctor`."""
        return []
