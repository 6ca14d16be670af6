"""Models on the Hugging Face hub. The library is slow to import, so a launch of a cached bundle never does."""

import gc
import glob
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePath
from typing import IO, NamedTuple

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import CHECKPOINT_FILE, CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel, gguf_models
from rapidmoe.weights.source import Source

_ANSWER_S = 30
_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w./-]*))?")
_QUANT = re.compile(r"(?:^|[-./_])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F(?:P)?\d\d|MXFP4\w*))$", re.IGNORECASE)
_SHARD = re.compile(r"-of-(\d+)\.(?:safetensors|gguf)$")


class HubModel(NamedTuple):
    repo: str
    quant: str | None  # which of a repository's GGUF models

    @classmethod
    def parse(cls, text: str) -> "HubModel | None":
        return cls(found[1], found[2] and found[2].upper()) if (found := _ID.fullmatch(text)) else None

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


class Snapshot(NamedTuple):
    """A model's files at one revision."""

    revision: str
    sizes: dict[str, int]
    folder: Path | None = None  # in the hub's cache, if any of its weights are there

    def absent(self) -> list[str]:
        return [name for name in self.sizes if not (self.folder and (self.folder / name).exists())]


def peek(model: HubModel, with_tokenizer: bool = False) -> Source:
    """Without its weights: config.json, or the GGUF headers, read in place."""
    from huggingface_hub import HfFileSystem

    snapshot = _snapshot(model)
    if not model.quant:
        small = [name for name in snapshot.sizes if not name.endswith(".safetensors")]
        return Checkpoint(_fetch(model, small if with_tokenizer else [CONFIG]))

    def opener(path: Path) -> IO[bytes]:
        if snapshot.folder and (held := snapshot.folder / path.relative_to(model.repo)).exists():
            return held.open("rb")
        file: IO[bytes] = HfFileSystem().open(str(path), "rb", revision=snapshot.revision)
        return file

    with _explaining(model):
        return GgufModel(Path(model.repo, min(snapshot.sizes)), opener)


def missing_bytes(model: HubModel) -> dict[Path, int]:
    """What a download would add, and to which folder."""
    from huggingface_hub import constants

    snapshot = _snapshot(model)
    return {Path(constants.HF_HUB_CACHE): sum(snapshot.sizes[name] for name in snapshot.absent())}


def download(model: HubModel) -> Path:
    """Into the hub's own cache, where it resumes if interrupted."""
    names = sorted(_snapshot(model).sizes)
    return _fetch(model, names) / (names[0] if model.quant else "")


def downloaded(model: HubModel) -> Snapshot | None:
    """The newest copy in the hub's cache, which may be a partial one."""
    from huggingface_hub import errors, scan_cache_dir

    with suppress(errors.CacheNotFound):
        repos = [repo for repo in scan_cache_dir().repos if (repo.repo_type, repo.repo_id) == ("model", model.repo)]
        for copy in sorted((each for repo in repos for each in repo.revisions), key=lambda each: -each.last_modified):
            sizes = {str(file.file_path.relative_to(copy.snapshot_path)): file.size_on_disk for file in copy.files}
            with suppress(RapidMoEError):
                return Snapshot(copy.commit_hash, choose_files(model, sizes), copy.snapshot_path)
    return None


def choose_files(model: HubModel, sizes: Mapping[str, int]) -> dict[str, int]:
    """Never a pickle, and never code."""
    own = {name: size for name, size in sizes.items() if CHECKPOINT_FILE.fullmatch(name)}
    models = gguf_models(sizes)
    if not model.quant and CONFIG in own and any(name.endswith(".safetensors") for name in own):
        return own
    if not models:
        wanted = (
            "GGUF file. Leave out the colon and what follows" if model.quant else "safetensors with a config, or GGUF"
        )
        raise RapidMoEError(f"{model.repo} has no {wanted}. RapidMoE never loads pickled weights.")

    quants = {stem: found[1].upper() if (found := _QUANT.search(stem)) else PurePath(stem).name for stem in models}
    labels = {stem: quant if list(quants.values()).count(quant) == 1 else stem for stem, quant in quants.items()}
    for stem, label in labels.items():
        if model.quant in (label.upper(), stem.upper(), f"{stem}.gguf".upper()):
            return {name: sizes[name] for name in models[stem]}
    by_size = sorted((sum(sizes[name] for name in models[stem]), label) for stem, label in labels.items())
    choices = "".join(f"\n  {model.repo}:{label}  ({size / 1e9:.1f} GB)" for size, label in by_size)
    problem = f"has no single model named {model.quant}" if model.quant else "holds GGUF models"
    raise RapidMoEError(f"{model.repo} {problem}. Choose one:{choices}")


@cache
def _snapshot(model: HubModel) -> Snapshot:
    """A download keeps to its revision, or a new upload would void it, and any conversion of it, half way."""
    if copy := downloaded(model):
        with suppress(RapidMoEError):
            return _listed(model, copy.revision)._replace(folder=copy.folder)
        counts = [int(found[1]) for name in copy.sizes if (found := _SHARD.search(name))]
        if len(counts) >= max(counts, default=0):  # whole, so the hub need not answer
            return copy
    return _listed(model, "main")


def _listed(model: HubModel, revision: str) -> Snapshot:
    from huggingface_hub import RepoFile, list_repo_tree, model_info

    with _explaining(model):
        model_info(model.repo, revision=revision, timeout=_ANSWER_S)  # fails at once, where the listing retries
        entries = list(list_repo_tree(model.repo, recursive=True, revision=revision))
    return Snapshot(
        revision, choose_files(model, {each.path: each.size for each in entries if isinstance(each, RepoFile)})
    )


def _fetch(model: HubModel, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    snapshot = _snapshot(model)
    if snapshot.folder and set(names).isdisjoint(snapshot.absent()):
        return snapshot.folder
    with _explaining(model):
        folder = snapshot_download(model.repo, revision=snapshot.revision, allow_patterns=list(map(glob.escape, names)))
    gc.collect()  # the library leaves its progress bars open, and they would redraw over our lines
    return Path(folder)


@contextmanager
def _explaining(model: HubModel) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
        return
    except RapidMoEError:
        raise
    except errors.GatedRepoError:
        remedy = "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        remedy = "there is no such folder or public model. Check the name, or run `hf auth login` if it is private"
    except Exception as error:  # the library lets its HTTP client's own errors through
        remedy = f"{str(error).strip().partition(chr(10))[0].rstrip('.')}. Check the name, the network and the disk"
    raise RapidMoEError(f"Cannot download {model}: {remedy}.")
