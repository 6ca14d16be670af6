"""Unpacks IQ1, IQ2 and IQ3, whose blocks of 256 weights name points of a grid, each of four or eight weights.

The table is the grid, as `QuantType.lookup_table` packs it. Except in IQ1_M, a block's fp16 d is in `block_scales`.
"""

import triton
import triton.language as tl

from rapidmoe.kernels.cuda.formats.fields import (
    byte_at,
    byte_pair_at,
    constant_quads,
    even_and_odd_bytes,
    half,
    spread_bits,
    superblock,
)
from rapidmoe.kernels.cuda.ptx import count_ones, load_two, pick_bytes

# A weight of IQ1 is a scale times (t ± 1/8) for a ternary t. Its level is 8 (t ± 1/8) + 9, which is a whole number, so
# the scale is divided by 8.
IQ1_OFFSET = 9
_IQ2_LEVELS = constant_quads([8, 25, 43, 0, -8, -25, -43, 0])  # The index is a point's digit, plus 4 if it is negated.


@triton.jit
def iq1_s(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 12 words: 8 of the points' low bytes, and 16 bits for each group. Those are three high bits for each
    # point, a 3-bit scale, and the sign of the 1/8.
    index, j = superblock(row, group, groups)
    block = words + 12 * index
    point_bytes = tl.load(block + j)
    fields = byte_pair_at(block + 8, j)
    quads = ()
    for i in tl.static_range(4):
        point = (point_bytes >> 8 * i & 255) | (fields >> 3 * i & 7) << 8
        quads += _iq1_point(table + point, fields & 0x8000)
    scale = half(tl.load(block_scales + index)) * 0.125 * _odd(fields >> 12 & 7)
    return quads, (scale, scale)


@triton.jit
def iq1_m(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 14 words: 8 of the points' low bytes, 4 of their high bits and the signs of the 1/8, and 2 of 3-bit
    # scales. The fp16 d is scattered over the top nibbles of those two words' halves.
    index, j = superblock(row, group, groups)
    block = words + 14 * index
    point_bytes = tl.load(block + j)
    nibbles = byte_pair_at(block + 8, j)
    low, high = load_two(block + 12)
    d = half((low >> 12 & 15) | (low >> 24 & 0xF0) | (high >> 4 & 0xF00) | (high >> 16 & 0xF000)) * 0.125
    scale_bits = tl.where(j < 4, low, high) >> ((j & 2) * 8 + (j & 1) * 6)

    quads = ()
    for i in tl.static_range(4):
        nibble = nibbles >> 4 * i
        point = (point_bytes >> 8 * i & 255) | (nibble & 7) << 8
        quads += _iq1_point(table + point, nibble & 8)
    return quads, (d * _odd(scale_bits & 7), d * _odd(scale_bits >> 3 & 7))


@triton.jit
def iq2_xxs(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # Each group has two words: one of four points, and one of their 28 signs and a 4-bit scale.
    index, j = superblock(row, group, groups)
    point_bytes, signs_and_scale = load_two(words + 16 * index + 2 * j)
    quads = ()
    for i in tl.static_range(4):
        quads += _iq2_point(table + (point_bytes >> 8 * i & 255), _eight_signs(signs_and_scale >> 7 * i))
    scale = half(tl.load(block_scales + index)) * 0.125 * _odd(signs_and_scale >> 28 & 15)
    return quads, (scale, scale)


@triton.jit
def iq2_xs(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 18 words: 16 in which each half is a 9-bit point and its seven signs, and 2 of 4-bit scales.
    index, j = superblock(row, group, groups)
    block = words + 18 * index
    two_words = load_two(block + 2 * j)
    quads = ()
    for i in tl.static_range(4):
        code = two_words[i // 2] >> 16 * (i % 2)
        quads += _iq2_point(table + (code & 511), _eight_signs(code >> 9))
    return quads, _iq2_scales(tl.load(block_scales + index), byte_at(block + 16, j))


@triton.jit
def iq2_s(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 20 words: 8 of the points' low bytes, 8 of signs, 2 of the points' high two bits, and 2 of 4-bit
    # scales.
    index, j = superblock(row, group, groups)
    block = words + 20 * index
    point_bytes = tl.load(block + j)
    signs = tl.load(block + 8 + j)
    high_bits = byte_at(block + 16, j)
    quads = ()
    for i in tl.static_range(4):
        point = (point_bytes >> 8 * i & 255) | (high_bits >> 2 * i & 3) << 8
        quads += _iq2_point(table + point, signs >> 8 * i)
    return quads, _iq2_scales(tl.load(block_scales + index), byte_at(block + 18, j))


@triton.jit
def iq3_xxs(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 24 words: 16 of points, and for each group one of 28 signs and a 4-bit scale.
    index, j = superblock(row, group, groups)
    block = words + 24 * index
    point_bytes = load_two(block + 2 * j)
    signs_and_scale = tl.load(block + 16 + j)
    quads = ()
    for i in tl.static_range(8):
        point = point_bytes[i // 4] >> 8 * (i % 4) & 255
        signs = _eight_signs(signs_and_scale >> 7 * (i // 2))
        quads += (_iq3_point(table + point, signs >> 4 * (i % 2)),)
    scale = half(tl.load(block_scales + index)) * 0.25 * _odd(signs_and_scale >> 28 & 15)
    return quads, (scale, scale)


@triton.jit
def iq3_s(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 27 words: 16 of the points' low bytes, 2 of their ninth bits, 8 of signs, and one of 4-bit scales.
    index, j = superblock(row, group, groups)
    block = words + 27 * index
    point_bytes = tl.load(block + 2 * j), tl.load(block + 2 * j + 1)
    ninth_bits = byte_at(block + 16, j)
    signs = tl.load(block + 18 + j)
    quads = ()
    for i in tl.static_range(8):
        point = (point_bytes[i // 4] >> 8 * (i % 4) & 255) | (ninth_bits >> i & 1) << 8
        quads += (_iq3_point(table + point, signs >> 4 * i),)
    scale = half(tl.load(block_scales + index)) * _odd(tl.load(block + 26) >> 4 * j & 15)
    return quads, (scale, scale)


@triton.jit
def _iq1_point(entry: tl.tensor, minus: tl.tensor) -> tl.tuple:
    """Returns the two quads of a point of IQ1. The 1/8 is subtracted if `minus` has any bit set, and else added."""
    digits = tl.load(entry)
    plus = tl.where(minus == 0, 0x02020202, 0)
    return (digits << 3 & 0x18181818) | plus, (digits >> 1 & 0x18181818) | plus


@triton.jit
def _iq2_point(entry: tl.tensor, signs: tl.tensor) -> tl.tuple:
    """Returns the two quads of a point of IQ2. Bit i of `signs` negates weight i."""
    nibbles = tl.load(entry) | spread_bits(signs) << 2 | spread_bits(signs >> 4) << 6
    first = pick_bytes(_IQ2_LEVELS[0], _IQ2_LEVELS[1], nibbles)
    second = pick_bytes(_IQ2_LEVELS[0], _IQ2_LEVELS[1], nibbles >> 16)
    return even_and_odd_bytes(first, second)  # The nibbles alternate between the two quads.


@triton.jit
def _iq3_point(entry: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Returns the quad of a point of IQ3. Bit i of `signs` negates weight i."""
    negated = spread_bits(signs)
    return (tl.load(entry) ^ negated * 255) + negated  # No magnitude is 0, so nothing carries into the next byte.


@triton.jit
def _iq2_scales(d_bits: tl.tensor, nibbles: tl.tensor) -> tl.tuple:
    """Returns the scales of a group's two halves in IQ2_XS or IQ2_S."""
    d = half(d_bits) * 0.125
    return d * _odd(nibbles & 15), d * _odd(nibbles >> 4 & 15)


@triton.jit
def _eight_signs(bits: tl.tensor) -> tl.tensor:
    """Completes the low seven bits with an eighth, which makes the number of negated weights even."""
    seven = bits & 127
    return seven | count_ones(seven) << 7


@triton.jit
def _odd(code: tl.tensor) -> tl.tensor:
    """Returns the odd number for which the code of a small scale stands."""
    return 2 * code + 1
