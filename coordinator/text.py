"""Detokenizes an answer incrementally."""

from collections.abc import Container

from rapidmoe.tokenizer.tokenizer import Tokenizer

# Invalid UTF-8 never becomes a whole character, so its text is released after this many tokens.
_MAX_PENDING_TOKENS = 16
_REPLACEMENT_CHARACTER = "\ufffd"  # A text that is cut within a character decodes to one that ends in this.


class Detokenizer:
    """Turns tokens into text as they come. It holds back half a character, so that the pieces join to the whole.

    Some tokenizers decode a token differently at the start of a text, so new tokens are always decoded after some
    earlier ones. At first those are `context`, the end of the prompt. Special tokens are left out of the text, unless
    their spelling is in `keep`.
    """

    def __init__(self, tokenizer: Tokenizer, context: list[int], keep: Container[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._keep = keep
        self._context = [] if tokenizer.decode(context).endswith(_REPLACEMENT_CHARACTER) else context
        self._pending: list[int] = []

    @property
    def is_within_character(self) -> bool:
        """Tells whether the tokens so far end partway through a character's UTF-8 bytes."""
        return bool(self._pending)

    def push(self, token: int) -> str:
        """Returns the text that a token completes, which may be empty."""
        self._pending.append(token)
        text = self.pending_text()
        if text.endswith(_REPLACEMENT_CHARACTER) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        if text:
            self._context = self._pending
        self._pending = []
        return text

    def pending_text(self) -> str:
        """Returns the text of the tokens that are held back."""
        context_text = self._tokenizer.decode(self._context, self._keep)
        whole_text = self._tokenizer.decode(self._context + self._pending, self._keep)
        return whole_text[len(context_text) :]
