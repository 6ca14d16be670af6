"""A model in GGUF: one file, or a set of shards."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import IO, Any

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, read_keys
from rapidmoe.tokenizer.gguf_tokenizer import build_tokenizer
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.gguf_header import Header, read_header
from rapidmoe.weights.tensors import StoredTensor

_NAME = re.compile(r"(.+?)(?:-\d{5}-of-(\d{5}))?(\.gguf)", re.IGNORECASE)
_NO_MODEL = re.compile(r"^\.|mmproj|^imatrix|imatrix\.gguf$", re.IGNORECASE)
_SHARD_KEYS: KeyTable = {"general.architecture": str, "split.no": int, "split.count": int, "split.tensors.count": int}


def shards_of(path: Path) -> list[Path]:
    """All of them, from any one."""
    if not (found := _NAME.fullmatch(path.name)) or not int(found[2] or 0):
        return [path]
    stem, count, suffix = found.groups()
    return [path.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in range(1, int(count) + 1)]


def gguf_models(names: Iterable[str]) -> dict[str, list[str]]:
    """The models among some file names, each under its name without the shard's number."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if (found := _NAME.fullmatch(name)) and not _NO_MODEL.search(PurePath(name).name):
            models.setdefault(found[1], []).append(name)
    return models


class GgufModel:
    """Opening reads every shard's header, and nothing else."""

    def __init__(self, path: Path, opener: Callable[[Path], IO[bytes]] = lambda path: path.open("rb")) -> None:
        paths = shards_of(path)
        headers = [_read_shard(shard, opener, number, len(paths)) for number, shard in enumerate(paths)]
        self.path = paths[0]
        self.settings = headers[0].values
        self.architecture = str(self.settings.get("general.architecture"))
        self.tensors: dict[str, StoredTensor] = {each.name: each for header in headers for each in header.tensors}
        listed = sum(len(header.tensors) for header in headers)
        if not len(self.tensors) == listed == (promised := self.settings.get("split.tensors.count", listed)):
            raise RapidMoEError(
                f"{self.path} should come with {promised} different tensors, and has {len(self.tensors)}. "
                "Are its shards from one download?"
            )

    def __getitem__(self, key: str) -> Any:
        """A setting of the architecture."""
        return self.settings[f"{self.architecture}.{key}"]

    def get(self, key: str, default: Any = None) -> Any:
        return self.settings.get(f"{self.architecture}.{key}", default)

    def shape(self, *roles: str) -> tuple[int, ...]:
        """Of the first tensor with one of these names, in any layer. Empty if there is none."""
        endings = tuple(f".{role}.weight" for role in roles) + tuple(f".{role}" for role in roles)
        return next((tensor.shape for name, tensor in self.tensors.items() if f".{name}".endswith(endings)), ())

    def columns(self, role: str) -> int:
        """Returns the width of a matrix that the model must have."""
        if not (shape := self.shape(role)):
            raise RapidMoEError(f"{self.path} has no tensor {role}. Is a file missing?")
        return shape[-1]

    def check_keys(self, table: KeyTable) -> None:
        """Refuses a setting of the architecture that the table does not allow."""
        read_keys(self.settings, table, self.path, f"{self.architecture}.", strict=True)

    def tokenizer(self) -> Tokenizer:
        try:
            return build_tokenizer(self.settings, self.path)
        except RapidMoEError:
            raise
        except KeyError as error:
            raise RapidMoEError(f"{self.path} lacks the key 'tokenizer.ggml.{error.args[0]}'.") from None
        except Exception as error:  # the library raises nothing narrower
            raise RapidMoEError(f"The tokenizer in {self.path} is damaged: {error!r}") from None


def _read_shard(path: Path, opener: Callable[[Path], IO[bytes]], number: int, count: int) -> Header:
    try:
        with opener(path) as file:
            header = read_header(file, path)
    except FileNotFoundError:
        raise RapidMoEError(f"{path} is missing. All of a model's shards must be in one folder.") from None
    read_keys(header.values, _SHARD_KEYS, path, strict=True)
    place = header.values.get("split.no", 0), header.values.get("split.count") or 1
    if place != (number, count):
        raise RapidMoEError(
            f"{path} is part {place[0]} (from 0) of {place[1]}, which its name does not say. "
            "Shards must keep names like NAME-00001-of-00003.gguf."
        )
    return header
