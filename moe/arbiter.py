"""Between the quality dial and the thresholds that the devices compare with."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rapidmoe.weights.profile import Profile

# Shares of the routed neurons. Thresholds change fastest near zero, so the points are densest there.
_SHARES = np.linspace(0, 1, 65) ** 2


def fit_thresholds(scores: NDArray[np.float32]) -> list[float]:
    """One layer's row of a profile, from a sample of routing weight x |rough activation|."""
    return [*map(float, np.quantile(scores, 1 - _SHARES[:-1])), 0.0]


def uniform_profile(thresholds: list[list[float]], top_k: int) -> Profile:
    """Every layer and both phases refine the same amount."""
    return Profile(top_k / 4, (_SHARES * top_k).tolist(), prefill=thresholds, decode=thresholds)


class Arbiter:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.thresholds = lru_cache(maxsize=64)(self._interpolate)

    def _interpolate(self, refine: float) -> NDArray[np.float32]:
        """[prefill or decode, layer]: the thresholds at which `refine` experts' worth of neurons pass, on average."""
        grid, phases = self._profile.refine_grid, (self._profile.prefill, self._profile.decode)
        return np.array([[np.interp(refine, grid, row) if refine else np.inf for row in p] for p in phases], np.float32)
