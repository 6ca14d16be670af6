"""Counts a sequence's tokens for the sampler's penalties, so that a step's cost does not grow with its length."""

from array import array

from rapidmoe.protocols.steps import TokenCounts


class History:
    def __init__(self, prompt: list[int]) -> None:
        self._places = {token: place for place, token in enumerate(dict.fromkeys(prompt))}
        self._tokens = array("i", self._places)
        self._answer_counts = array("i", [0]) * len(self._tokens)

    def add(self, token: int) -> None:
        """Counts a token of the answer."""
        if token not in self._places:
            self._places[token] = len(self._tokens)
            self._tokens.append(token)
            self._answer_counts.append(0)
        self._answer_counts[self._places[token]] += 1

    def seen(self) -> TokenCounts:
        return TokenCounts(self._tokens.tobytes(), self._answer_counts.tobytes())
