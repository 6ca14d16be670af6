"""The search for the base threshold and the decode factor (the paper's Algorithm 2). It runs no model.

Raising either one lowers latency and raises KL, so the best pair is the first that meets the target, and bisection
finds it. What a pair refines is read from the score tables of one teacher-forced pass.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from rapidmoe.moe.arbiter import Arbiter, refined_by_layer
from rapidmoe.moe.profile import Profile

Spending = Callable[
    [NDArray[np.float64]], float
]  # from the experts' worth that each layer refines, a share of the budget

DECODE_FACTORS = np.linspace(1, 1.5, 101).round(3).tolist()
_DIAL_STEPS = 100  # for each expert's worth


class Target(NamedTuple):
    """Each rises with refinement, and is at most 1 when nothing is refined."""

    prefill: Spending
    decode: Spending

    def spent(self, prefill: NDArray[np.float64], decode: NDArray[np.float64]) -> float:
        return max(self.prefill(prefill), self.decode(decode))


def at_most(refine: float) -> Target:
    def spending(refined: NDArray[np.float64]) -> float:
        return float(refined.mean()) / (refine + 1e-4)

    return Target(spending, spending)


def layer_factors(converted: Profile, layer_kl: ArrayLike, exponent: float) -> list[float]:
    """The converter's, which even out the layers' units, over KL to that power. The base takes up any constant."""
    logs = np.log(np.maximum(layer_kl, 1e-9))
    factors: list[float] = (np.array(converted.layer_factors) * np.exp(-exponent * (logs - logs.mean()))).tolist()
    return factors


def search(profile: Profile, decode_scores: ArrayLike, target: Target) -> Profile:
    """`profile` with the highest dial, and then the lowest decode factor, that `target` allows."""
    grid, arbiter = profile.refine_grid, Arbiter(profile)
    dials = [step / _DIAL_STEPS for step in range(round(grid[-1] * _DIAL_STEPS), -1, -1)]

    def allowed(refine: float, factor: float) -> bool:
        thresholds = arbiter.thresholds(refine)[0]
        prefill = refined_by_layer(grid, profile.scores, thresholds)
        return target.spent(prefill, refined_by_layer(grid, decode_scores, thresholds * factor)) <= 1

    refine = dials[bisect_left(dials, True, key=lambda dial: allowed(dial, DECODE_FACTORS[-1]))]
    factor = DECODE_FACTORS[bisect_left(DECODE_FACTORS, True, key=lambda factor: allowed(refine, factor))]
    return replace(profile, default_refine=refine, decode_factor=factor)
