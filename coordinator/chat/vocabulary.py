"""Gives llguidance its view of the tokenizer, in which each token is a string of bytes."""

from contextlib import suppress
from functools import cached_property

from llguidance import LLTokenizer

from rapidmoe.protocols.errors import RequestError
from rapidmoe.tokenizer.tokenizer import Tokenizer


class Vocabulary:
    """Pairs a tokenizer with llguidance's copy of it, which grammars and logprobs need.

    If llguidance cannot read the tokenizer, the model is still served, and only those requests are refused.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """`size` is the number of the model's logits, which may differ from the number of the tokenizer's tokens."""
        self.tokenizer = tokenizer
        self.size = size
        # This builds both cached properties while the workers load, so that all sandboxes share their memory.
        with suppress(RequestError):
            _ = self.special_token_ids

    @cached_property
    def llguidance_tokenizer(self) -> LLTokenizer:
        """Returns llguidance's tokenizer, or raises a `RequestError` if there can be none."""
        size = max(self.size, self.tokenizer.backend.get_vocab_size())
        try:
            return LLTokenizer(self.tokenizer.definition, size, self.tokenizer.config.stop_tokens or None)
        except ValueError as error:
            raise RequestError("bad_request", f"this model's tokenizer allows no schema or logprobs: {error}") from None

    @cached_property
    def special_token_ids(self) -> dict[str, int]:
        """Returns, by their text, the tokens that a grammar must name by id, since no text in it matches them."""
        added_tokens = self.tokenizer.backend.get_added_tokens_decoder()
        return {
            token.content: token_id
            for token_id, token in added_tokens.items()
            if self.llguidance_tokenizer.is_special_token(token_id)
        }

    def piece(self, token: int) -> bytes:
        """Returns a token's text in UTF-8, which may be part of a character."""
        piece: bytes = self.llguidance_tokenizer.decode_bytes([token])
        # llguidance marks special tokens with the byte 0xFF, and so returns nothing for that byte's own token.
        if not piece and self.tokenizer.decode([token]) == "\ufffd":
            return b"\xff"
        return piece
