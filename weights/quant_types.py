"""Holds the table of the ggml quant types that the kernels read, in dense matrices and in experts alike.

A type is one row here, one traits struct in kernels/cpu/csrc/isa/quant_types.hpp, and one Triton function in
kernels/cuda/formats.py. Layouts, sizes, random weights and the types that a GGUF may keep all follow from the row.

Kernels read a block as 32-bit words. Where GGUF's block is not a whole number of words, the bytes left over are its
scale, and that is held apart from the words. No block is padded, so a matrix takes as much memory as it does in a file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

WORD_BYTES = 4


class ScaleEncoding(Enum):
    """Says how a block stores the scale that ggml calls d."""

    HALF = auto()  # It is an fp16 value.
    HALF_AND_MINIMUM = auto()  # It is an fp16 value, followed by the fp16 scale of the minimums, dmin.
    TOP_NIBBLES = auto()  # It is an fp16 value, spread over the top nibbles of four 16-bit fields.


@dataclass(frozen=True, kw_only=True)
class QuantType:
    """Describes one type's block.

    Attributes:
        kind: The type's number and name in GGUF.
        scale_offset: The byte of the block at which the scale starts.
        scale_encoding: How the scale is stored there.
        typical_scale: A scale at which random bytes give weights of a few hundredths, like those of a trained model.
        mean_level: The mean of the unsigned levels, if the type subtracts a minimum from them.
        lookup_table: Returns the table that the kernels index with the block's codes, if the type has one.
    """

    kind: Kind
    scale_offset: int
    scale_encoding: ScaleEncoding = ScaleEncoding.HALF
    typical_scale: float
    mean_level: float = 0.0
    lookup_table: Callable[[], NDArray[np.uint32]] | None = None

    @property
    def block_weights(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][0]

    @property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.kind][1]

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

    def row_blocks(self, columns: int) -> int:
        """Returns the number of blocks in a row. The last may be partly padding."""
        return -(-columns // self.block_weights)

    def row_bytes(self, columns: int) -> int:
        return self.row_blocks(columns) * self.block_bytes

    def split(self, data: NDArray[np.uint8]) -> tuple[NDArray[np.uint32], NDArray[Any]]:
        """Returns views of GGUF's rows: their words, [rows, blocks, words], and scales, [rows, blocks, 0 or 1].

        `data` is [rows, bytes of a row]. The scales' last axis is 0 if the words include the scale.
        """
        blocks = data.reshape(len(data), -1, self.block_bytes)
        scales = blocks[..., self.scale_offset : self.scale_offset + self.scale_bytes]
        # In every ggml type, a scale that is left over is the block's first field or its last.
        first_word_byte = self.scale_bytes if self.scale_offset == 0 else 0
        words = blocks[..., first_word_byte : first_word_byte + self.block_words * WORD_BYTES]
        return words.view(np.uint32), scales.view(self.scale_dtype)

    def join(self, words: NDArray[np.uint32], scales: NDArray[Any]) -> NDArray[np.uint8]:
        """Returns the GGUF rows that `split` into these words and scales."""
        rows, blocks, _ = words.shape
        data = np.empty((rows, blocks * self.block_bytes), np.uint8)
        words_in_data, scales_in_data = self.split(data)
        words_in_data[...] = words
        scales_in_data[...] = scales
        return data


@cache
def ternary_grid() -> NDArray[np.uint32]:
    """Returns IQ1_M's 2,048 points of eight ternary digits each.

    Byte i of a point holds digit i in its low nibble and digit i + 4 in its high nibble. Each is stored plus one.
    """
    gguf.quants.IQ1_S.init_grid()  # type: ignore[no-untyped-call]
    digits = (np.asarray(gguf.quants.IQ1_S.grid).reshape(-1, 2, 4) + 1).astype(np.uint8)
    return np.ascontiguousarray(digits[:, 0] | digits[:, 1] << 4).view(np.uint32).ravel()


_ROWS = (
    QuantType(
        kind=Kind.IQ1_M,
        scale_offset=48,
        scale_encoding=ScaleEncoding.TOP_NIBBLES,
        typical_scale=5e-3,
        lookup_table=ternary_grid,
    ),
    QuantType(
        kind=Kind.Q2_K,
        scale_offset=80,
        scale_encoding=ScaleEncoding.HALF_AND_MINIMUM,
        typical_scale=1e-3,
        mean_level=1.5,
    ),
    QuantType(
        kind=Kind.Q4_K,
        scale_offset=0,
        scale_encoding=ScaleEncoding.HALF_AND_MINIMUM,
        typical_scale=1e-4,
        mean_level=7.5,
    ),
    QuantType(
        kind=Kind.Q5_K,
        scale_offset=0,
        scale_encoding=ScaleEncoding.HALF_AND_MINIMUM,
        typical_scale=5e-5,
        mean_level=15.5,
    ),
    QuantType(kind=Kind.Q6_K, scale_offset=208, typical_scale=2e-5),
    QuantType(kind=Kind.Q8_0, scale_offset=0, typical_scale=4e-4),
)
QUANT_TYPES = {row.kind: row for row in _ROWS}
