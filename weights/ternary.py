"""Rewrites ggml's ternary types, TQ1_0 and TQ2_0, as Q2_K. No weight changes, and they need no kernels of their own."""

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.kinds import Kind, block_size

TERNARY_KINDS = (Kind.TQ1_0, Kind.TQ2_0)

_GROUPS = 16  # A block of Q2_K begins with a byte for each group, which holds its 4-bit scale and minimum.


def ternary_as_q2_k(data: NDArray[np.uint8], kind: Kind) -> NDArray[np.uint8]:
    """Returns rows of Q2_K that have the same weights as these rows, [rows, bytes of a row], of a ternary type.

    A ternary weight is d x (level - 1), and d ends its block. A Q2_K weight is d x scale x level - dmin x minimum,
    which is the same if every scale and minimum is 1, and dmin is d.
    """
    blocks = data.reshape(-1, block_size(kind).size_bytes)
    q2_k_blocks = np.empty((len(blocks), block_size(Kind.Q2_K).size_bytes), np.uint8)
    d = blocks[:, -2:]
    q2_k_blocks[:, :_GROUPS] = 0x11
    q2_k_blocks[:, -4:] = np.hstack([d, d])
    # TQ2_0 already packs its levels as Q2_K does.
    q2_k_blocks[:, _GROUPS:-4] = blocks[:, :-2] if kind == Kind.TQ2_0 else _repacked_base_3(blocks[:, :-2])
    return q2_k_blocks.reshape(len(data), -1)


def _repacked_base_3(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Takes the 52 bytes of levels in each block of TQ1_0, and returns Q2_K's 64.

    A byte is a fraction of 256, whose digits in base 3 are levels. The bytes come in three runs, and a run's weights
    are the first digit of each of its bytes, then the second, and so on.
    """
    columns = []
    for run, digits in ((packed[:, :32], 5), (packed[:, 32:48], 5), (packed[:, 48:], 4)):
        for digit in range(digits):
            fraction = run * np.uint8(3**digit)  # The overflow drops the earlier digits.
            columns.append((fraction.astype(np.uint16) * 3 >> 8).astype(np.uint8))
    # In Q2_K, each half of a block is four runs of 32 levels, which share 32 bytes.
    levels = np.hstack(columns).reshape(-1, 2, 4, 32)
    repacked = levels[:, :, 0] | levels[:, :, 1] << 2 | levels[:, :, 2] << 4 | levels[:, :, 3] << 6
    return np.asarray(repacked, np.uint8).reshape(len(packed), -1)
