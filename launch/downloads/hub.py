"""Lists, reads and downloads models on the Hugging Face hub.

The hub's client is slow to import, so each function imports what it needs, and a launch of a cached bundle never does.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple

from rapidmoe.launch.downloads.hub_cache import CachedRepo
from rapidmoe.launch.downloads.hub_errors import RETRY_FOR_S, call_hub
from rapidmoe.launch.downloads.hub_model import HubModel, choose_files
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import CONFIG, Checkpoint
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.source import Source, open_source

_REQUEST_TIMEOUT_S = 30
_RETRY_FOR_S_IF_DOWNLOADED = 5  # A complete local copy can be used instead, so a busy hub is not waited for.
_SHARD_COUNT = re.compile(r"-of-(\d+)\.(?:safetensors|gguf)$")
_WEIGHT_SUFFIXES = (".safetensors", ".gguf")


class Snapshot(NamedTuple):
    """Lists a model's files at one commit. The word is Hugging Face's, and has nothing to do with recurrent state."""

    commit: str
    file_sizes: dict[str, int]
    folder: Path  # This folder of the hub's cache may hold all, some or none of the files.

    def missing_files(self) -> list[str]:
        return [name for name in self.file_sizes if not (self.folder / name).exists()]

    def has_every_shard(self) -> bool:
        """Tells whether as many shards are listed as their names promise, as in `model-00001-of-00003.gguf`."""
        promised = [int(match[1]) for name in self.file_sizes if (match := _SHARD_COUNT.search(name))]
        return len(promised) >= max(promised, default=0)


def read_headers(model: HubModel) -> Source:
    """Opens a model without downloading its weights. It fetches config.json, or reads the GGUF headers remotely."""
    if not model.quant:
        return Checkpoint(_fetch_files(model, [CONFIG]).resolve())
    snapshot = _snapshot(model)
    first_shard = min(snapshot.file_sizes)
    if not snapshot.missing_files():
        return open_source(_fetch_files(model, [first_shard]) / first_shard)

    from huggingface_hub import HfFileSystem

    def open_shard(remote_path: Path) -> IO[bytes]:
        local_path = snapshot.folder / remote_path.relative_to(model.repo)
        if local_path.exists():
            return local_path.open("rb")
        file: IO[bytes] = HfFileSystem().open(str(remote_path), "rb", revision=snapshot.commit)
        return file

    return call_hub(str(model), partial(GgufModel, Path(model.repo, first_shard), open_shard))


def download_small_files(model: HubModel) -> None:
    """Downloads every file of the model except the weights: a checkpoint's configs, tokenizer and chat templates."""
    _fetch_files(model, [name for name in _snapshot(model).file_sizes if not name.endswith(_WEIGHT_SUFFIXES)])


def is_downloaded(model: HubModel) -> bool:
    return not _snapshot(model).missing_files()


def missing_bytes(model: HubModel) -> dict[Path, int]:
    """Maps the hub's cache folder to the bytes that a download of the model would still add to it."""
    snapshot = _snapshot(model)
    repo = CachedRepo(model.repo)
    whole_files_bytes = sum(snapshot.file_sizes[name] for name in snapshot.missing_files())
    return {repo.cache_folder: max(whole_files_bytes - repo.incomplete_bytes(), 0)}


def download(model: HubModel) -> Path:
    """Fetches what the hub's cache lacks, and returns the checkpoint's folder or the first GGUF shard."""
    snapshot = _snapshot(model)
    repo = CachedRepo(model.repo)
    for name in snapshot.missing_files():
        call_hub(str(model), partial(repo.resume, snapshot.commit, name))
    repo.delete_incomplete_files()
    # The weights come last, so a copy that has them all is complete.
    names = sorted(snapshot.file_sizes, key=lambda name: (name.endswith(_WEIGHT_SUFFIXES), name))
    folder = _fetch_files(model, names)
    return folder / names[0] if model.quant else folder


def at_commit(model: HubModel) -> HubModel:
    """Returns the model under a name that no later upload changes."""
    return model._replace(revision=_snapshot(model).commit)


def local_copy(model: HubModel) -> Snapshot | None:
    """Lists what the hub's cache holds of this revision, or returns None if it has none of the weights.

    It needs no network. Only the files that are present are listed, so the copy may be incomplete.
    """
    repo = CachedRepo(model.repo)
    commit = repo.commit_of(model.revision)
    if not commit:
        return None
    try:
        file_sizes = choose_files(model, repo.file_sizes(commit))
    except RapidMoEError:
        return None
    return Snapshot(commit=commit, file_sizes=file_sizes, folder=repo.snapshot_folder(commit))


@cache
def _snapshot(model: HubModel) -> Snapshot:
    """Decides which commit the model's name stands for, and lists its files.

    Once some weights are downloaded, the name keeps standing for their commit. Otherwise a new upload to the branch
    would make an unfinished download or conversion start again.
    """
    if copy := local_copy(model):
        is_complete = copy.has_every_shard()
        with suppress(RapidMoEError):
            return _list_remote_files(model, copy.commit, _RETRY_FOR_S_IF_DOWNLOADED if is_complete else RETRY_FOR_S)
        if is_complete:  # The hub need not answer.
            return copy
    try:
        return _list_remote_files(model, model.revision, RETRY_FOR_S)
    except RapidMoEError as error:
        raise RapidMoEError(f"{error}{_describe_other_copies(model)}") from None


def _describe_other_copies(model: HubModel) -> str:
    """Returns lines for an error message, which name each fully downloaded commit that the user could ask for."""
    lines = []
    for commit in CachedRepo(model.repo).commits():
        other = model._replace(revision=commit)
        copy = local_copy(other)
        if copy and copy.has_every_shard():
            lines.append(f"\nAnother revision is downloaded, and can be named as {other}")
    return "".join(lines)


def _list_remote_files(model: HubModel, revision: str, retry_for_s: float) -> Snapshot:
    """Asks the hub for the model's files at `revision`, which replaces the model's own. It downloads none of them."""
    from huggingface_hub.hf_api import HfApi, RepoFile

    def list_files() -> Snapshot:
        api = HfApi()
        # This call fails at once without a network, whereas the listing would retry.
        commit = str(api.model_info(model.repo, revision=revision, timeout=_REQUEST_TIMEOUT_S).sha)
        entries = api.list_repo_tree(model.repo, recursive=True, revision=commit)
        file_sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        folder = CachedRepo(model.repo).snapshot_folder(commit)
        return Snapshot(commit=commit, file_sizes=choose_files(model, file_sizes), folder=folder)

    return call_hub(str(model), list_files, retry_for_s)


def _fetch_files(model: HubModel, names: Iterable[str]) -> Path:
    """Downloads those of these files that the cache lacks, in order, and returns the folder that holds them."""
    snapshot = _snapshot(model)
    repo = CachedRepo(model.repo)
    for name in names:
        if not (snapshot.folder / name).exists():
            call_hub(str(model), partial(repo.fetch, snapshot.commit, name))
        # The ref is written only after a file, because a ref without a snapshot is a damaged cache.
        repo.write_ref(model.revision, snapshot.commit)
    return snapshot.folder
