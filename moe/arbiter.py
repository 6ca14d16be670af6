"""Between the quality dial and the thresholds that the devices compare with."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rapidmoe.moe.profile import Profile, first_refine

# Shares of the routed neurons. Thresholds change fastest near zero, so the points are densest there.
SHARES = np.linspace(0, 1, 65) ** 2


def score_table(scores: NDArray[np.float32]) -> list[float]:
    """One layer's row of `Profile.scores`, from a sample."""
    return [*map(float, np.quantile(scores, 1 - SHARES[:-1])), 0.0]


def first_profile(scores: list[list[float]], top_k: int, equal_shares: bool) -> Profile:
    """Before calibration: one threshold for all layers or, with `equal_shares`, the same amount refined in each."""
    grid, refine = SHARES * top_k, first_refine(top_k)
    factors = [max(float(np.interp(refine, grid, row)), 1e-30) if equal_shares else 1.0 for row in scores]
    return Profile(refine, grid.tolist(), scores, factors)


def refined_by_layer(grid: Sequence[float], scores: ArrayLike, thresholds: ArrayLike) -> NDArray[np.float64]:
    """The experts' worth that each layer's threshold, or row of thresholds, is expected to pass."""
    layers = zip(np.asarray(scores), np.asarray(thresholds), strict=True)
    return np.array([np.where(limit > 0, np.interp(limit, row[::-1], grid[::-1]), grid[-1]) for row, limit in layers])


class Arbiter:
    def __init__(self, profile: Profile) -> None:
        self._top_k = profile.refine_grid[-1]
        self._factors = np.outer([1, profile.decode_factor], profile.layer_factors)
        # Between these bases, every layer's count is linear in the base, and so is their mean.
        self._bases = np.unique(np.array(profile.scores) / self._factors[0, :, None])[::-1]
        thresholds = np.outer(profile.layer_factors, self._bases)
        self._refined = refined_by_layer(profile.refine_grid, profile.scores, thresholds).mean(0)
        self.thresholds = lru_cache(maxsize=64)(self._thresholds)

    def _thresholds(self, refine: float) -> NDArray[np.float32]:
        """[prefill or decode, layer]: at these, prefill refines `refine` experts' worth in the mean over layers."""
        base = np.inf if refine == 0 else 0 if refine >= self._top_k else np.interp(refine, self._refined, self._bases)
        return np.asarray(base * self._factors, np.float32)
