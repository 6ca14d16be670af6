"""A tensor in a source's file, read as float32 a few rows at a time."""

import math
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.parallel import fill_rows

Floats = NDArray[np.float32]

FP8 = "F8_E4M3"
FP8_BLOCK = 128

# Each type's weights and bytes in a block. GGUF and safetensors have the same names for F32, F16 and BF16.
TYPES = {
    kind.name: sizes
    for kind, sizes in gguf.GGML_QUANT_SIZES.items()
    if kind.name in ("F32", "F16") or hasattr(gguf.quants, kind.name)
} | {FP8: (1, 1)}


def _fp8_values() -> Floats:
    """A sign, four bits of exponent and three of mantissa. There is no infinity, and all ones is NaN."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.where(exponents > 0, 1 + mantissas / 8, mantissas / 4) * 2.0 ** (exponents - 7)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_FP8_VALUES = _fp8_values()


@dataclass(frozen=True)
class StoredTensor:
    """Its rows run through every axis but the last."""

    name: str
    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]
    scales: "StoredTensor | None" = None  # FP8's: one for each block of 128 x 128, the partial ones at the edges too

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        weights, size = TYPES[self.kind]
        return self.shape[-1] // weights * size

    def read(self, first: int = 0, count: int | None = None) -> Floats:
        """[count, columns]. The file is read, not mapped, so none of it stays in this process."""
        scales = self.scales.read() if self.scales else None

        def decode(rows: slice) -> Floats:
            span = range(first + rows.start, first + rows.stop)
            with np.errstate(all="ignore"):
                floats = self._floats(span) if scales is None else self._floats(span) * self._spread(scales, span)
            if not np.isfinite(floats).all():
                raise RapidMoEError(f"{self.name} in {self.path} holds NaN or infinity. Download the model again.")
            return floats

        return fill_rows(np.empty((self.rows if count is None else count, self.shape[-1]), np.float32), decode)

    def stored(self, rows: range) -> NDArray[np.uint8]:
        size = len(rows) * self.row_bytes
        try:
            data = np.fromfile(self.path, np.uint8, size, offset=self.offset + rows.start * self.row_bytes)
        except OSError as error:
            raise RapidMoEError(f"Cannot read {self.path}: {error.strerror}.") from None
        if len(data) < size:
            raise RapidMoEError(f"{self.path} ends within {self.name}. Was it changed while being read?")
        return data.reshape(len(rows), -1)

    def _floats(self, rows: range) -> Floats:
        data = self.stored(rows).ravel()
        # As one long row, which the library takes in one pass.
        floats = _FP8_VALUES[data] if self.kind == FP8 else gguf.dequantize(data, gguf.GGMLQuantizationType[self.kind])
        return np.asarray(floats, np.float32).reshape(len(rows), -1)

    def _spread(self, scales: Floats, rows: range) -> Floats:
        matrices, within = np.divmod(rows, self.shape[-2])
        by_row = scales[matrices * -(-self.shape[-2] // FP8_BLOCK) + within // FP8_BLOCK]
        return np.asarray(by_row.repeat(FP8_BLOCK, axis=1)[:, : self.shape[-1]], np.float32)
