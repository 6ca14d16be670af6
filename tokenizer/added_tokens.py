"""Adds the special and added tokens that a checkpoint lists outside tokenizer.json, as transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import tokenizers
from msgspec import Meta, Struct

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, read_json, read_keys
from rapidmoe.tokenizer import patterns

_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_ADDED_TOKENS_FILE = "added_tokens.json"

_TokenId = Annotated[int, Meta(ge=0, lt=1 << 32)]


class _TokenEntry(Struct, frozen=True):
    """Describes a token that is matched whole, before the text around it is split."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # By default, a token is normalized unless it is special.
    special: bool = False

    def to_added_token(self) -> tokenizers.AddedToken:
        return tokenizers.AddedToken(
            self.content,
            single_word=self.single_word,
            lstrip=self.lstrip,
            rstrip=self.rstrip,
            normalized=not self.special if self.normalized is None else self.normalized,
            special=self.special,
        )


# A file gives a token either as its text alone or as a whole entry.
_TokenValue = str | _TokenEntry

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SPECIAL_TOKEN_KEYS: KeyTable = {
    **dict.fromkeys(_STANDARD_NAMES, _TokenValue),
    "additional_special_tokens": list[_TokenValue],
    "extra_special_tokens": list[_TokenValue] | dict[str, _TokenValue],
    "model_specific_special_tokens": dict[str, _TokenValue],
}
_CONFIG_KEYS: KeyTable = {"added_tokens_decoder": dict[_TokenId, _TokenEntry], "tokenizer_class": str}


class _SpecialTokens(NamedTuple):
    """Holds the special tokens that a tokenizer's config lists."""

    named: dict[str, _TokenEntry]  # A template can refer to these, as `bos_token` and the like.
    unnamed: list[_TokenEntry]


def add_listed_tokens(
    backend: tokenizers.Tokenizer, config_path: Path, tokenizer_config: Mapping[str, Any], vocab_size: int
) -> dict[str, str]:
    """Adds the tokens that tokenizer_config.json, special_tokens_map.json and added_tokens.json list.

    Returns the text of the named ones, such as `eos_token`. `tokenizer_config` holds the contents of `config_path`,
    and the other two files lie beside that. A token for which the model has no embedding, because its id is
    `vocab_size` or more, stays plain text.
    """
    keys = read_keys(tokenizer_config, _CONFIG_KEYS, config_path)
    class_defaults = patterns.default_special_tokens(keys.get("tokenizer_class", ""))
    files = {config_path: {**class_defaults, **tokenizer_config}}
    if "added_tokens_decoder" not in keys:  # That key supersedes the two older files.
        special_tokens_path = config_path.with_name(_SPECIAL_TOKENS_FILE)
        files[special_tokens_path] = read_json(special_tokens_path, optional=True)
    named, unnamed = _read_special_tokens(files)
    special_tokens = [*named.values(), *unnamed]

    if "added_tokens_decoder" in keys:
        entries = keys["added_tokens_decoder"]
        where = f"added_tokens_decoder in {config_path}"
    else:
        added_tokens_path = config_path.with_name(_ADDED_TOKENS_FILE)
        entries = _read_added_tokens_file(added_tokens_path, backend, special_tokens)
        where = str(added_tokens_path)
    _add_tokens_by_id(backend, entries, vocab_size, where)
    _add_special_tokens(backend, special_tokens, vocab_size)
    return {name: token.content for name, token in named.items()}


def _read_special_tokens(files: Mapping[Path, Mapping[str, Any]]) -> _SpecialTokens:
    """Collects the special tokens from the contents of some files. A later file overrides an earlier one."""
    named: dict[str, _TokenValue] = {}
    unnamed: list[_TokenValue] = []
    for path, contents in files.items():
        custom_names = [key for key, value in contents.items() if _names_a_token(key, value)]
        table = {**dict.fromkeys(custom_names, _TokenValue), **_SPECIAL_TOKEN_KEYS}
        for key, value in read_keys(contents, table, path).items():
            if isinstance(value, list):
                unnamed += value
            elif isinstance(value, dict):
                named |= value
            else:
                named[key] = value
    return _SpecialTokens(
        named={name: _as_special(token) for name, token in named.items()},
        unnamed=[_as_special(token) for token in unnamed],
    )


def _names_a_token(key: str, value: object) -> bool:
    """Tells whether a key names a token, as `image_token` does and the flag `add_bos_token` does not."""
    return key.endswith("_token") and not key.startswith("add_") and isinstance(value, str | dict)


def _as_special(token: _TokenValue) -> _TokenEntry:
    if isinstance(token, str):
        return _TokenEntry(content=token, special=True)
    return msgspec.structs.replace(token, special=True)


def _read_added_tokens_file(
    path: Path, backend: tokenizers.Tokenizer, special_tokens: list[_TokenEntry]
) -> dict[int, _TokenEntry]:
    """Returns, by id, the tokens in added_tokens.json that the backend has not added yet."""
    contents = read_json(path, optional=True)
    id_by_text = read_keys(contents, dict.fromkeys(contents, _TokenId), path)
    existing = backend.get_added_tokens_decoder()
    special_texts = {token.content for token in special_tokens}
    return {
        token_id: _TokenEntry(content=text, special=text in special_texts)
        for text, token_id in id_by_text.items()
        if token_id not in existing
    }


def _add_tokens_by_id(
    backend: tokenizers.Tokenizer, entries: Mapping[int, _TokenEntry], vocab_size: int, where: str
) -> None:
    """Adds or updates the tokens whose ids a file states, leaving out those from `vocab_size` up.

    The backend assigns ids itself, so this raises afterwards if one differs from the file's. `where` names that file.
    """
    existing = backend.get_added_tokens_decoder()
    tokens = {token_id: entries[token_id].to_added_token() for token_id in sorted(entries) if token_id < vocab_size}
    for token_id, token in tokens.items():
        if token_id in existing and existing[token_id].special:  # transformers never takes this flag away.
            token.special = True
    # A token's `repr` shows its text and all its flags.
    new_or_changed = [token for token_id, token in tokens.items() if repr(token) != repr(existing.get(token_id))]
    backend.add_tokens(new_or_changed)
    for token_id, token in tokens.items():
        assigned_id = backend.token_to_id(token.content)
        if assigned_id != token_id:
            raise RapidMoEError(
                f"{where} gives {token.content!r} the id {token_id}, but tokenizer.json implies {assigned_id}."
            )


def _add_special_tokens(backend: tokenizers.Tokenizer, special_tokens: list[_TokenEntry], vocab_size: int) -> None:
    """Makes each special token match whole, if the model has an embedding for it."""
    added_texts = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in special_tokens:
        if token.content in added_texts:
            continue
        has_id = backend.token_to_id(token.content) is not None
        if has_id or backend.get_vocab_size() < vocab_size:
            backend.add_tokens([token.to_added_token()])
            added_texts.add(token.content)
