"""Turns tokens into text as they come."""

from collections.abc import Container

from rapidmoe.tokenizer.tokenizer import Tokenizer

_MAX_UNFINISHED_TOKENS = 16


class TextStream:
    """Holds back half a character, so that the pieces join to the whole."""

    def __init__(self, tokenizer: Tokenizer, context: list[int], keep: Container[str] = ()) -> None:
        """`context` is the end of the prompt: some tokenizers decode a token differently at the start of a text."""
        self.unfinished: list[int] = []
        self._tokenizer, self._keep = tokenizer, keep
        self._context = [] if tokenizer.decode(context).endswith("\ufffd") else context

    def push(self, token: int) -> str:
        self.unfinished.append(token)
        fresh = self.rest()
        if fresh.endswith("\ufffd") and len(self.unfinished) < _MAX_UNFINISHED_TOKENS:
            return ""
        self._context, self.unfinished = self.unfinished if fresh else self._context, []
        return fresh

    def rest(self) -> str:
        decode, keep = self._tokenizer.decode, self._keep
        return decode(self._context + self.unfinished, keep)[len(decode(self._context, keep)) :]
