"""Defines the constants of a gated delta rule. Importing this does not load torch."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class DeltaWeights(NamedTuple):
    """Holds the constants of a gated delta rule with Hk key heads and Hv value heads.

    Value head j reads key head j // (Hv / Hk). With `tiled_heads`, the order of Qwen3.5's GGUFs, it reads j % Hk.
    """

    decay_rate: "Tensor"  # [Hv]: -exp(A_log)
    dt_bias: "Tensor"  # [Hv]
    tiled_heads: bool
