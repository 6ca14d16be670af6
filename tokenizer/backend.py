"""Wraps a few calls into Hugging Face's `tokenizers` library, whose `Tokenizer` is called the backend here."""

from collections.abc import Sequence

import tokenizers
from tokenizers.processors import TemplateProcessing


def load_backend(definition: str) -> tokenizers.Tokenizer:
    """Loads the text of a tokenizer.json, without the truncation and padding that it may ask for."""
    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    return backend


def merges_from_priorities(pieces: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the BPE merges, in order of priority, for a vocabulary whose `pieces` are listed best first.

    SentencePiece and tiktoken join whichever neighbours make the best piece, so every way to make a piece is a merge.
    """
    known = set(pieces)
    merges = []
    for piece in pieces:
        for cut in range(len(piece) - 1, 0, -1):
            if piece[:cut] in known and piece[cut:] in known:
                merges.append((piece[:cut], piece[cut:]))
    return merges


def add_bos_to_prompts(backend: tokenizers.Tokenizer, bos_token: str) -> None:
    """Makes the backend put BOS before every text that is encoded with `add_special_tokens`."""
    bos = {"id": "bos", "ids": [backend.token_to_id(bos_token)], "tokens": [bos_token]}
    backend.post_processor = TemplateProcessing(single=["bos", "$A"], special_tokens=[bos])


def encode_text(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    """Returns a text's token ids. `add_special_tokens` adds BOS, if the model takes one."""
    # Unlike `encode`, this method spares the time and memory of each token's offsets.
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    token_ids: list[int] = encoding.ids
    return token_ids
