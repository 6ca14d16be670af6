"""Reads a source as the first release did. Stored bundles hold hashes of the results, so those may never change."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import normalizers

from rapidmoe.protocols.keys import read_json
from rapidmoe.protocols.text import read_text
from rapidmoe.tokenizer.backend import add_bos_to_prompts
from rapidmoe.tokenizer.checkpoint_tokenizer import GENERATION_CONFIG, TEMPLATE, TOKENIZER_CONFIG, read_backend
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.gguf_tokenizer import SPACE
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.gguf_model import GgufModel

# The sizes and times of these files name a local checkpoint's bundle in the cache.
STAMPED_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja"
    r"|(?!consolidated|\.)[^/]*\.safetensors(\.index\.json)?"
)

# Each key is a template's name for a special token, and each value is GGUF's.
_GGUF_TOKEN_NAMES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>")


def description(source: Checkpoint | GgufModel) -> str:
    """Returns the text that a source's fingerprint begins with: its settings, chat settings and vocabulary."""
    if isinstance(source, Checkpoint):
        config = _checkpoint_config(source)
        vocabulary = read_backend(source.path).get_vocab()
    else:
        config = _gguf_config(source)
        vocabulary = _gguf_vocabulary(source)
    # This spells out the repr that TokenizerConfig had in the first release, since the class has more fields.
    chat = (
        f"TokenizerConfig(chat_template={config.chat_template!r}, template_tokens={config.template_tokens!r}, "
        f"stop_tokens={config.stop_tokens!r})"
    )
    return f"({sorted(source.settings.items())!r}, {chat}){sorted(vocabulary.items())!r}"


def calibration_tokenizer(source: Checkpoint | GgufModel) -> Tokenizer:
    """Returns the tokenizer that cut the calibration text. A conversion can only resume on the same tokens."""
    if isinstance(source, Checkpoint):
        config = _checkpoint_config(source)
        backend = read_backend(source.path)
        add_bos = read_json(source.path / TOKENIZER_CONFIG, optional=True).get("add_bos_token")
        bos = config.template_tokens.get("bos_token")
        if add_bos and bos and backend.token_to_id(bos) is not None:
            add_bos_to_prompts(backend, bos)
        return Tokenizer(backend.to_str(), config)
    backend = source.tokenizer().backend
    if source.settings["tokenizer.ggml.model"] == "llama":
        adds_space = source.settings.get("tokenizer.ggml.add_space_prefix", True)
        prefix = [normalizers.Prepend(SPACE)] if adds_space else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        backend.pre_tokenizer = None
    return Tokenizer(backend.to_str(), _gguf_config(source))


def _checkpoint_config(source: Checkpoint) -> TokenizerConfig:
    """Returns the chat template, special tokens and end tokens that the first release read from a checkpoint."""
    settings = read_json(source.path / TOKENIZER_CONFIG, optional=True)
    stop_tokens = _checkpoint_stop_tokens(source)
    template = _checkpoint_template(source, settings)
    template_tokens = {}
    for name in _GGUF_TOKEN_NAMES:
        if token := settings.get(name):
            template_tokens[name] = token["content"] if isinstance(token, dict) else token
    return TokenizerConfig(chat_template=template, template_tokens=template_tokens, stop_tokens=stop_tokens)


def _checkpoint_stop_tokens(source: Checkpoint) -> list[Any]:
    """Returns the EOS ids in generation_config.json, or else those in config.json. They are not validated."""
    eos_ids: Any = read_json(source.path / GENERATION_CONFIG, optional=True).get("eos_token_id")
    if eos_ids is None:
        eos_ids = source.settings.get("eos_token_id")
    if eos_ids is None:
        return []
    return eos_ids if isinstance(eos_ids, list) else [eos_ids]


def _checkpoint_template(source: Checkpoint, tokenizer_settings: dict[str, Any]) -> Any:
    """Returns the text of chat_template.jinja, or else the default template in tokenizer_config.json, or None."""
    if (source.path / TEMPLATE).exists():
        return read_text(source.path / TEMPLATE)
    template = tokenizer_settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


def _gguf_config(source: GgufModel) -> TokenizerConfig:
    """Returns the chat template, special tokens and end tokens that the first release read from a GGUF."""
    tokens = source.settings["tokenizer.ggml.tokens"]
    vocabulary = _gguf_vocabulary(source)
    special_ids = {}
    for gguf_name in (*_GGUF_TOKEN_NAMES.values(), "eot", "eom"):
        key = f"tokenizer.ggml.{gguf_name}_token_id"
        if key in source.settings:
            special_ids[gguf_name] = source.settings[key]
    template_tokens = {
        name: tokens[special_ids[gguf_name]]
        for name, gguf_name in _GGUF_TOKEN_NAMES.items()
        if gguf_name in special_ids and special_ids[gguf_name] < len(tokens)
    }
    stop_tokens = [special_ids[gguf_name] for gguf_name in ("eos", "eot", "eom") if gguf_name in special_ids]
    stop_tokens += [vocabulary[token] for token in _END_TOKENS if token in vocabulary]
    return TokenizerConfig(
        chat_template=source.settings.get("tokenizer.chat_template"),
        template_tokens=template_tokens,
        stop_tokens=list(dict.fromkeys(stop_tokens)),
    )


def _gguf_vocabulary(source: GgufModel) -> dict[str, int]:
    """Returns each token's id, leaving out the unused tokens that pad the vocabulary."""
    tokens = source.settings["tokenizer.ggml.tokens"]
    token_types = source.settings.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    return {token: index for index, token in enumerate(tokens) if token_types[index] != TokenType.UNUSED}
