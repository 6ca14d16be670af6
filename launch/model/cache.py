"""The bundles in `RAPIDMOE_HOME`."""

import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn, get_args
from urllib.parse import quote

from rapidmoe.launch.downloads import hub
from rapidmoe.launch.downloads.hub import HubModel
from rapidmoe.moe.recipes import RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable, table
from rapidmoe.store.bundle import MANIFEST, UNFINISHED, Bundle
from rapidmoe.store.version1 import STAMPED_FILE
from rapidmoe.weights.files import locked
from rapidmoe.weights.gguf_model import shards_of
from rapidmoe.weights.source import source_path

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    folder: Path
    state: str
    source: str | None  # a hub id as the user named it, or a path
    download: HubModel | None  # the source on the hub, at its commit if the bundle records that


def expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


def home() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rapidmoe"
    return expanded(os.environ.get("RAPIDMOE_HOME") or default).absolute() / "bundles"


def folder_for(source: Path | HubModel, recipe: RecipeName) -> Path:
    """A local source gets a new place when its files change."""
    if isinstance(source, HubModel):
        name = str(source._replace(revision=hub.MAIN)).replace("/", "--").replace(":", "--")
        revision = "" if source.revision == hub.MAIN else f"@{quote(source.revision, safe='')}"
        return home() / f"{name}{revision}.{recipe}"
    own = (path for path in source.glob("*") if STAMPED_FILE.fullmatch(path.name))
    paths = [path for path in (sorted(own) if source.is_dir() else shards_of(source)) if path.exists()]
    stamp = repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
    return home() / f"{source.name.removesuffix('.gguf')}-{hashlib.sha256(stamp.encode()).hexdigest()[:12]}.{recipe}"


def listing() -> str:
    if not (entries := _entries()):
        return f"There are no bundles in {home()}."
    rows = [
        [each.folder.name, each.state, _gb(_size_bytes(each.folder)), each.source or "", _gb(_download_bytes(each))]
        for each in entries
    ]
    total = _gb(sum(_size_bytes(each.folder) for each in entries)) or "0 GB"
    text = f"{table(['Name', 'State', 'Size', 'Source', 'Its download'], rows)}\n\n{total} in {home()}."
    return printable(text)


def remove(names: Sequence[str], recipe: RecipeName | None) -> None:
    """Nothing is deleted unless every name is known."""
    entries = [each for each in _entries() if recipe in (None, each.folder.suffix[1:])]
    doomed: dict[Path, _Entry] = {}
    for name in names:
        source, folders = _meanings(name)
        if not (found := {each.folder: each for each in entries if each.folder in folders or each.source == source}):
            raise RapidMoEError(f"{home()} has no such bundle of {name}. `rapidmoe cache ls` shows what it has.")
        doomed |= found
    for folder, entry in doomed.items():
        size = _size_bytes(folder)
        _delete(folder)
        log.info("Deleted %s (%s).", folder, _gb(size) or "empty")
        if entry.download and (size := _download_bytes(entry)):
            repo = entry.download.repo
            log.info("Its download remains (%s). To delete the whole repository: hf cache rm model/%s", _gb(size), repo)


def _meanings(name: str) -> tuple[str, list[Path]]:
    """The source that a name may stand for, and the folders."""
    path = expanded(name).absolute()
    folders: list[Path] = [home() / name, path]
    source: Path | HubModel = path if path.exists() else HubModel.parse(name) or path
    with suppress(RapidMoEError):
        source = source_path(source) if isinstance(source, Path) else source
    return str(source), folders + [folder_for(source, recipe) for recipe in get_args(RecipeName)]


def _entries() -> list[_Entry]:
    entries = []
    for folder in sorted(home().glob("*")):
        if folder.suffix[1:] not in get_args(RecipeName) or folder.is_file():
            continue
        try:
            bundle = Bundle(folder)
            download = HubModel.parse(bundle.source)
            source = bundle.name if download else bundle.source
            entries.append(_Entry(folder, "calibrated" if bundle.calibration() else "ready", source, download))
        except RapidMoEError:
            unfinished = (folder / UNFINISHED).exists() and not (folder / MANIFEST).exists()
            entries.append(_Entry(folder, "unfinished" if unfinished else "unusable", None, None))
    return entries


def _delete(folder: Path) -> None:
    def refuse() -> NoReturn:
        raise RapidMoEError(f"{folder} is being converted or calibrated. Stop that first.")

    if folder.is_symlink():  # what it points to is the user's own
        folder.unlink()
        return
    with locked(folder, refuse):
        (folder / MANIFEST).unlink(missing_ok=True)  # first, so that what an interruption leaves is never served
        shutil.rmtree(folder)


def _size_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # a conversion may be renaming it
            total += path.lstat().st_size
    return total


def _download_bytes(entry: _Entry) -> int:
    copy = hub.downloaded(entry.download) if entry.download else None
    return sum(copy.sizes.values()) if copy else 0


def _gb(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes else ""
