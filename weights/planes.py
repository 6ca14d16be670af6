"""Defines planes: the arrays in which an expert's weights travel from a file or a CPU worker to a device.

For an expert of I neurons and hidden size H, the planes are:

    codes     gate and up u8 [I, 2, B], their scales f32 [I, 2], down u8 [I, B], its scales f32 [I]
    blocks    the words of gate, up and down, each u32 [rows, blocks, words]; then their scales, each [rows, blocks, 1]

B is the size of a coded vector. Where a type's words include its scale (quant_types.py), the plane of scales is empty,
unless the type has a scale for each row: then it holds those, as f32 [rows, 1, 1].
The words come first so that they stay aligned when the planes lie end to end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.quant_types import QUANT_TYPES

BLOCK_WEIGHTS = 256  # The K and IQ types have blocks of this size, and every other type's blocks divide it.
TILE_CODES = 64  # A coded vector is stored in tiles of this many codes. `decode` in codes.py shows their layout.
TAIL_BLOCK = 64  # What whole tiles leave of a coded vector is its tail, which is a multiple of this many weights.
OCTET_CODES = 8  # A tail is stored in octets of this many codes.

Planes = Sequence[NDArray[Any]]
Kinds = tuple[Kind, Kind, Kind]  # These are the types of gate, up and down.


class PlaneSpec(NamedTuple):
    """Describes one plane of one expert."""

    dtype: type[np.generic]
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


class MatrixFormat(NamedTuple):
    """Describes a matrix of a quant type, which a device holds as a plane of words and a plane of scales."""

    kind: Kind
    rows: int
    columns: int

    @property
    def words(self) -> PlaneSpec:
        """Describes the blocks as 32-bit words, [rows, blocks, words]. A row's last block may be partly padding."""
        quant_type = QUANT_TYPES[self.kind]
        return PlaneSpec(np.uint32, (self.rows, quant_type.row_blocks(self.columns), quant_type.block_words))

    @property
    def scales(self) -> PlaneSpec:
        """Describes the scales that are held apart from the words: each block's, each row's, or none."""
        quant_type = QUANT_TYPES[self.kind]
        if quant_type.has_row_scales:
            return PlaneSpec(np.float32, (self.rows, 1, 1))
        scales_per_block = 1 if quant_type.scale_bytes else 0
        return PlaneSpec(quant_type.scale_dtype, (self.rows, quant_type.row_blocks(self.columns), scales_per_block))

    @property
    def size_bytes(self) -> int:
        return self.words.size_bytes + self.scales.size_bytes


MatrixParts = tuple[MatrixFormat, ...]  # A dense matrix has a part for each run of rows that share a type.


class Code(NamedTuple):
    """Describes one of the `neuron` recipe's codes by the shape of its codebook.

    A code picks one of the `entries`, and flips an even number of the signs of its `dims` weights. That takes dims - 1
    bits beside the entry's number. Four of all these bits make the code's nibble, and each other has a sign plane.
    """

    entries: int
    dims: int

    @property
    def bits(self) -> int:
        return int(math.log2(self.entries)) + self.dims - 1

    @property
    def sign_planes(self) -> int:
        return self.bits - 4

    @property
    def tile_weights(self) -> int:
        return TILE_CODES * self.dims

    @property
    def tile_bytes(self) -> int:
        return TILE_CODES * self.bits // 8

    @property
    def octet_bytes(self) -> int:
        """Returns the size of an octet, which is a word of nibbles and, if there are sign planes, a word of flips."""
        return 8 if self.sign_planes else 4

    def tail_weights(self, hidden: int) -> int:
        """Returns how many of a coded vector's weights are left after its whole tiles."""
        return hidden % self.tile_weights

    def vector_bytes(self, hidden: int) -> int:
        """Returns the size of a coded vector of `hidden` weights."""
        octets = self.tail_weights(hidden) // (OCTET_CODES * self.dims)
        return hidden // self.tile_weights * self.tile_bytes + octets * self.octet_bytes

    def vector_weights(self, size_bytes: int) -> int:
        """Returns the length of a coded vector of this size. That is unique, as a tail is smaller than a tile."""
        tiles, tail_bytes = divmod(size_bytes, self.tile_bytes)
        return tiles * self.tile_weights + tail_bytes // self.octet_bytes * OCTET_CODES * self.dims


BASE_CODE = Code(entries=16, dims=4)
FIRST_STAGE_CODE = Code(entries=16, dims=2)
SECOND_STAGE_CODE = Code(entries=8, dims=2)


@dataclass(frozen=True)
class CodedFormat:
    """Describes experts of the `neuron` recipe, in which a neuron is three coded vectors: gate, up and down."""

    width: int  # An expert has this many neurons.
    hidden: int
    code: Code
    codebook_bytes: bytes  # An array would make the format unhashable.

    @property
    def codebook(self) -> NDArray[np.int8]:
        """Returns the codebook, [entries, dims]."""
        return np.frombuffer(self.codebook_bytes, np.int8).reshape(self.code)

    @property
    def vector_bytes(self) -> int:
        return self.code.vector_bytes(self.hidden)

    @cached_property
    def plane_specs(self) -> list[PlaneSpec]:
        """Describes one expert's arrays: the codes of gate and up, their scales, the codes of down, and its scales."""
        return [
            PlaneSpec(np.uint8, (self.width, 2, self.vector_bytes)),
            PlaneSpec(np.float32, (self.width, 2)),
            PlaneSpec(np.uint8, (self.width, self.vector_bytes)),
            PlaneSpec(np.float32, (self.width,)),
        ]

    def cut(self, planes: Planes, neurons: range) -> Planes:
        """Returns the part of an expert's planes that belongs to these neurons."""
        return [plane[neurons.start : neurons.stop] for plane in planes]


@dataclass(frozen=True)
class BlockFormat:
    """Describes experts that are three matrices of quant types."""

    width: int  # An expert has this many neurons.
    hidden: int
    kinds: Kinds

    @property
    def matrices(self) -> tuple[MatrixFormat, MatrixFormat, MatrixFormat]:
        """Returns the formats of gate, up and down."""
        gate_kind, up_kind, down_kind = self.kinds
        return (
            MatrixFormat(gate_kind, rows=self.width, columns=self.hidden),
            MatrixFormat(up_kind, rows=self.width, columns=self.hidden),
            MatrixFormat(down_kind, rows=self.hidden, columns=self.width),
        )

    @cached_property
    def plane_specs(self) -> list[PlaneSpec]:
        """Describes one expert's arrays: the words of gate, up and down, and then the scales of each."""
        return [matrix.words for matrix in self.matrices] + [matrix.scales for matrix in self.matrices]

    def cut(self, planes: Planes, neurons: range) -> Planes:
        """Returns the part of an expert's planes that belongs to these neurons, which must start a block of down."""
        _, _, down_kind = self.kinds
        down_type = QUANT_TYPES[down_kind]
        rows = np.s_[neurons.start : neurons.stop]
        blocks = np.s_[:, down_type.row_blocks(neurons.start) : down_type.row_blocks(neurons.stop)]
        gate, up, down, gate_scales, up_scales, down_scales = planes
        if not down_type.has_row_scales:
            down_scales = down_scales[blocks]
        return gate[rows], up[rows], down[blocks], gate_scales[rows], up_scales[rows], down_scales


ExpertFormat = CodedFormat | BlockFormat


class ExpertSource(Protocol):
    """Gives one layer's bases or residuals, an expert at a time."""

    @property
    def format(self) -> ExpertFormat: ...

    @property
    def count(self) -> int:
        """Returns the number of experts."""
        ...

    def planes(self, expert: int) -> Planes:
        """Returns one expert's arrays, with the types and shapes that `format.plane_specs` lists.

        They may be strided views. Several threads may call this at once.
        """
        ...


def narrowed(format: ExpertFormat, neurons: range) -> ExpertFormat:
    """Returns the format of what `format.cut` leaves of an expert."""
    return replace(format, width=len(neurons))


def expert_bytes(format: ExpertFormat) -> int:
    return sum(spec.size_bytes for spec in format.plane_specs)


def laid_out(format: ExpertFormat, memory: NDArray[np.uint8], count: int) -> list[NDArray[Any]]:
    """Returns views of memory that holds the first plane of `count` experts, then their second plane, and so on.

    There is one view for each plane, of shape [count, *the plane's shape].
    """
    planes = []
    start = 0
    for spec in format.plane_specs:
        end = start + count * spec.size_bytes
        planes.append(memory[start:end].view(spec.dtype).reshape(count, *spec.shape))
        start = end
    return planes
