"""Names, lists and deletes the bundles in `RAPIDMOE_HOME`."""

import glob
import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn, get_args
from urllib.parse import quote

from rapidmoe.launch.downloads import hub
from rapidmoe.launch.downloads.hub_model import MAIN, HubModel
from rapidmoe.moe.recipes import RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable, table
from rapidmoe.store.bundle import UNFINISHED, Bundle
from rapidmoe.store.manifest import MANIFEST
from rapidmoe.store.version1 import STAMPED_FILE
from rapidmoe.weights.files import locked
from rapidmoe.weights.gguf_model import shards_of
from rapidmoe.weights.source import source_path

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    """Describes one bundle's folder in the cache."""

    folder: Path
    state: Literal["ready", "calibrated", "unfinished", "unusable"]
    source: str | None = None  # It is a hub id as the user named it, or a path.
    hub_model: HubModel | None = None  # It is the source on the hub, at its commit if the bundle records that.


def expand_user(path: str | Path) -> Path:
    """Expands `~` and `~user`. Unlike pathlib's method, it does not raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def home() -> Path:
    """Returns the folder that holds the cached bundles."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rapidmoe"
    return expand_user(os.environ.get("RAPIDMOE_HOME") or default).absolute() / "bundles"


def folder_for(source: Path | HubModel, recipe: RecipeName) -> Path:
    """Returns the folder of a source's bundle in the cache. A local source gets a new one when its files change."""
    if isinstance(source, HubModel):
        name = str(source._replace(revision=MAIN)).replace("/", "--").replace(":", "--")
        revision = "" if source.revision == MAIN else f"@{quote(source.revision, safe='')}"
        return home() / f"{name}{revision}.{recipe}"
    return home() / f"{source.name.removesuffix('.gguf')}-{_stamp(source)}.{recipe}"


def _stamp(source: Path) -> str:
    """Hashes the paths, sizes and times of a local source's files. Existing bundles are found by this hash."""
    if source.is_dir():
        paths = sorted(path for path in source.glob("*") if STAMPED_FILE.fullmatch(path.name))
    else:
        paths = shards_of(source)
    files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:12]


def bundles_of_file(gguf: Path) -> list[Path]:
    """Returns the finished bundles that were converted from a GGUF at this path, whatever the file holds today."""
    folders = home().glob(f"{glob.escape(gguf.name.removesuffix('.gguf'))}-*")
    return [folder for folder in sorted(folders) if _read_entry(folder).source == str(gguf)]


def listing() -> str:
    """Returns the table that `rapidmoe cache ls` prints."""
    entries = _entries()
    if not entries:
        return f"There are no bundles in {home()}."
    rows = []
    total_bytes = 0
    for entry in entries:
        size_bytes = _folder_bytes(entry.folder)
        total_bytes += size_bytes
        rows.append([entry.folder.name, entry.state, _gb(size_bytes), entry.source or "", _gb(_download_bytes(entry))])
    bundles = table(["Name", "State", "Size", "Source", "Its download"], rows)
    return printable(f"{bundles}\n\n{_gb(total_bytes) or '0 GB'} in {home()}.")


def remove(names: Sequence[str], recipe: RecipeName | None) -> None:
    """Deletes the bundles with these names or sources. Nothing is deleted unless every name is known.

    If `recipe` is given, bundles of other recipes are left alone.
    """
    entries = [entry for entry in _entries() if recipe in (None, _recipe_of(entry.folder))]
    to_delete: dict[Path, _Entry] = {}
    for name in names:
        matches = _matching_entries(name, entries)
        if not matches:
            raise RapidMoEError(f"{home()} has no such bundle of {name}. `rapidmoe cache ls` shows what it has.")
        to_delete |= {entry.folder: entry for entry in matches}
    for folder, entry in to_delete.items():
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
    return [_read_entry(path) for path in paths if _recipe_of(path) in get_args(RecipeName) and not path.is_file()]


def _recipe_of(folder: Path) -> str:
    """Returns the suffix of a folder's name, which for a cached bundle is its recipe."""
    return folder.suffix.removeprefix(".")


def _read_entry(folder: Path) -> _Entry:
    try:
        bundle = Bundle(folder)
        is_calibrated = bundle.calibration() is not None
    except RapidMoEError:
        is_unfinished = (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()
        return _Entry(folder=folder, state="unfinished" if is_unfinished else "unusable")
    hub_model = HubModel.parse(bundle.source or "")
    return _Entry(
        folder=folder,
        state="calibrated" if is_calibrated else "ready",
        source=bundle.name if hub_model else bundle.source,
        hub_model=hub_model,
    )


def _delete(folder: Path) -> None:
    """Deletes a bundle's folder, or only the link if it is a symbolic link. Raises if another command has locked it."""

    def refuse() -> NoReturn:
        raise RapidMoEError(f"{folder} is being converted or calibrated. Stop that first.")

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


def _download_bytes(entry: _Entry) -> int:
    """Returns the size of the bundle's source in the hub's cache, or 0 if the source is local or is not there."""
    copy = hub.local_copy(entry.hub_model) if entry.hub_model else None
    return sum(copy.file_sizes.values()) if copy else 0


def _gb(size_bytes: int) -> str:
    """Formats a size, and leaves zero blank."""
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes else ""
