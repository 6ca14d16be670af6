"""Unpacks quantized weights on the GPU. A format is one function, which every product kernel calls.

Such a function unpacks "groups" of 32 weights. It takes one matrix's `words`, `block_scales` and `table` (packing.py),
some row and group numbers, and the number of groups in a row. For each group it returns:

- eight quads (ptx.py) of levels;
- the scales of the first four quads and of the last four and then, if the format has them, their two minimums.

A weight is (its level - the format's offset) x its scale - its minimum. The row and group numbers come as flat tensors.
With two axes, Triton may lay a warp along the rows, and then no load is coalesced.

The layouts are those of weights/planes.py, and docs/internals/bundle.md describes the fields.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from rapidmoe.kernels.cuda.ptx import load_eight, load_four, pick_bytes, stack, unshared_zero
from rapidmoe.weights.kinds import Kind

GROUP = 32
_TOP_LEVEL = 31  # This is the largest magnitude in a codebook.


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    """Widens the fp16 value in the low 16 bits."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _superblock(row: tl.tensor, group: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """Returns the index in the matrix of a group's block of 256 weights, and j, the group's place among its eight."""
    return row * (groups >> 3) + (group >> 3), group & 7


@triton.jit
def _q8_0(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # Unpacks Q8_0, whose block is one group: eight words of int8 levels, and an fp16 scale in `block_scales`.
    index = row * groups + group
    scale = _half(tl.load(block_scales + index))
    return load_eight(words + 8 * index), (scale, scale)


@triton.jit
def _iq1_m(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Unpacks one group of IQ1_M, whose grid of ternary patterns is the table.

    A weight is a scale times (t ± 1/8) for a ternary t. Its level is 8 (t ± 1/8) + 9, which is a whole number, so the
    scale is divided by 8. A block has 14 words: 8 of grid indices, 4 of their high bits and the signs of the 1/8, and 2
    of 3-bit scales. The fp16 d is scattered over the top nibbles of those two words' halves.
    """
    index, j = _superblock(row, group, groups)
    block = words + 14 * index
    point_bytes = tl.load(block + j)
    nibbles = tl.load(block + 8 + (j >> 1)) >> (j & 1) * 16
    low = tl.load(block + 12)
    high = tl.load(block + 13)
    d = _half((low >> 12 & 15) | (low >> 24 & 0xF0) | (high >> 4 & 0xF00) | (high >> 16 & 0xF000)) * 0.125
    scale_bits = tl.where(j < 4, low, high) >> ((j & 2) * 8 + (j & 1) * 6)

    quads = ()
    for i in tl.static_range(4):
        nibble = nibbles >> 4 * i
        point = tl.load(table + ((point_bytes >> 8 * i & 255) | (nibble & 7) << 8))
        plus = tl.where(nibble & 8 == 0, 0x02020202, 0)
        quads += ((point << 3 & 0x18181818) | plus, (point >> 1 & 0x18181818) | plus)
    return quads, (d * (2 * (scale_bits & 7) + 1), d * (2 * (scale_bits >> 3 & 7) + 1))


@triton.jit
def _q2_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # Unpacks one group of Q2_K. Its block has 21 words: 4 of 4-bit scales and minimums, 16 of 2-bit levels, and one
    # with d and dmin.
    index, j = _superblock(row, group, groups)
    block = words + 21 * index
    d_and_dmin = tl.load(block + 20)
    scale_bytes = tl.load(block + (j >> 1)) >> (j & 1) * 16

    quads = ()
    for i in tl.static_range(8):
        quads += ((tl.load(block + 4 + (j >> 2) * 8 + i) >> (j & 3) * 2) & 0x03030303,)
    d = _half(d_and_dmin)
    dmin = _half(d_and_dmin >> 16)
    scales = d * (scale_bytes & 15), d * (scale_bytes >> 8 & 15)
    minimums = dmin * (scale_bytes >> 4 & 15), dmin * (scale_bytes >> 12 & 15)
    return quads, scales + minimums


@triton.jit
def _q4_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # Unpacks one group of Q4_K. Its block has 36 words: one with d and dmin, 3 of 6-bit scales and minimums, and 32 of
    # 4-bit levels.
    index, j = _superblock(row, group, groups)
    block = words + 36 * index
    return _nibbles(block + 4, j), _six_bit_scales(block, j)


@triton.jit
def _q5_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # Unpacks one group of Q5_K. Its block has 44 words: those of Q4_K, with 8 words of fifth bits before the levels.
    index, j = _superblock(row, group, groups)
    block = words + 44 * index
    low_bits = _nibbles(block + 12, j)
    fifth_bits = load_eight(block + 4)
    quads = ()
    for i in tl.static_range(8):
        quads += (low_bits[i] | (fifth_bits[i] >> j & 0x01010101) << 4,)
    return quads, _six_bit_scales(block, j)


@triton.jit
def _nibbles(levels: tl.tensor, j: tl.tensor) -> tl.tuple:
    """Returns the low four bits of the levels of Q4_K or Q5_K. Two groups share each byte."""
    shared = load_eight(levels + (j >> 1) * 8)
    quads = ()
    for i in tl.static_range(8):
        quads += ((shared[i] >> (j & 1) * 4) & 0x0F0F0F0F,)
    return quads


@triton.jit
def _six_bit_scales(block: tl.tensor, j: tl.tensor) -> tl.tuple:
    """Returns the scales and minimums of Q4_K or Q5_K.

    The last four groups have their low bits in the block's fourth word, and their high bits above the first four's.
    """
    d_and_dmin, scale_bits, minimum_bits, low_bits = load_four(block)
    shift = (j & 3) * 8
    scale_bits >>= shift
    minimum_bits >>= shift
    low_bits >>= shift
    scale = _half(d_and_dmin) * tl.where(j < 4, scale_bits & 63, (low_bits & 15) | (scale_bits >> 2 & 48))
    minimum = _half(d_and_dmin >> 16) * tl.where(
        j < 4, minimum_bits & 63, (low_bits >> 4 & 15) | (minimum_bits >> 2 & 48)
    )
    return scale, scale, minimum, minimum


@triton.jit
def _q6_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # Unpacks one group of Q6_K. Its block has 52 words: 32 of the levels' low four bits, 16 of their high two, and 4 of
    # int8 scales. Its fp16 d is in `block_scales`.
    index, j = _superblock(row, group, groups)
    block = words + 52 * index
    low_words = block + (j >> 2) * 16 + (j & 1) * 8
    high_words = block + 32 + (j >> 2) * 8
    quads = ()
    for i in tl.static_range(8):
        low_bits = (tl.load(low_words + i) >> (j & 2) * 2) & 0x0F0F0F0F
        high_bits = (tl.load(high_words + i) >> (j & 3) * 2) & 0x03030303
        quads += (low_bits | high_bits << 4,)
    d = _half(tl.load(block_scales + index))
    scale_bytes = tl.load(block + 48 + (j >> 1)) >> (j & 1) * 16
    return quads, (d * (scale_bytes << 24 >> 24), d * (scale_bytes << 16 >> 24))  # The shifts extend the sign.


@triton.jit
def _base_codes(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Unpacks one group of a base: eight codes of four weights, in the order of `_base_column`.

    A tile has eight groups in 14 words. The scales are 1, because a coded vector has one scale for its whole row.
    """
    index, word = _superblock(row, group, groups)
    one = tl.full(group.shape, 1.0, tl.float32)
    return _eight_codes(words + 14 * index, word, table, DIMS=4), (one, one)


@triton.jit
def _residual_codes(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Unpacks one group of a residual: 16 codes of two weights, in the order of `_residual_column`.

    A tile has four groups in 10 words. The scales are 1, because a coded vector has one scale for its whole row.
    """
    tile = words + (row * (groups >> 2) + (group >> 2)) * 10
    word = (group & 3) * 2
    one = tl.full(group.shape, 1.0, tl.float32)
    return _eight_codes(tile, word, table, DIMS=2) + _eight_codes(tile, word + 1, table, DIMS=2), (one, one)


@triton.jit
def _eight_codes(tile: tl.tensor, word: tl.tensor, table: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """Decodes one word of a tile's entry numbers. Quad 2p + h holds weight p of the four codes in the word's half h.

    A code is a 4-bit number of a codebook entry, which has DIMS weights, and the flips that negate some of them.
    `pick_bytes` indexes only eight bytes, so the 16 entries take two look-ups, of which one gives 0.
    """
    entries = tl.load(tile + word)
    flip_words = tile + (word & 1)
    flips = 0  # A code's flips end up in one nibble, in the same position as its entry number.
    for p in tl.static_range(DIMS - 1):
        flips |= (tl.load(flip_words + (8 + 2 * p)) >> (word >> 1) & 0x11111111) << p

    quads = ()
    for p in tl.static_range(DIMS):
        weight_table = table + 6 * p  # `code_table` gives each weight four words of levels and two of negations.
        for h in tl.static_range(2):
            nibbles = entries >> 16 * h
            levels = _look_up(weight_table, nibbles) | _look_up(weight_table + 2, nibbles ^ 0x8888)
            quads += (levels ^ _look_up(weight_table + 4, flips >> 16 * h),)
    return quads


@triton.jit
def _look_up(eight_bytes: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """Indexes a table of eight bytes with four nibbles.

    The compiler hoists the loads out of the loop. If it kept both words in the warp's uniform registers, each use would
    cost a copy of the first, so `unshared_zero` hides that the first is the same in every lane.
    """
    return pick_bytes(tl.load(eight_bytes + unshared_zero()), tl.load(eight_bytes + 1), nibbles)


def code_table(codebook: NDArray[np.int8]) -> NDArray[np.int32]:
    """Returns the table of a coded format, which has 24 bytes for each of a code's weights.

    The first 16 are the weight's levels, which are the codebook's entries plus 31. The other 8 say, for each value of
    the code's flips, what to XOR the level with: 62 negates it, and 0 leaves it.
    """
    stored_flips = np.arange(8) >> np.arange(codebook.shape[1] - 1)[:, None] & 1
    last_flip = stored_flips.sum(0) & 1  # It makes the number of flips even.
    negations = 2 * _TOP_LEVEL * np.vstack([stored_flips, last_flip])
    return np.hstack([codebook.T + _TOP_LEVEL, negations]).astype(np.int8).ravel().view(np.int32)


@triton.jit
def _base_column(position: tl.tensor) -> tl.tensor:
    """Returns the column of the weight that `_base_codes` gives at this position of a row."""
    code = (position & 1) * 32 + (position >> 5 & 7) * 4 + (position >> 1 & 3)
    return (position & -256) + (position >> 3 & 3) * 64 + code


@triton.jit
def _residual_column(position: tl.tensor) -> tl.tensor:
    """Returns the column of the weight that `_residual_codes` gives at this position of a row."""
    code = (position & 1) * 32 + (position >> 4 & 7) * 4 + (position >> 1 & 3)
    return (position & -128) + (position >> 3 & 1) * 64 + code


@triton.jit
def _same_column(position: tl.tensor) -> tl.tensor:
    return position


@triton.jit
def as_tile(quads: tl.tuple, scales: tl.tuple, OFFSET: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Turns what a format unpacked into ROWS rows of bf16 weights, for the tensor cores."""
    words = stack(quads, 3)
    steps = tl.join(scales[0], scales[1])[:, :, None, None]
    weights = ()
    for byte in tl.static_range(4):
        level = words << (24 - 8 * byte) >> 24
        weight = (level - OFFSET) * steps
        if len(scales) == 4:
            weight -= tl.join(scales[2], scales[3])[:, :, None, None]
        weights += (weight.to(tl.bfloat16),)
    return tl.reshape(stack(weights, 2), (ROWS, words.shape[0] // ROWS * 32))


class Format(NamedTuple):
    """Tells the product kernels how to read a matrix."""

    unpack: Any
    column: Any = _same_column  # It maps a position among a row's unpacked weights to that weight's column.
    offset: int = 0  # This is subtracted from every level.
    many_registers: bool = False  # If set, a thread that unpacked eight groups at once would spill.


# This has one entry for each row of weights/quant_types.py.
BLOCKS = {
    Kind.IQ1_M: Format(_iq1_m, offset=9),
    Kind.Q2_K: Format(_q2_k),
    Kind.Q4_K: Format(_q4_k),
    Kind.Q5_K: Format(_q5_k, many_registers=True),
    Kind.Q6_K: Format(_q6_k, offset=32),
    Kind.Q8_0: Format(_q8_0),
}
# The key is the number of weights in a code.
CODES = {
    4: Format(_base_codes, column=_base_column, offset=_TOP_LEVEL),
    2: Format(_residual_codes, column=_residual_column, offset=_TOP_LEVEL),
}
