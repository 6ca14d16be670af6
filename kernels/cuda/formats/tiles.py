"""Turns what a format has unpacked into a tile of weights for the tensor cores."""

import triton
import triton.language as tl

from rapidmoe.kernels.cuda.ptx import stack


@triton.jit
def as_tile(
    unpacked: tl.tuple, FLOATS: tl.constexpr, OFFSET: tl.constexpr, ROWS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns the groups' weights as ROWS rows of DTYPE. FLOATS and OFFSET are the fields of their `Format`."""
    weights = stack(unpacked, 3).to(DTYPE) if FLOATS else _scaled_levels(unpacked[0], unpacked[1], OFFSET, DTYPE)
    return tl.reshape(weights, (ROWS, weights.numel // ROWS))


@triton.jit
def _scaled_levels(quads: tl.tuple, scales: tl.tuple, OFFSET: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns each group's 32 weights, along five axes of size 2."""
    words = stack(quads, 3)
    steps = tl.join(scales[0], scales[1])[:, :, None, None]
    weights = ()
    for byte in tl.static_range(4):
        level = words << (24 - 8 * byte) >> 24
        weight = (level - OFFSET) * steps
        if len(scales) == 4:
            weight -= tl.join(scales[2], scales[3])[:, :, None, None]
        weights += (weight.to(DTYPE),)
    return stack(weights, 2)
