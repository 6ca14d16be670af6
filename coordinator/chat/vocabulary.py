"""The tokenizer as llguidance sees it."""

from contextlib import suppress
from functools import cached_property

from llguidance import LLTokenizer

from rapidmoe.protocols.errors import RequestError
from rapidmoe.tokenizer.tokenizer import Tokenizer


class Vocabulary:
    """A model whose tokenizer llguidance cannot read is served without schemas and logprobs."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size
        with suppress(RequestError):
            _ = self.whole  # It is built now, while the workers load, and all sandboxes share it.

    @cached_property
    def guide(self) -> LLTokenizer:
        size = max(self.size, self.tokenizer.native.get_vocab_size())
        try:
            return LLTokenizer(self.tokenizer.definition, size, self.tokenizer.config.stop_tokens or None)
        except ValueError as error:
            raise RequestError("bad_request", f"this model's tokenizer allows no schema or logprobs: {error}") from None

    def piece(self, token: int) -> bytes:
        """llguidance marks special tokens with the byte 0xFF, and so gives nothing for that byte's own token."""
        piece: bytes = self.guide.decode_bytes([token])
        return b"\xff" if not piece and self.tokenizer.decode([token]) == "\ufffd" else piece

    @cached_property
    def whole(self) -> dict[str, int]:
        """The tokens that a grammar must name by number, since no text in it matches them."""
        added = self.tokenizer.native.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if self.guide.is_special_token(index)}
