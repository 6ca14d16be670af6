"""One repository's folder in Hugging Face's cache, which other programs read and write too.

In it, `blobs` holds each file under its checksum, `snapshots/COMMIT` links to a commit's files by name, and
`refs/REVISION` names the commit that a branch or tag had when it was last fetched.
"""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rapidmoe.weights.files import replacing
from rapidmoe.weights.source import hub_folder

log = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOCK_TIMEOUT_S = 0.2


class CachedRepo:
    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._folder = hub_folder(repo)
        self.cache = self._folder.parent

    def commit_of(self, revision: str) -> str | None:
        """Returns the commit that the revision stood for when it was last fetched."""
        if _COMMIT.fullmatch(revision):
            return revision
        ref = self._folder / "refs" / revision
        return ref.read_text().strip() if ref.is_file() else None

    def remember(self, revision: str, commit: str) -> None:
        """Records what the revision stands for, which the library does not do for a file fetched by its commit."""
        if self.commit_of(revision) == commit:
            return
        ref = self._folder / "refs" / revision
        with suppress(OSError):  # a shared cache may be read-only
            ref.parent.mkdir(parents=True, exist_ok=True)
            with replacing(ref) as unfinished:
                unfinished.write_text(commit)

    def commits(self) -> list[str]:
        return sorted(folder.name for folder in self._folder.glob("snapshots/*"))

    def snapshot_folder(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def file_sizes(self, commit: str) -> dict[str, int]:
        folder = self.snapshot_folder(commit)
        return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}

    def part_bytes(self) -> int:
        """Returns the room that unfinished files take. A download either completes or deletes them."""
        total = 0
        for part in self._parts():
            with suppress(FileNotFoundError):
                total += part.stat().st_size
        return total

    def fetch(self, commit: str, name: str) -> None:
        """Downloads one file. It runs on the caller's thread, so that Ctrl-C stops it at once."""
        from huggingface_hub import hf_hub_download

        hf_hub_download(self._repo, name, revision=commit, cache_dir=self.cache)

    def delete_parts(self) -> None:
        """Deletes what killed downloads have left. A download that is still running holds its file's lock."""
        for part in self._parts():
            with suppress(OSError), self._locked(part.name.partition(".")[0], _LOCK_TIMEOUT_S):
                part.unlink()

    def resume(self, commit: str, name: str) -> None:
        """Completes a killed download of this file, if there is one, which the library would start again."""
        if not self._parts():
            return
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self._repo, name, revision=commit)
        metadata = get_hf_file_metadata(url)
        checksum, size_bytes = metadata.etag, metadata.size
        if not (checksum and size_bytes and self._parts(checksum)):
            return
        with self._locked(checksum, None):
            parts = sorted(self._parts(checksum), key=lambda part: part.stat().st_size)
            blob = self._folder / "blobs" / checksum
            if parts and not blob.exists() and size_bytes <= constants.MAX_HTTP_DOWNLOAD_SIZE:
                longest = parts[-1]
                with longest.open("ab") as file:
                    if (held_bytes := file.tell()) < size_bytes:
                        log.info("Resuming %s at %d%%.", name, 100 * held_bytes // size_bytes)
                        headers = build_hf_headers()
                        http_get(url, file, resume_size=held_bytes, headers=headers, expected_size=size_bytes)
                # A part may have holes, as after a power cut. The hub names a large file by its SHA-256.
                with longest.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() == checksum:
                        longest.replace(blob)
            for part in parts:
                part.unlink(missing_ok=True)

    def _parts(self, checksum: str = "") -> list[Path]:
        return [part for part in self._folder.glob("blobs/*.incomplete") if part.name.startswith(checksum)]

    @contextmanager
    def _locked(self, checksum: str, timeout_s: float | None) -> Iterator[None]:
        """Takes the library's own lock on a file. Raises TimeoutError if another process keeps it."""
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        path = self.cache / ".locks" / self._folder.name / f"{checksum}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(path, timeout=timeout_s):
            yield
