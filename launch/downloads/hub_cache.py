"""Manages one repository's folder in Hugging Face's cache, which other programs read and write too.

In it, `blobs` holds each file under its checksum, `snapshots/COMMIT` links to a commit's files by name, and
`refs/REVISION` names the commit that a branch or tag had when it was last fetched.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rapidmoe.launch.terminal import may_use_terminal
from rapidmoe.weights.files import replacing
from rapidmoe.weights.source import hub_folder

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOCK_TIMEOUT_S = 0.2


class CachedRepo:
    """Reads and fills the cache of one repository. Its folder need not exist yet."""

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._folder = hub_folder(repo)
        self.cache_folder = self._folder.parent

    def commit_of(self, revision: str) -> str | None:
        """Returns the commit that the revision stood for when it was last fetched, or None if it never was."""
        if _COMMIT.fullmatch(revision):
            return revision
        ref = self._folder / "refs" / revision
        return ref.read_text().strip() if ref.is_file() else None

    def write_ref(self, revision: str, commit: str) -> None:
        """Records what the revision stands for, which the library does not do for a file fetched by its commit."""
        if self.commit_of(revision) == commit:
            return
        ref = self._folder / "refs" / revision
        with suppress(OSError):  # A shared cache may be read-only.
            ref.parent.mkdir(parents=True, exist_ok=True)
            with replacing(ref) as unfinished:
                unfinished.write_text(commit)

    def commits(self) -> list[str]:
        """Returns the commits that have a folder in the cache, whether or not all of their files are there."""
        return sorted(folder.name for folder in self._folder.glob("snapshots/*"))

    def snapshot_folder(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def file_sizes(self, commit: str) -> dict[str, int]:
        """Returns the size in bytes of each downloaded file of a commit, by its name in the repository."""
        folder = self.snapshot_folder(commit)
        return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}

    def incomplete_bytes(self) -> int:
        """Returns the room that incomplete files take. A download either completes or deletes them."""
        total_bytes = 0
        for path in self._incomplete_files():
            with suppress(FileNotFoundError):
                total_bytes += path.stat().st_size
        return total_bytes

    def fetch(self, commit: str, name: str) -> None:
        """Downloads one file. It runs on the caller's thread, so that Ctrl-C stops it at once."""
        from huggingface_hub import hf_hub_download

        with _progress_bars_only_on_our_terminal():
            hf_hub_download(self._repo, name, revision=commit, cache_dir=self.cache_folder)

    def delete_incomplete_files(self) -> None:
        """Deletes what killed downloads have left. A download that is still running holds its file's lock."""
        for path in self._incomplete_files():
            checksum = path.name.partition(".")[0]
            with suppress(OSError), self._locked(checksum, _LOCK_TIMEOUT_S):
                path.unlink()

    def resume(self, commit: str, name: str) -> None:
        """Completes a killed download of this file, if there is one. `huggingface_hub` would start it from scratch.

        If it cannot be completed, its remains are deleted, and a later `fetch` downloads the whole file.
        """
        if not self._incomplete_files():
            return
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._repo, name, revision=commit)
        metadata = get_hf_file_metadata(url)
        checksum = metadata.etag
        size_bytes = metadata.size
        if not (checksum and size_bytes and self._incomplete_files(checksum)):
            return
        with self._locked(checksum, timeout_s=None):
            attempts = sorted(self._incomplete_files(checksum), key=lambda path: path.stat().st_size)
            blob = self._folder / "blobs" / checksum
            if attempts and not blob.exists() and size_bytes <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                longest = attempts[-1]
                _download_remainder(longest, url=url, name=name, size_bytes=size_bytes)
                # The file may have holes, as after a power cut. The hub names a large file by its SHA-256.
                if _sha256(longest) == checksum:
                    longest.replace(blob)
            for path in attempts:
                path.unlink(missing_ok=True)

    def _incomplete_files(self, checksum: str = "") -> list[Path]:
        """Returns the unfinished downloads of the file with this checksum, or of all files."""
        return [path for path in self._folder.glob("blobs/*.incomplete") if path.name.startswith(checksum)]

    @contextmanager
    def _locked(self, checksum: str, timeout_s: float | None) -> Iterator[None]:
        """Takes `huggingface_hub`'s own lock on the file with this checksum.

        Raises TimeoutError if another process keeps the lock for `timeout_s`. With None, it waits without a limit.
        """
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        path = self.cache_folder / ".locks" / self._folder.name / f"{checksum}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(path, timeout=timeout_s):
            yield


def delete_snapshot(folder: Path, names: Collection[str]) -> None:
    """Deletes a commit's folder from the cache that it is in, with the files that no other commit has.

    It does nothing if the folder has more than the files of these `names`, or if its repository has an unfinished
    download, which the library would delete along with the last commit.
    """
    from huggingface_hub import scan_cache_dir

    repo_folder = folder.resolve().parents[1]
    has_other_files = any(path.name not in names for path in folder.iterdir())
    if has_other_files or any(repo_folder.glob("blobs/*.incomplete")):
        return
    cache = scan_cache_dir(repo_folder.parent)
    # A copy of the repository under another name has the same commits, and must keep them.
    repos = frozenset(repo for repo in cache.repos if repo.repo_path == repo_folder)
    replace(cache, repos=repos).delete_revisions(folder.name).execute()


def _download_remainder(path: Path, *, url: str, name: str, size_bytes: int) -> None:
    """Appends the bytes that an incomplete file lacks."""
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    with path.open("ab") as file:
        present_bytes = file.tell()
        if present_bytes < size_bytes:
            log.info("Resuming %s at %d%%.", name, 100 * present_bytes // size_bytes)
            http_get(url, file, resume_size=present_bytes, headers=build_hf_headers(), expected_size=size_bytes)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _progress_bars_only_on_our_terminal() -> Iterator[None]:
    """Switches the hub's progress bars off in another program's terminal, and then restores that program's setting."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    if may_use_terminal() or are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()
