"""Rewrites ggml's ternary types, TQ1_0 and TQ2_0, as Q2_K. No weight changes, and they need no kernels of their own."""

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.kinds import Kind, block_size, dequantize

TERNARY_KINDS = (Kind.TQ1_0, Kind.TQ2_0)

_HALF_ONE = np.array([1], np.float16).view(np.uint8)
_GROUPS = 16  # A block of Q2_K begins with a byte for each group, which holds its 4-bit scale and minimum.


def ternary_as_q2_k(data: NDArray[np.uint8], kind: Kind) -> NDArray[np.uint8]:
    """Returns rows of Q2_K that have the same weights as these rows, [rows, bytes of a row], of a ternary type.

    A ternary weight is d x (level - 1), and d ends its block. A Q2_K weight is d x scale x level - dmin x minimum,
    which is the same if every scale and minimum is 1, and dmin is d.
    """
    blocks = data.reshape(-1, block_size(kind).size_bytes)
    d = blocks[:, -2:]
    unscaled = blocks.copy()
    unscaled[:, -2:] = _HALF_ONE
    # Each half of a block is four runs of 32 levels, which share 32 bytes.
    levels = (dequantize(unscaled, kind) + 1).astype(np.uint8).reshape(-1, 2, 4, 32)
    packed = levels[:, :, 0] | levels[:, :, 1] << 2 | levels[:, :, 2] << 4 | levels[:, :, 3] << 6
    scales_and_minimums = np.full((len(blocks), _GROUPS), 0x11, np.uint8)
    return np.hstack([scales_and_minimums, packed.reshape(len(blocks), -1), d, d]).reshape(len(data), -1)
