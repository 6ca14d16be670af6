"""Defines the constants of a gated delta rule. Importing this does not load torch."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# Prefill splits the decay between two rows of a chunk into a factor for each. This keeps both within float32's range.
LEAST_LOWER_BOUND = -5.0


class DeltaWeights(NamedTuple):
    """Holds the constants of a gated delta rule with Hk key heads and Hv value heads.

    Value head j reads key head j // (Hv / Hk). With `tiled_heads`, the order of Qwen3.5's GGUFs, it reads j % Hk.

    Without a `lower_bound`, a head has one decay, whose logarithm is decay_rate * softplus(a + dt_bias). With one, each
    key channel has its own, whose logarithm is lower_bound * sigmoid(-decay_rate * (a + dt_bias)).
    """

    decay_rate: "Tensor"  # [Hv]: -exp(A_log)
    dt_bias: "Tensor"  # [Hv], or [Hv, Dk] with a lower bound
    tiled_heads: bool
    lower_bound: float | None = None  # It is negative, and at least `LEAST_LOWER_BOUND`.
