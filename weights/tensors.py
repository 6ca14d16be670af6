"""Reads a tensor from a source model's file, as float32 and a few rows at a time."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.kinds import WEIGHT_KINDS, BlockSize, Kind, block_size, dequantize
from rapidmoe.weights.narrow_types import NARROW_TYPES
from rapidmoe.weights.parallel import fill_rows

Floats = NDArray[np.float32]
Rows = range | NDArray[np.integer]

# These map each type that can be read to the weights and the bytes in one of its blocks. GGUF and safetensors have the
# same names for F32, F16, BF16 and the integers.
TYPES = {kind.name: block_size(kind) for kind in WEIGHT_KINDS} | {
    name: BlockSize(weights=values.shape[1], size_bytes=1) for name, values in NARROW_TYPES.items()
}
INTEGER_TYPES = {"I32": BlockSize(weights=1, size_bytes=4), "I64": BlockSize(weights=1, size_bytes=8)}
# Tensors whose names end so serve engines that round activations or the KV cache to 4 or 8-bit floats. Ours do not.
ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".q_scale", ".k_scale", ".v_scale")


@dataclass(frozen=True)
class StoredTensor:
    """Locates a tensor in a file. It is read as a matrix, with all axes but the last flattened into rows."""

    name: str
    path: Path
    offset: int  # It counts bytes from the start of the file.
    kind: str  # It is the type's name in GGUF or safetensors, such as Q4_K or BF16, or one of `NARROW_TYPES`.
    shape: tuple[int, ...]
    scales: "StoredTensor | None" = None  # A checkpoint has one for each block of weights, even a partial one.
    scale_block: tuple[int, int] = (1, 1)  # These are the rows and columns of such a block.
    matrix_scales: "StoredTensor | None" = None  # There may be one for the tensor, or for each matrix of a stack.
    matrix_scales_divide: bool = False

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = TYPES.get(self.kind) or INTEGER_TYPES[self.kind]
        return self.shape[-1] // block_weights * block_bytes

    def read(self, first: int = 0, count: int | None = None) -> Floats:
        """Returns `count` rows from `first` on, or by default the whole tensor, as [rows, columns].

        The file is read rather than mapped, so that none of it stays in this process's memory.
        """
        out = np.empty((self.rows if count is None else count, self.shape[-1]), np.float32)
        return fill_rows(out, lambda chunk: self.read_rows(range(first + chunk.start, first + chunk.stop)))

    def read_rows(self, rows: Rows) -> Floats:
        """Returns these rows, which need not be consecutive, with all their scales applied."""
        with np.errstate(all="ignore"):
            floats = self._unscaled(rows)
            if self.scales:
                floats = floats * self._scale_of_each_weight(self.scales, rows)
            if self.matrix_scales:
                floats = floats * self.row_scales(rows)[:, None]
        if not np.isfinite(floats).all():
            raise self.not_finite()
        return floats

    def read_integers(self) -> NDArray[np.int64]:
        """Returns the whole of a tensor that has one of `INTEGER_TYPES`, in its own shape."""
        data = self.stored(range(self.rows)).view(f"<i{INTEGER_TYPES[self.kind].size_bytes}")
        return data.astype(np.int64).reshape(self.shape)

    def stored(self, rows: Rows) -> NDArray[np.uint8]:
        """Returns the rows' bytes as the file has them, [rows, bytes of a row]."""
        row_bytes = self.row_bytes
        data = np.empty((len(rows), row_bytes), np.uint8)
        with self._opened() as file:
            if isinstance(rows, range):
                file.seek(self.offset + rows.start * row_bytes)
                read_bytes = file.readinto(data.data)
            else:
                offsets = [self.offset + row * row_bytes for row in rows.tolist()]
                read_bytes = read_scattered([file.fileno()] * len(offsets), offsets, data)
        if read_bytes < data.nbytes:
            raise RapidMoEError(f"{self.path} ends within {self.name}. Was it changed while being read?")
        return data

    def row_scales(self, rows: Rows) -> Floats:
        """Returns the factor that `matrix_scales` gives each of these rows, which is 1 if the tensor has none."""
        scales = self.matrix_scales.read().ravel() if self.matrix_scales else np.ones(1, np.float32)
        if self.matrix_scales_divide:
            scales = np.reciprocal(scales)
        rows_per_scale = self.rows // len(scales)
        return scales[_as_array(rows) // rows_per_scale]

    def not_finite(self) -> RapidMoEError:
        """Returns the error for a tensor with a weight that is not a number, for the caller to raise."""
        return RapidMoEError(f"{self.name} in {self.path} holds NaN or infinity. Download the model again.")

    @contextmanager
    def _opened(self) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise RapidMoEError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _unscaled(self, rows: Rows) -> Floats:
        """Decodes the rows, but applies no scales that are stored in another tensor."""
        data = self.stored(rows)
        if self.kind in NARROW_TYPES:
            return NARROW_TYPES[self.kind].take(data, axis=0).reshape(len(rows), -1)
        return dequantize(data, Kind[self.kind]).reshape(len(rows), -1)

    def _scale_of_each_weight(self, scales: "StoredTensor", rows: Rows) -> Floats:
        """Expands the block scales to [rows, columns]. In a stack, each matrix starts a new row of blocks."""
        block_rows, block_columns = self.scale_block
        matrix_rows, columns = self.shape[-2:]
        block_rows_per_matrix = -(-matrix_rows // block_rows)
        matrix, row_in_matrix = np.divmod(_as_array(rows), matrix_rows)
        scale_rows = matrix * block_rows_per_matrix + row_in_matrix // block_rows
        if isinstance(rows, range):
            by_row = scales.read_rows(range(scale_rows[0], scale_rows[-1] + 1))[scale_rows - scale_rows[0]]
        else:
            by_row = scales.read_rows(scale_rows)
        return np.asarray(by_row.repeat(block_columns, axis=1)[:, :columns], np.float32)


def _as_array(rows: Rows) -> NDArray[np.integer]:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows


def read_scattered(descriptors: list[int], offsets: list[int], out: NDArray[np.uint8]) -> int:
    """Fills each row of `out` from its own file and offset, and returns the number of bytes read.

    Linux is told of all the rows first, so that the disk fetches them together and nothing around them.
    """
    for descriptor in set(descriptors):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    for descriptor, offset in zip(descriptors, offsets, strict=True):
        os.posix_fadvise(descriptor, offset, out.shape[1], os.POSIX_FADV_WILLNEED)
    places = zip(out, descriptors, offsets, strict=True)
    return sum(os.preadv(descriptor, [row], offset) for row, descriptor, offset in places)
