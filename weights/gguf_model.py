"""Opens a model in GGUF, which is one file or a set of shards."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path, PurePath
from typing import IO, Any

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, read_keys
from rapidmoe.tokenizer.gguf_tokenizer import build_tokenizer
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.gguf_header import Header, read_header
from rapidmoe.weights.tensors import ACTIVATION_SCALES, StoredTensor

_FILE_NAME = re.compile(r"(?P<stem>.+?)(?:-\d{5}-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)", re.IGNORECASE)
# Hidden files, vision projectors, importance matrices and draft heads lie beside models, and have the same suffix.
_NOT_A_MODEL = re.compile(r"^\.|mmproj|^imatrix|imatrix\.gguf$|^(?:mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
_SHARD_KEYS: KeyTable = {"general.architecture": str, "split.no": int, "split.count": int, "split.tensors.count": int}


def shards_of(path: Path) -> list[Path]:
    """Returns the paths of all of a model's shards in order, given any one of them."""
    match = _FILE_NAME.fullmatch(path.name)
    if not match or int(match["count"] or 0) == 0:
        return [path]
    stem, count, suffix = match.group("stem", "count", "suffix")
    return [path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in range(1, int(count) + 1)]


def gguf_models(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups file names by model. A model's key is its files' name without the shard's number and the suffix."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        match = _FILE_NAME.fullmatch(name)
        if match and not _NOT_A_MODEL.search(PurePath(name).name):
            models.setdefault(match["stem"], []).append(name)
    return models


class GgufModel:
    """Holds a model's settings and the locations of its tensors. Opening it reads only the shards' headers."""

    def __init__(self, path: Path, opener: Callable[[Path], IO[bytes]] = lambda path: path.open("rb")) -> None:
        """Takes the path of any one shard. A caller whose shards are still on a server passes its own `opener`."""
        paths = shards_of(path)
        headers = [_read_shard(shard, opener, number, len(paths)) for number, shard in enumerate(paths)]
        self.path = paths[0]
        self.settings = headers[0].values
        self.architecture = str(self.settings.get("general.architecture"))
        tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
        listed = sum(len(header.tensors) for header in headers)
        promised = self.settings.get("split.tensors.count", listed)
        has_duplicates = len(tensors) != listed
        if has_duplicates or listed != promised:
            raise RapidMoEError(
                f"{self.path} should come with {promised} different tensors, and has {len(tensors)}. "
                "Are its shards from one download?"
            )
        self.tensors = _with_matrix_scales(tensors)

    def __getitem__(self, key: str) -> Any:
        """Returns a setting of the architecture, whose key is given without the architecture's prefix."""
        return self.settings[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        """Returns the setting `ARCHITECTURE.key`, or `default` if the header lacks it."""
        return self.settings.get(f"{self.architecture}.{key}", default)

    def shape(self, *roles: str) -> tuple[int, ...]:
        """Returns the shape of the first tensor that has one of these roles in any layer, or () if none has.

        A role is a tensor's name without `blk.N.` and `.weight`, such as `ffn_down`. The shape is in torch's order.
        """
        endings = tuple(f".{role}.weight" for role in roles) + tuple(f".{role}" for role in roles)
        for name, tensor in self.tensors.items():
            if f".{name}".endswith(endings):
                return tensor.shape
        return ()

    def columns(self, role: str) -> int:
        """Returns the number of inputs of the matrix with this role, such as `attn_output`. Raises if there is none."""
        shape = self.shape(role)
        if not shape:
            raise RapidMoEError(f"{self.path} has no tensor {role}. Is a file missing?")
        return shape[-1]

    def check_keys(self, table: KeyTable) -> None:
        """Refuses a setting of the architecture that the table does not allow."""
        read_keys(self.settings, table, self.path, f"{self.architecture}.", strict=True)

    def tokenizer(self) -> Tokenizer:
        """Builds the tokenizer that the header describes."""
        try:
            return build_tokenizer(self.settings, self.path)
        except RapidMoEError:
            raise
        except KeyError as error:
            raise RapidMoEError(f"{self.path} lacks the key 'tokenizer.ggml.{error.args[0]}'.") from None
        except Exception as error:  # The `tokenizers` library raises nothing narrower.
            raise RapidMoEError(f"The tokenizer in {self.path} is damaged: {error!r}") from None


def _with_matrix_scales(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Returns the tensors without any scales of activations. Each matrix takes over its `.scale` tensor."""
    weights = {name: tensor for name, tensor in tensors.items() if not name.endswith(ACTIVATION_SCALES)}
    for name, tensor in tensors.items():
        scales_name = f"{name.removesuffix('.weight')}.scale"
        if len(tensor.shape) < 2 or scales_name == name or scales_name not in weights:
            continue
        scales = weights.pop(scales_name)
        matrices = math.prod(tensor.shape[:-2])
        if math.prod(scales.shape) not in (1, matrices):
            raise RapidMoEError(
                f"{scales.name} in {scales.path} has shape {list(scales.shape)}, but should hold one number for "
                f"each matrix of {name}, which has {matrices}."
            )
        weights[name] = replace(tensor, matrix_scales=scales)
    return weights


def _read_shard(path: Path, opener: Callable[[Path], IO[bytes]], number: int, count: int) -> Header:
    """Reads a shard's header, which must agree with its file name that it is shard `number` (from 0) of `count`."""
    try:
        with opener(path) as file:
            header = read_header(file, path)
    except FileNotFoundError:
        raise RapidMoEError(f"{path} is missing. All of a model's shards must be in one folder.") from None
    read_keys(header.values, _SHARD_KEYS, path, strict=True)
    stated_number = header.values.get("split.no", 0)
    stated_count = header.values.get("split.count") or 1
    if stated_number != number or stated_count != count:
        raise RapidMoEError(
            f"{path} is part {stated_number} (from 0) of {stated_count}, which its name does not say. "
            "Shards must keep names like NAME-00001-of-00003.gguf."
        )
    return header
