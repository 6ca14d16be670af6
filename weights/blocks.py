"""Experts as matrices in GGUF's own block types (docs/bundle.md)."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.parallel import fill_rows
from rapidmoe.weights.planes import BLOCK_WEIGHTS, BlockFormat, Planes, as_words

IQ1_M = gguf.GGMLQuantizationType.IQ1_M
Q2_K = gguf.GGMLQuantizationType.Q2_K
Q4_K = gguf.GGMLQuantizationType.Q4_K


def row_bytes(kind: gguf.GGMLQuantizationType, columns: int) -> int:
    """A row is padded with zeros to whole blocks."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    return (columns + -columns % BLOCK_WEIGHTS) // weights * size


class Blocks(NamedTuple):
    kind: gguf.GGMLQuantizationType
    data: NDArray[np.uint8]  # [..., rows, row bytes]

    def dequantize(self, columns: int) -> NDArray[np.float32]:
        rows = self.data.reshape(-1, self.data.shape[-1])
        out = np.empty(gguf.quant_shape_from_byte_shape(rows.shape, self.kind), np.float32)
        fill_rows(out, lambda some: gguf.dequantize(rows[some].ravel(), self.kind))
        return out[:, :columns].reshape(*self.data.shape[:-1], columns)


@dataclass(frozen=True)
class BlockExperts:
    """One layer's bases, or what the CPU holds of it: E experts of I neurons."""

    gate: Blocks  # [E, I, H]
    up: Blocks  # [E, I, H]
    down: Blocks  # [E, H, I]

    @property
    def width(self) -> int:
        return int(self.gate.data.shape[1])

    @property
    def hidden(self) -> int:
        return int(self.down.data.shape[1])

    @property
    def format(self) -> BlockFormat:
        return BlockFormat(self.width, self.hidden, (self.gate.kind, self.up.kind, self.down.kind))

    @property
    def count(self) -> int:
        return len(self.down.data)

    def planes(self, expert: int) -> Planes:
        return [as_words(blocks.kind, blocks.data[expert]) for blocks in (self.gate, self.up, self.down)]


@cache
def ternary_grid() -> NDArray[np.uint32]:
    """IQ1_M's 2,048 points. Byte i of one holds ternary i + 1 in its low nibble, and ternary i + 4's in its high."""
    gguf.quants.IQ1_S.init_grid()  # type: ignore[no-untyped-call]
    digits = (np.asarray(gguf.quants.IQ1_S.grid).reshape(-1, 2, 4) + 1).astype(np.uint8)
    return np.ascontiguousarray(digits[:, 0] | digits[:, 1] << 4).view(np.uint32).ravel()
