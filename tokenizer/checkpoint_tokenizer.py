"""Assembles a checkpoint's tokenizer from its JSON and Jinja files, with the same precedence as transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from msgspec import Struct

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, Only, read_json, read_keys
from rapidmoe.protocols.text import read_text
from rapidmoe.tokenizer import patterns
from rapidmoe.tokenizer.added_tokens import add_listed_tokens
from rapidmoe.tokenizer.backend import add_bos_to_prompts, load_backend
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.generation import checkpoint_sampling
from rapidmoe.tokenizer.ranks import read_ranks_backend
from rapidmoe.tokenizer.tokenizer import Tokenizer

GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
RANKS = "tiktoken.model"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"  # This is a folder, with one `NAME.jinja` for each template.

_UNLIMITED_VOCAB_SIZE = 1 << 32  # It is above every token id, and applies if config.json has no `vocab_size`.


class _NamedTemplate(Struct, frozen=True):
    """Holds one chat template of a config that lists several."""

    name: str
    template: str


_Templates = str | list[_NamedTemplate] | dict[str, str]

# `added_tokens.py` reads the keys that list tokens. The other keys that are not listed concern batches, or restate
# what tokenizer.json spells out, as `legacy` does.
_TOKENIZER_KEYS: KeyTable = {
    "add_bos_token": bool | None,
    "add_prefix_space": bool | None,
    "chat_template": _Templates,
    "add_eos_token": Only(False),
    "split_special_tokens": Only(False),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": Only(False),
    "fast_tokenizer_files": Only(),
}


def read_tokenizer(config_path: Path, model_settings: Mapping[str, Any]) -> Tokenizer:
    """Returns the tokenizer, templates, end tokens and sampling defaults that go with a config.json.

    `model_settings` holds the contents of that config.json, and the other files lie beside it.
    """
    folder = config_path.parent
    tokenizer_config = read_json(folder / TOKENIZER_CONFIG, optional=True)
    keys = read_keys(tokenizer_config, _TOKENIZER_KEYS, folder / TOKENIZER_CONFIG)
    # A multimodal model keeps its language model's settings under `text_config`. They apply where the top has none.
    text_config = read_keys(model_settings, {"text_config": dict[str, Any]}, config_path).get("text_config", {})
    if text_config:
        model_settings = text_config | {key: value for key, value in model_settings.items() if value is not None}

    backend = read_backend(folder)
    patterns.correct_split_pattern(backend, model_settings.get("model_type"))
    _check_prefix_space(folder, backend, keys.get("add_prefix_space"))

    vocab_size = read_keys(model_settings, {"vocab_size": int}, config_path).get("vocab_size", _UNLIMITED_VOCAB_SIZE)
    template_tokens = add_listed_tokens(backend, folder / TOKENIZER_CONFIG, tokenizer_config, vocab_size)
    for name in ("bos_token", "eos_token"):
        token = template_tokens.get(name)
        if token and backend.token_to_id(token) is None:
            raise RapidMoEError(f"The {name} of {folder}, {token!r}, is not among the model's tokens.")
    _apply_add_bos_token(backend, keys.get("add_bos_token"), template_tokens.get("bos_token"))

    # transformers looks for generation settings in config.json only if they have no file of their own.
    if (folder / GENERATION_CONFIG).exists():
        generation_path = folder / GENERATION_CONFIG
        generation_settings: Mapping[str, Any] = read_json(generation_path)
    else:
        generation_path = config_path
        generation_settings = model_settings
    stop_tokens = _eos_token_ids(generation_settings, generation_path)
    stop_tokens += _eos_token_ids(model_settings, config_path)
    stop_tokens += _eos_token_ids(text_config, config_path)
    tokenizer_eos = backend.token_to_id(template_tokens.get("eos_token", ""))
    if tokenizer_eos is not None:
        stop_tokens.append(tokenizer_eos)

    templates = _read_templates(folder, keys.get("chat_template"))
    config = TokenizerConfig(
        chat_template=templates.get("default", patterns.default_chat_template(model_settings.get("model_type"))),
        template_tokens=template_tokens,
        stop_tokens=patterns.correct_stop_tokens(stop_tokens, backend),
        tool_template=templates.get("tool_use"),
        sampling=checkpoint_sampling(generation_settings, generation_path),
    )
    return Tokenizer(backend.to_str(), config)


def read_backend(folder: Path) -> tokenizers.Tokenizer:
    """Returns the tokenizer that tokenizer.json alone defines or, without that file, tiktoken's ranks."""
    if not (folder / TOKENIZER).exists() and (folder / RANKS).exists():
        return read_ranks_backend(folder / RANKS, folder / TOKENIZER_CONFIG)
    definition = read_text(folder / TOKENIZER)
    try:
        return load_backend(definition)
    except Exception as error:  # The library raises nothing narrower.
        raise RapidMoEError(f"{folder / TOKENIZER} is not a tokenizer: {error}") from None


def _apply_add_bos_token(backend: tokenizers.Tokenizer, add_bos_token: bool | None, bos_token: str | None) -> None:
    """Lets `add_bos_token` override tokenizer.json, since some checkpoints ask for their BOS only by that key.

    If the key is missing, so that `add_bos_token` is None, the backend is left as it is.
    """
    if add_bos_token and bos_token:
        add_bos_to_prompts(backend, bos_token)
    elif add_bos_token is False and backend.encode("").ids:
        backend.post_processor = None  # Even an empty text got tokens, so the post-processor was adding them.


def _check_prefix_space(folder: Path, backend: tokenizers.Tokenizer, add_prefix_space: bool | None) -> None:
    """Refuses an `add_prefix_space` that contradicts tokenizer.json. transformers' classes differ on which one wins."""
    if add_prefix_space is None:
        return
    # If one letter comes out longer from the steps before the model, they have put a space in front of it.
    probe = backend.normalizer.normalize_str("a") if backend.normalizer else "a"
    if backend.pre_tokenizer:
        probe = "".join(piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(probe))
    backend_adds_space = len(probe) > 1
    if add_prefix_space != backend_adds_space:
        raise RapidMoEError(
            f"add_prefix_space is {json.dumps(add_prefix_space)} in {folder / TOKENIZER_CONFIG}, which contradicts "
            f"{TOKENIZER}. Remove the key to follow {TOKENIZER}."
        )


def _eos_token_ids(settings: Mapping[str, Any], where: Path) -> list[int]:
    """Returns the ids in `eos_token_id`, which holds one or a list. A negative id means none."""
    value = read_keys(settings, {"eos_token_id": int | list[int]}, where).get("eos_token_id", [])
    token_ids = value if isinstance(value, list) else [value]
    return [token_id for token_id in token_ids if token_id >= 0]


def _read_templates(folder: Path, from_tokenizer_config: _Templates | None) -> dict[str, str]:
    """Returns the chat templates by name.

    Jinja files take precedence over tokenizer_config.json, and that over chat_template.json.
    """
    paths = {name: folder / NAMED_TEMPLATES / f"{name}.jinja" for name in ("default", "tool_use")}
    if not paths["default"].exists():
        paths["default"] = folder / TEMPLATE
    from_jinja_files = {name: read_text(path) for name, path in paths.items() if path.exists()}
    if "default" in from_jinja_files:
        return from_jinja_files

    from_json = from_tokenizer_config
    if from_json is None:
        path = folder / TEMPLATE_JSON
        keys = read_keys(read_json(path, optional=True), {"chat_template": _Templates}, path)
        from_json = keys.get("chat_template", {})
    return _templates_by_name(from_json) | from_jinja_files


def _templates_by_name(templates: _Templates) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {entry.name: entry.template for entry in templates}
    return templates
