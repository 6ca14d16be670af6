"""Quantized matrices on the GPU. A format is one function, which every product kernel calls.

It unpacks "groups" of 32 weights. Given a matrix and some row and group numbers, it returns eight quads for each, and
their scales: that of the first four quads and that of the rest and then, if the format has them, the same two minimums.
A weight is (its byte - the format's offset) x its scale - its minimum. The numbers come flat: on two axes, Triton may
lay a warp down the rows, and then no load is coalesced.

Experts are read as their planes hold them (weights/planes.py, docs/bundle.md).
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from rapidmoe.kernels.cuda.ptx import load_four, pick_bytes, stack, unshared_zero

GROUP = 32
_TOP_LEVEL = 31


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _block(words: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """Where a group's block of 256 weights starts, and which of its eight the group is."""
    return words + (row * (groups >> 3) + (group >> 3)) * WORDS, group & 7


@triton.jit
def _q8_0(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    block = row * groups + group
    scale = _half(tl.load(block_scales + block))
    return load_four(words + 8 * block) + load_four(words + 8 * block + 4), (scale, scale)


@triton.jit
def _iq1_m(
    words: tl.tensor, block_scales: tl.tensor, grid: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    """Eight times t ± 1/8, plus 9, is a byte."""
    block, j = _block(words, row, group, groups, 14)
    indices, nibbles = tl.load(block + j), tl.load(block + 8 + (j >> 1)) >> (j & 1) * 16
    first, last = tl.load(block + 12), tl.load(block + 13)
    d = _half((first >> 12 & 15) | (first >> 24 & 0xF0) | (last >> 4 & 0xF00) | (last >> 16 & 0xF000)) * 0.125
    s = tl.where(j < 4, first, last) >> (j & 2) * 8 + (j & 1) * 6
    quads = ()
    for i in tl.static_range(4):
        nibble = nibbles >> 4 * i
        point = tl.load(grid + ((indices >> 8 * i & 255) | (nibble & 7) << 8))
        delta = tl.where(nibble & 8 == 0, 0x02020202, 0)
        quads += (point << 3 & 0x18181818 | delta, point >> 1 & 0x18181818 | delta)
    return quads, (d * (2 * (s & 7) + 1), d * (2 * (s >> 3 & 7) + 1))


@triton.jit
def _q2_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    block, j = _block(words, row, group, groups, 21)
    both, s, quads = tl.load(block + 20), tl.load(block + (j >> 1)) >> (j & 1) * 16, ()
    for i in tl.static_range(8):
        quads += (tl.load(block + 4 + (j >> 2) * 8 + i) >> (j & 3) * 2 & 0x03030303,)
    d, least = _half(both), _half(both >> 16)
    return quads, (d * (s & 15), d * (s >> 8 & 15), least * (s >> 4 & 15), least * (s >> 12 & 15))


@triton.jit
def _q4_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    block, j = _block(words, row, group, groups, 36)
    return _nibbles(block + 4, j), _six_bit_scales(block, j)


@triton.jit
def _q5_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    block, j = _block(words, row, group, groups, 44)
    low, fifth, quads = _nibbles(block + 12, j), load_four(block + 4) + load_four(block + 8), ()
    for i in tl.static_range(8):
        quads += (low[i] | (fifth[i] >> j & 0x01010101) << 4,)
    return quads, _six_bit_scales(block, j)


@triton.jit
def _nibbles(levels: tl.tensor, j: tl.tensor) -> tl.tuple:
    pairs, quads = load_four(levels + (j >> 1) * 8) + load_four(levels + (j >> 1) * 8 + 4), ()
    for i in tl.static_range(8):
        quads += (pairs[i] >> (j & 1) * 4 & 0x0F0F0F0F,)
    return quads


@triton.jit
def _six_bit_scales(block: tl.tensor, j: tl.tensor) -> tl.tuple:
    both, s, m, rest = load_four(block)
    s, m, rest = s >> (j & 3) * 8, m >> (j & 3) * 8, rest >> (j & 3) * 8
    scale = _half(both) * tl.where(j < 4, s & 63, rest & 15 | s >> 2 & 48)
    least = _half(both >> 16) * tl.where(j < 4, m & 63, rest >> 4 & 15 | m >> 2 & 48)
    return scale, scale, least, least


@triton.jit
def _q6_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    block, j = _block(words, row, group, groups, 52)
    low, high, quads = block + (j >> 2) * 16 + (j & 1) * 8, block + 32 + (j >> 2) * 8, ()
    for i in tl.static_range(8):
        quads += (tl.load(low + i) >> (j & 2) * 2 & 0x0F0F0F0F | (tl.load(high + i) >> (j & 3) * 2 & 0x03030303) << 4,)
    d, s = (
        _half(tl.load(block_scales + row * (groups >> 3) + (group >> 3))),
        tl.load(block + 48 + (j >> 1)) >> (j & 1) * 16,
    )
    return quads, (d * (s << 24 >> 24), d * (s << 16 >> 24))


@triton.jit
def _base_codes(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    tile, word = _block(words, row, group, groups, 14)
    one = tl.full(group.shape, 1.0, tl.float32)
    return _eight_codes(tile, word, table, 4), (one, one)


@triton.jit
def _residual_codes(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    tile, word = words + (row * (groups >> 2) + (group >> 2)) * 10, (group & 3) * 2
    one = tl.full(group.shape, 1.0, tl.float32)
    return _eight_codes(tile, word, table, 2) + _eight_codes(tile, word + 1, table, 2), (one, one)


@triton.jit
def _eight_codes(tile: tl.tensor, word: tl.tensor, table: tl.tensor, DIMS: tl.constexpr) -> tl.tuple:
    """From one word of entries. Quad 2p + h is weight p of the codes in the word's half h."""
    entries, planes, flips = tl.load(tile + word), tile + (word & 1), 0
    for p in tl.static_range(DIMS - 1):  # a code's flips end up in one nibble, placed as its entry is
        flips |= (tl.load(planes + (8 + 2 * p)) >> (word >> 1) & 0x11111111) << p
    quads = ()
    for p in tl.static_range(DIMS):
        for h in tl.static_range(2):
            nibbles = entries >> 16 * h
            level = _look_up(table + 6 * p, nibbles) | _look_up(table + 6 * p + 2, nibbles ^ 0x8888)
            quads += (level ^ _look_up(table + 6 * p + 4, flips >> 16 * h),)
    return quads


@triton.jit
def _look_up(eight_bytes: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """The loads leave the loop. Were both words held once for the warp, each use would cost a copy of the first."""
    return pick_bytes(tl.load(eight_bytes + unshared_zero()), tl.load(eight_bytes + 1), nibbles)


def code_table(codebook: NDArray[np.int8]) -> NDArray[np.int32]:
    """For each of a code's weights: its 16 levels, which are the entries plus 31, and what negates a level by XOR.

    That is 62 or 0, for each value of the code's flips. The last weight's flip is their parity.
    """
    flips = np.arange(8) >> np.arange(codebook.shape[1] - 1)[:, None] & 1
    negations = 2 * _TOP_LEVEL * np.vstack([flips, flips.sum(0) & 1])
    return np.hstack([codebook.T + _TOP_LEVEL, negations]).astype(np.int8).ravel().view(np.int32)


@triton.jit
def _base_column(place: tl.tensor) -> tl.tensor:
    """The weight that `_base_codes` yields at a place in its row."""
    return (place & -256) + (place >> 3 & 3) * 64 + (place & 1) * 32 + (place >> 5 & 7) * 4 + (place >> 1 & 3)


@triton.jit
def _residual_column(place: tl.tensor) -> tl.tensor:
    return (place & -128) + (place >> 3 & 1) * 64 + (place & 1) * 32 + (place >> 4 & 7) * 4 + (place >> 1 & 3)


@triton.jit
def _same_column(place: tl.tensor) -> tl.tensor:
    return place


@triton.jit
def as_tile(quads: tl.tuple, scales: tl.tuple, OFFSET: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """What a format unpacked, as rows of bf16 for the tensor cores."""
    words, steps = stack(quads, 3), tl.join(scales[0], scales[1])[:, :, None, None]
    weights = ()
    for i in tl.static_range(4):
        weight = ((words << 24 - 8 * i >> 24) - OFFSET) * steps
        if len(scales) == 4:
            weight -= tl.join(scales[2], scales[3])[:, :, None, None]
        weights += (weight.to(tl.bfloat16),)
    return tl.reshape(stack(weights, 2), (ROWS, words.shape[0] // ROWS * 32))


class Format(NamedTuple):
    unpack: Any
    column: Any = _same_column  # from a place among the unpacked weights to its column
    offset: int = 0


BLOCKS = {
    Kind.IQ1_M: Format(_iq1_m, offset=9),
    Kind.Q2_K: Format(_q2_k),
    Kind.Q4_K: Format(_q4_k),
    Kind.Q5_K: Format(_q5_k),
    Kind.Q6_K: Format(_q6_k, offset=32),
    Kind.Q8_0: Format(_q8_0),
}
CROWDED = (BLOCKS[Kind.Q5_K],)  # a group takes so many registers that eight rows of them would spill
CODES = {4: Format(_base_codes, _base_column, _TOP_LEVEL), 2: Format(_residual_codes, _residual_column, _TOP_LEVEL)}
