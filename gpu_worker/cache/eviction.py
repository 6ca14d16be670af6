"""Which experts deserve a slot. A policy gives each a priority, and the lowest goes first."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rapidmoe.protocols.plan import Eviction

Scores = NDArray[np.float64]  # [layers, E]


class Policy(Protocol):
    priorities: Scores

    def observe(self, layers: slice, uses: Scores, scores: Scores, rows: int) -> None:
        """Each expert's share of a step's choices, and of their routing weights."""


class Static:
    def __init__(self, cached: NDArray[np.bool_]) -> None:
        self.priorities = cached.astype(np.float64)

    def observe(self, layers: slice, uses: Scores, scores: Scores, rows: int) -> None:
        pass


class LeastRecentlyUsed:
    def __init__(self, prior: Scores) -> None:
        self.priorities = prior.copy()
        self._clocks = np.ones((len(prior), 1))

    def observe(self, layers: slice, uses: Scores, scores: Scores, rows: int) -> None:
        self._clocks[layers] += 1
        self.priorities[layers] = np.where(uses > 0, self._clocks[layers], self.priorities[layers])


class FadingMean:
    """Of uses or of scores. Each row has this `share` of the mean, and leaves the rest to those before it."""

    def __init__(self, prior: Scores, share: float, of_scores: bool, without_newest: bool = False) -> None:
        self._mean, self._share, self._of_scores = prior.copy(), share, of_scores
        self.priorities = prior.copy() if without_newest else self._mean

    def observe(self, layers: slice, uses: Scores, scores: Scores, rows: int) -> None:
        self.priorities[layers] = mean = self._mean[layers]
        mean += (1 - (1 - self._share) ** rows) * ((scores if self._of_scores else uses) - mean)


def named_policy(name: Eviction, prior: Scores, cached: NDArray[np.bool_]) -> Policy:
    """`prior` is each expert's share of its layer's routing on the calibration text."""
    match name:
        case "static":
            return Static(cached)
        case "lru":
            return LeastRecentlyUsed(prior)
        case "score":
            return FadingMean(prior, 0.5, of_scores=True)
        case "recent":
            return FadingMean(prior, 0.03, of_scores=True, without_newest=True)
        case "frequency":
            return FadingMean(prior, 0.03, of_scores=False)
