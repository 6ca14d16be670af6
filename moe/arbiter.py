"""Turns `refine`, the mean number of experts' worth to refine, into the thresholds that the devices compare with."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rapidmoe.moe.profile import Profile, first_refine

# These are fractions of the routed neurons. Thresholds change fastest near zero, so the points are densest there.
SHARES = np.linspace(0, 1, 65) ** 2


def score_table(scores: NDArray[np.float32]) -> list[float]:
    """Returns one layer's row of `Profile.scores`, from a sample of its scores.

    For each fraction in `SHARES`, the row has the threshold that this fraction of the scores reach. The last is 0, so
    that every score passes, even one below all those of the sample.
    """
    return [*map(float, np.quantile(scores, 1 - SHARES[:-1])), 0.0]


def first_profile(scores: list[list[float]], top_k: int, equal_shares: bool) -> Profile:
    """Returns the profile of a bundle that has not been calibrated.

    All layers have the same threshold or, with `equal_shares`, refine the same amount at the default `refine`.

    `scores` has a `score_table` for each MoE layer.
    """
    grid = SHARES * top_k
    refine = first_refine(top_k)
    if equal_shares:
        factors = [max(float(np.interp(refine, grid, row)), 1e-30) for row in scores]
    else:
        factors = [1.0] * len(scores)
    return Profile(default_refine=refine, refine_grid=grid.tolist(), scores=scores, layer_factors=factors)


def refined_by_layer(grid: Sequence[float], scores: ArrayLike, thresholds: ArrayLike) -> NDArray[np.float64]:
    """Returns the experts' worth that each layer's threshold, or row of thresholds, is expected to pass.

    `grid` and `scores` are a profile's `refine_grid` and `scores`. `thresholds` is [layers] or [layers, n], and the
    result has the same shape. A threshold of 0 passes everything.
    """
    refined = []
    for table, threshold in zip(np.asarray(scores), np.asarray(thresholds), strict=True):
        interpolated = np.interp(threshold, table[::-1], grid[::-1])  # np.interp needs ascending scores.
        refined.append(np.where(threshold > 0, interpolated, grid[-1]))
    return np.array(refined)


class Arbiter:
    """Gives each layer's thresholds for any `refine`. Call `thresholds`, which is `_thresholds` behind a cache.

    A *base threshold* is the one number that the profile's layer and phase factors multiply. It has nothing to do with
    an expert's base.
    """

    def __init__(self, profile: Profile) -> None:
        self._top_k = profile.refine_grid[-1]
        layer_factors = np.array(profile.layer_factors)
        self._factors = np.outer([1, profile.decode_factor], layer_factors)  # [prefill or decode, layer]
        # Between these base thresholds, every layer's count is linear in the base threshold, and so is their mean.
        self._base_thresholds = np.unique(np.array(profile.scores) / layer_factors[:, None])[::-1]
        thresholds = np.outer(layer_factors, self._base_thresholds)
        self._mean_refined = refined_by_layer(profile.refine_grid, profile.scores, thresholds).mean(0)
        self.thresholds = lru_cache(maxsize=64)(self._thresholds)

    def _thresholds(self, refine: float) -> NDArray[np.float32]:
        """Returns thresholds [prefill or decode, layer] at which prefill refines `refine` in the mean over layers."""
        if refine == 0:
            base_threshold = np.inf
        elif refine >= self._top_k:
            base_threshold = 0.0
        else:
            base_threshold = np.interp(refine, self._mean_refined, self._base_thresholds)
        return np.asarray(base_threshold * self._factors, np.float32)
