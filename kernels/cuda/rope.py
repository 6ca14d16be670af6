"""Applies rotary position embeddings (RoPE)."""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.rope_style import LEADING_HALVES, RopeStyle

ROPE_HEADS = 8  # The heads of one program share their sines and cosines.


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, style: RopeStyle = LEADING_HALVES) -> Tensor:
    """Rotates 2 * len(frequencies) elements of each head of x [T, heads, D], as `style` says, and copies the rest."""
    rows, heads, dim = x.shape
    pairs = len(frequencies)
    unrotated = dim - 2 * pairs
    if unrotated < 0:
        raise ValueError("a head must have two elements for each frequency")
    out = x.new_empty(x.shape)
    _rope[rows, triton.cdiv(heads, ROPE_HEADS)](
        x=x,
        positions=positions,
        frequencies=frequencies,
        out=out,
        gain=float(gain),
        heads=heads,
        pairs=pairs,
        row_stride=x.stride(0),
        head_stride=x.stride(1),
        TRAILING_NEIGHBOURS=style.trailing_neighbours,
        LAG=style.lag,
        UNROTATED=unrotated,
        HEADS=ROPE_HEADS,
        PAIR_BLOCK=triton.next_power_of_2(pairs),
        UNROTATED_BLOCK=triton.next_power_of_2(max(unrotated, 1)),
        maxnreg=128,
    )
    return out


@triton.jit
def _rope(
    x: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    heads: tl.tensor,
    pairs: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    TRAILING_NEIGHBOURS: tl.constexpr,
    LAG: tl.constexpr,
    UNROTATED: tl.constexpr,
    HEADS: tl.constexpr,
    PAIR_BLOCK: tl.constexpr,
    UNROTATED_BLOCK: tl.constexpr,
) -> None:
    # Rotates HEADS heads of one row. The UNROTATED elements, before the pairs or after them, are copied.
    row = tl.program_id(0)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    source = x + row * row_stride + head * head_stride
    target = out + (row * heads + head) * (2 * pairs + UNROTATED)

    i = tl.arange(0, PAIR_BLOCK)
    if TRAILING_NEIGHBOURS:
        first_element = UNROTATED + 2 * i
        second_element = first_element + 1
        unrotated_start = 0
    else:
        first_element = i
        second_element = pairs + i
        unrotated_start = 2 * pairs
    angle = (tl.load(positions + row) - LAG).to(tl.float32) * tl.load(frequencies + i, i < pairs, 0.0)
    cos = gain * tl.cos(angle)
    sin = gain * tl.sin(angle)
    real = (head < heads) & (i < pairs)
    first = tl.load(source + first_element, real)
    second = tl.load(source + second_element, real)
    tl.store(target + first_element, first * cos - second * sin, real)
    tl.store(target + second_element, second * cos + first * sin, real)

    if UNROTATED:
        j = tl.arange(0, UNROTATED_BLOCK)
        copied = (head < heads) & (j < UNROTATED)
        tl.store(target + unrotated_start + j, tl.load(source + unrotated_start + j, copied), copied)
