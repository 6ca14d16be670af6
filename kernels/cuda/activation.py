"""Holds the part of `Activation` that the Triton kernels share."""

import triton
import triton.language as tl

from rapidmoe.kernels.activation import Activation


def constants_of(activation: Activation) -> dict[str, float | None]:
    """Returns the constants of `factors`. They are compiled into a kernel, so plain SwiGLU pays for none of them."""
    return {
        "LIMIT": None if activation.limit is None else float(activation.limit),
        "ALPHA": float(activation.alpha),
        "UP_OFFSET": float(activation.up_offset),
    }


@triton.jit
def factors(
    gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr, ALPHA: tl.constexpr, UP_OFFSET: tl.constexpr
) -> tl.tuple:
    """Returns the three factors of the activation: the capped gate, its sigmoid, and the clipped and offset up."""
    if LIMIT is not None:
        # These are selects, because `tl.minimum` would turn a NaN into the limit and so hide a failed row.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if UP_OFFSET != 0:
        up += UP_OFFSET
    logit = gate
    if ALPHA != 1:
        logit *= ALPHA
    return gate, tl.sigmoid(logit), up
