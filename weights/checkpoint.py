"""Reads a Hugging Face checkpoint folder: its config, tokenizer and safetensors."""

import json
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import read_json, read_keys
from rapidmoe.tokenizer.checkpoint_tokenizer import read_tokenizer
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.quantized_checkpoint import check_quantization, with_scales
from rapidmoe.weights.tensors import StoredTensor

CONFIG = "config.json"
# Only these files are ever read or downloaded. Some publishers add `consolidated` files that repeat the weights.
CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
    r"|tiktoken\.model|chat_template\.(jinja|json)|additional_chat_templates/(default|tool_use)\.jinja"
    r"|(?!consolidated|\.)[^/]*\.safetensors(\.index\.json)?"
)
_INDEX = "model.safetensors.index.json"
# A shard that has only such tensors is neither downloaded nor opened.
_OTHER_MODALITY = re.compile(
    r"(model\.)?(visual|vision|vision_\w+|audio_\w+|aligner|mm_projector|multi_modal_projector)\.|image_"
)


def holds_checkpoint(names: Collection[str]) -> bool:
    """Tells whether these files include a checkpoint's config and some of its weights."""
    return CONFIG in names and any(name.endswith(".safetensors") and CHECKPOINT_FILE.fullmatch(name) for name in names)


def indexed_shards(folder: Path) -> dict[str, bool]:
    """Returns the name of each shard in the folder's index, if it has one, and whether the text model needs it."""
    index = read_keys(read_json(folder / _INDEX, optional=True), {"weight_map": dict[str, str]}, folder / _INDEX)
    homes: dict[str, str] = index.get("weight_map", {})
    with_text = {shard for tensor, shard in homes.items() if not _OTHER_MODALITY.match(tensor)}
    return {Path(shard).name: shard in with_text for shard in set(homes.values())}


class Checkpoint:
    """Reads a model in safetensors. Opening it reads only config.json, so its weights need not be there yet."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.settings = read_json(folder / CONFIG)

    def check_quantization(self) -> None:
        """Refuses a format that cannot be read. It needs only config.json."""
        # A multimodal checkpoint may have this key at either level.
        for settings in (self.settings, self.settings.get("text_config")):
            if isinstance(settings, dict) and settings.get("quantization_config"):
                check_quantization(settings["quantization_config"], self.path / CONFIG)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Reads every shard's header, and returns the tensors by name. A quantized one carries its scales."""
        self.check_quantization()
        tensors: dict[str, StoredTensor] = {}
        for path in self._shards():
            for tensor in _read_header(path):
                if tensor.name in tensors:
                    first_path = tensors[tensor.name].path
                    raise RapidMoEError(
                        f"{first_path} and {path.name} both hold {tensor.name}. Move the stray one away."
                    )
                tensors[tensor.name] = tensor
        return with_scales(tensors)

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.path / CONFIG, self.settings)

    def _shards(self) -> list[Path]:
        """Returns the files in which the index has the text model or, without an index, those in the folder."""
        indexed = {self.path / name for name, has_text in indexed_shards(self.path).items() if has_text}
        present = (path for path in self.path.glob("*.safetensors") if CHECKPOINT_FILE.fullmatch(path.name))
        shards = sorted(indexed or present)
        if not shards:
            raise RapidMoEError(f"{self.path} has no .safetensors file. RapidMoE never loads pickled weights.")
        return shards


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
