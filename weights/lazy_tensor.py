"""Arranges a source's tensors as a layer needs them, without reading them until they are used."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.tensors import Floats, StoredTensor

_CHUNK_WEIGHTS = 1 << 24


@dataclass(frozen=True)
class LazyTensor:
    """Reads a tensor as float32 in chunks of consecutive rows, so that a large one need never be whole in memory."""

    chunks: tuple[Callable[[], Floats], ...]

    @classmethod
    def of(cls, tensor: StoredTensor) -> "LazyTensor":
        """Divides a stored tensor into chunks of whole rows, of about `_CHUNK_WEIGHTS` each. Nothing is read yet."""
        step = max(1, _CHUNK_WEIGHTS // tensor.shape[-1])
        starts = range(0, tensor.rows, step)
        return cls(tuple(partial(tensor.read, start, min(step, tensor.rows - start)) for start in starts))

    @classmethod
    def zeros(cls, size: int) -> "LazyTensor":
        return cls((lambda: np.zeros(size, np.float32),))

    @classmethod
    def concatenate(cls, tensors: Iterable["LazyTensor"]) -> "LazyTensor":
        """Returns the rows of each tensor in turn."""
        return cls(tuple(chunk for tensor in tensors for chunk in tensor.chunks))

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
        return self.map(lambda values: values.reshape(total_rows, -1)[rows])


class RowRange(NamedTuple):
    """Stands for consecutive rows of a stored tensor, such as one expert's matrix in a stack of them."""

    tensor: StoredTensor
    first: int
    rows: int

    def read(self) -> Floats:
        return self.tensor.read(self.first, self.rows)

    def stored(self) -> NDArray[np.uint8]:
        """Returns the rows' bytes as the file has them."""
        return self.tensor.stored(range(self.first, self.first + self.rows))
