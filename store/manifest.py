"""Defines a bundle's manifest: its config, and the checksum of every other file (docs/internals/bundle.md)."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rapidmoe.layers.config import ModelConfig
from rapidmoe.moe.recipes import RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import decode_text
from rapidmoe.store.version1_config import upgrade_config

FORMAT_VERSION = 2
MANIFEST = "manifest.json"

# With the small chunks of `hashlib.file_digest`, a thread would spend most of its time waiting for the GIL.
_CHUNK_BYTES = 8 << 20


class Checksum(Struct, frozen=True):
    """Identifies a file's contents by their size and hash."""

    size_bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        """Reads a whole file, and returns its size and SHA-256."""
        digest = hashlib.sha256()
        # A small file gets a small buffer. The extra byte keeps the buffer from being empty.
        chunk = memoryview(bytearray(min(path.stat().st_size + 1, _CHUNK_BYTES)))
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(chunk):
                digest.update(chunk[:size])
            return cls(size_bytes=file.tell(), sha256=digest.hexdigest())


class Origin(Struct, frozen=True):
    """Says what a bundle was made from. A conversion resumes only if its own origin is the same."""

    recipe: RecipeName
    source_fingerprint: str
    calibration_sha256: str


class Manifest(Struct, frozen=True, kw_only=True):
    """Says where a bundle came from, which model it holds, and which files it must have."""

    format_version: int
    source: str
    source_location: str  # This is a Hugging Face id or a file: URL.
    origin: Origin
    config: ModelConfig
    config_sha256: str
    files: dict[str, Checksum]


class _Version(Struct):
    """Reads only a manifest's version, which decides how the rest is read."""

    format_version: int


def json_digest(value: object) -> str:
    """Returns the SHA-256 of a value as compact JSON with sorted keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def damaged(folder: Path, how: str) -> RapidMoEError:
    """Returns the error for a damaged bundle, for the caller to raise. `how` says what is wrong with it."""
    return RapidMoEError(
        f"The bundle {folder} is damaged: {how}. Restore it from a copy, or delete it and convert again."
    )


def read_manifest(folder: Path) -> Manifest:
    """Reads a manifest of any released version. An older one is upgraded in memory, and stays as it is on disk."""
    try:
        fields: dict[str, Any] = msgspec.json.decode(decode_text((folder / MANIFEST).read_bytes()))
        version = msgspec.convert(fields, _Version).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise RapidMoEError(
                f"The bundle {folder} has format version {version}, and this RapidMoE reads versions 1 to "
                f"{FORMAT_VERSION}. Upgrade RapidMoE, or convert the model again."
            )
        # The digest is of the config as it was written, since a later release may give it more fields.
        if json_digest(fields["config"]) != fields["config_sha256"]:
            raise damaged(folder, f"the config in {MANIFEST} does not match its checksum")
        if version == 1:
            fields["config"] = upgrade_config(fields["config"])
        return msgspec.convert(fields, Manifest)
    except (OSError, UnicodeError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read ({error})") from None
