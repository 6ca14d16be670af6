"""The one form in which an expert's weights travel from a file or a CPU worker to a device: its planes.

    codes     gate and up u8 [I, 2, B], their scales f32 [I, 2], down u8 [I, B], its scales f32 [I]
    blocks    gate u32 [I, words], up u32 [I, words], down u32 [H, words], in blocks of 256 weights

GGUF's Q6_K and Q8_0 do not lie on whole words. Here a Q6_K block ends in two zero bytes, and eight Q8_0 blocks have all
their weights first and then their scales.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

BLOCK_WEIGHTS = 256
BLOCK_WORDS = {Kind.IQ1_M: 14, Kind.Q2_K: 21, Kind.Q4_K: 36, Kind.Q5_K: 44, Kind.Q6_K: 53, Kind.Q8_0: 68}
TILE_CODES = 64

Planes = Sequence[NDArray[Any]]
Kinds = tuple[Kind, Kind, Kind]  # of gate, up and down
_Shapes = list[tuple[type[np.generic], tuple[int, ...]]]


def tile_bytes(dims: int) -> int:
    """A code for `dims` weights is a 4-bit entry number and dims - 1 signs."""
    return TILE_CODES * (4 + dims - 1) // 8


def vector_bytes(dims: int, hidden: int) -> int:
    return hidden // (TILE_CODES * dims) * tile_bytes(dims)


def row_words(kind: Kind, columns: int) -> int:
    """A row is padded with zeros to whole blocks."""
    return -(-columns // BLOCK_WEIGHTS) * BLOCK_WORDS[kind]


@dataclass(frozen=True)
class CodedFormat:
    width: int
    hidden: int
    entries: bytes  # the codebook

    @property
    def codebook(self) -> NDArray[np.int8]:
        return np.frombuffer(self.entries, np.int8).reshape(16, -1)

    @property
    def shapes(self) -> _Shapes:
        width, size = self.width, vector_bytes(self.codebook.shape[1], self.hidden)
        return [
            (np.uint8, (width, 2, size)),
            (np.float32, (width, 2)),
            (np.uint8, (width, size)),
            (np.float32, (width,)),
        ]

    def cut(self, planes: Planes, neurons: range) -> Planes:
        return [plane[neurons.start : neurons.stop] for plane in planes]


@dataclass(frozen=True)
class BlockFormat:
    width: int
    hidden: int
    kinds: Kinds

    @property
    def shapes(self) -> _Shapes:
        sizes = (self.width, self.hidden), (self.width, self.hidden), (self.hidden, self.width)
        return [(np.uint32, (rows, row_words(kind, n))) for kind, (rows, n) in zip(self.kinds, sizes, strict=True)]

    def cut(self, planes: Planes, neurons: range) -> Planes:
        """The neurons must start at a whole block of down."""
        (gate, up, down), rows = planes, slice(neurons.start, neurons.stop)
        first, end = (row_words(self.kinds[2], edge) for edge in (neurons.start, neurons.stop))
        return gate[rows], up[rows], down[:, first:end]


ExpertFormat = CodedFormat | BlockFormat


class ExpertSource(Protocol):
    """One layer's bases or residuals, to be read an expert at a time."""

    @property
    def format(self) -> ExpertFormat: ...

    @property
    def count(self) -> int: ...

    def planes(self, expert: int) -> Planes: ...


def narrowed(format: ExpertFormat, neurons: range) -> ExpertFormat:
    return replace(format, width=len(neurons))


def expert_bytes(format: ExpertFormat) -> int:
    return sum(np.dtype(kind).itemsize * math.prod(shape) for kind, shape in format.shapes)


def laid_out(format: ExpertFormat, memory: NDArray[np.uint8], count: int) -> list[NDArray[Any]]:
    """Each plane of `count` experts in turn, as views."""
    planes = []
    for kind, shape in format.shapes:
        size = count * np.dtype(kind).itemsize * math.prod(shape)
        planes.append(memory[:size].view(kind).reshape(count, *shape))
        memory = memory[size:]
    return planes


def as_words(kind: Kind, rows: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """From GGUF's bytes."""
    if kind not in (Kind.Q6_K, Kind.Q8_0):
        return rows.view(np.uint32)
    blocks = rows.reshape(len(rows), -1, GGML_QUANT_SIZES[kind][1])
    if kind == Kind.Q6_K:
        return np.pad(blocks, ((0, 0), (0, 0), (0, 2))).reshape(len(rows), -1).view(np.uint32)
    eights = np.pad(blocks, ((0, 0), (0, -blocks.shape[1] % 8), (0, 0))).reshape(-1, 8, blocks.shape[2])
    parts = [part.reshape(len(eights), -1) for part in (eights[..., 2:], eights[..., :2])]
    return np.concatenate(parts, 1).reshape(len(rows), -1).view(np.uint32)


def as_gguf_bytes(kind: Kind, words: NDArray[np.uint32]) -> NDArray[np.uint8]:
    blocks = np.ascontiguousarray(words).view(np.uint8).reshape(-1, 4 * BLOCK_WORDS[kind])
    if kind == Kind.Q8_0:
        blocks = np.concatenate([blocks[:, 256:].reshape(-1, 2), blocks[:, :256].reshape(-1, 32)], 1)
    return blocks[:, : GGML_QUANT_SIZES[kind][1]].reshape(len(words), -1)
