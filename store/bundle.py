"""Reads and writes a converted model on disk (docs/internals/bundle.md)."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.moe.profile import Calibration, Profile
from rapidmoe.moe.recipes import SPLIT_RECIPES
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import decode_text
from rapidmoe.store import provenance, refresh, verified
from rapidmoe.store.file_names import holds_another_model, holds_bundle_files
from rapidmoe.store.layout import (
    EMBEDDING,
    HEAD,
    MTP_HEAD,
    layer_file,
    residual_file,
    residual_files,
    table_files,
)
from rapidmoe.store.manifest import (
    FORMAT_VERSION,
    HASHED_CHUNK_BYTES,
    MANIFEST,
    Manifest,
    Origin,
    damaged,
    json_digest,
    read_manifest,
    read_record,
    require_content,
)
from rapidmoe.store.model_store import Extent, ModelSpec, ModelStore
from rapidmoe.store.mtp import MTP
from rapidmoe.store.validation import has_finite_arrays, has_tensors, profile_fits
from rapidmoe.store.version1_profile import upgrade_profile
from rapidmoe.tokenizer.config import TokenizerConfig
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.files import Part, read_part, replacing
from rapidmoe.weights.gguf_header import read_header
from rapidmoe.weights.parallel import on_all_cores, thread_count
from rapidmoe.weights.planes import ExpertFormat, ExpertSource
from rapidmoe.weights.tensors import StoredTensor

UNFINISHED = "converting.json"  # It stands in for the manifest during a conversion.
PROFILE = "profile.json"
CALIBRATION = "calibration.json"  # The manifest does not list it, so that one rename can replace it.
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "chat.json"
_OPTIONAL_FILES = (MTP, MTP_HEAD)


def layer_files(config: ModelConfig, layer: int, stages: int) -> list[str]:
    """Returns the names of a layer's files: its weights and bases, and so many stages of any residuals."""
    return [layer_file(layer), *residual_files(layer, stages)] if layer in config.moe_layers else [layer_file(layer)]


def bundle_files(manifest: Manifest) -> list[str]:
    """Returns the files that a bundle with this manifest must have. Any other name in the manifest is ignored."""
    return _file_names(
        manifest.config, manifest.stages, optional=[name for name in _OPTIONAL_FILES if name in manifest.files]
    )


def _file_names(config: ModelConfig, stages: int, optional: list[str]) -> list[str]:
    per_layer = [name for layer in range(config.num_layers) for name in layer_files(config, layer, stages)]
    return [PROFILE, TOKENIZER, TOKENIZER_CONFIG, EMBEDDING, HEAD, *table_files(config), *per_layer, *optional]


def write_json(path: Path, value: object) -> None:
    """Writes indented JSON atomically, so that a kill leaves either the old file or the new one."""
    with replacing(path) as unfinished:
        unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_manifest(folder: Path, source: str, location: str, origin: Origin, config: ModelConfig, stages: int) -> None:
    """Completes a bundle whose other files are all in place.

    `source` is the model's name, and `location` is where it came from: a Hugging Face id or a `local_location`.
    """
    names = _file_names(config, stages, optional=[name for name in _OPTIONAL_FILES if (folder / name).exists()])
    checksums = on_all_cores(verified.hash_and_record, [folder / name for name in names])
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        source=source,
        source_location=location,
        origin=origin,
        config=config,
        config_sha256=json_digest(config),
        files=dict(zip(names, checksums, strict=True)),
    )
    write_json(folder / MANIFEST, manifest)


def list_second_stage(folder: Path, config: ModelConfig) -> None:
    """Adds the second stage's files, which must all be in place, to a finished bundle's manifest.

    The rest of it stays as it was written, so the release that wrote the bundle can still open it.
    """
    names = [residual_file(layer, stage=2) for layer in config.moe_layers]
    checksums = on_all_cores(verified.hash_and_record, [folder / name for name in names])
    fields = msgspec.json.decode(read_record(folder / MANIFEST))
    fields["files"].update(zip(names, checksums, strict=True))
    write_json(folder / MANIFEST, fields)


def is_bundle(folder: Path) -> bool:
    """Tells whether a folder holds a finished bundle. A checkpoint or a GGUF model may have a manifest.json too."""
    if not (folder / MANIFEST).is_file():
        return False
    names = [path.name for path in folder.iterdir()]
    return holds_bundle_files(names) or not holds_another_model(names)


class _CalibrationFile(Struct):
    """Holds a stored calibration and its checksum."""

    calibration: Any
    sha256: str


class Bundle(ModelStore):
    """Reads a bundle. Opening it checks every file's size.

    A file's checksum is verified at its first read, unless it has matched before and the file is unchanged since.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.recipe = SPLIT_RECIPES[self.manifest.origin.recipe]
        self.path = folder
        self.name = self.manifest.source
        self.config = self.manifest.config
        self.spec = ModelSpec.of_manifest(self.manifest)
        self.is_downloaded = provenance.is_download(folder / MANIFEST)
        self._tensors = self.manifest.tensors()
        self._checks: dict[str, Callable[[], bool]] = {}  # Each tells whether the file of its name is intact.
        for name in bundle_files(self.manifest):
            self._check_size(name)

    @property
    def source(self) -> str | None:
        """Returns what it was converted from: a Hugging Face id, an absolute path, or None if that is not known."""
        return provenance.source_at(self.manifest.source_location, is_downloaded=self.is_downloaded)

    def size_bytes(self, name: str) -> int:
        return self.manifest.files[name].size_bytes

    def part(self, name: str) -> Part:
        self._verified(name)
        part = self._read_part(name)
        if not has_finite_arrays(part):
            raise damaged(self.folder, f"{name} holds NaN or infinity")
        return part

    def bases(self, layer: int) -> Part:
        return self.part(layer_file(layer))

    def residuals(self, layer: int) -> list[ExpertSource]:
        return [self.part(name).experts["residual"] for name in self.spec.residual_files([layer])]

    def residual_formats(self, layer: int) -> list[ExpertFormat]:
        """Reads the formats from the files' headers. The slow checksums are verified only if that fails."""
        names = self.spec.residual_files([layer])
        try:
            return [self._read_part(name).experts["residual"].format for name in names]
        except Exception:  # The reader raises many kinds of error, and verifying the checksum explains them.
            return [stage.format for stage in self.residuals(layer)]

    def tables(self) -> dict[str, list[StoredTensor]]:
        """Verifies the tables' files on all cores, as far as that has not been done before, and reads their headers."""
        files = table_files(self.config)
        paths = on_all_cores(self._verified, files, HASHED_CHUNK_BYTES)
        tables: dict[str, list[StoredTensor]] = {name: [] for name in self.config.tables}
        for path, file in zip(paths, files.values(), strict=True):
            self._check_header(path.name)
            with path.open("rb") as opened:
                tables[file.table] += read_header(opened, path).tensors
        return tables

    def extents(self, layer: int) -> list[Extent]:
        names = layer_files(self.config, layer, self.spec.stages(layer))
        return [Extent(path=self.folder / name, offset=0, size_bytes=self.size_bytes(name)) for name in names]

    def weights_digest(self) -> str:
        """Hashes the checksums in the manifest as it is now. Each file is verified against those as it is loaded."""
        files = read_manifest(self.folder).files
        return json_digest({name: files.get(name) for name in self._tensors})

    def profile(self) -> Profile:
        """Returns the profile that `rapidmoe calibrate` stored, or else the converter's."""
        calibration = self.calibration()
        return calibration.profile if calibration else self.converted_profile()

    def converted_profile(self) -> Profile:
        """Returns the profile that the converter wrote, whether or not a calibration has replaced it."""
        with suppress(RecursionError, msgspec.DecodeError):
            if profile := self._read_profile(msgspec.json.decode(self._verified(PROFILE).read_bytes())):
                return profile
        raise damaged(self.folder, f"{PROFILE} is not a profile of this model")

    def calibration(self) -> Calibration | None:
        """Returns what `rapidmoe calibrate` stored, if it has been run."""
        path = self.folder / CALIBRATION
        try:
            stored = msgspec.json.decode(read_record(path), type=_CalibrationFile)
            calibration = msgspec.convert(stored.calibration, Calibration)
            profile = self._read_profile(stored.calibration["profile"])
            if profile and stored.sha256 == self._calibration_digest(stored.calibration):
                return msgspec.structs.replace(calibration, profile=profile)
        except FileNotFoundError:
            return None
        except (ValueError, RecursionError, msgspec.DecodeError):
            pass
        raise RapidMoEError(
            f"{path} is damaged, or belongs to another bundle. Run `rapidmoe calibrate` again, or delete it to serve "
            "with the converter's thresholds."
        )

    def store_calibration(self, calibration: Calibration) -> None:
        write_json(self.folder / CALIBRATION, _CalibrationFile(calibration, self._calibration_digest(calibration)))

    def tokenizer(self) -> Tokenizer:
        """Returns the bundle's tokenizer and chat settings, or the source's if the bundle's are out of date.

        They are out of date if the first release wrote them, or if a local source has been edited since. The source is
        used only if it is still on disk and has the same fingerprint.
        """
        config_path = self._verified(TOKENIZER_CONFIG)
        definition_path = self._verified(TOKENIZER)
        try:
            fields = msgspec.json.decode(config_path.read_bytes())
            stored = Tokenizer(decode_text(definition_path.read_bytes()), msgspec.convert(fields, TokenizerConfig))
        except Exception as error:  # The `tokenizers` library raises nothing more specific.
            raise damaged(self.folder, f"its tokenizer cannot be read ({error})") from None
        is_first_release = "sampling" not in fields
        if is_first_release:
            stored = refresh.repaired(stored)
        source = self.source
        if source is None or not (is_first_release or refresh.edited_since(source, config_path)):
            return stored
        return refresh.from_source(stored, refresh.copies_on_disk(source), self.manifest.origin.source_fingerprint)

    def check_ahead(self, names: Iterable[str]) -> None:
        """Starts to verify these files on other threads, so that their first read need only wait for the result."""
        if self.releases_files:  # The page cache could not hold the files until they are loaded.
            return
        threads = ThreadPoolExecutor(thread_count(HASHED_CHUNK_BYTES))
        for name in names:
            if name in self.manifest.files:
                self._checks[name] = threads.submit(self._is_intact, name).result
        threads.shutdown(wait=False)

    def verify(self) -> None:
        """Reads every file and verifies its checksum, even if it has matched before."""
        names = bundle_files(self.manifest)
        results = on_all_cores(lambda name: verified.verify(self.folder / name, self.manifest.files[name]), names)
        if not all(results):
            raise self._mismatch(names[results.index(False)])

    def _read_profile(self, fields: Any) -> Profile | None:
        """Returns the profile that has these fields in any release, or None if it does not fit the model."""
        profile = msgspec.convert(fields, Profile)
        if not profile_fits(profile, self.config):
            return None
        has_neurons_scores = "version" not in fields and self.recipe.refines_neurons
        return upgrade_profile(profile, self.config.top_k) if has_neurons_scores else profile

    def _read_part(self, name: str) -> Part:
        """Maps a file once its header has been checked, because `read_part` and the kernels believe what it says."""
        self._check_header(name)
        return read_part(self.folder / name)

    def _check_header(self, name: str) -> None:
        if not has_tensors(self.folder / name, self._tensors[name]):
            raise damaged(self.folder, f"{name} does not hold the tensors that the model's config calls for")

    def _check_size(self, name: str) -> None:
        if name not in self.manifest.files:
            raise damaged(self.folder, f"{MANIFEST} does not list {name}")
        if not (self.folder / name).is_file():
            raise damaged(self.folder, f"{name} is missing", name)
        found_bytes = (self.folder / name).stat().st_size
        if found_bytes != self.size_bytes(name):
            require_content(self.folder / name)
            how = f"{name} has {found_bytes:,} bytes and should have {self.size_bytes(name):,}"
            raise damaged(self.folder, how, name)

    def _calibration_digest(self, calibration: object) -> str:
        """Returns a calibration's checksum. It covers the converter's profile too, which ties it to one bundle."""
        return json_digest([self.manifest.files[PROFILE].sha256, calibration])

    def _verified(self, name: str) -> Path:
        """Returns a file's path once its checksum has matched. Each file is checked only once."""
        check = self._checks.setdefault(name, cache(partial(self._is_intact, name)))
        if not check():
            raise self._mismatch(name)
        return self.folder / name

    def _is_intact(self, name: str) -> bool:
        return verified.is_intact(self.folder / name, self.manifest.files[name])

    def _mismatch(self, name: str) -> RapidMoEError:
        return damaged(self.folder, f"{name} does not match its checksum", name)
