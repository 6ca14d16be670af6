"""Lists, reads and downloads models on the Hugging Face hub.

The hub's client is slow to import, so each function imports what it needs, and a launch of a cached bundle never does.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, NamedTuple

from rapidmoe.launch.downloads.hub_cache import CachedRepo
from rapidmoe.launch.downloads.hub_errors import RETRY_FOR_S, call_hub
from rapidmoe.launch.downloads.hub_model import HubModel, choose_files, unfinished_upload
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import CALIBRATION, bundle_files
from rapidmoe.store.manifest import MANIFEST, MAX_RECORD_BYTES, Checksum, read_manifest
from rapidmoe.weights.checkpoint import CONFIG, Checkpoint, indexed_shards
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
        """Returns the files that are still to be downloaded. Once the index is there, it leaves out vision shards."""
        missing = [name for name in self.file_sizes if not (self.folder / name).exists()]
        is_needed = indexed_shards(self.folder) if missing and CONFIG in self.file_sizes else {}
        return [name for name in missing if is_needed.get(name, True)]

    @property
    def holds_bundle(self) -> bool:
        return MANIFEST in self.file_sizes

    def is_complete(self) -> bool:
        """Tells whether the list has every file that a manifest, an index or a shard's name promises."""
        if self.holds_bundle:
            try:
                return set(bundle_files(read_manifest(self.folder))) <= self.file_sizes.keys()
            except RapidMoEError:
                return False
        if CONFIG in self.file_sizes and (shards := indexed_shards(self.folder)):
            return all(name in self.file_sizes for name, is_needed in shards.items() if is_needed)
        promised = [int(match[1]) for name in self.file_sizes if (match := _SHARD_COUNT.search(name))]
        return len(promised) >= max(promised, default=0)


def bundle_snapshot(model: HubModel) -> Snapshot | None:
    """Lists the bundle that the name stands for, or returns None for a source. It downloads only the manifest."""
    if model.quant:
        return None
    snapshot = _snapshot(model)
    return snapshot if snapshot.holds_bundle else None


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
    """Fetches what the hub's cache lacks, and returns the model's folder, or its first shard if it is a GGUF."""
    snapshot = _snapshot(model)
    repo = CachedRepo(model.repo)
    for name in snapshot.missing_files():
        call_hub(str(model), partial(repo.resume, snapshot.commit, name))
    repo.delete_incomplete_files()
    # The weights come last, so a copy that has them all is complete.
    download_small_files(model)
    folder = _fetch_files(model, sorted(snapshot.missing_files()))
    repo.write_ref(model.revision, snapshot.commit)
    return folder / min(snapshot.file_sizes) if model.quant else folder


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
    if not any(name.endswith(_WEIGHT_SUFFIXES) for name in file_sizes):
        return None
    return Snapshot(commit=commit, file_sizes=file_sizes, folder=repo.snapshot_folder(commit))


@cache
def _snapshot(model: HubModel) -> Snapshot:
    """Decides which commit the model's name stands for, and lists its files.

    Once some weights are downloaded, the name keeps standing for their commit. Otherwise a new upload to the branch
    would make an unfinished download or conversion start again.
    """
    if copy := local_copy(model):
        is_complete = copy.is_complete()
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
        if copy and copy.is_complete():
            lines.append(f"\nAnother revision is downloaded, and can be named as {other}")
    return "".join(lines)


def _list_remote_files(model: HubModel, revision: str, retry_for_s: float) -> Snapshot:
    """Asks the hub for the model's files at `revision`, which replaces the model's own.

    It downloads none of them but a bundle's manifest.
    """
    from huggingface_hub.hf_api import HfApi, RepoFile

    def list_files() -> Snapshot:
        api = HfApi()
        # This call fails at once without a network, whereas the listing would retry.
        commit = str(api.model_info(model.repo, revision=revision, timeout=_REQUEST_TIMEOUT_S).sha)
        entries = api.list_repo_tree(model.repo, recursive=True, revision=commit)
        files = [entry for entry in entries if isinstance(entry, RepoFile)]
        file_sizes = choose_files(model, {file.path: file.size for file in files})
        snapshot = Snapshot(commit=commit, file_sizes=file_sizes, folder=CachedRepo(model.repo).snapshot_folder(commit))
        if snapshot.holds_bundle:
            return _checked_bundle(model, snapshot, {file.path: file.lfs.sha256 for file in files if file.lfs})
        return snapshot

    return call_hub(str(model), list_files, retry_for_s)


def _checked_bundle(model: HubModel, snapshot: Snapshot, sha256s: Mapping[str, str]) -> Snapshot:
    """Fetches a bundle's manifest, and keeps only the files that its config calls for. Raises unless all are there.

    `sha256s` has the checksums that the hub lists, which are those of large files. They show an upload that has
    replaced only some files of an earlier bundle.
    """
    file_sizes = {name: snapshot.file_sizes[name] for name in (MANIFEST, CALIBRATION) if name in snapshot.file_sizes}
    for name, size_bytes in file_sizes.items():
        if size_bytes > MAX_RECORD_BYTES:
            raise RapidMoEError(f"The {name} of {model} has {size_bytes:,} bytes, which is too many for a bundle's.")
    if not (snapshot.folder / MANIFEST).exists():
        CachedRepo(model.repo).fetch(snapshot.commit, MANIFEST)
    manifest = read_manifest(snapshot.folder)
    for name in bundle_files(manifest):
        if name not in snapshot.file_sizes:
            raise unfinished_upload(model, f"{name} is missing")
        listed = manifest.files.get(name)
        if not listed or listed != Checksum(snapshot.file_sizes[name], sha256s.get(name, listed.sha256)):
            raise unfinished_upload(model, f"{name} is not the file that {MANIFEST} lists")
        file_sizes[name] = listed.size_bytes
    return snapshot._replace(file_sizes=file_sizes)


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
