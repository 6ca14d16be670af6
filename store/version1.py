"""What the first release read from a source. Stored bundles hold hashes of it, so none of this may change."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import normalizers

from rapidmoe.protocols.keys import read_json
from rapidmoe.protocols.text import read_text
from rapidmoe.tokenizer.checkpoint_tokenizer import GENERATION_CONFIG, TEMPLATE, TOKENIZER_CONFIG, read_native
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.gguf_tokenizer import SPACE
from rapidmoe.tokenizer.tokenizer import Tokenizer, open_with
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.gguf_model import GgufModel

# The sizes and times of these files name a local checkpoint's bundle in the cache.
STAMPED_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja"
    r"|(?!consolidated|\.)[^/]*\.safetensors(\.index\.json)?"
)

_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ENDS = ("<|im_end|>", "<|endoftext|>", "<|end_of_text|>")


def description(source: Checkpoint | GgufModel) -> str:
    """Returns the text that a source's fingerprint begins with: its settings, chat settings and vocabulary."""
    if isinstance(source, Checkpoint):
        config = _checkpoint_config(source)
        vocabulary = read_native(source.path).get_vocab()
    else:
        config = _gguf_config(source)
        vocabulary = _gguf_vocabulary(source)
    chat = (
        f"TokenizerConfig(chat_template={config.chat_template!r}, template_tokens={config.template_tokens!r}, "
        f"stop_tokens={config.stop_tokens!r})"
    )
    return f"({sorted(source.settings.items())!r}, {chat}){sorted(vocabulary.items())!r}"


def calibration_tokenizer(source: Checkpoint | GgufModel) -> Tokenizer:
    """Returns the tokenizer that cut the calibration text. A conversion can only resume on the same tokens."""
    if isinstance(source, Checkpoint):
        config = _checkpoint_config(source)
        native = read_native(source.path)
        add_bos = read_json(source.path / TOKENIZER_CONFIG, optional=True).get("add_bos_token")
        bos = config.template_tokens.get("bos_token")
        if add_bos and bos and native.token_to_id(bos) is not None:
            open_with(native, bos)
        return Tokenizer(native.to_str(), config)
    native = source.tokenizer().native
    if source.settings["tokenizer.ggml.model"] == "llama":
        opening = [normalizers.Prepend(SPACE)] if source.settings.get("tokenizer.ggml.add_space_prefix", True) else []
        native.normalizer = normalizers.Sequence([*opening, normalizers.Replace(" ", SPACE)])
        native.pre_tokenizer = None
    return Tokenizer(native.to_str(), _gguf_config(source))


def _checkpoint_config(source: Checkpoint) -> TokenizerConfig:
    settings = read_json(source.path / TOKENIZER_CONFIG, optional=True)
    ends: Any = read_json(source.path / GENERATION_CONFIG, optional=True).get("eos_token_id")
    if ends is None:
        ends = source.settings.get("eos_token_id")
    if ends is None:
        ends = []
    template = settings.get("chat_template")
    if (source.path / TEMPLATE).exists():
        template = read_text(source.path / TEMPLATE)
    elif isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    elif isinstance(template, dict):
        template = template.get("default")
    named = {
        name: token["content"] if isinstance(token, dict) else token for name in _NAMED if (token := settings.get(name))
    }
    return TokenizerConfig(template, named, ends if isinstance(ends, list) else [ends])


def _gguf_config(source: GgufModel) -> TokenizerConfig:
    tokens = source.settings["tokenizer.ggml.tokens"]
    vocabulary = _gguf_vocabulary(source)
    keys = {word: f"tokenizer.ggml.{word}_token_id" for word in (*_NAMED.values(), "eot", "eom")}
    ids = {word: source.settings[key] for word, key in keys.items() if key in source.settings}
    named = {name: tokens[ids[word]] for name, word in _NAMED.items() if ids.get(word, len(tokens)) < len(tokens)}
    stops = [ids[word] for word in ("eos", "eot", "eom") if word in ids]
    stops += [vocabulary[token] for token in _ENDS if token in vocabulary]
    return TokenizerConfig(source.settings.get("tokenizer.chat_template"), named, list(dict.fromkeys(stops)))


def _gguf_vocabulary(source: GgufModel) -> dict[str, int]:
    tokens = source.settings["tokenizer.ggml.tokens"]
    kinds = source.settings.get("tokenizer.ggml.token_type") or [TokenType.NORMAL] * len(tokens)
    return {token: index for index, token in enumerate(tokens) if kinds[index] != TokenType.UNUSED}
