"""Unpacks IQ4_NL, IQ4_XS, MXFP4 and NVFP4, in which four bits choose one of 16 unevenly spaced levels."""

import triton
import triton.language as tl

from rapidmoe.kernels.cuda.formats.fields import constant_quads, even_and_odd_bytes, half, superblock
from rapidmoe.kernels.cuda.ptx import load_four, load_two, pick_bytes

_IQ4_LEVELS = constant_quads([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# These are twice the values of FP4, so that they are whole numbers. The scales are halved to match.
_FP4_LEVELS = constant_quads([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


@triton.jit
def iq4_nl(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block is one group in four words. Its fp16 scale is in `block_scales`.
    index = row * groups + group
    scale = half(tl.load(block_scales + index))
    return _look_up(load_four(words + 4 * index), _IQ4_LEVELS), (scale, scale)


@triton.jit
def iq4_xs(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block has 34 words: one with d and the high two bits of the scales, one of their low four, and 4 for each group.
    index, j = superblock(row, group, groups)
    block = words + 34 * index
    d_and_high_bits, low_bits = load_two(block)
    scale_code = (low_bits >> 4 * j & 15) | (d_and_high_bits >> (16 + 2 * j) & 3) << 4
    scale = half(d_and_high_bits) * (scale_code - 32)
    codes = block + 2 + 4 * j
    return _look_up(load_two(codes) + load_two(codes + 2), _IQ4_LEVELS), (scale, scale)


@triton.jit
def mxfp4(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block is one group in four words. Its scale, in `block_scales`, is a byte that holds an exponent.
    index = row * groups + group
    scale = _halved_e8m0(tl.load(block_scales + index).to(tl.int32))
    return _look_up(load_four(words + 4 * index), _FP4_LEVELS), (scale, scale)


@triton.jit
def nvfp4(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    # A block is two groups in 9 words: one of four 8-bit scales, and 2 for each scale's 16 weights. The products apply
    # the scale of the row.
    block = words + 9 * (row * (groups >> 1) + (group >> 1))
    codes = block + 1 + 4 * (group & 1)
    first_half = _look_up((tl.load(codes), tl.load(codes + 1)), _FP4_LEVELS)
    second_half = _look_up((tl.load(codes + 2), tl.load(codes + 3)), _FP4_LEVELS)
    scale_bytes = tl.load(block) >> (group & 1) * 16
    return first_half + second_half, (_halved_e4m3(scale_bytes & 255), _halved_e4m3(scale_bytes >> 8 & 255))


@triton.jit
def _look_up(codes: tl.tuple, LEVELS: tl.constexpr) -> tl.tuple:
    """Returns the levels of some words of codes: a quad for each word's low nibbles, and then one for its high ones."""
    of_low_nibbles = ()
    of_high_nibbles = ()
    for i in tl.static_range(len(codes)):
        low, high = _look_up_word(codes[i], LEVELS)
        of_low_nibbles += (low,)
        of_high_nibbles += (high,)
    return of_low_nibbles + of_high_nibbles


@triton.jit
def _look_up_word(nibbles: tl.tensor, LEVELS: tl.constexpr) -> tl.tuple:
    """Returns the levels of a word's low nibbles, and those of its high nibbles.

    `pick_bytes` indexes only eight bytes. So a nibble's low three bits pick from both halves of the table, and its top
    bit then picks one of the two results.
    """
    entries = nibbles & 0x77777777
    choices = (nibbles >> 1 & 0x44444444) | 0x32103210
    first = _look_up_four(entries, choices, LEVELS)
    second = _look_up_four(entries >> 16, choices >> 16, LEVELS)
    return even_and_odd_bytes(first, second)


@triton.jit
def _look_up_four(entries: tl.tensor, choices: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    from_first_half = pick_bytes(LEVELS[0], LEVELS[1], entries)
    from_second_half = pick_bytes(LEVELS[2], LEVELS[3], entries)
    return pick_bytes(from_first_half, from_second_half, choices)


@triton.jit
def _halved_e8m0(exponent: tl.tensor) -> tl.tensor:
    """Returns 2^(exponent - 128). The two smallest are subnormal, and as in ggml the largest is not a NaN."""
    bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _halved_e4m3(byte: tl.tensor) -> tl.tensor:
    """Returns half of an 8-bit float. As in ggml, the sign is ignored, and 0x7F is 0 and not a NaN.

    Read as fp16, whose exponent has a bias that is larger by 8, the same fields give 1/256 of the value.
    """
    return tl.where(byte == 0x7F, 0.0, half((byte & 0x7F) << 7) * 128)
