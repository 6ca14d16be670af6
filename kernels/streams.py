"""Defines the operands of the operations on N residual streams. Importing this does not load torch."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# The kernels keep a row's N x N mix in registers.
MAX_STREAMS = 8


class BlockInput(NamedTuple):
    """Holds what a block reads from the streams, and says how `DenseOps.write_streams` writes its output back."""

    x: "Tensor"  # [T, H]
    write_weights: "Tensor | None" = None  # [T, N]. The head has none, and neither has a model of one stream.
    mix: "Tensor | None" = None  # [T, N, N]. Without it, each stream stays as it is.


class HyperWeights(NamedTuple):
    """Holds the constants of one manifold-constrained hyper-connection.

    The projection gives M logits: N for reading, N for writing and N x N for the mix. The head's has only the first N.
    """

    projection: "Tensor"  # [M, N x H]
    scales: "Tensor"  # [3], or [1] for the head. Each multiplies one of those groups of logits.
    bias: "Tensor"  # [M]
    norm: "Tensor"  # [H]
    norm_eps: float
    eps: float
    sinkhorn_rounds: int
