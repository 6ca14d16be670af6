"""A Hugging Face checkpoint folder: its config, tokenizer and safetensors."""

import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import tokenizers
from safetensors import SafetensorError, safe_open

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.tensors import FP8, FP8_BLOCK, StoredTensor
from rapidmoe.weights.tokenizer import Tokenizer, open_with
from rapidmoe.weights.tokenizer_config import TokenizerConfig

CONFIG = "config.json"
# All that is ever read. Mistral's `consolidated` files repeat the weights under other names.
CHECKPOINT_FILE = re.compile(
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja"
    r"|(?!consolidated|\.)[^/]*\.safetensors(\.index\.json)?"
)

_FLOAT_TYPES = ("F32", "BF16", "F16")
_SCALES = "_scale_inv"  # in spite of the name, they multiply


class Checkpoint:
    """Opening reads only config.json."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.settings = self._json(CONFIG)
        quantization = self.settings.get("quantization_config")
        if quantization and not (
            isinstance(quantization, dict)
            and quantization.get("quant_method") == "fp8"
            and quantization.get("weight_block_size") == [FP8_BLOCK, FP8_BLOCK]
        ):
            raise RapidMoEError(
                f"{folder} is quantized as {str(quantization)[:200]}, which is not supported. Supported: "
                f"{', '.join(_FLOAT_TYPES)}, FP8 in blocks of {FP8_BLOCK} x {FP8_BLOCK}, and GGUF."
            )

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        found: dict[str, StoredTensor] = {}
        for path in self._shards():
            for tensor in _read_header(path):
                if (first := found.setdefault(tensor.name, tensor)) is not tensor:
                    raise RapidMoEError(
                        f"{first.path} and {path.name} both hold {first.name}. Move the stray one away."
                    )
        for name, tensor in list(found.items()):
            if tensor.kind == FP8:
                found[name] = replace(tensor, scales=_checked_scales(tensor, found.pop(name + _SCALES, None)))
        return found

    def tokenizer(self) -> Tokenizer:
        settings = self._json("tokenizer_config.json", optional=True)
        generation = self._json("generation_config.json", optional=True)
        found = [ids for source in (generation, self.settings) if (ids := source.get("eos_token_id")) is not None]
        stops = [token for ids in found[:1] for token in (ids if isinstance(ids, list) else [ids])]
        try:
            template = settings.get("chat_template")
            if (self.path / "chat_template.jinja").exists():
                template = self._text("chat_template.jinja")
            elif isinstance(template, list):
                template = {entry["name"]: entry["template"] for entry in template}.get("default")
            named = {
                key: token["content"] if isinstance(token, dict) else token
                for key in ("bos_token", "eos_token", "unk_token", "pad_token")
                if (token := settings.get(key))
            }
            config = msgspec.convert(
                {"chat_template": template, "template_tokens": named, "stop_tokens": stops}, TokenizerConfig
            )
        except (msgspec.ValidationError, KeyError, TypeError) as error:
            raise RapidMoEError(
                f"{self.path} has a wrong chat template, special token or eos_token_id: {error}"
            ) from None
        definition = self._text("tokenizer.json")
        try:
            if settings.get("add_bos_token") and "bos_token" in named:  # DeepSeek says so only here
                definition = open_with(tokenizers.Tokenizer.from_str(definition), named["bos_token"]).to_str()
            return Tokenizer(definition, config)
        except Exception as error:  # the library raises nothing narrower
            raise RapidMoEError(f"{self.path / 'tokenizer.json'} is not a tokenizer: {error}") from None

    def _shards(self) -> list[Path]:
        index = self._json("model.safetensors.index.json", optional=True).get("weight_map")
        named = {self.path / Path(str(shard)).name for shard in index.values()} if isinstance(index, dict) else None
        present = (path for path in self.path.glob("*.safetensors") if CHECKPOINT_FILE.fullmatch(path.name))
        if not (shards := sorted(named or present)):
            raise RapidMoEError(f"{self.path} has no .safetensors file. RapidMoE never loads pickled weights.")
        return shards

    def _text(self, name: str) -> str:
        try:
            return (self.path / name).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise RapidMoEError(f"{self.path} is not a usable checkpoint: cannot read {name} ({error}).") from None

    def _json(self, name: str, optional: bool = False) -> dict[str, Any]:
        if optional and not (self.path / name).exists():
            return {}
        try:
            return dict(json.loads(self._text(name)))
        except (ValueError, TypeError) as error:
            raise RapidMoEError(f"{self.path / name} is not a JSON object: {error}") from None


def _read_header(path: Path) -> list[StoredTensor]:
    """The library checks it against the file, but tells no offsets, and reads neither BF16 nor FP8 without torch."""
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise RapidMoEError(
            f"{path} is not a whole safetensors file ({error}). It may be missing, truncated or a Git LFS pointer: "
            "download it again."
        ) from None
    return [
        StoredTensor(name, path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries.items()
        if name != "__metadata__"
    ]


def _checked_scales(tensor: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
    shape = (*tensor.shape[:-2], *(-(-size // FP8_BLOCK) for size in tensor.shape[-2:]))
    if scales is None or scales.shape != shape or scales.kind not in _FLOAT_TYPES or len(shape) < 2:
        found = f"{scales.kind} {list(scales.shape)}" if scales else "missing"
        raise RapidMoEError(
            f"{tensor.name} in {tensor.path} is FP8, so it needs {tensor.name}{_SCALES} as floats of shape "
            f"{list(shape)}. That is {found}."
        )
    return scales
