"""Models on the Hugging Face hub. Its client is slow to import, so a launch of a cached bundle never does."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePath
from typing import IO, NamedTuple

from rapidmoe.launch.downloads.hub_cache import CachedRepo
from rapidmoe.launch.downloads.hub_errors import PATIENCE_S, call_hub
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import CHECKPOINT_FILE, CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel, gguf_models
from rapidmoe.weights.source import Source

MAIN = "main"

_ANSWER_S = 30
_PATIENCE_WITH_A_COPY_S = 5
_NAME = r"\w(?:(?!\.\.)[\w./+-])*"  # of a revision or a quant, which may be a path but never leads upwards
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_IDS = (
    re.compile(rf"{_REPO}(?:@(?P<revision>{_NAME}))?(?::(?P<quant>{_NAME}))?"),
    re.compile(rf"{_REPO}:(?P<quant>{_NAME})@(?P<revision>{_NAME})"),
)
_QUANT = re.compile(r"(?:^|[-./_])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F(?:P)?\d\d|MXFP4\w*))$", re.IGNORECASE)
_SHARD = re.compile(r"-of-(\d+)\.(?:safetensors|gguf)$")
_WEIGHTS = (".safetensors", ".gguf")


class HubModel(NamedTuple):
    repo: str
    quant: str | None  # which of a repository's GGUF models
    revision: str = MAIN  # a branch, a tag or a commit

    @classmethod
    def parse(cls, text: str) -> "HubModel | None":
        """Reads `owner/repo`, with `@REVISION` and `:QUANT` in either order."""
        for pattern in _IDS:
            if found := pattern.fullmatch(text):
                return cls(found["repo"], found["quant"] and found["quant"].upper(), found["revision"] or MAIN)
        return None

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{self.revision}"
        quant = f":{self.quant}" if self.quant else ""
        return f"{self.repo}{revision}{quant}"


class Snapshot(NamedTuple):
    """A model's files at one commit."""

    commit: str
    sizes: dict[str, int]
    folder: Path  # its place in the hub's cache, which may hold all, some or none of the files

    def absent(self) -> list[str]:
        return [name for name in self.sizes if not (self.folder / name).exists()]


def peek(model: HubModel, with_tokenizer: bool = False) -> Source:
    """Without its weights: config.json, or the GGUF headers, read in place."""
    from huggingface_hub import HfFileSystem

    snapshot = _snapshot(model)
    if not model.quant:
        small = [name for name in snapshot.sizes if not name.endswith(".safetensors")]
        return Checkpoint(_fetch(model, small if with_tokenizer else [CONFIG]))

    def opener(path: Path) -> IO[bytes]:
        if (held := snapshot.folder / path.relative_to(model.repo)).exists():
            return held.open("rb")
        file: IO[bytes] = HfFileSystem().open(str(path), "rb", revision=snapshot.commit)
        return file

    return call_hub(str(model), partial(GgufModel, Path(model.repo, min(snapshot.sizes)), opener))


def missing_bytes(model: HubModel) -> dict[Path, int]:
    """What a download would add, and to which folder."""
    snapshot = _snapshot(model)
    cached = CachedRepo(model.repo)
    absent_bytes = sum(snapshot.sizes[name] for name in snapshot.absent())
    return {cached.cache: max(absent_bytes - cached.part_bytes(), 0)}


def download(model: HubModel) -> Path:
    """Fetches what the hub's own cache lacks. The weights come last, so a copy that has them all is whole."""
    snapshot = _snapshot(model)
    cached = CachedRepo(model.repo)
    for name in snapshot.absent():
        call_hub(str(model), partial(cached.resume, snapshot.commit, name))
    cached.delete_parts()
    names = sorted(snapshot.sizes, key=lambda name: (name.endswith(_WEIGHTS), name))
    folder = _fetch(model, names)
    return folder / names[0] if model.quant else folder


def at_commit(model: HubModel) -> HubModel:
    """Returns the model under a name that no later upload changes."""
    return model._replace(revision=_snapshot(model).commit)


def downloaded(model: HubModel) -> Snapshot | None:
    """Returns this revision's copy in the hub's cache, if that has any of the weights."""
    cached = CachedRepo(model.repo)
    if commit := cached.commit_of(model.revision):
        with suppress(RapidMoEError):
            return Snapshot(commit, choose_files(model, cached.file_sizes(commit)), cached.snapshot_folder(commit))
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
    choices = "".join(f"\n  {model._replace(quant=label)}  ({size / 1e9:.1f} GB)" for size, label in by_size)
    problem = f"has no single model named {model.quant}" if model.quant else "holds GGUF models"
    raise RapidMoEError(f"{model.repo} {problem}. Choose one:{choices}")


@cache
def _snapshot(model: HubModel) -> Snapshot:
    """A download keeps to its commit, or a new upload would void it, and any conversion of it, half way."""
    if copy := downloaded(model):
        whole = _has_every_shard(copy)
        with suppress(RapidMoEError):
            return _listed(model, copy.commit, _PATIENCE_WITH_A_COPY_S if whole else PATIENCE_S)
        if whole:  # so the hub need not answer
            return copy
    try:
        return _listed(model, model.revision, PATIENCE_S)
    except RapidMoEError as error:
        raise RapidMoEError(f"{error}{_other_copies(model)}") from None


def _has_every_shard(copy: Snapshot) -> bool:
    counts = [int(found[1]) for name in copy.sizes if (found := _SHARD.search(name))]
    return len(counts) >= max(counts, default=0)


def _other_copies(model: HubModel) -> str:
    """Returns a line for each commit that is downloaded. None of them stands in for the revision that was named."""
    others = [model._replace(revision=commit) for commit in CachedRepo(model.repo).commits()]
    whole = [other for other in others if (copy := downloaded(other)) and _has_every_shard(copy)]
    return "".join(f"\nAnother revision is downloaded, and can be named as {other}" for other in whole)


def _listed(model: HubModel, revision: str, patience_s: float) -> Snapshot:
    from huggingface_hub.hf_api import HfApi, RepoFile

    def list_files() -> Snapshot:
        api = HfApi()
        # This fails at once without a network, where the listing retries.
        commit = str(api.model_info(model.repo, revision=revision, timeout=_ANSWER_S).sha)
        entries = api.list_repo_tree(model.repo, recursive=True, revision=commit)
        sizes = {each.path: each.size for each in entries if isinstance(each, RepoFile)}
        return Snapshot(commit, choose_files(model, sizes), CachedRepo(model.repo).snapshot_folder(commit))

    return call_hub(str(model), list_files, patience_s)


def _fetch(model: HubModel, names: list[str]) -> Path:
    snapshot = _snapshot(model)
    cached = CachedRepo(model.repo)
    for name in names:
        if not (snapshot.folder / name).exists():
            call_hub(str(model), partial(cached.fetch, snapshot.commit, name))
        cached.remember(model.revision, snapshot.commit)  # only now, as a ref without a snapshot is a damaged cache
    return snapshot.folder
