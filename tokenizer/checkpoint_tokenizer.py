"""Assembles a checkpoint's tokenizer from its small files, with the precedence that transformers gives them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import tokenizers
from msgspec import Meta, Struct

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, Only, read_json, read_keys
from rapidmoe.protocols.text import read_text
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.generation import checkpoint_sampling
from rapidmoe.tokenizer.tokenizer import Tokenizer, open_with

GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"

_TokenId = Annotated[int, Meta(ge=0, lt=1 << 32)]


class _Token(Struct, frozen=True):
    """A token that is matched whole, before the text around it is split."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # By default, only a token that is not special is.
    special: bool = False

    def native(self) -> tokenizers.AddedToken:
        flags = msgspec.structs.asdict(self)
        if self.normalized is None:
            flags["normalized"] = not self.special
        return tokenizers.AddedToken(**flags)


class _NamedTemplate(Struct, frozen=True):
    name: str
    template: str


_Spelling = str | _Token
_Templates = str | list[_NamedTemplate] | dict[str, str]

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SPECIAL_TOKEN_KEYS: KeyTable = {
    **dict.fromkeys(_STANDARD_NAMES, _Spelling),
    "additional_special_tokens": list[_Spelling],
    "extra_special_tokens": list[_Spelling] | dict[str, _Spelling],
    "model_specific_special_tokens": dict[str, _Spelling],
}
# The keys that are not listed concern batches, or restate what tokenizer.json spells out, as `legacy` does.
_TOKENIZER_KEYS: KeyTable = {
    "added_tokens_decoder": dict[_TokenId, _Token],
    "add_bos_token": bool | None,
    "add_prefix_space": bool | None,
    "chat_template": _Templates,
    "tokenizer_class": str,
    "add_eos_token": Only(False),
    "split_special_tokens": Only(False),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": Only(False),
    "fast_tokenizer_files": Only(),
}
_END_KEYS: KeyTable = {"eos_token_id": int | list[int]}
# Qwen's tokenizer class fills these in where its files are silent.
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")


def read_tokenizer(config_path: Path, model_settings: Mapping[str, Any]) -> Tokenizer:
    """Returns the tokenizer, templates, end tokens and sampling defaults that go with a config.json."""
    folder = config_path.parent
    stated = read_json(folder / TOKENIZER_CONFIG, optional=True)
    settings = read_keys(stated, _TOKENIZER_KEYS, folder / TOKENIZER_CONFIG)
    native = read_native(folder)
    _require_same_prefix_space(folder, native, settings.get("add_prefix_space"))

    named, unnamed = _special_tokens(folder, stated, settings)
    specials = [*named.values(), *unnamed]
    vocab_size = read_keys(model_settings, {"vocab_size": int}, config_path).get("vocab_size", 1 << 32)
    _add_numbered_tokens(folder, native, settings, specials, vocab_size)
    _add_special_tokens(native, specials, vocab_size)
    spellings = {name: token.content for name, token in named.items()}
    for name in ("bos_token", "eos_token"):
        if spellings.get(name) and native.token_to_id(spellings[name]) is None:
            raise RapidMoEError(f"The {name} of {folder}, {spellings[name]!r}, is not among the model's tokens.")
    _set_opening(native, settings.get("add_bos_token"), spellings.get("bos_token"))

    # transformers looks for generation settings in config.json only if they have no file of their own.
    generation_path = folder / GENERATION_CONFIG if (folder / GENERATION_CONFIG).exists() else config_path
    generation = read_json(generation_path)
    stops = _end_tokens(generation, generation_path) + _end_tokens(model_settings, config_path)
    if (eos := native.token_to_id(spellings.get("eos_token", ""))) is not None:
        stops.append(eos)
    templates = _templates(folder, settings)
    config = TokenizerConfig(
        chat_template=templates.get("default"),
        template_tokens=spellings,
        stop_tokens=list(dict.fromkeys(stops)),
        tool_template=templates.get("tool_use"),
        sampling=checkpoint_sampling(generation, generation_path),
    )
    return Tokenizer(native.to_str(), config)


def read_native(folder: Path) -> tokenizers.Tokenizer:
    """Returns what tokenizer.json alone defines."""
    definition = read_text(folder / TOKENIZER)
    try:
        native = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise RapidMoEError(f"{folder / TOKENIZER} is not a tokenizer: {error}") from None
    native.no_padding()
    native.no_truncation()
    return native


def _special_tokens(
    folder: Path, stated: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[dict[str, _Token], list[_Token]]:
    """Returns the special tokens that a template can name, and those that have no name."""
    files = {TOKENIZER_CONFIG: stated}
    if settings.get("tokenizer_class", "").startswith("Qwen2Tokenizer"):
        files[TOKENIZER_CONFIG] = _QWEN_TOKENS | dict(stated)
    if "added_tokens_decoder" not in settings:  # That key supersedes the older files.
        files[SPECIAL_TOKENS] = read_json(folder / SPECIAL_TOKENS, optional=True)

    named: dict[str, _Spelling] = {}
    unnamed: list[_Spelling] = []
    for file, values in files.items():
        own_names = [key for key, value in values.items() if _is_own_token(key, value)]
        table = {**dict.fromkeys(own_names, _Spelling), **_SPECIAL_TOKEN_KEYS}
        for key, value in read_keys(values, table, folder / file).items():
            if isinstance(value, list):
                unnamed += value
            else:
                named |= value if isinstance(value, dict) else {key: value}
    return {name: _as_special(token) for name, token in named.items()}, list(map(_as_special, unnamed))


def _is_own_token(key: str, value: object) -> bool:
    """Tells whether a key names a token of the model's own, such as `image_token`."""
    return key.endswith("_token") and not key.startswith("add_") and isinstance(value, str | dict)


def _as_special(token: _Spelling) -> _Token:
    return _Token(token, special=True) if isinstance(token, str) else msgspec.structs.replace(token, special=True)


def _add_numbered_tokens(
    folder: Path, native: tokenizers.Tokenizer, settings: Mapping[str, Any], specials: list[_Token], vocab_size: int
) -> None:
    """Adds the tokens that other files list by id, except those for which the model has no embedding."""
    present = native.get_added_tokens_decoder()
    if "added_tokens_decoder" in settings:
        where = f"added_tokens_decoder in {folder / TOKENIZER_CONFIG}"
        listed = settings["added_tokens_decoder"]
    else:
        where = str(folder / ADDED_TOKENS)
        ids = read_json(folder / ADDED_TOKENS, optional=True)
        special = {token.content for token in specials}
        listed = {
            index: _Token(content, special=content in special)
            for content, index in read_keys(ids, dict.fromkeys(ids, _TokenId), where).items()
            if index not in present
        }
    tokens = {index: listed[index].native() for index in sorted(listed) if index < vocab_size}
    for index, token in tokens.items():
        if index in present and present[index].special:  # transformers never takes this flag away.
            token.special = True
    native.add_tokens([token for index, token in tokens.items() if repr(token) != repr(present.get(index))])
    for index, token in tokens.items():
        if (found := native.token_to_id(token.content)) != index:
            raise RapidMoEError(f"{where} gives {token.content!r} the id {index}, but {TOKENIZER} implies {found}.")


def _add_special_tokens(native: tokenizers.Tokenizer, specials: list[_Token], vocab_size: int) -> None:
    """Makes each of them match whole, if the model has an embedding for it."""
    whole = {token.content for token in native.get_added_tokens_decoder().values()}
    for token in specials:
        if token.content in whole:
            continue
        if native.token_to_id(token.content) is not None or native.get_vocab_size() < vocab_size:
            native.add_tokens([token.native()])
            whole.add(token.content)


def _set_opening(native: tokenizers.Tokenizer, add_bos: bool | None, bos: str | None) -> None:
    """Applies `add_bos_token`, which is the only place where DeepSeek asks for its BOS."""
    if add_bos and bos:
        open_with(native, bos)
    elif add_bos is False and native.encode("").ids:
        native.post_processor = None


def _require_same_prefix_space(folder: Path, native: tokenizers.Tokenizer, stated: bool | None) -> None:
    """Refuses files that contradict each other, since transformers' tokenizer classes differ on which one wins."""
    if stated is None:
        return
    text = native.normalizer.normalize_str("a") if native.normalizer else "a"
    if native.pre_tokenizer:
        text = "".join(piece for piece, _ in native.pre_tokenizer.pre_tokenize_str(text))
    if stated != (len(text) > 1):
        raise RapidMoEError(
            f"add_prefix_space is {json.dumps(stated)} in {folder / TOKENIZER_CONFIG}, which contradicts {TOKENIZER}. "
            f"Remove the key to follow {TOKENIZER}."
        )


def _end_tokens(settings: Mapping[str, Any], where: Path) -> list[int]:
    ids = read_keys(settings, _END_KEYS, where).get("eos_token_id", [])
    return [index for index in (ids if isinstance(ids, list) else [ids]) if index >= 0]


def _templates(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name. Template files come first, then tokenizer_config.json, then the rest."""
    paths = {name: folder / NAMED_TEMPLATES / f"{name}.jinja" for name in ("default", "tool_use")}
    if not paths["default"].exists():
        paths["default"] = folder / TEMPLATE
    from_files = {name: read_text(path) for name, path in paths.items() if path.exists()}
    if "default" in from_files:
        return from_files
    if "chat_template" not in settings:
        path = folder / TEMPLATE_JSON
        settings = read_keys(read_json(path, optional=True), {"chat_template": _Templates}, path)
    stated: _Templates = settings.get("chat_template", {})
    if isinstance(stated, str):
        stated = {"default": stated}
    elif isinstance(stated, list):
        stated = {entry.name: entry.template for entry in stated}
    return stated | from_files
