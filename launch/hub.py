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
from rapidmoe.weights.checkpoint import CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel, gguf_models
from rapidmoe.weights.source import Source

_ANSWER_S = 30
_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w./-]*))?")
_QUANT = re.compile(r"(?:^|[-./_])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F(?:P)?\d\d|MXFP4\w*))$", re.IGNORECASE)
_OF_CHECKPOINT = re.compile(r"(?!consolidated)[^/]*\.(json|jinja|safetensors)")  # Mistral's repeat the weights


class HubModel(NamedTuple):
    repo: str
    quant: str | None  # which of a repository's GGUF models

    @classmethod
    def parse(cls, text: str) -> "HubModel | None":
        return cls(found[1], found[2] and found[2].upper()) if (found := _ID.fullmatch(text)) else None

    def __str__(self) -> str:
        return f"{self.repo}:{self.quant}" if self.quant else self.repo


def peek(model: HubModel) -> Source:
    """Enough for its config: config.json, or the GGUF headers, read in place."""
    import huggingface_hub

    def opener(path: Path) -> IO[bytes]:
        name = str(path.relative_to(model.repo))
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(model.repo, name), str):
            return Path(cached).open("rb")
        file: IO[bytes] = huggingface_hub.HfFileSystem().open(str(path), "rb")
        return file

    first = min(_files(model))
    with _explaining(model):
        if model.quant:
            return GgufModel(Path(model.repo, first), opener)
        return Checkpoint(Path(huggingface_hub.hf_hub_download(model.repo, CONFIG)).parent)


def missing_bytes(model: HubModel) -> dict[Path, int]:
    """What a download would add, and to which folder."""
    from huggingface_hub import constants

    held = downloaded(model.repo)
    return {Path(constants.HF_HUB_CACHE): sum(size for name, size in _files(model).items() if name not in held)}


def download(model: HubModel) -> Path:
    """Into the hub's own cache, where it resumes if interrupted."""
    from huggingface_hub import snapshot_download

    names = sorted(_files(model))
    with _explaining(model):
        folder = Path(snapshot_download(model.repo, allow_patterns=[glob.escape(name) for name in names]))
    gc.collect()  # the library leaves its progress bars open, and they would redraw over our lines
    return folder / names[0] if model.quant else folder


def downloaded(repo: str) -> dict[str, int]:
    """The sizes of its files that are in the hub's cache."""
    from huggingface_hub import errors, scan_cache_dir

    with suppress(errors.CacheNotFound):
        for cached in scan_cache_dir().repos:
            if (cached.repo_type, cached.repo_id) == ("model", repo) and (main := cached.refs.get("main")):
                return {str(file.file_path.relative_to(main.snapshot_path)): file.size_on_disk for file in main.files}
    return {}


def choose_files(model: HubModel, sizes: Mapping[str, int]) -> dict[str, int]:
    """Never a pickle, and never code."""
    own = {name: size for name, size in sizes.items() if _OF_CHECKPOINT.fullmatch(name)}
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
def _files(model: HubModel) -> dict[str, int]:
    """If the hub cannot say, a model that is already downloaded will do."""
    from huggingface_hub import RepoFile, list_repo_tree, model_info

    try:
        with _explaining(model):
            model_info(model.repo, timeout=_ANSWER_S)  # fails at once, where the listing retries for half a minute
            sizes = {f.path: f.size for f in list_repo_tree(model.repo, recursive=True) if isinstance(f, RepoFile)}
    except RapidMoEError as unreachable:
        with suppress(RapidMoEError):
            return choose_files(model, downloaded(model.repo))
        raise unreachable from None
    return choose_files(model, sizes)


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
