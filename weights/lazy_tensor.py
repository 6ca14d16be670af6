"""Arranges a source's tensors as a layer needs them, without reading them until they are used."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.tensors import Floats, StoredTensor

_Array = TypeVar("_Array", bound=NDArray[Any])

_CHUNK_WEIGHTS = 1 << 24


@dataclass(frozen=True, eq=False)
class StoredRows:
    """Stands for rows of a stored tensor, such as one expert's matrix in a stack of them.

    They lie within `span`, which is read whole. `order` picks them from it, and None takes all of them as they come.
    """

    tensor: StoredTensor
    span: range
    order: NDArray[np.intp] | None = None

    @property
    def rows(self) -> int:
        return len(self.span if self.order is None else self.order)

    def __call__(self) -> Floats:
        """Reads the rows as floats."""
        return self.picked(self.tensor.read(self.span.start, len(self.span)))

    def picked(self, by_row: _Array) -> _Array:
        """Takes these rows' entries from an array that has one for each row of the span."""
        return by_row if self.order is None else cast(_Array, by_row[self.order])


@dataclass(frozen=True, eq=False)
class StoredColumns:
    """Stands for a matrix that is stored transposed. Its rows are the `columns` of the stored rows in `span`."""

    tensor: StoredTensor
    span: range
    columns: slice

    def __call__(self) -> Floats:
        """Reads the matrix as floats."""
        return np.ascontiguousarray(self.tensor.read(self.span.start, len(self.span))[:, self.columns].T)


StoredMatrix = StoredRows | StoredColumns


@dataclass(frozen=True)
class LazyTensor:
    """Reads a tensor as float32 in chunks of consecutive rows, so that a large one need never be whole in memory.

    A chunk remains `StoredRows` while rows are only selected and joined, so it can also be read in its own type.
    """

    chunks: tuple[Callable[[], Floats], ...]

    @classmethod
    def of(cls, tensor: StoredTensor) -> "LazyTensor":
        """Divides a stored tensor into chunks of whole rows, of about `_CHUNK_WEIGHTS` each. Nothing is read yet."""
        step = max(1, _CHUNK_WEIGHTS // tensor.shape[-1])
        starts = range(0, tensor.rows, step)
        return cls(tuple(StoredRows(tensor, range(start, min(start + step, tensor.rows))) for start in starts))

    @classmethod
    def zeros(cls, size: int) -> "LazyTensor":
        return cls((lambda: np.zeros(size, np.float32),))

    @classmethod
    def concatenate(cls, tensors: Iterable["LazyTensor"]) -> "LazyTensor":
        """Returns the rows of each tensor in turn."""
        return cls(tuple(chunk for tensor in tensors for chunk in tensor.chunks))

    @property
    def stored_rows(self) -> list[StoredRows] | None:
        """Returns where the chunks are stored, or None if any of them is computed."""
        stored = [chunk for chunk in self.chunks if isinstance(chunk, StoredRows)]
        return stored if len(stored) == len(self.chunks) else None

    def read(self) -> Floats:
        """Returns all the values in one flat array."""
        return np.concatenate([read_chunk().ravel() for read_chunk in self.chunks])

    def map(self, transform: Callable[[Floats], Floats]) -> "LazyTensor":
        """Returns a tensor of one chunk, which `transform` makes from this one's flat array."""
        return LazyTensor((lambda: transform(self.read()),))

    def select_rows(self, rows: NDArray[np.intp], total_rows: int) -> "LazyTensor":
        """Returns these rows, in this order. Each element of a vector counts as a row.

        A lazy tensor does not know its shape, so `total_rows` says how many rows it has.
        """
        if np.array_equal(rows, np.arange(total_rows)):
            return self
        stored = self.stored_rows or []
        tensors = {chunk.tensor for chunk in stored}
        # A file holds a vector as a single row, whose elements cannot be picked as they are stored.
        if len(tensors) != 1 or sum(chunk.rows for chunk in stored) != total_rows:
            return self.map(lambda values: values.reshape(total_rows, -1)[rows])
        in_file = np.concatenate([chunk.picked(np.arange(chunk.span.start, chunk.span.stop)) for chunk in stored])[rows]
        span = range(int(in_file.min()), int(in_file.max()) + 1)
        return LazyTensor((StoredRows(tensors.pop(), span, order=in_file - span.start),))
