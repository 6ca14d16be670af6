"""A converted model on disk (docs/bundle.md)."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote_to_bytes

import msgspec
from msgspec import Struct

from rapidmoe.layers.config import ModelConfig
from rapidmoe.moe.profile import Calibration, Profile
from rapidmoe.moe.recipes import SPLIT_RECIPES, RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import decode_text
from rapidmoe.store import refresh
from rapidmoe.store.model_store import ModelSpec, ModelStore
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.files import Part, read_part, replacing
from rapidmoe.weights.parallel import on_all_cores
from rapidmoe.weights.planes import ExpertFormat, ExpertSource

FORMAT_VERSION = 1


MANIFEST = "manifest.json"
UNFINISHED = "converting.json"  # stands in for the manifest during a conversion
PROFILE = "profile.json"
CALIBRATION = "calibration.json"  # outside the manifest, so that one rename replaces it
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "chat.json"
EMBEDDING = "embedding.gguf"
HEAD = "head.gguf"

_CHUNK_BYTES = 8 << 20  # in `hashlib.file_digest`'s small ones, a thread would mostly wait for the GIL
_CHECKING_THREADS = 4


def layer_file(layer: int) -> str:
    return f"layer-{layer:03}.gguf"


def residual_file(layer: int) -> str:
    return f"residual-{layer:03}.gguf"


def layer_files(config: ModelConfig, layer: int) -> list[str]:
    return [layer_file(layer), residual_file(layer)] if layer in config.moe_layers else [layer_file(layer)]


def bundle_files(config: ModelConfig) -> list[str]:
    """All but the manifest."""
    per_layer = [name for layer in range(config.layers) for name in layer_files(config, layer)]
    return [PROFILE, TOKENIZER, TOKENIZER_CONFIG, EMBEDDING, HEAD, *per_layer]


class Checksum(Struct, frozen=True):
    size_bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        digest, chunk = hashlib.sha256(), memoryview(bytearray(min(path.stat().st_size + 1, _CHUNK_BYTES)))
        with path.open("rb", buffering=0) as file:
            while size := file.readinto(chunk):
                digest.update(chunk[:size])
            return cls(file.tell(), digest.hexdigest())


class Origin(Struct, frozen=True):
    """What a bundle was made from. A conversion resumes only under an equal one."""

    recipe: RecipeName
    source_fingerprint: str
    calibration_sha256: str


class Manifest(Struct, frozen=True):
    format_version: int
    source: str
    source_location: str  # a Hugging Face id or a file: URL
    origin: Origin
    config: ModelConfig
    config_sha256: str
    files: dict[str, Checksum]


class _Version(Struct):
    format_version: int


class _Sealed(Struct):
    calibration: object
    sha256: str


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


def write_json(path: Path, value: object) -> None:
    with replacing(path) as unfinished:
        unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_manifest(folder: Path, source: str, location: str, origin: Origin, config: ModelConfig) -> None:
    names = bundle_files(config)
    files = dict(zip(names, on_all_cores(Checksum.of, [folder / name for name in names]), strict=True))
    write_json(folder / MANIFEST, Manifest(FORMAT_VERSION, source, location, origin, config, _digest(config), files))


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


class Bundle(ModelStore):
    """Opening checks every file's size. Each file's checksum is checked by whoever first reads it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._checksums: dict[str, Callable[[], Checksum]] = {}
        self.manifest = self._read_manifest()
        self.config = self.manifest.config
        self.recipe = SPLIT_RECIPES[self.manifest.origin.recipe]
        self.path, self.name, self.spec = folder, self.manifest.source, ModelSpec(self.config, self.recipe.name)
        for name in bundle_files(self.config):
            if name not in self.manifest.files:
                raise self._damaged(f"{MANIFEST} does not list {name}")
            if not (folder / name).is_file():
                raise self._damaged(f"{name} is missing")
            if (found := (folder / name).stat().st_size) != self.size_bytes(name):
                raise self._damaged(f"{name} has {found:,} bytes and should have {self.size_bytes(name):,}")

    @property
    def source(self) -> str:
        """What it was converted from: a Hugging Face id, or an absolute path."""
        return os.fsdecode(unquote_to_bytes(self.manifest.source_location.removeprefix("file://")))

    def size_bytes(self, name: str) -> int:
        return self.manifest.files[name].size_bytes

    def part(self, name: str) -> Part:
        return read_part(self._verified(name))

    def bases(self, layer: int) -> Part:
        return self.part(layer_file(layer))

    def residuals(self, layer: int) -> ExpertSource:
        return self.part(residual_file(layer)).experts["residual"]

    def residual_format(self, layer: int) -> ExpertFormat:
        try:
            return read_part(self.folder / residual_file(layer)).experts["residual"].format
        except Exception:  # the reader raises many kinds, and the checksum will say why
            return self.residuals(layer).format

    def extents(self, layer: int) -> list[tuple[Path, int, int]]:
        return [(self.folder / name, 0, self.size_bytes(name)) for name in layer_files(self.config, layer)]

    def profile(self) -> Profile:
        return calibration.profile if (calibration := self.calibration()) else self.converted_profile()

    def converted_profile(self) -> Profile:
        return msgspec.json.decode(self._verified(PROFILE).read_bytes(), type=Profile)

    def calibration(self) -> Calibration | None:
        path = self.folder / CALIBRATION
        try:
            sealed = msgspec.json.decode(decode_text(path.read_bytes()), type=_Sealed)
            if sealed.sha256 == self._seal(sealed.calibration):
                return msgspec.convert(sealed.calibration, Calibration)
        except FileNotFoundError:
            return None
        except (UnicodeError, msgspec.DecodeError):
            pass
        raise RapidMoEError(
            f"{path} is damaged, or belongs to another bundle. Run `rapidmoe calibrate` again, or delete it to serve "
            "with the converter's thresholds."
        )

    def store_calibration(self, calibration: Calibration) -> None:
        write_json(self.folder / CALIBRATION, _Sealed(calibration, self._seal(calibration)))

    def tokenizer(self) -> Tokenizer:
        """Returns the stored tokenizer, unless it is out of date and can be brought up to date."""
        path = self._verified(TOKENIZER_CONFIG)
        fields = msgspec.json.decode(path.read_bytes())
        stored = Tokenizer(
            decode_text(self._verified(TOKENIZER).read_bytes()), msgspec.convert(fields, TokenizerConfig)
        )
        if "sampling" not in fields:  # The first release wrote it.
            stored = refresh.repaired(stored)
        elif not refresh.edited_since(self.source, path):
            return stored
        return refresh.from_source(stored, refresh.copies_on_disk(self.source), self.manifest.origin.source_fingerprint)

    def check_ahead(self, names: Iterable[str]) -> None:
        if self.releases_files:  # the page cache could not hold them until they are loaded
            return
        threads = ThreadPoolExecutor(_CHECKING_THREADS)
        for name in (name for name in names if name in self.manifest.files):
            self._checksums[name] = threads.submit(Checksum.of, self.folder / name).result
        threads.shutdown(wait=False)

    def verify(self) -> None:
        on_all_cores(self._verified, bundle_files(self.config))

    def _seal(self, calibration: object) -> str:
        return _digest([self.manifest.files[PROFILE].sha256, calibration])

    def _verified(self, name: str) -> Path:
        checksum = self._checksums.setdefault(name, cache(partial(Checksum.of, self.folder / name)))
        if checksum() != self.manifest.files[name]:
            raise self._damaged(f"{name} does not match its checksum")
        return self.folder / name

    def _read_manifest(self) -> Manifest:
        try:
            text = decode_text((self.folder / MANIFEST).read_bytes())
            if (version := msgspec.json.decode(text, type=_Version).format_version) != FORMAT_VERSION:
                raise RapidMoEError(
                    f"The bundle {self.folder} has format version {version}, and this RapidMoE reads version "
                    f"{FORMAT_VERSION}. Upgrade RapidMoE, or convert the model again."
                )
            manifest = msgspec.json.decode(text, type=Manifest)
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise self._damaged(f"{MANIFEST} cannot be read ({error})") from None
        # As written, not as parsed: a later release may give the config more fields.
        if _digest(msgspec.json.decode(text)["config"]) != manifest.config_sha256:
            raise self._damaged(f"the config in {MANIFEST} does not match its checksum")
        return manifest

    def _damaged(self, how: str) -> RapidMoEError:
        return RapidMoEError(
            f"The bundle {self.folder} is damaged: {how}. Restore it from a copy, or delete it and convert again."
        )
