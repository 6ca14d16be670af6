"""Learns how a decode step's time grows with its rows, which is what a draft costs."""

import math

# Until steps have been timed, it assumes this exponent, which counts as much as one pair of steps that double the rows.
_PRIOR_EXPONENT = 0.6
_PRIOR_WEIGHT = math.log(2) ** 2
_MIN_EXPONENT = 0.1
# Every step shrinks the weight of what came before by this factor. So a server that has stopped drafting tries again.
_MEMORY = 0.995


class StepCost:
    """Fits the time of a decode step as rows ** `exponent`.

    It compares each step only with the one before, so the context's length and the machine's load cancel.
    """

    def __init__(self) -> None:
        self._products = 0.0
        self._squares = 0.0
        self._last_rows = 0
        self._last_s = 0.0
        self._sizes_seen: set[int] = set()

    @property
    def exponent(self) -> float:
        fitted = (self._products + _PRIOR_WEIGHT * _PRIOR_EXPONENT) / (self._squares + _PRIOR_WEIGHT)
        return max(fitted, _MIN_EXPONENT)

    def observe(self, rows: int, seconds: float) -> None:
        """Takes the time of the next decode step. The first of each size is left out, as it may record a graph."""
        if rows not in self._sizes_seen:
            self._sizes_seen.add(rows)
            return
        self._products *= _MEMORY
        self._squares *= _MEMORY
        if self._last_rows and rows != self._last_rows:
            growth = math.log(rows / self._last_rows)
            # The bounds keep one step that was held up from counting for much.
            exponent = min(max(math.log(seconds / self._last_s) / growth, -0.5), 1.5)
            self._products += exponent * growth**2
            self._squares += growth**2
        self._last_rows = rows
        self._last_s = seconds
