"""Defines what a kind of layer declares: its tensors, its state, its cost, and the kernels that it alone uses.

The loader, the bundle's layout, the planner, the converter and the self-test work from these declarations.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rapidmoe.kernels.sparse import entries_per_page
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import Size
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensor_spec import TensorSpec
from rapidmoe.weights.tensors import StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.layers.common.decoder import Layer

TensorSpecs = dict[str, TensorSpec]
LazyTensors = dict[str, LazyTensor]
Carried = dict[str, "Tensor"]  # This is `Intermediates.carried`, in which a block may replace values.

# A bundle's matrices and the 8-bit KV cache both have one scale for this many values.
GROUP_SIZE = 32
NARROW_KINDS = (Kind.IQ4_NL, Kind.Q5_0)

NO_TOKEN = -1  # This stands for the tokens before a sequence's first.


def matrix(outputs: int, inputs: int, narrow: Kind = Kind.Q8_0) -> TensorSpec:
    """Declares a matrix for `DenseOps.linear`. A served GGUF keeps its own types.

    `narrow` is one of `NARROW_KINDS` if a new bundle may store it in that type, and not in Q8_0. A matrix that is
    divided among heads may not. docs/internals/method.md#dense-matrices says how the types were chosen.
    """
    return TensorSpec(narrow, (outputs, inputs))


def is_matrix(spec: TensorSpec) -> bool:
    """Tells whether `matrix` declared the tensor. One that `floats` declared does not count, even with two axes."""
    return spec.kind not in (Kind.F32, Kind.I32)


def total_bytes(specs: Mapping[str, TensorSpec]) -> int:
    return sum(spec.size_bytes for spec in specs.values())


class Paged(NamedTuple):
    """Declares state that grows by `width` values with each token, and is kept in KV pages."""

    width: int

    def page_bytes(self, kv_bits: KvBits) -> int:
        """Returns the size of one page: bf16 values, or int8 values with a bf16 scale for each group."""
        group_bytes = 2 * GROUP_SIZE if kv_bits == 16 else GROUP_SIZE + 2
        return PAGE_TOKENS * self.width // GROUP_SIZE * group_bytes


class Entries(NamedTuple):
    """Declares state that grows by `width` values with each group of tokens, and is kept in pages like `Paged`."""

    width: int
    group_tokens: int

    def page_bytes(self, kv_bits: KvBits) -> int:
        """Returns the size of one page. Entries are bf16 even in an 8-bit cache, as they are a small part of it."""
        return 2 * self.width * entries_per_page(self.group_tokens)


class Recurrent(NamedTuple):
    """Declares state of a fixed shape, in float32, that each token overwrites. It is kept in numbered slots."""

    shape: tuple[int, ...]

    @property
    def slot_bytes(self) -> int:
        return 4 * math.prod(self.shape)


StateSpec = Paged | Entries | Recurrent


@dataclass(frozen=True, kw_only=True)
class Table:
    """Declares a table that stays on the host, and whose rows are picked by token ids.

    The embedding looks the rows up, and they travel to the block among the carried values (`Layer.looked_up`). A table
    of weights is read from its file by rows, so it may be larger than memory. A table of indices is held in memory.

    Attributes:
        role: Its name in GGUF, by which a source's tensor is found.
        spec: Its [rows, columns], and its type in a bundle: I32 for indices, and for weights Q8_0 or the source's own.
        index_limit: If it holds indices, all of them are below this. They travel as the bits of int32.
        preceding_tokens: The number of earlier tokens on which a token's rows depend.
        rows_per_token: The number of rows that a token gets, which are joined end to end.
        pick_rows: Takes [T, 1 + preceding_tokens], each token and then the earlier ones, the nearest first. It returns
            the numbers of their rows, [T, rows_per_token]. By default, a token's id is the number of its row.
    """

    role: str
    spec: TensorSpec
    index_limit: int | None = None
    preceding_tokens: int = 0
    rows_per_token: int = 1
    pick_rows: Callable[[NDArray[np.int64]], NDArray[np.int64]] = np.asarray

    @property
    def width(self) -> int:
        """Returns the number of values that a token gets."""
        return self.rows_per_token * self.spec.shape[1]


def table_name(name: str, layer: int) -> str:
    """Returns what the whole model calls the table that a block of this layer declares under `name`."""
    return f"{name}.{layer}"


class LayerSource(Protocol):
    """Finds one layer's tensors in a checkpoint or a GGUF file. A role is a tensor's name in GGUF, such as `attn_q`."""

    @property
    def interleaved_rope(self) -> bool:
        """Tells whether the source orders its rows so that RoPE pairs element 2i with 2i + 1."""

    def has(self, role: str) -> bool: ...

    def ignore(self, roles: Collection[str]) -> None:
        """Lets the source hold tensors of these roles, though they are not read."""

    def kind(self, role: str) -> str | None:
        """Returns the type in which the tensor is stored, as in `StoredTensor.kind`, or None if it is missing."""

    def tensor(self, role: str, *shape: int) -> LazyTensor:
        """Returns the tensor. Raises if it is missing or has another shape."""

    def stored(self, role: str, *shape: int, expert: int = 0) -> StoredTensor:
        """Returns where the file has the tensor, with the checks of `tensor`. `expert` fills in `{expert}`."""

    def stored_integers(self, role: str, *shape: int) -> StoredTensor:
        """Does what `stored` does, for a tensor of integers."""


@dataclass(frozen=True, kw_only=True)
class KernelUse:
    """Describes a call of a device operation at a model's sizes, so that it can be tested and timed on random inputs.

    Attributes:
        name: The operation's name, for messages.
        row_shapes: The shape of one token's row in each input.
        state: The state that the operation reads and updates, if any. Given a list, `call` gets a list too.
        call: Makes the call, given the device, the batch, that state and the inputs.
    """

    name: str
    row_shapes: list[tuple[int, ...]]
    state: StateSpec | list[StateSpec] | None = None
    call: Callable[..., Any]


class Block(Struct, frozen=True, kw_only=True):
    """Serves as the base of every kind of layer.

    A decoder layer is two blocks: one that mixes tokens, then a feed-forward one. An `Injection` may come first.

    A subclass's fields are its sizes and options. Bundles store them under the subclass's tag, so a field that is
    added later needs a default. Each method that takes `hidden_size` gets the model's hidden size there.
    """

    def tensors(self, hidden_size: int) -> TensorSpecs:
        """Returns its tensors, by their names in a bundle."""
        raise NotImplementedError

    def read(self, source: LayerSource, hidden_size: int) -> LazyTensors:
        """Finds each of `tensors` in a source, and arranges it as `forward` needs it."""
        raise NotImplementedError

    def forward(self, layer: "Layer", x: "Tensor", batch: "Batch", carried: Carried) -> "Tensor":
        """Returns what it adds to the hidden states, given their normalised form x [T, hidden].

        It may use only device operations and views, because a recorded step replays nothing else.
        """
        raise NotImplementedError

    def scratch_floats(self, hidden_size: int) -> int:
        """Estimates how many temporary values `forward` holds for each token."""
        raise NotImplementedError

    def constants(self) -> dict[str, "Tensor"]:
        """Returns the tensors that are computed as it loads, and not stored."""
        return {}

    def state(self) -> dict[str, StateSpec]:
        """Returns what it keeps for each sequence between steps."""
        return {}

    def carried_widths(self) -> dict[str, int]:
        """Names what it takes from earlier layers or passes to later ones, with each one's values for a token."""
        return {}

    def tables(self) -> dict[str, Table]:
        """Returns the tables from which it needs rows for each token. The names need only be unique in its layer."""
        return {}

    def multiply_adds(self, hidden_size: int) -> int:
        """Estimates its work for one token at a short context. Routed experts are not counted."""
        return sum(math.prod(spec.shape) for spec in self.tensors(hidden_size).values())

    def matrix_heads(self) -> dict[str, int]:
        """Names those of its matrices in which each head has its own rows, and gives each one's number of heads."""
        return {}

    def kernel_uses(self) -> list[KernelUse]:
        """Returns its calls of the operations whose kernels depend on its sizes, apart from `linear`."""
        return []


class ContextWork(NamedTuple):
    """Counts what one token does with the cache of those before it. Recurrent state is not counted."""

    values_read: int = 0
    multiply_adds: int = 0

    def plus(self, other: "ContextWork") -> "ContextWork":
        return ContextWork(self.values_read + other.values_read, self.multiply_adds + other.multiply_adds)


class Attention(Block, frozen=True, kw_only=True):
    """Serves as the base of the blocks that mix tokens. Every direct subclass in `rapidmoe.layers` is found."""

    def context_work(self, tokens: int) -> ContextWork:
        """Estimates the work of decoding a token after so many others."""
        return ContextWork()

    @classmethod
    def samples(cls) -> list[Self]:
        """Returns blocks of realistic sizes that between them call all its kernels, for `rapidmoe doctor`."""
        raise NotImplementedError


class Injection(Block, frozen=True, kw_only=True):
    """Serves as the base of the blocks that come before a layer's attention. Every direct subclass is found.

    Unlike the others, such a block reads all the residual streams [T, streams x H], and its output is added to them.
    """

    streams: Size
    channels: Size  # This is the number of values in all the streams together.

    @classmethod
    def sample(cls, streams: int, hidden_size: int) -> Self:
        """Returns a block for such streams, through which `rapidmoe doctor` tests its kernels."""
        raise NotImplementedError


def require(holds: bool, complaint: str) -> None:
    """Refuses a model that the kernels cannot run, unless the condition `holds`. `complaint` gives the reason."""
    if not holds:
        raise RapidMoEError(f"RapidMoE cannot run this model: {complaint}.")


def require_whole_groups(name: str, size: int) -> None:
    """Refuses a model in which this size cannot be divided into groups that each share one 8-bit scale."""
    require(size % GROUP_SIZE == 0, f"its {name}, {size}, is not a multiple of {GROUP_SIZE}")
