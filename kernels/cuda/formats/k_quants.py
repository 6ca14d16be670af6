"""Unpacks Q2_K to Q6_K, whose blocks have 256 evenly spaced levels, and a small scale for every 16 or 32."""

import triton
import triton.language as tl

from rapidmoe.kernels.cuda.formats.fields import byte_pair_at, half, superblock
from rapidmoe.kernels.cuda.ptx import load_eight, load_four


@triton.jit
def q2_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 21 words: 4 of 4-bit scales and minimums, 16 of 2-bit levels, and one with d and dmin.
    index, j = superblock(row, group, groups)
    block = words + 21 * index
    d_and_dmin = tl.load(block + 20)
    scale_bytes = byte_pair_at(block, j)

    quads = ()
    for i in tl.static_range(8):
        quads += (_two_bits(block + 4, j, i),)
    d = half(d_and_dmin)
    dmin = half(d_and_dmin >> 16)
    scales = d * (scale_bytes & 15), d * (scale_bytes >> 8 & 15)
    minimums = dmin * (scale_bytes >> 4 & 15), dmin * (scale_bytes >> 12 & 15)
    return quads, scales + minimums


@triton.jit
def q3_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 27 words: 8 of the levels' third bits, 16 of their low two, 2 of the low four bits of the scales, and
    # one of their high two. Its fp16 d is in `block_scales`.
    index, j = superblock(row, group, groups)
    block = words + 27 * index
    quads = ()
    for i in tl.static_range(8):
        quads += (_two_bits(block + 8, j, i) | (tl.load(block + i) >> j & 0x01010101) << 2,)

    low_bits = byte_pair_at(block + 24, j & 3) >> (j & 4) & 0x0F0F
    high_bits = byte_pair_at(block + 26, j & 1) >> (j & 6) & 0x0303
    scale_bytes = low_bits | high_bits << 4
    d = half(tl.load(block_scales + index))
    return quads, (d * ((scale_bytes & 63) - 32), d * ((scale_bytes >> 8) - 32))


@triton.jit
def q4_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 36 words: one with d and dmin, 3 of 6-bit scales and minimums, and 32 of 4-bit levels.
    index, j = superblock(row, group, groups)
    block = words + 36 * index
    return _nibbles(block + 4, j), _six_bit_scales(block, j)


@triton.jit
def q5_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 44 words: those of Q4_K, with 8 words of fifth bits before the levels.
    index, j = superblock(row, group, groups)
    block = words + 44 * index
    low_bits = _nibbles(block + 12, j)
    fifth_bits = load_eight(block + 4)
    quads = ()
    for i in tl.static_range(8):
        quads += (low_bits[i] | (fifth_bits[i] >> j & 0x01010101) << 4,)
    return quads, _six_bit_scales(block, j)


@triton.jit
def q6_k(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 52 words: 32 of the levels' low four bits, 16 of their high two, and 4 of int8 scales. Its fp16 d is
    # in `block_scales`.
    index, j = superblock(row, group, groups)
    block = words + 52 * index
    low_words = load_eight(block + (j >> 2) * 16 + (j & 1) * 8)
    high_words = load_eight(block + 32 + (j >> 2) * 8)
    quads = ()
    for i in tl.static_range(8):
        low_bits = (low_words[i] >> (j & 2) * 2) & 0x0F0F0F0F
        high_bits = (high_words[i] >> (j & 3) * 2) & 0x03030303
        quads += (low_bits | high_bits << 4,)
    d = half(tl.load(block_scales + index))
    scale_bytes = byte_pair_at(block + 48, j)
    return quads, (d * (scale_bytes << 24 >> 24), d * (scale_bytes << 16 >> 24))  # The shifts extend the sign.


@triton.jit
def _two_bits(levels: tl.tensor, j: tl.tensor, QUAD: tl.constexpr) -> tl.tensor:
    """Returns the low two bits of a quad of Q2_K's or Q3_K's levels. Four groups share each byte."""
    return (tl.load(levels + (j >> 2) * 8 + QUAD) >> (j & 3) * 2) & 0x03030303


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
    scale = half(d_and_dmin) * tl.where(j < 4, scale_bits & 63, (low_bits & 15) | (scale_bits >> 2 & 48))
    minimum = half(d_and_dmin >> 16) * tl.where(
        j < 4, minimum_bits & 63, (low_bits >> 4 & 15) | (minimum_bits >> 2 & 48)
    )
    return scale, scale, minimum, minimum
