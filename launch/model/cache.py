"""Names, lists and deletes the bundles in `RAPIDMOE_HOME`, both those converted here and those downloaded."""

import glob
import hashlib
import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn, get_args
from urllib.parse import quote, unquote

from rapidmoe.launch.downloads import hub
from rapidmoe.launch.downloads.hub_cache import delete_snapshot
from rapidmoe.launch.downloads.hub_model import MAIN, HubModel
from rapidmoe.moe.recipes import RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.home import expand_user, rapidmoe_home
from rapidmoe.protocols.printing import printable, table
from rapidmoe.store.bundle import CALIBRATION, UNFINISHED, Bundle
from rapidmoe.store.manifest import MANIFEST, read_manifest
from rapidmoe.store.provenance import hub_commit
from rapidmoe.store.version1 import STAMPED_FILE
from rapidmoe.weights.files import locked
from rapidmoe.weights.gguf_model import shards_of
from rapidmoe.weights.source import source_path

log = logging.getLogger(__name__)

_DOWNLOAD_SUFFIX = "download"  # A converted bundle's folder ends in its recipe instead.

_State = Literal["ready", "calibrated", "unfinished", "unusable"]


class _Entry(NamedTuple):
    """Describes one bundle's folder in the cache."""

    folder: Path
    state: _State
    recipe: str | None
    source: str | None = None  # It is a hub id as the user named it, or a path.
    hub_model: HubModel | None = None  # It is the source on the hub, at its commit if the bundle records that.
    snapshot: Path | None = None  # A downloaded bundle's files are in this folder of Hugging Face's cache.


def home() -> Path:
    """Returns the folder that holds the cached bundles."""
    return rapidmoe_home() / "bundles"


def folder_for(source: Path | HubModel, recipe: RecipeName) -> Path:
    """Returns the folder of a source's bundle in the cache. A local source gets a new one when its files change."""
    if isinstance(source, HubModel):
        return home() / f"{_stem(source)}.{recipe}"
    return home() / f"{source.name.removesuffix('.gguf')}-{_stamp(source)}.{recipe}"


def download_folder(model: HubModel) -> Path:
    """Returns the folder of a bundle from the hub. It holds links to the files in Hugging Face's cache."""
    return home() / f"{_stem(model)}.{_DOWNLOAD_SUFFIX}"


def is_whole_download(folder: Path) -> bool:
    """Tells whether a `download_folder` has no broken link, as an interruption or `hf cache rm` would leave."""
    return (folder / MANIFEST).exists() and all(path.exists() for path in folder.iterdir() if path.is_symlink())


def _stem(model: HubModel) -> str:
    name = str(model._replace(revision=MAIN)).replace("/", "--").replace(":", "--")
    revision = "" if model.revision == MAIN else f"@{quote(model.revision, safe='')}"
    return f"{name}{revision}"


def _stamp(source: Path) -> str:
    """Hashes the paths, sizes and times of a local source's files. Existing bundles are found by this hash."""
    if source.is_dir():
        paths = sorted(path for path in source.glob("*") if STAMPED_FILE.fullmatch(path.name))
    else:
        paths = shards_of(source)
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:12]


def bundles_of_file(gguf: Path, recipe: RecipeName) -> list[Path]:
    """Returns the finished bundles that were converted from a GGUF at this path, whatever the file holds today."""
    folders = home().glob(f"{glob.escape(gguf.name.removesuffix('.gguf'))}-*.{recipe}")
    return [folder for folder in sorted(folders) if _read_entry(folder).source == str(gguf)]


def listing() -> str:
    """Returns the table that `rapidmoe cache ls` prints."""
    entries = _entries()
    if not entries:
        return f"There are no bundles in {home()}."
    rows = []
    total_bytes = 0
    bytes_by_snapshot = {}
    for entry in entries:
        size_bytes = _folder_bytes(entry.folder)
        total_bytes += size_bytes
        if entry.snapshot:
            bytes_by_snapshot[entry.snapshot] = _linked_bytes(entry.folder)
            size_bytes += bytes_by_snapshot[entry.snapshot]
        rows.append([entry.folder.name, entry.state, _gb(size_bytes), entry.source or "", _gb(_download_bytes(entry))])
    bundles = table(["Name", "State", "Size", "Source", "Its download"], rows)
    totals = f"{_gb(total_bytes) or '0 GB'} in {home()}"
    if downloaded_bytes := sum(bytes_by_snapshot.values()):
        totals += f", and {_gb(downloaded_bytes)} of downloaded bundles in Hugging Face's cache"
    return printable(f"{bundles}\n\n{totals}.")


def remove(names: Sequence[str], recipe: RecipeName | None) -> None:
    """Deletes the bundles with these names or sources. Nothing is deleted unless every name is known.

    If `recipe` is given, bundles of other recipes are left alone.
    """
    entries = [entry for entry in _entries() if recipe in (None, entry.recipe)]
    to_delete: dict[Path, _Entry] = {}
    for name in names:
        if not name:  # As a path, it would stand for the model in the current folder.
            raise RapidMoEError("A bundle's name cannot be empty.")
        matches = _matching_entries(name, entries)
        if not matches:
            raise RapidMoEError(f"{home()} has no such bundle of {name}. `rapidmoe cache ls` shows what it has.")
        to_delete |= {entry.folder: entry for entry in matches}
    for folder, entry in to_delete.items():
        if entry.snapshot and not folder.is_symlink():
            _delete_download(folder, entry.snapshot)
            continue
        size_bytes = _folder_bytes(folder)
        _delete(folder)
        log.info("Deleted %s (%s).", folder, _gb(size_bytes) or "empty")
        download_bytes = _download_bytes(entry)
        if entry.hub_model and download_bytes:
            log.info(
                "Its download remains (%s). To delete the whole repository: hf cache rm model/%s",
                _gb(download_bytes),
                entry.hub_model.repo,
            )


def _matching_entries(name: str, entries: Sequence[_Entry]) -> list[_Entry]:
    """Returns the entries that a name stands for. It may be a folder's name, a folder's path or a source."""
    path = expand_user(name).absolute()
    source: Path | HubModel = path
    if not path.exists():
        source = HubModel.parse(name) or path
    if isinstance(source, Path):
        with suppress(RapidMoEError):
            source = source_path(source)
    folders = [home() / name, path, *(folder_for(source, recipe) for recipe in get_args(RecipeName))]
    return [entry for entry in entries if entry.folder in folders or entry.source == str(source)]


def _entries() -> list[_Entry]:
    """Describes every bundle's folder in the cache, including those that are unfinished or unusable."""
    paths = sorted(home().glob("*"))
    suffixes = (*get_args(RecipeName), _DOWNLOAD_SUFFIX)
    return [_read_entry(path) for path in paths if _suffix(path) in suffixes and not path.is_file()]


def _suffix(folder: Path) -> str:
    return folder.suffix.removeprefix(".")


def _read_entry(folder: Path) -> _Entry:
    if _suffix(folder) == _DOWNLOAD_SUFFIX:
        return _read_download(folder)
    try:
        bundle = Bundle(folder)
        is_calibrated = bundle.calibration() is not None
    except RapidMoEError:
        is_unfinished = (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()
        return _Entry(folder=folder, state="unfinished" if is_unfinished else "unusable", recipe=_suffix(folder))
    hub_model = HubModel.parse(bundle.source or "")
    return _Entry(
        folder=folder,
        state="calibrated" if is_calibrated else "ready",
        recipe=_suffix(folder),
        source=bundle.name if hub_model or not bundle.source else bundle.source,
        hub_model=hub_model,
    )


def _read_download(folder: Path) -> _Entry:
    """Describes a downloaded bundle. Its source is the name under which it was downloaded."""
    commit = hub_commit(folder / MANIFEST)
    if commit is None:
        return _Entry(folder=folder, state="unfinished", recipe=None)
    recipe = None
    state: _State = "unusable" if is_whole_download(folder) else "unfinished"
    with suppress(RapidMoEError):
        recipe = read_manifest(folder).origin.recipe
        if state != "unfinished":
            state = "calibrated" if Bundle(folder).calibration() else "ready"
    revision = unquote(folder.stem.partition("@")[2]) or MAIN
    return _Entry(
        folder=folder,
        state=state,
        recipe=recipe,
        source=str(HubModel(commit.repo, quant=None, revision=revision)),
        snapshot=(folder / MANIFEST).readlink().parent,
    )


def _delete_download(folder: Path, snapshot: Path) -> None:
    """Deletes a downloaded bundle, with its files in Hugging Face's cache unless something else there needs them."""
    size_bytes = _linked_bytes(folder)
    commit = hub_commit(folder / MANIFEST)
    assert commit
    names = {path.name for path in folder.iterdir()} | {CALIBRATION}  # The link to that may have been deleted.
    _delete(folder)
    has_another_name = any(entry.snapshot == snapshot for entry in _entries())
    if snapshot.exists() and not has_another_name:
        delete_snapshot(snapshot, names)
    if has_another_name:
        log.info("Deleted %s. Its files remain, because the cache has them under another name too.", folder)
    elif snapshot.exists():
        log.info(
            "Deleted %s. Its files remain in Hugging Face's cache, which has other or unfinished files of that "
            "repository. To delete the whole repository: hf cache rm model/%s",
            folder,
            commit.repo,
        )
    else:
        log.info("Deleted %s and its download (%s).", folder, _gb(size_bytes) or "empty")


def _delete(folder: Path) -> None:
    """Deletes a bundle's folder, or only the link if it is a symbolic link. Raises if another command has locked it."""

    def refuse() -> NoReturn:
        raise RapidMoEError(f"{folder} is being converted, downloaded or calibrated. Stop that first.")

    if folder.is_symlink():  # What it points to is the user's own.
        folder.unlink()
        return
    with locked(folder, refuse):
        # The manifest goes first, so that what an interruption leaves is never served.
        (folder / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(folder)


def _folder_bytes(folder: Path) -> int:
    total_bytes = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A conversion may be renaming it.
            total_bytes += path.lstat().st_size
    return total_bytes


def _linked_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_symlink() and path.exists())


def _download_bytes(entry: _Entry) -> int:
    """Returns the size of the bundle's source in the hub's cache, or 0 if the source is local or is not there."""
    copy = hub.local_copy(entry.hub_model) if entry.hub_model else None
    return sum(copy.file_sizes.values()) if copy else 0


def _gb(size_bytes: int) -> str:
    """Formats a size, and leaves zero blank."""
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes else ""
