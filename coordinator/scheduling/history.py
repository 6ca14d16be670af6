"""Counts a sequence's tokens for the sampler's penalties, so that a step's cost does not grow with its length."""

from array import array

from rapidmoe.protocols.steps import TokenCounts


class History:
    """Holds the distinct tokens of a prompt and its answer, and how often the answer has each."""

    def __init__(self, prompt: list[int]) -> None:
        self._index_of = {token: index for index, token in enumerate(dict.fromkeys(prompt))}
        self._tokens = array("i", self._index_of)
        self._answer_counts = array("i", [0]) * len(self._tokens)

    def add(self, token: int) -> None:
        """Counts a token of the answer."""
        if token not in self._index_of:
            self._index_of[token] = len(self._tokens)
            self._tokens.append(token)
            self._answer_counts.append(0)
        self._answer_counts[self._index_of[token]] += 1

    def token_counts(self) -> TokenCounts:
        return TokenCounts(tokens=self._tokens.tobytes(), answer_counts=self._answer_counts.tobytes())
