"""Holds the table of the ggml types that the kernels read, in dense matrices and in experts alike.

A type is one row here, one traits struct for the CPU and one Triton function (docs/internals/kernels.md). Layouts,
sizes and random weights all follow from the row.

Kernels read a block as 32-bit words. Where GGUF's block is not a whole number of words, the bytes left over are its
scale, and that is held apart from the words. No block is padded, so a matrix takes as much memory as it does in a file.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.kinds import FLOAT_KINDS, Kind, block_size, dequantize

WORD_BYTES = 4
_FLOATS_PER_BLOCK = 32  # GGUF has no blocks of floats, but the kernels read them as they do the smallest blocks.


class ScaleEncoding(Enum):
    """Says how a block stores the scale that ggml calls d."""

    NONE = auto()  # The weights are floats.
    HALF = auto()  # It is an fp16 value.
    HALF_AND_MINIMUM = auto()  # It is an fp16 value, followed by an fp16 value for the minimum: ggml's dmin or m.
    TOP_NIBBLES = auto()  # It is an fp16 value, spread over the top nibbles of four 16-bit fields.
    E8M0 = auto()  # It is a byte that holds an exponent.
    FOUR_E4M3 = auto()  # Each quarter of the block has an 8-bit float.


@dataclass(frozen=True, kw_only=True)
class QuantType:
    """Describes one type's block.

    Attributes:
        kind: The type's number and name in GGUF.
        scale_offset: The byte of the block at which the scale starts.
        scale_encoding: How the scale is stored there.
        typical_scale: A scale at which random bytes give weights of a few hundredths, like those of a trained model.
        minimum_per_scale: The minimum, in units of the scale, at which such weights average zero.
        has_grid: Its codes choose points of a grid, which `lookup_table` holds.
        has_row_scales: Each row's weights are also multiplied by a float32, which is not among GGUF's blocks.
    """

    kind: Kind
    scale_offset: int = 0
    scale_encoding: ScaleEncoding = ScaleEncoding.HALF
    typical_scale: float
    minimum_per_scale: float = 0.0
    has_grid: bool = False
    has_row_scales: bool = False

    @cached_property
    def block_weights(self) -> int:
        return _FLOATS_PER_BLOCK if self.kind in FLOAT_KINDS else block_size(self.kind).weights

    @cached_property
    def block_bytes(self) -> int:
        in_gguf = block_size(self.kind)
        return self.block_weights // in_gguf.weights * in_gguf.size_bytes

    @property
    def block_words(self) -> int:
        return self.block_bytes // WORD_BYTES

    @property
    def scale_bytes(self) -> int:
        """Returns the size of the scale that is held apart from the words, or 0 if the words include the scale."""
        return self.block_bytes % WORD_BYTES

    @property
    def scale_dtype(self) -> type[np.generic]:
        """Returns an integer type that holds the bits of a scale that is held apart."""
        return np.uint16 if self.scale_bytes == 2 else np.uint8

    @cached_property
    def lookup_table(self) -> NDArray[np.uint32] | None:
        """Returns the type's grid with a word for each point, or None if it has no grid.

        A point of four weights holds their magnitudes, one to a byte. A point of eight holds a digit for each weight,
        which counts the grid's three values from the smallest. Byte i has digit i in its low nibble, and digit i + 4
        in its high nibble.
        """
        if not self.has_grid:
            return None
        decoder = getattr(gguf.quants, self.kind.name)
        decoder.init_grid()
        points = decoder.grid.reshape(-1, decoder.grid.shape[-1])
        if points.shape[1] == 8:
            digits = np.searchsorted(np.unique(points), points)
            points = digits[:, :4] | digits[:, 4:] << 4
        return np.ascontiguousarray(points, np.uint8).view(np.uint32).ravel()

    def row_blocks(self, columns: int) -> int:
        """Returns the number of blocks in a row. The last may be partly padding."""
        return -(-columns // self.block_weights)

    def row_bytes(self, columns: int) -> int:
        return self.row_blocks(columns) * self.block_bytes

    def is_finite(self, data: NDArray[np.uint8]) -> bool:
        """Tells whether all the floats in these blocks are finite: the weights, or else the scales and minimums."""
        field = data.reshape(-1, self.block_bytes)[:, self.scale_offset :]
        match self.scale_encoding:
            case ScaleEncoding.NONE:
                floats = dequantize(data, self.kind)
            case ScaleEncoding.HALF:
                floats = field[:, :2].view(np.float16)
            case ScaleEncoding.HALF_AND_MINIMUM:
                floats = field[:, :4].view(np.float16)
            case ScaleEncoding.TOP_NIBBLES:
                nibbles = field.view(np.uint16) >> 12 << np.array([0, 4, 8, 12], np.uint16)
                floats = np.bitwise_or.reduce(nibbles, axis=1).view(np.float16)
            case ScaleEncoding.E8M0 | ScaleEncoding.FOUR_E4M3:
                return True  # ggml reads every byte as a finite scale.
        return bool(np.isfinite(floats).all())

    def split(self, data: NDArray[np.uint8]) -> tuple[NDArray[np.uint32], NDArray[Any]]:
        """Returns views of GGUF's rows: their words, [rows, blocks, words], and scales, [rows, blocks, 0 or 1].

        `data` is [rows, bytes of a row]. The scales' last axis is 0 if the words include the scale.
        """
        blocks = data.reshape(len(data), data.shape[1] // self.block_bytes, self.block_bytes)
        scales = blocks[..., self.scale_offset : self.scale_offset + self.scale_bytes]
        # In every ggml type, a scale that is left over is the block's first field or its last.
        first_word_byte = self.scale_bytes if self.scale_offset == 0 else 0
        words = blocks[..., first_word_byte : first_word_byte + self.block_words * WORD_BYTES]
        return words.view(np.uint32), scales.view(self.scale_dtype)


_WITH_MINIMUM = ScaleEncoding.HALF_AND_MINIMUM

_ROWS = (
    QuantType(kind=Kind.F32, scale_encoding=ScaleEncoding.NONE, typical_scale=3e-2),
    QuantType(kind=Kind.F16, scale_encoding=ScaleEncoding.NONE, typical_scale=3e-2),
    QuantType(kind=Kind.BF16, scale_encoding=ScaleEncoding.NONE, typical_scale=3e-2),
    QuantType(kind=Kind.Q2_0, typical_scale=3e-2),
    QuantType(kind=Kind.Q4_0, typical_scale=6e-3),
    QuantType(kind=Kind.Q4_1, scale_encoding=_WITH_MINIMUM, typical_scale=5e-3, minimum_per_scale=-7.5),
    QuantType(kind=Kind.Q5_0, typical_scale=3e-3),
    QuantType(kind=Kind.Q5_1, scale_encoding=_WITH_MINIMUM, typical_scale=2.5e-3, minimum_per_scale=-15.5),
    QuantType(kind=Kind.Q8_0, typical_scale=4e-4),
    QuantType(kind=Kind.Q2_K, scale_offset=80, scale_encoding=_WITH_MINIMUM, typical_scale=1e-3, minimum_per_scale=1.5),
    QuantType(kind=Kind.Q3_K, scale_offset=108, typical_scale=7e-4),
    QuantType(kind=Kind.Q4_K, scale_encoding=_WITH_MINIMUM, typical_scale=1e-4, minimum_per_scale=7.5),
    QuantType(kind=Kind.Q5_K, scale_encoding=_WITH_MINIMUM, typical_scale=5e-5, minimum_per_scale=15.5),
    QuantType(kind=Kind.Q6_K, scale_offset=208, typical_scale=2e-5),
    QuantType(kind=Kind.IQ1_S, typical_scale=5e-3, has_grid=True),
    QuantType(
        kind=Kind.IQ1_M, scale_offset=48, scale_encoding=ScaleEncoding.TOP_NIBBLES, typical_scale=5e-3, has_grid=True
    ),
    QuantType(kind=Kind.IQ2_XXS, typical_scale=6e-4, has_grid=True),
    QuantType(kind=Kind.IQ2_XS, typical_scale=6e-4, has_grid=True),
    QuantType(kind=Kind.IQ2_S, typical_scale=6e-4, has_grid=True),
    QuantType(kind=Kind.IQ3_XXS, typical_scale=2e-4, has_grid=True),
    QuantType(kind=Kind.IQ3_S, typical_scale=2e-4, has_grid=True),
    QuantType(kind=Kind.IQ4_NL, typical_scale=4e-4),
    QuantType(kind=Kind.IQ4_XS, typical_scale=2e-5),
    QuantType(kind=Kind.MXFP4, scale_encoding=ScaleEncoding.E8M0, typical_scale=1e-2),
    QuantType(kind=Kind.NVFP4, scale_encoding=ScaleEncoding.FOUR_E4M3, typical_scale=1e-2, has_row_scales=True),
)
QUANT_TYPES = {row.kind: row for row in _ROWS}
