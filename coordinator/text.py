"""Turns tokens into text as they come."""

from rapidmoe.weights.tokenizer import Tokenizer

_MAX_UNFINISHED_TOKENS = 16


class TextStream:
    """Holds back half a character, or what may be the start of a stop string, so that deltas join to the whole."""

    def __init__(self, tokenizer: Tokenizer, stops: list[str], context: list[int]) -> None:
        """`context` is the end of the prompt: some tokenizers decode a token differently at the start of a text."""
        self.text = ""
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._context = [] if tokenizer.decode(context).endswith("\ufffd") else context
        self._unfinished: list[int] = []
        self._held = ""

    def push(self, token: int) -> str:
        self._unfinished.append(token)
        fresh = self._decode()
        if fresh.endswith("\ufffd") and len(self._unfinished) < _MAX_UNFINISHED_TOKENS:
            return ""
        self._context, self._unfinished = self._unfinished if fresh else self._context, []
        return self._release(fresh, final=False)

    def flush(self) -> str:
        return "" if self.stopped else self._release(self._decode(), final=True)

    def _decode(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._context + self._unfinished)[len(decode(self._context)) :]

    def _release(self, fresh: str, final: bool) -> str:
        held = self._held + fresh
        if found := [place for stop in self._stops if (place := held.find(stop)) >= 0]:
            self.stopped, cut = True, min(found)
        else:
            starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
            cut = len(held) if final else next(starts, len(held))
        self._held = held[cut:]
        self.text += held[:cut]
        return held[:cut]
