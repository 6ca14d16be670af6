"""Searches for the base threshold and the decode factor that meet a target (the paper's Algorithm 2).

Raising either one lowers latency and raises KL, so the best pair is the first that meets the target, and bisection
finds it. No model runs here. How much a pair refines is read from the score tables of one teacher-forced pass.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.moe.profile import Profile

# It takes the experts' worth that each layer refines, and returns the fraction of a budget that this uses.
BudgetUse = Callable[[NDArray[np.float64]], float]

DECODE_FACTORS = np.linspace(1, 1.5, 101).round(3).tolist()
_REFINE_STEPS_PER_EXPERT = 100
# This lets a budget of R admit R itself despite rounding, and keeps a budget of 0 from dividing by zero.
_REFINE_SLACK = 1e-4
_MIN_LAYER_KL = 1e-9


class Target(NamedTuple):
    """Sets a budget for each phase. Its use rises with refinement, and is at most 1 when nothing is refined."""

    prefill: BudgetUse
    decode: BudgetUse

    def budget_used(self, prefill_refined: NDArray[np.float64], decode_refined: NDArray[np.float64]) -> float:
        """Returns the fraction of its budget that the tighter phase uses. The target is met if that is at most 1."""
        return max(self.prefill(prefill_refined), self.decode(decode_refined))


def at_most(refine: float) -> Target:
    """Returns the target that each phase refines at most `refine` experts' worth, on average over the layers."""

    def budget_use(refined: NDArray[np.float64]) -> float:
        return float(refined.mean()) / (refine + _REFINE_SLACK)

    return Target(prefill=budget_use, decode=budget_use)


def layer_factors(converted: Profile, layer_kl: ArrayLike, exponent: float) -> list[float]:
    """Returns factors that lower the thresholds of the layers that matter most.

    Each is the converter's factor, which evens out the layers' units, divided by the layer's KL to the power of
    `exponent`. The KLs are first scaled to a geometric mean of 1, since the base threshold absorbs any constant.
    """
    log_kl = np.log(np.maximum(layer_kl, _MIN_LAYER_KL))
    inverse_importance = np.exp(-exponent * (log_kl - log_kl.mean()))
    factors: list[float] = (np.array(converted.layer_factors) * inverse_importance).tolist()
    return factors


def search(
    profile: Profile, decode_scores: list[list[float]], target: Target, has_second_stage: Sequence[bool]
) -> Profile:
    """Returns the profile with the highest default refine, and then the lowest decode factor, that meet the target.

    Prefill is judged by the profile's own score tables, and decode by `decode_scores`.
    """
    arbiter = Arbiter(profile, has_second_stage)
    decode_arbiter = Arbiter(replace(profile, scores=decode_scores), has_second_stage)

    def meets_target(refine: float, decode_factor: float) -> bool:
        prefill_thresholds, _ = arbiter.thresholds(refine)
        prefill_refined = arbiter.refined_by_layer(prefill_thresholds)
        decode_refined = decode_arbiter.refined_by_layer(prefill_thresholds * decode_factor)
        return target.budget_used(prefill_refined, decode_refined) <= 1

    steps = round(arbiter.full_refine * _REFINE_STEPS_PER_EXPERT)
    highest_first = [step / _REFINE_STEPS_PER_EXPERT for step in range(steps, -1, -1)]
    best_refine = _first(highest_first, lambda refine: meets_target(refine, max(DECODE_FACTORS)))
    best_factor = _first(DECODE_FACTORS, lambda decode_factor: meets_target(best_refine, decode_factor))
    return replace(profile, default_refine=best_refine, decode_factor=best_factor)


def _first(values: list[float], holds: Callable[[float], bool]) -> float:
    """Finds by bisection the first value for which a condition holds. It must hold for all later values too."""
    return values[bisect_left(values, True, key=holds)]
