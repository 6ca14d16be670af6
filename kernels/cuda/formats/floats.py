"""Reads F32, F16 and BF16. A group is eight weights, which keep their own type."""

import triton
import triton.language as tl

from rapidmoe.kernels.cuda.ptx import load_eight, load_four


@triton.jit
def f32(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    eight = load_eight(words + 8 * _index(row, group, groups))
    weights = ()
    for i in tl.static_range(8):
        weights += (eight[i].to(tl.float32, bitcast=True),)
    return weights


@triton.jit
def f16(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    return _halves(words + 4 * _index(row, group, groups), tl.float16)


@triton.jit
def bf16(
    words: tl.tensor, block_scales: tl.tensor, table: tl.tensor, row: tl.tensor, group: tl.tensor, groups: tl.tensor
) -> tl.tuple:
    return _halves(words + 4 * _index(row, group, groups), tl.bfloat16)


@triton.jit
def _index(row: tl.tensor, group: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """Returns a group's index in the matrix. It has 64 bits, because a head of floats can have 2^31 words."""
    return (row * groups + group).to(tl.int64)


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Returns the eight 16-bit floats at each address."""
    pairs = load_four(words)
    weights = ()
    for i in tl.static_range(8):
        weights += ((pairs[i // 2] >> 16 * (i % 2)).to(tl.int16).to(DTYPE, bitcast=True),)
    return weights
