"""Rebuilds a model's tokenizer from the vocabulary in its GGUF header."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import tokenizers
from gguf import TokenType
from msgspec import Meta
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, Only, read_keys
from rapidmoe.tokenizer import patterns
from rapidmoe.tokenizer.backend import add_bos_to_prompts, merges_from_priorities
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.generation import gguf_sampling
from rapidmoe.tokenizer.tokenizer import Tokenizer

SPACE = "\u2581"  # SentencePiece writes a space as this character.

_PREFIX = "tokenizer.ggml."
# These are GGUF's names for the two kinds of tokenizer, in `tokenizer.ggml.model`.
_BYTE_LEVEL_BPE = "gpt2"
_SENTENCEPIECE = "llama"

# A header gives a token a role by the key `ROLE_token_id`. This maps a template's variables to those roles.
_ROLE_BY_VARIABLE = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "sep_token": "seperator",  # The misspelling is GGUF's own.
    "pad_token": "padding",
    "cls_token": "cls",
    "mask_token": "mask",
}
_DEFAULT_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# As in llama.cpp, an answer ends at a token with one of these roles.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

# The keys that are not listed serve other kinds of tokenizer, or llama.cpp's endpoint for infilling.
_TOKENIZER_KEYS: KeyTable = {
    "model": str,
    "pre": str,
    "tokens": list[str],
    "token_type": list[int],
    "scores": list[float],
    "merges": list[str],
    "add_bos_token": bool,
    "add_space_prefix": bool,
    "metaspace.prepend_scheme": Literal["always", "first", "never"],
    "normalizer.nfc": bool,
    **{f"{role}_token_id": Annotated[int, Meta(ge=0)] for role in (*_ROLE_BY_VARIABLE.values(), *_END_ROLES)},
    "add_eos_token": Only(False),
    "suppress_tokens": Only(),
}
_BYTE_LEVEL_BPE_KEYS: KeyTable = {"add_space_prefix": Only(False), "metaspace.prepend_scheme": Only("never")}
_TEMPLATE_KEYS: KeyTable = {"chat_template": str, "chat_template.tool_use": str}

# Special tokens are left out of decoded text. Added tokens, which include them, are matched whole.
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED_TYPES = (*_SPECIAL_TYPES, TokenType.USER_DEFINED)


class _HeaderVocabulary:
    """Holds the tokens in a header's `tokenizer.ggml` keys, with their types and roles."""

    def __init__(self, keys: Mapping[str, Any], where: object) -> None:
        tokens: list[str] = keys["tokens"]
        for key in ("token_type", "scores"):
            entries = len(keys.get(key, ()))
            if 0 < entries < len(tokens):
                raise RapidMoEError(f"In {where}, {_PREFIX}{key} has {entries} entries for {len(tokens)} tokens.")
        self._types: list[int] = keys.get("token_type") or [TokenType.NORMAL] * len(tokens)
        self._id_by_role = _id_by_role(keys, where)
        # Unused tokens only pad the embedding. Left out, they decode to nothing.
        self.ids = {token: index for index, token in enumerate(tokens) if self._types[index] != TokenType.UNUSED}
        self.template_tokens = {
            variable: tokens[self._id_by_role[role]]
            for variable, role in _ROLE_BY_VARIABLE.items()
            if role in self._id_by_role
        }

    def type_of(self, token: str) -> int | None:
        """Returns a token's `TokenType`, or None if the vocabulary lacks the token."""
        return self._types[self.ids[token]] if token in self.ids else None

    def added_tokens(self) -> list[AddedToken]:
        """Returns the control, unknown and user-defined tokens, which are matched whole before a text is split."""
        return [
            AddedToken(token, normalized=False, special=self._types[token_id] in _SPECIAL_TYPES)
            for token, token_id in self.ids.items()
            if self._types[token_id] in _ADDED_TYPES
        ]

    def ids_before_added_tokens(self) -> dict[str, int]:
        """Returns `ids` without the added tokens at their end, which get the same ids again when they are added.

        A model that looks whole words up must not have those, or it would find them in a client's plain text.
        """
        ids = dict(self.ids)
        if max(ids.values(), default=-1) == len(ids) - 1:  # After a gap, the tokens would get other ids.
            while ids and self.type_of(next(reversed(ids))) in _ADDED_TYPES:
                ids.popitem()
        return ids

    def stop_tokens(self) -> list[int]:
        """Returns the ids of the tokens that end an answer by their role or their text."""
        stop_ids = [self._id_by_role[role] for role in _END_ROLES if role in self._id_by_role]
        stop_ids += [self.ids[token] for token in patterns.END_TOKENS if token in self.ids]
        stop_ids += [self.ids[token] for token in patterns.END_TOKENS_IF_ADDED if self.type_of(token) in _ADDED_TYPES]
        return stop_ids


def build_tokenizer(settings: Mapping[str, Any], where: object = "the GGUF header") -> Tokenizer:
    """Returns the tokenizer, templates, end tokens and sampling defaults in a header. Errors name it as `where`."""
    keys = read_keys(settings, _TOKENIZER_KEYS, where, _PREFIX, strict=True)
    vocabulary = _HeaderVocabulary(keys, where)
    if keys["model"] == _BYTE_LEVEL_BPE:
        read_keys(settings, _BYTE_LEVEL_BPE_KEYS, where, _PREFIX)  # This refuses a space prefix.
        backend = _byte_level_bpe_backend(vocabulary, keys, where)
    elif keys["model"] == _SENTENCEPIECE:
        backend = _sentencepiece_backend(vocabulary, keys)
    else:
        raise RapidMoEError(
            f"In {where}, {_PREFIX}model {keys['model']!r} is not supported. "
            f"Supported: {_BYTE_LEVEL_BPE}, {_SENTENCEPIECE}."
        )
    backend.add_tokens(vocabulary.added_tokens())

    if keys.get("add_bos_token", keys["model"] == _SENTENCEPIECE):
        if "bos_token" not in vocabulary.template_tokens:
            raise RapidMoEError(f"{where} sets {_PREFIX}add_bos_token, but lacks {_PREFIX}bos_token_id.")
        add_bos_to_prompts(backend, vocabulary.template_tokens["bos_token"])

    templates = read_keys(settings, _TEMPLATE_KEYS, where, "tokenizer.", strict=True)
    architecture = settings.get("general.architecture")
    config = TokenizerConfig(
        chat_template=templates.get("chat_template", patterns.default_chat_template(architecture)),
        template_tokens=vocabulary.template_tokens,
        stop_tokens=patterns.correct_stop_tokens(vocabulary.stop_tokens(), backend),
        tool_template=templates.get("chat_template.tool_use"),
        sampling=gguf_sampling(settings, where),
    )
    return Tokenizer(backend.to_str(), config)


def mark_spaces(backend: tokenizers.Tokenizer, leading_space: bool) -> None:
    """Makes a tokenizer write spaces as SentencePiece does. With `leading_space`, it also puts one before the text.

    A publisher encodes each turn apart, so text that follows a control token opens with a space too. Some templates
    write that space and some do not, so there it is added only if it is missing.
    """
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.pre_tokenizer = None
    if leading_space:
        # No plain space is left after the normalizer, so the first step always adds one at the start of the text.
        at_the_start = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
        where_missing = pre_tokenizers.Metaspace(SPACE, prepend_scheme="always", split=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([at_the_start, where_missing])


def _id_by_role(keys: Mapping[str, Any], where: object) -> dict[str, int]:
    """Returns the ids of BOS, EOS and the like. For any role but those two, an id past the vocabulary means none."""
    token_count = len(keys["tokens"])
    ids = dict(_DEFAULT_SENTENCEPIECE_IDS) if keys["model"] == _SENTENCEPIECE else {}
    ids |= {key.removesuffix("_token_id"): value for key, value in keys.items() if key.endswith("_token_id")}
    for role in ("bos", "eos"):
        if ids.get(role, 0) >= token_count:
            raise RapidMoEError(f"In {where}, {_PREFIX}{role}_token_id is not among the {token_count} tokens.")
    return {role: token_id for role, token_id in ids.items() if token_id < token_count}


def _byte_level_bpe_backend(
    vocabulary: _HeaderVocabulary, keys: Mapping[str, Any], where: object
) -> tokenizers.Tokenizer:
    """Builds a byte-level BPE from the header's merges, and the split pattern that its `pre` key names."""
    pre_tokenizer_name = keys.get("pre")
    if pre_tokenizer_name not in patterns.SPLIT_PATTERNS:
        raise RapidMoEError(
            f"In {where}, {_PREFIX}pre is {pre_tokenizer_name!r}, so how it cuts text is unknown. "
            f"Supported: {', '.join(patterns.SPLIT_PATTERNS)}."
        )
    whole_words_first = pre_tokenizer_name in patterns.WHOLE_WORDS_FIRST
    ids = vocabulary.ids_before_added_tokens() if whole_words_first else vocabulary.ids
    merges = []
    if pre_tokenizer_name in patterns.RANKED_BY_ID and not keys.get("merges"):
        merges = merges_from_priorities([token for token in ids if vocabulary.type_of(token) == TokenType.NORMAL])
    else:
        for merge in keys["merges"]:
            left, _, right = merge.partition(" ")
            merges.append((left, right))
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=whole_words_first))
    if keys.get("normalizer.nfc", pre_tokenizer_name in patterns.NFC_BY_DEFAULT):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = patterns.byte_level_pre_tokenizer(pre_tokenizer_name)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece_backend(vocabulary: _HeaderVocabulary, keys: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Builds a BPE with byte fallback that tokenizes as SentencePiece does with the header's scores."""
    scores = {
        token: keys["scores"][token_id]
        for token, token_id in vocabulary.ids.items()
        if vocabulary.type_of(token) == TokenType.NORMAL
    }
    unknown_token = vocabulary.template_tokens.get("unk_token")
    merges = merges_from_priorities(sorted(scores, key=lambda piece: -scores[piece]))
    model = models.BPE(vocabulary.ids, merges, unk_token=unknown_token, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)

    prepend_scheme = keys.get("metaspace.prepend_scheme")
    if prepend_scheme:  # llama.cpp's converter copied it from the publisher's tokenizer.json.
        leading_space = prepend_scheme != "never"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=prepend_scheme, split=False)
    else:
        leading_space = keys.get("add_space_prefix", True)
        mark_spaces(backend, leading_space)
    strip_leading_space = decoders.Strip(" ", left=1 if leading_space else 0)
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip_leading_space]
    )
    return backend
