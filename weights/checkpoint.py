"""A Hugging Face checkpoint folder: its config, tokenizer and safetensors."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.tokenizer import Tokenizer, TokenizerConfig

_FLOAT_TYPES = ("F32", "BF16", "F16")
_SAMPLES, _SAMPLE_BYTES = 256, 1 << 16


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = self._json("config.json")

    def read(self, name: str, shape: tuple[int, ...], index: int | slice = slice(None)) -> torch.Tensor:
        """`tensor[index]` in float32. The file is mapped only for this read, so its pages never pile up."""
        if name not in self._homes:
            raise RapidMoEError(f"{self.folder} has no tensor {name}. Is a .safetensors file missing?")
        with safe_open(self._homes[name], "pt") as file:
            stored = file.get_slice(name)
            if stored.get_dtype() not in _FLOAT_TYPES:
                raise RapidMoEError(f"{name} is {stored.get_dtype()}; the supported types are {_FLOAT_TYPES}.")
            if tuple(stored.get_shape()) != shape:
                raise RapidMoEError(f"{name} has shape {stored.get_shape()}, but config.json implies {list(shape)}.")
            tensor: torch.Tensor = stored[index].to(torch.float32, copy=True)
        if not tensor.sum().isfinite():
            raise RapidMoEError(f"{name} in {self._homes[name]} holds NaN or infinity. Download the model again.")
        return tensor

    def tokenizer(self) -> Tokenizer:
        settings = self._json("tokenizer_config.json", optional=True)
        template = settings.get("chat_template")
        if (self.folder / "chat_template.jinja").exists():
            template = self._text("chat_template.jinja")
        elif isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        named = {
            key: token["content"] if isinstance(token, dict) else token
            for key in ("bos_token", "eos_token", "unk_token", "pad_token")
            if (token := settings.get(key))
        }
        generation = self._json("generation_config.json", optional=True)
        found = [ids for source in (generation, self.config) if (ids := source.get("eos_token_id")) is not None]
        stops = [token for ids in found[:1] for token in (ids if isinstance(ids, list) else [ids])]
        try:
            config = msgspec.convert(
                {"chat_template": template, "template_tokens": named, "stop_tokens": stops}, TokenizerConfig
            )
        except msgspec.ValidationError as error:
            raise RapidMoEError(
                f"{self.folder} has a wrong chat template, special token or eos_token_id: {error}"
            ) from None
        definition = self._text("tokenizer.json")
        try:
            return Tokenizer(definition, config)
        except Exception as error:  # the library raises nothing narrower
            raise RapidMoEError(f"{self.folder / 'tokenizer.json'} is not a tokenizer: {error}") from None

    def fingerprint(self) -> str:
        """Tells models apart by content, without reading hundreds of gigabytes: weights are only sampled."""
        tokenizer = self.tokenizer()
        digest = hashlib.sha256(repr((sorted(self.config.items()), tokenizer.config, tokenizer.definition)).encode())
        for path in sorted(set(self._homes.values())):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    @cached_property
    def _homes(self) -> dict[str, Path]:
        homes: dict[str, Path] = {}
        shards = self._json("model.safetensors.index.json", optional=True).get("weight_map", {}).values()
        for path in sorted({self.folder / Path(shard).name for shard in shards} or self.folder.glob("*.safetensors")):
            try:
                with safe_open(path, "pt") as file:
                    names = file.keys()
            except (SafetensorError, OSError) as error:
                raise RapidMoEError(
                    f"{path} is not a whole safetensors file ({error}). It may be missing, truncated or a Git LFS "
                    "pointer: download it again."
                ) from None
            for name in names:
                if homes.setdefault(name, path) != path:
                    raise RapidMoEError(f"{homes[name]} and {path.name} both hold {name}. Move the stray one away.")
        if not homes:
            raise RapidMoEError(f"{self.folder} has no .safetensors file. RapidMoE never loads pickled weights.")
        return homes

    def _text(self, name: str) -> str:
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise RapidMoEError(f"{self.folder} is not a usable checkpoint: cannot read {name} ({error}).") from None

    def _json(self, name: str, optional: bool = False) -> dict[str, Any]:
        if optional and not (self.folder / name).exists():
            return {}
        try:
            return dict(json.loads(self._text(name)))
        except (ValueError, TypeError) as error:
            raise RapidMoEError(f"{self.folder / name} is not a JSON object: {error}") from None
