"""Unpacks the types whose blocks have 32 or 64 evenly spaced levels, and one fp16 scale."""

import triton
import triton.language as tl

from rapidmoe.kernels.cuda.formats.fields import half, spread_bits
from rapidmoe.kernels.cuda.ptx import load_eight, load_four, load_two


@triton.jit
def q2_0(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block is two groups. Each is two words of 2-bit levels, in order. The scale is in `block_scales`.
    index = row * groups + group
    levels = load_two(words + 2 * index)
    quads = ()
    for i in tl.static_range(8):
        twice = (levels[i // 4] >> 8 * (i % 4) & 255) * 0x1001  # Copies at bits 0, 6, 12 and 18 give a level per byte.
        quads += ((twice | twice << 6) & 0x03030303,)
    scale = half(tl.load(block_scales + (index >> 1)))
    return quads, (scale, scale)


@triton.jit
def q4_0(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block is four words of 4-bit levels. The scale is in `block_scales`.
    index = row * groups + group
    scale = half(tl.load(block_scales + index))
    return _nibbles(load_four(words + 4 * index)), (scale, scale)


@triton.jit
def q4_1(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 5 words: one with d and m, and 4 of 4-bit levels.
    block = words + 5 * (row * groups + group)
    return _nibbles(_load_four_singly(block + 1)), _scales_and_minimums(tl.load(block))


@triton.jit
def q5_0(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 5 words: one of the levels' fifth bits, and 4 of their low four. The scale is in `block_scales`.
    index = row * groups + group
    block = words + 5 * index
    scale = half(tl.load(block_scales + index))
    return _five_bit_levels(_load_four_singly(block + 1), tl.load(block)), (scale, scale)


@triton.jit
def q5_1(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 6 words: one with d and m, and then those of Q5_0.
    block = words + 6 * (row * groups + group)
    d_and_m, fifth_bits = load_two(block)
    return _five_bit_levels(load_two(block + 2) + load_two(block + 4), fifth_bits), _scales_and_minimums(d_and_m)


@triton.jit
def q8_0(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block is eight words of int8 levels. The scale is in `block_scales`.
    index = row * groups + group
    scale = half(tl.load(block_scales + index))
    return load_eight(words + 8 * index), (scale, scale)


@triton.jit
def _load_four_singly(words: tl.tensor) -> tl.tuple:
    """Returns the four words at each address, which need not be aligned for a vector load."""
    return tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)


@triton.jit
def _nibbles(four_words: tl.tuple) -> tl.tuple:
    """Returns the quads of 16 bytes whose low nibbles are the first 16 levels, and whose high nibbles are the rest."""
    quads = ()
    for i in tl.static_range(8):
        quads += (four_words[i % 4] >> 4 * (i // 4) & 0x0F0F0F0F,)
    return quads


@triton.jit
def _five_bit_levels(four_words: tl.tuple, fifth_bits: tl.tensor) -> tl.tuple:
    low_bits = _nibbles(four_words)
    quads = ()
    for i in tl.static_range(8):
        quads += (low_bits[i] | spread_bits(fifth_bits >> 4 * i) << 4,)
    return quads


@triton.jit
def _scales_and_minimums(d_and_m: tl.tensor) -> tl.tuple:
    """Reads the first word of Q4_1 or Q5_1. These types add m, so its sign is flipped to give a minimum."""
    scale = half(d_and_m)
    minimum = half((d_and_m >> 16) ^ 0x8000)
    return scale, scale, minimum, minimum
