"""Defines a bundle's manifest: its config, and the checksum of every other file (docs/internals/bundle.md)."""

import hashlib
import stat
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import TensorSpecs, total_bytes
from rapidmoe.models.common.mtp import mtp_config
from rapidmoe.moe.recipes import SPLIT_RECIPES, RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import LayerCount
from rapidmoe.protocols.printing import escaped
from rapidmoe.protocols.text import decode_text
from rapidmoe.store import mtp
from rapidmoe.store.layout import MTP_HEAD, bundle_tensors, mtp_head_tensors, residual_file
from rapidmoe.store.provenance import hub_commit, is_download
from rapidmoe.store.version1_config import upgrade_config

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
MAX_RECORD_BYTES = 4 << 20  # A manifest or a calibration of 256 layers takes less than 1 MiB.

_MAX_JSON_BYTES = 128 << 20  # The largest tokenizers take about 35 MB.
_MAX_HEADER_BYTES = 1 << 16  # This includes the padding between a file's tensors.
_LFS_POINTER = b"version https://git-lfs"

# With the small chunks of `hashlib.file_digest`, a thread would spend most of its time waiting for the GIL.
HASHED_CHUNK_BYTES = 8 << 20


class Checksum(Struct, frozen=True):
    """Identifies a file's contents by their size and hash."""

    size_bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        """Reads a whole file, and returns its size and SHA-256."""
        digest = hashlib.sha256()
        # A small file gets a small buffer. The extra byte keeps the buffer from being empty.
        chunk = memoryview(bytearray(min(path.stat().st_size + 1, HASHED_CHUNK_BYTES)))
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(chunk):
                digest.update(chunk[:size])
            return cls(size_bytes=file.tell(), sha256=digest.hexdigest())


class Origin(Struct, frozen=True):
    """Says what a bundle was made from. A conversion resumes only if its own origin is the same."""

    recipe: RecipeName
    source_fingerprint: str
    calibration_sha256: str
    narrow_matrices: bool = False


class Manifest(Struct, frozen=True, kw_only=True):
    """Says where a bundle came from, which model it holds, and which files it must have."""

    format_version: int
    source: str
    source_location: str  # `provenance.source_at` reads this.
    origin: Origin
    config: ModelConfig
    config_sha256: str
    files: dict[str, Checksum]

    @property
    def stages(self) -> int:
        """Returns the number of stages that the residuals have. If one layer has a second, all must."""
        lists_second = any(residual_file(layer, stage=2) in self.files for layer in self.config.moe_layers)
        return SPLIT_RECIPES[self.origin.recipe].max_stages if lists_second else 1

    def tensors(self) -> dict[str, TensorSpecs]:
        """Returns the tensors that each of its files of weights must have, by the file's name."""
        tensors = bundle_tensors(self.config, SPLIT_RECIPES[self.origin.recipe], self.stages)
        if MTP_HEAD in self.files and (head := mtp_config(self.config)):
            tensors[MTP_HEAD] = mtp_head_tensors(head)
        return tensors


class _Version(Struct):
    """Reads only a manifest's version, which decides how the rest is read."""

    format_version: int


def json_digest(value: object) -> str:
    """Returns the SHA-256 of a value as compact JSON with sorted keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def damaged(folder: Path, how: str, name: str | None = None) -> RapidMoEError:
    """Returns the error for a damaged bundle, for the caller to raise. `how` says what is wrong with it.

    `name` is the file at fault, if a good copy of that one file would mend the bundle.
    """
    commit = hub_commit(folder / MANIFEST)
    if commit and name:
        command = f"hf download {commit.repo} {name} --revision {commit.commit} --force-download"
        remedy = f"Download it again with `{command}`. If that does not help, the upload itself is damaged."
    elif is_download(folder / MANIFEST):
        remedy = "Download it again. If that does not help, the upload itself is damaged."
    else:
        remedy = "Restore it from a copy, or delete it and convert again."
    return RapidMoEError(f"The bundle {folder} is damaged: {escaped(how)}. {remedy}")


def require_content(path: Path) -> None:
    """Raises if a file is only the pointer that `git clone` leaves when Git LFS is not installed."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise RapidMoEError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_record(path: Path) -> str:
    """Returns the text of a file whose size no manifest gives. Raises ValueError if it cannot be such a record."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_RECORD_BYTES:
        raise ValueError(f"it is not a file of at most {MAX_RECORD_BYTES >> 20} MiB")
    require_content(path)
    return decode_text(path.read_bytes())


def read_manifest(folder: Path) -> Manifest:
    """Reads a manifest of any released version. An older one is upgraded in memory, and stays as it is on disk.

    It may be a stranger's, so its names are made safe to print, and its sizes are checked against its config.
    """
    try:
        fields: dict[str, Any] = msgspec.json.decode(read_record(folder / MANIFEST))
        version = msgspec.convert(fields, _Version).format_version
        if not 1 <= version <= FORMAT_VERSION:
            raise RapidMoEError(
                f"The bundle {folder} has format version {version}, and this RapidMoE reads versions 1 to "
                f"{FORMAT_VERSION}. Upgrade RapidMoE, or convert the model again."
            )
        # The digest is of the config as it was written, since a later release may give it more fields.
        if json_digest(fields["config"]) != fields["config_sha256"]:
            raise damaged(folder, f"the config in {MANIFEST} does not match its checksum", MANIFEST)
        if version == 1:
            fields["config"] = upgrade_config(fields["config"])
        manifest = msgspec.convert(fields, Manifest)
        msgspec.convert(manifest.config.num_layers, LayerCount)
    except (OSError, ValueError, KeyError, TypeError, RecursionError, msgspec.DecodeError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read ({error})", MANIFEST) from None
    _check_sizes(folder, manifest)
    config = msgspec.structs.replace(manifest.config, architecture=escaped(manifest.config.architecture))
    return msgspec.structs.replace(manifest, source=escaped(manifest.source), config=config)


def _check_sizes(folder: Path, manifest: Manifest) -> None:
    """Raises if a file is listed as larger than the config allows. The plan then bounds what is downloaded and read."""
    max_bytes = {name: total_bytes(specs) + _MAX_HEADER_BYTES for name, specs in manifest.tensors().items()}
    max_bytes[mtp.MTP] = mtp.max_bytes(manifest.config)
    for name, checksum in manifest.files.items():
        if checksum.size_bytes > max_bytes.get(name, _MAX_JSON_BYTES):
            raise damaged(folder, f"{MANIFEST} gives {name} more bytes than this model can have")
