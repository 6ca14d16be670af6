"""Builds a tokenizer from tiktoken's ranks, which some checkpoints have in place of a tokenizer.json."""

import base64
from pathlib import Path

import tokenizers
from msgspec import Struct
from tokenizers import AddedToken, decoders, models

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, read_json, read_keys
from rapidmoe.protocols.text import read_text
from rapidmoe.tokenizer import patterns
from rapidmoe.tokenizer.backend import merges_from_priorities

_RESERVED_TOKENS = 256  # The publisher's code keeps so many ids after the ranks for added tokens.

# A byte-level BPE writes each byte as a visible character: itself if it is one, or else the next unused from U+0100.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_VISIBLE_BY_BYTE = {byte: 0x100 + index for index, byte in enumerate(_INVISIBLE_BYTES)}


class _NamedToken(Struct, frozen=True):
    """Holds the text of an entry in `added_tokens_decoder`."""

    content: str


_CONFIG_KEYS: KeyTable = {"tokenizer_class": str, "added_tokens_decoder": dict[int, _NamedToken]}


def read_ranks_backend(ranks_path: Path, config_path: Path) -> tokenizers.Tokenizer:
    """Returns the tokenizer that a file of ranks and the tokenizer_config.json at `config_path` define."""
    keys = read_keys(read_json(config_path), _CONFIG_KEYS, config_path)
    tokenizer_class = keys.get("tokenizer_class")
    if tokenizer_class not in patterns.PATTERN_BY_TIKTOKEN_CLASS:
        raise RapidMoEError(
            f"In {config_path}, tokenizer_class is {tokenizer_class!r}, so how {ranks_path.name} cuts text is unknown. "
            f"Supported: {', '.join(patterns.PATTERN_BY_TIKTOKEN_CLASS)}."
        )
    pieces = _read_pieces(ranks_path)
    ids = {piece: rank for rank, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges_from_priorities(pieces), ignore_merges=True))
    backend.pre_tokenizer = patterns.byte_level_pre_tokenizer(patterns.PATTERN_BY_TIKTOKEN_CLASS[tokenizer_class])
    backend.decoder = decoders.ByteLevel()

    # The backend numbers added tokens itself, so the ids that the config skips need tokens too.
    named = keys.get("added_tokens_decoder", {})
    added_tokens = []
    for token_id in range(len(pieces), len(pieces) + _RESERVED_TOKENS):
        if token_id in named:
            added_tokens.append(AddedToken(named[token_id].content, normalized=False))
        else:
            added_tokens.append(AddedToken(f"<|reserved_token_{token_id}|>", normalized=False, special=True))
    backend.add_tokens(added_tokens)
    return backend


def _read_pieces(path: Path) -> list[str]:
    """Returns the tokens in the order of their ranks. Each line of the file has a token in base64, and its rank."""
    rank_by_piece = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if not line:
            continue
        try:
            encoded, rank = line.split()
            piece = base64.b64decode(encoded, validate=True).decode("latin-1").translate(_VISIBLE_BY_BYTE)
            rank_by_piece[piece] = int(rank)
        except ValueError:
            raise RapidMoEError(f"Line {number} of {path} is not a token in base64 and its rank.") from None
    if sorted(rank_by_piece.values()) != list(range(len(rank_by_piece))):
        raise RapidMoEError(f"The ranks in {path} do not count up from 0 without gaps or repeats.")
    if sum(len(piece) == 1 for piece in rank_by_piece) < 256:
        raise RapidMoEError(f"{path} lacks a token for some of the 256 bytes.")
    return sorted(rank_by_piece, key=lambda piece: rank_by_piece[piece])
