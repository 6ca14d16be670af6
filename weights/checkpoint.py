"""Reads a Hugging Face checkpoint folder: its config, tokenizer and safetensors."""

import json
import math
import re
from collections.abc import Collection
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
# Only these files are ever read or downloaded. Some publishers add `consolidated` files that repeat the weights.
CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.(jinja|json)|additional_chat_templates/(default|tool_use)\.jinja"
    r"|(?!consolidated|\.)[^/]*\.safetensors(\.index\.json)?"
)

_FLOAT_TYPES = ("F32", "BF16", "F16")
_SCALES_SUFFIX = "_scale_inv"  # In spite of the name, the weights are multiplied by these.


def holds_checkpoint(names: Collection[str]) -> bool:
    """Tells whether these files include a checkpoint's config and some of its weights."""
    return CONFIG in names and any(name.endswith(".safetensors") and CHECKPOINT_FILE.fullmatch(name) for name in names)


class Checkpoint:
    """Reads a model in safetensors. Opening it reads only config.json, so its weights need not be there yet."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.settings = read_json(folder / CONFIG)
        quantization = self.settings.get("quantization_config")
        if quantization and not _is_block_fp8(quantization):
            raise RapidMoEError(
                f"In {folder / CONFIG}, quantization_config {quantization!r:.200} is not supported. Supported: "
                f"{', '.join(_FLOAT_TYPES)}, FP8 in blocks of {FP8_BLOCK} x {FP8_BLOCK}, and GGUF."
            )

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Reads every shard's header, and returns the tensors by name. An FP8 tensor carries its scales."""
        tensors: dict[str, StoredTensor] = {}
        for path in self._shards():
            for tensor in _read_header(path):
                if tensor.name in tensors:
                    first_path = tensors[tensor.name].path
                    raise RapidMoEError(
                        f"{first_path} and {path.name} both hold {tensor.name}. Move the stray one away."
                    )
                tensors[tensor.name] = tensor
        for name, tensor in list(tensors.items()):
            if tensor.kind == FP8:
                scales = tensors.pop(name + _SCALES_SUFFIX, None)
                tensors[name] = replace(tensor, scales=_checked_scales(tensor, scales))
        return tensors

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path / CONFIG, self.settings)

    def _shards(self) -> list[Path]:
        """Returns the files that the index names or, without an index, those in the folder."""
        index_path = self.path / "model.safetensors.index.json"
        index = read_keys(read_json(index_path, optional=True), {"weight_map": dict[str, str]}, index_path)
        indexed = {self.path / Path(shard).name for shard in index.get("weight_map", {}).values()}
        present = (path for path in self.path.glob("*.safetensors") if CHECKPOINT_FILE.fullmatch(path.name))
        shards = sorted(indexed or present)
        if not shards:
            raise RapidMoEError(f"{self.path} has no .safetensors file. RapidMoE never loads pickled weights.")
        return shards


def _is_block_fp8(quantization: object) -> bool:
    return (
        isinstance(quantization, dict)
        and quantization.get("quant_method") == "fp8"
        and quantization.get("weight_block_size") == [FP8_BLOCK, FP8_BLOCK]
    )


def _read_header(path: Path) -> list[StoredTensor]:
    """Returns where each tensor of a shard is stored.

    `safe_open` is called only to check the header against the file. It gives no offsets, and needs torch for BF16 and
    FP8, so the header is then parsed here.
    """
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(header_bytes))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        raise RapidMoEError(
            f"{path} is not a whole safetensors file ({error}). It may be missing, truncated or a Git LFS pointer: "
            "download it again."
        ) from None
    entries.pop("__metadata__", None)
    tensors = []
    for name, entry in entries.items():
        begin, _ = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors.append(StoredTensor(name=name, path=path, offset=data_start + begin, kind=entry["dtype"], shape=shape))
    return tensors


def _checked_scales(tensor: StoredTensor, scales: StoredTensor | None) -> StoredTensor:
    """Returns an FP8 tensor's scales, and raises unless there is one float for each of its blocks."""
    blocks = [math.ceil(size / FP8_BLOCK) for size in tensor.shape[-2:]]
    shape = (*tensor.shape[:-2], *blocks)
    if scales is None or scales.shape != shape or scales.kind not in _FLOAT_TYPES or len(shape) < 2:
        found = f"{scales.kind} {list(scales.shape)}" if scales else "missing"
        raise RapidMoEError(
            f"{tensor.name} in {tensor.path} is FP8, so it needs {tensor.name}{_SCALES_SUFFIX} as floats of shape "
            f"{list(shape)}. That is {found}."
        )
    return scales
