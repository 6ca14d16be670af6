"""Drafts by prompt lookup (Saxena, 2023): it proposes what followed the last tokens where they occurred before."""

import sys
from collections.abc import Iterable

_SHORTEST_MATCH = 2
_LONGEST_SEARCH = 16
_CHARACTERS = sys.maxunicode + 1


class PromptLookup:
    """Follows the longest earlier match of a sequence's end, in its prompt or in its answer.

    The tokens are held as the characters of a string, whose `rfind` is fast enough that no index is needed.

    Attributes:
        matched: So many of the last tokens are known to agree with the match. It is 0 if there is none.
    """

    def __init__(self, prompt: Iterable[int]) -> None:
        self.matched = 0
        self._text = "".join([chr(token % _CHARACTERS) for token in prompt])
        self._match_end = 0

    def continuation(self, count: int) -> list[int]:
        """Returns up to `count` of the tokens that followed the match."""
        return list(map(ord, self._text[self._match_end : self._match_end + count])) if self.matched else []

    def append(self, token: int) -> None:
        self._text += chr(token % _CHARACTERS)
        if self.matched and self._text[self._match_end] == self._text[-1]:
            self._match_end += 1
            self.matched += 1
        else:
            self._search()

    def _search(self) -> None:
        """Finds the latest place where the last 2, 4, 8 or 16 tokens occurred, for the most of those that did."""
        self.matched = 0
        self._match_end = len(self._text) - 1
        length = _SHORTEST_MATCH
        while length <= _LONGEST_SEARCH:
            start = self._text.rfind(self._text[-length:], 0, self._match_end)
            if start < 0:
                return
            self.matched = length
            self._match_end = start + length
            length *= 2
