"""Reads single rows of a table that is too large for memory, and that may be spread over several files."""

import os
import weakref
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.kinds import Kind, dequantize
from rapidmoe.weights.lazy_tensor import StoredRows
from rapidmoe.weights.tensors import Floats, StoredTensor, read_scattered

Shards = Sequence[StoredTensor]  # They hold a table's rows in turn.


class RowTable:
    """Reads a table's rows from its files as they are asked for. Only Linux's page cache keeps any of them."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._first_rows = np.array([0, *accumulate(shard.rows for shard in shards)])
        self._offsets = np.array([shard.offset for shard in shards])
        descriptors = {path: self._open(path) for path in {shard.path for shard in shards}}
        self._descriptors = np.array([descriptors[shard.path] for shard in shards])
        self._kind = plain_kind(shards)

    def __getitem__(self, rows: NDArray[np.int64]) -> Floats:
        """Returns the rows of these numbers, as [len(rows), columns]. A row that is named twice is read once."""
        distinct, places = np.unique(rows, return_inverse=True)
        if distinct[0] < 0 or distinct[-1] >= self._first_rows[-1]:
            raise IndexError(f"{self._shards[0].name} has no row {distinct[0]} or {distinct[-1]}")
        shard_numbers = np.searchsorted(self._first_rows, distinct, side="right") - 1
        rows_in_shard = distinct - self._first_rows[shard_numbers]
        if self._kind is None:
            values = self._read_by_shard(shard_numbers, rows_in_shard)
        else:
            values = self._read_together(shard_numbers, rows_in_shard, self._kind)
        return values.take(places, axis=0)

    def _read_together(self, shard_numbers: NDArray[np.intp], rows: NDArray[np.int64], kind: Kind) -> Floats:
        """Asks for the rows of all the shards at once, so that a step waits for the disk only once."""
        first = self._shards[0]
        data = np.empty((len(rows), first.row_bytes), np.uint8)
        offsets = self._offsets[shard_numbers] + rows * first.row_bytes
        try:
            read_bytes = read_scattered(self._descriptors[shard_numbers].tolist(), offsets.tolist(), data)
        except OSError as error:
            raise RapidMoEError(f"Cannot read {first.name} from {first.path.parent}: {error.strerror}.") from None
        if read_bytes < data.nbytes:
            raise RapidMoEError(f"A file in {first.path.parent} ends within {first.name}. Was it changed while in use?")
        with np.errstate(all="ignore"):
            values = dequantize(data, kind).reshape(len(rows), -1)
        is_finite = np.isfinite(values).all(axis=1)
        if not is_finite.all():
            raise self._shards[shard_numbers[is_finite.argmin()]].not_finite()
        return values

    def _read_by_shard(self, shard_numbers: NDArray[np.intp], rows: NDArray[np.int64]) -> Floats:
        """Reads a checkpoint's shards, each with its own scales. The rows must be in order."""
        numbers = np.unique(shard_numbers).tolist()
        return np.concatenate([self._shards[number].read_rows(rows[shard_numbers == number]) for number in numbers])

    def _open(self, path: Path) -> int:
        """Opens a file for as long as this table exists."""
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise RapidMoEError(f"Cannot read {path}: {error.strerror}.") from None
        weakref.finalize(self, os.close, descriptor)
        return descriptor


def plain_kind(shards: Shards) -> Kind | None:
    """Returns the one GGUF type of all the shards, or None if they have several, or scales in other tensors."""
    kinds = {shard.kind for shard in shards}
    if len(kinds) > 1 or any(shard.scales or shard.matrix_scales for shard in shards):
        return None
    return Kind.__members__.get(kinds.pop())


def chunks_of(shards: Shards, rows: range, chunk_rows: int) -> Iterator[StoredRows]:
    """Divides some of a table's rows into chunks of at most `chunk_rows`, each of which lies within one shard."""
    first_row = 0
    for shard in shards:
        stop = min(rows.stop - first_row, shard.rows)
        for start in range(max(rows.start - first_row, 0), stop, chunk_rows):
            yield StoredRows(shard, range(start, min(start + chunk_rows, stop)))
        first_row += shard.rows
