"""Defines the eviction policies. A policy gives each expert a priority, and the lowest is evicted first."""

from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from rapidmoe.protocols.plan import Eviction

PerExpert = NDArray[np.float64]  # It has the shape [layers, experts].


class Policy(Protocol):
    """Ranks the experts of all partly resident layers."""

    priorities: PerExpert

    def observe(self, layers: slice, *, uses: PerExpert, scores: PerExpert, rows: int) -> None:
        """Learns from a step of `rows` tokens in some layers.

        `uses` is each expert's fraction of its layer's choices, and `scores` its fraction of their routing weights.
        """


class Static:
    """Keeps the experts that the cache started with."""

    def __init__(self, cached: NDArray[np.bool_]) -> None:
        self.priorities = cached.astype(np.float64)

    def observe(self, layers: slice, *, uses: PerExpert, scores: PerExpert, rows: int) -> None:
        pass


class LeastRecentlyUsed:
    """Ranks each expert by the last step that used it. Those that none has used rank below, by the prior."""

    def __init__(self, prior: PerExpert) -> None:
        self.priorities = prior.copy()
        self._clocks = np.ones((len(prior), 1))

    def observe(self, layers: slice, *, uses: PerExpert, scores: PerExpert, rows: int) -> None:
        self._clocks[layers] += 1
        self.priorities[layers] = np.where(uses > 0, self._clocks[layers], self.priorities[layers])


class MovingAverage:
    """Ranks each expert by an exponential moving average of its uses or of its scores.

    Each token has the weight `token_weight` in the average, and leaves the rest to the tokens before it. With
    `lags_one_step`, the priorities leave out the newest step.
    """

    def __init__(
        self, prior: PerExpert, *, of: Literal["uses", "scores"], token_weight: float, lags_one_step: bool = False
    ) -> None:
        self._average = prior.copy()
        self._of = of
        self._token_weight = token_weight
        self._lags_one_step = lags_one_step
        self.priorities = prior.copy() if lags_one_step else self._average

    def observe(self, layers: slice, *, uses: PerExpert, scores: PerExpert, rows: int) -> None:
        if self._lags_one_step:
            self.priorities[layers] = self._average[layers]
        observed = scores if self._of == "scores" else uses
        # This is the weight that `rows` updates of one token each would have together.
        step_weight = 1 - (1 - self._token_weight) ** rows
        self._average[layers] += step_weight * (observed - self._average[layers])


def make_policy(name: Eviction, prior: PerExpert, cached: NDArray[np.bool_]) -> Policy:
    """Returns the policy of that name. `prior` is each expert's fraction of its layer's routing in calibration.

    `cached` marks the experts that the cache starts with. docs/internals/expert-cache.md compares the policies.
    """
    match name:
        case "static":
            return Static(cached)
        case "lru":
            return LeastRecentlyUsed(prior)
        case "score":
            return MovingAverage(prior, of="scores", token_weight=0.5)
        case "recent":
            return MovingAverage(prior, of="scores", token_weight=0.03, lags_one_step=True)
        case "frequency":
            return MovingAverage(prior, of="uses", token_weight=0.03)
