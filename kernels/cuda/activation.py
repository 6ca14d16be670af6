"""Holds the part of `Activation` that the Triton kernels share."""

import triton
import triton.language as tl

from rapidmoe.kernels.activation import Activation


def limit_of(activation: Activation) -> float | None:
    """Returns the `LIMIT` of `clamp`. It is a constant of the compiled kernel, so a model without one pays nothing."""
    return None if activation.limit is None else float(activation.limit)


@triton.jit
def clamp(gate: tl.tensor, up: tl.tensor, LIMIT: tl.constexpr) -> tl.tuple:
    """Caps gate at the limit, and clips up to within it on both sides."""
    if LIMIT is not None:
        # These are selects, because `tl.minimum` would turn a NaN into the limit and so hide a failed row.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate, up
