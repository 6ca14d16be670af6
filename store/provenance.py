"""Tells where a bundle came from, without giving away the converter's paths or trusting a stranger's.

A bundle may be uploaded, so its manifest holds only a random key for a source on disk. The path behind that key is
kept in the converter's own state folder.
"""

import os
import re
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from rapidmoe.protocols.home import state_folder

_LOCAL_KEY = re.compile(r"local:([0-9a-f]{32})")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*([@:][\w./+@:-]+)?")
_SNAPSHOT_FOLDER = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")
# `git clone` and `hf download --local-dir` leave these in the folder that they fill.
_DOWNLOAD_MARKS = (".git", ".cache/huggingface/download")


class HubCommit(NamedTuple):
    """Names a commit of a repository on the hub."""

    repo: str
    commit: str


def hub_commit(manifest_path: Path) -> HubCommit | None:
    """Returns the commit that a manifest belongs to, if it is in Hugging Face's cache or is a link into that."""
    paths = [manifest_path, manifest_path.readlink()] if manifest_path.is_symlink() else [manifest_path]
    for path in paths:
        if match := _SNAPSHOT_FOLDER.fullmatch(str(path.parent)):
            owner, name, commit = match.groups()
            return HubCommit(repo=f"{owner}/{name}", commit=commit)
    return None


def is_download(manifest_path: Path) -> bool:
    """Tells whether a manifest was downloaded, and so may be a stranger's."""
    has_mark = any((manifest_path.parent / mark).exists() for mark in _DOWNLOAD_MARKS)
    return has_mark or hub_commit(manifest_path) is not None


def local_location(source: Path) -> str:
    """Remembers the path of a source, and returns the `source_location` that stands for it in a manifest."""
    key = uuid.uuid4().hex
    with suppress(OSError):  # That must not fail a conversion. The bundle merely will not know its source.
        _sources_folder().mkdir(parents=True, exist_ok=True)
        for link in _sources_folder().iterdir():
            if link.is_symlink() and link.readlink() == source.absolute():
                return f"local:{link.name}"
        (_sources_folder() / key).symlink_to(source.absolute())
    return f"local:{key}"


def source_at(location: str, *, is_downloaded: bool) -> str | None:
    """Returns the Hugging Face id or the absolute path that a `source_location` stands for, or None if it is unknown.

    The first release wrote the path itself, as a file: URL. In a download, that is a path on another machine.
    """
    if match := _LOCAL_KEY.fullmatch(location):
        with suppress(OSError):
            return str((_sources_folder() / match[1]).readlink())
        return None
    if location.startswith("file:///") and not is_downloaded:
        return os.fsdecode(unquote_to_bytes(location.removeprefix("file://")))
    return location if _HUB_ID.fullmatch(location) else None


def _sources_folder() -> Path:
    """Returns the folder that has a link to each source on disk, under its key."""
    return state_folder() / "sources"
