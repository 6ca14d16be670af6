"""A Hugging Face checkpoint folder: its config, tokenizer and safetensors."""

import json
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import read_json, read_keys
from rapidmoe.tokenizer.checkpoint_tokenizer import read_tokenizer
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.tensors import FP8, FP8_BLOCK, StoredTensor

CONFIG = "config.json"
# All that is ever read, and so all that is downloaded. Mistral's `consolidated` files repeat the weights.
CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/(default|tool_use)\.jinja"
    r"|(?!consolidated|\.)[^/]*\.safetensors(\.index\.json)?"
)

_FLOAT_TYPES = ("F32", "BF16", "F16")
_SCALES = "_scale_inv"  # in spite of the name, they multiply


class Checkpoint:
    """Opening reads only config.json."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.settings = read_json(folder / CONFIG)
        quantization = self.settings.get("quantization_config")
        if quantization and not (
            isinstance(quantization, dict)
            and quantization.get("quant_method") == "fp8"
            and quantization.get("weight_block_size") == [FP8_BLOCK, FP8_BLOCK]
        ):
            raise RapidMoEError(
                f"In {folder / CONFIG}, quantization_config {quantization!r:.200} is not supported. Supported: "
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
        return read_tokenizer(self.path / CONFIG, self.settings)

    def _shards(self) -> list[Path]:
        index_path = self.path / "model.safetensors.index.json"
        index = read_keys(read_json(index_path, optional=True), {"weight_map": dict[str, str]}, index_path)
        named = {self.path / Path(shard).name for shard in index.get("weight_map", {}).values()}
        present = (path for path in self.path.glob("*.safetensors") if CHECKPOINT_FILE.fullmatch(path.name))
        if not (shards := sorted(named or present)):
            raise RapidMoEError(f"{self.path} has no .safetensors file. RapidMoE never loads pickled weights.")
        return shards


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
