"""Reads a tensor from a source model's file, as float32 and a few rows at a time."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.kinds import WEIGHT_KINDS, BlockSize, Kind, block_size, dequantize
from rapidmoe.weights.parallel import fill_rows

Floats = NDArray[np.float32]

FP8 = "F8_E4M3"
FP8_BLOCK = 128

# This maps each type that can be read to the weights and the bytes in one of its blocks. GGUF and safetensors have the
# same names for F32, F16 and BF16.
TYPES = {kind.name: block_size(kind) for kind in WEIGHT_KINDS} | {FP8: BlockSize(weights=1, size_bytes=1)}


def _fp8_values() -> Floats:
    """Returns the value of each FP8 byte, which has a sign, four bits of exponent and three of mantissa."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    # The exponent's bias is 7. An exponent of 0 marks a subnormal, mantissa / 8 x 2^-6, which is mantissa / 4 x 2^-7.
    magnitudes = np.where(exponents > 0, 1 + mantissas / 8, mantissas / 4) * 2.0 ** (exponents - 7)
    magnitudes[-1] = np.nan  # The format has no infinity, and all ones is NaN.
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


_FP8_VALUES = _fp8_values()


@dataclass(frozen=True)
class StoredTensor:
    """Locates a tensor in a file. It is read as a matrix, with all axes but the last flattened into rows."""

    name: str
    path: Path
    offset: int  # It counts bytes from the start of the file.
    kind: str  # It is the type's name in GGUF or safetensors, such as Q4_K or BF16.
    shape: tuple[int, ...]
    scales: "StoredTensor | None" = None  # FP8 has one for each block of 128 x 128, even a partial one.
    matrix_scales: "StoredTensor | None" = None  # A GGUF may have one for the tensor, or for each matrix of a stack.

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        block_weights, block_bytes = TYPES[self.kind]
        return self.shape[-1] // block_weights * block_bytes

    def read(self, first: int = 0, count: int | None = None) -> Floats:
        """Returns `count` rows from `first` on, or by default the whole tensor, as [rows, columns].

        The file is read rather than mapped, so that none of it stays in this process's memory.
        """
        scales = self.scales.read() if self.scales else None

        def decode(chunk: slice) -> Floats:
            rows = range(first + chunk.start, first + chunk.stop)
            with np.errstate(all="ignore"):
                floats = self._unscaled(rows)
                if scales is not None:
                    floats = floats * self._scale_of_each_weight(scales, rows)
                if self.matrix_scales:
                    floats = floats * self.row_scales(rows)[:, None]
            if not np.isfinite(floats).all():
                raise self.not_finite()
            return floats

        out = np.empty((self.rows if count is None else count, self.shape[-1]), np.float32)
        return fill_rows(out, decode)

    def stored(self, rows: range) -> NDArray[np.uint8]:
        """Returns the rows' bytes as the file has them, [rows, bytes of a row]."""
        data = np.empty((len(rows), self.row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + rows.start * self.row_bytes)
                read_bytes = file.readinto(data.data)
        except OSError as error:
            raise RapidMoEError(f"Cannot read {self.path}: {error.strerror}.") from None
        if read_bytes < data.nbytes:
            raise RapidMoEError(f"{self.path} ends within {self.name}. Was it changed while being read?")
        return data

    def row_scales(self, rows: range) -> Floats:
        """Returns the factor that `matrix_scales` gives each of these rows, which is 1 if the tensor has none."""
        scales = self.matrix_scales.read().ravel() if self.matrix_scales else np.ones(1, np.float32)
        rows_per_scale = self.rows // len(scales)
        return scales[np.arange(rows.start, rows.stop) // rows_per_scale]

    def not_finite(self) -> RapidMoEError:
        """Returns the error for a tensor with a weight that is not a number, for the caller to raise."""
        return RapidMoEError(f"{self.name} in {self.path} holds NaN or infinity. Download the model again.")

    def _unscaled(self, rows: range) -> Floats:
        """Decodes the rows, but applies no scales that are stored in another tensor."""
        data = self.stored(rows)
        floats = _FP8_VALUES[data] if self.kind == FP8 else dequantize(data, Kind[self.kind])
        return floats.reshape(len(rows), -1)

    def _scale_of_each_weight(self, scales: Floats, rows: range) -> Floats:
        """Expands FP8's block scales to [rows, columns]. In a stack, each matrix starts a new row of blocks."""
        matrix_rows, columns = self.shape[-2:]
        block_rows_per_matrix = -(-matrix_rows // FP8_BLOCK)
        matrix, row_in_matrix = np.divmod(rows, matrix_rows)
        by_row = scales[matrix * block_rows_per_matrix + row_in_matrix // FP8_BLOCK]
        return np.asarray(by_row.repeat(FP8_BLOCK, axis=1)[:, :columns], np.float32)
