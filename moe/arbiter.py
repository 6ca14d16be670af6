"""Turns `refine`, the mean number of experts' worth to refine, into the thresholds that the devices compare with."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rapidmoe.kernels.stages import FIRST_STAGE_COST, SECOND_STAGE_COST, SECOND_STAGE_FACTOR
from rapidmoe.moe.profile import Profile, first_refine

# These are fractions of the routed scores. Thresholds change fastest near zero, so the points are densest there.
SHARES = np.linspace(0, 1, 65) ** 2


def score_table(scores: NDArray[np.float32]) -> list[float]:
    """Returns one layer's row of `Profile.scores`, from a sample of its scores.

    For each fraction in `SHARES`, the row has the threshold that this fraction of the scores reach. The last is 0, so
    that every score passes, even one below all those of the sample.
    """
    return [*map(float, np.quantile(scores, 1 - SHARES[:-1])), 0.0]


def whole_expert_profile(top_k: int, layers: int) -> Profile:
    """Returns a profile whose thresholds have no effect, for experts that have no residuals."""
    return Profile(
        default_refine=top_k, refine_grid=[0, top_k], scores=[[1.0, 0.0]] * layers, layer_factors=[1.0] * layers
    )


def first_profile(scores: list[list[float]], top_k: int, equal_shares: bool) -> Profile:
    """Returns the profile of a bundle that has not been calibrated.

    All layers have the same threshold or, with `equal_shares`, pass as many scores at the default `refine`.

    `scores` has a `score_table` for each MoE layer.
    """
    grid = SHARES * top_k
    refine = first_refine(top_k)
    if equal_shares:
        factors = [max(float(np.interp(refine, grid, row)), 1e-30) for row in scores]
    else:
        factors = [1.0] * len(scores)
    return Profile(default_refine=refine, refine_grid=grid.tolist(), scores=scores, layer_factors=factors)


def full_refine(top_k: float, has_second_stage: Sequence[bool]) -> float:
    """Returns the `refine` at which everything is read. `has_second_stage` has an item for each MoE layer."""
    layers = len(has_second_stage)
    cost = FIRST_STAGE_COST * layers + SECOND_STAGE_COST * sum(has_second_stage)
    return top_k * cost / (FIRST_STAGE_COST * layers)


class Arbiter:
    """Gives each layer's thresholds for any `refine`. Call `thresholds`, which is `_thresholds` behind a cache.

    A *base threshold* is the one number that the profile's layer and phase factors multiply. It has nothing to do with
    an expert's base. A profile's tables say how many scores pass a threshold, from which the bytes of both stages
    follow. So one profile is true whichever of the MoE layers have their second stage loaded.
    """

    def __init__(self, profile: Profile, has_second_stage: Sequence[bool]) -> None:
        self.profile = profile
        self.full_refine = full_refine(profile.refine_grid[-1], has_second_stage)
        self._has_second_stage = has_second_stage
        layer_factors = np.array(profile.layer_factors)
        self._factors = np.outer([1, profile.decode_factor], layer_factors)  # [prefill or decode, layer]
        # Between these base thresholds, every layer's count is linear in the base threshold, and so is their mean.
        corners = np.array(profile.scores) / layer_factors[:, None]
        self._base_thresholds = np.unique([corners, corners / SECOND_STAGE_FACTOR])[::-1]
        self._mean_refined = self.refined_by_layer(np.outer(layer_factors, self._base_thresholds)).mean(0)
        self.thresholds = lru_cache(maxsize=64)(self._thresholds)

    def refined_by_layer(self, thresholds: ArrayLike) -> NDArray[np.float64]:
        """Returns the experts' worth that each layer is expected to read at its threshold, or row of thresholds.

        `thresholds` is [layers] or [layers, n], and the result has the same shape.
        """
        refined = []
        layers = zip(self.profile.scores, np.asarray(thresholds), self._has_second_stage, strict=True)
        for table, threshold, has_second_stage in layers:
            amount = self._passing(table, threshold)
            if has_second_stage:
                amount += self._passing(table, threshold * SECOND_STAGE_FACTOR) * SECOND_STAGE_COST / FIRST_STAGE_COST
            refined.append(amount)
        return np.array(refined)

    def _passing(self, table: list[float], thresholds: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns the experts' worth of one layer's scores that reach each threshold. All of them reach 0."""
        grid = self.profile.refine_grid
        interpolated = np.interp(thresholds, table[::-1], grid[::-1])  # np.interp needs ascending scores.
        return np.where(thresholds > 0, interpolated, grid[-1])

    def _thresholds(self, refine: float) -> NDArray[np.float32]:
        """Returns thresholds [prefill or decode, layer] at which prefill refines `refine` in the mean over layers."""
        if refine == 0:
            base_threshold = np.inf
        elif refine >= self.full_refine:
            base_threshold = 0.0
        else:
            base_threshold = np.interp(refine, self._mean_refined, self._base_thresholds)
        return np.asarray(base_threshold * self._factors, np.float32)
