"""A bundle's folder during long work: its lock, and the records from which killed work resumes."""

import logging
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rapidmoe.convert.texts import calibration_sequences, digest
from rapidmoe.layers.config import ModelConfig
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store import version1
from rapidmoe.store.bundle import UNFINISHED, Bundle, Origin, is_bundle, layer_files, write_json
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.files import UNFINISHED_SUFFIX, locked, replacing
from rapidmoe.weights.source import Source

log = logging.getLogger(__name__)

Report = Callable[[str, int, int], None]  # a stage, its steps done, and its steps in all

NOT_YET_KNOWN = ""  # the fingerprint of a source that is still to be downloaded
_PROGRESS = "converting.npz"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """A second conversion or calibration of the same folder waits for the first."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder, lambda: log.info("Waiting for another conversion or calibration of %s to end.", folder)):
            yield
    except OSError as error:
        raise RapidMoEError(
            f"Cannot write to {folder}: {error.strerror or error}. Once that is mended, the same command resumes."
        ) from None


def sequences_for(
    folder: Path, source: Source, tokenizer: Tokenizer, text: Path | None, max_positions: int
) -> list[list[int]]:
    """Returns the calibration tokens, cut as the first release cut them if it began the conversion in `folder`."""
    sequences = calibration_sequences(tokenizer, text, max_positions)
    found = _stored_origin(folder)
    if found and found.calibration_sha256 != digest(sequences):
        earlier = calibration_sequences(version1.calibration_tokenizer(source), text, max_positions)
        if found.calibration_sha256 == digest(earlier):
            return earlier
    return sequences


def vet(folder: Path, origin: Origin) -> bool:
    """Whether the folder holds this conversion, or a part of it. If it holds anything else, it is refused."""
    if found := _stored_origin(folder):
        _require_same(folder, "a bundle" if is_bundle(folder) else "an unfinished conversion", found, origin)
    elif names := sorted({path.name for path in folder.glob("*")} - {UNFINISHED + UNFINISHED_SUFFIX, "lost+found"}):
        raise RapidMoEError(f"{folder} already holds other files, such as {names[0]}. Choose a new or empty folder.")
    else:
        return False
    return True


def claim(folder: Path, origin: Origin) -> None:
    if not vet(folder, origin):
        write_json(folder / UNFINISHED, origin)
    elif is_bundle(folder):
        Bundle(folder).verify()


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        np.savez(file, **arrays)


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Nothing if the file is missing or damaged: the work is then done again."""
    try:
        with np.load(path) as saved:
            return dict(saved)
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        return {}


def save_progress(folder: Path, done: int, hidden: NDArray[np.float32], scores: list[list[float]]) -> None:
    """Call it once `done` layers' files are in place. `scores` has a row for each that has experts."""
    save_arrays(folder / _PROGRESS, {"done": done, "hidden": hidden, "scores": scores})


def load_progress(folder: Path, config: ModelConfig) -> tuple[int, NDArray[np.float32], list[list[float]]] | None:
    if "done" not in (saved := load_arrays(folder / _PROGRESS)):
        return None
    done = int(saved["done"])
    whole = all((folder / name).exists() for layer in range(done) for name in layer_files(config, layer))
    return (done, saved["hidden"], saved["scores"].tolist()) if whole else None


def clear_progress(folder: Path) -> None:
    for name in (_PROGRESS, UNFINISHED):
        (folder / name).unlink(missing_ok=True)


def _stored_origin(folder: Path) -> Origin | None:
    if is_bundle(folder):
        return Bundle(folder).manifest.origin
    if not (folder / UNFINISHED).exists():
        return None
    try:
        return msgspec.json.decode((folder / UNFINISHED).read_bytes(), type=Origin)
    except msgspec.DecodeError:
        raise RapidMoEError(f"{folder / UNFINISHED} is damaged. Delete the folder and convert again.") from None


def _require_same(folder: Path, holds: str, found: Origin, wanted: Origin) -> None:
    for what, same in (
        ("model", wanted.source_fingerprint in (NOT_YET_KNOWN, found.source_fingerprint)),
        ("recipe", wanted.recipe == found.recipe),
        ("calibration text or tokenizer", wanted.calibration_sha256 == found.calibration_sha256),
    ):
        if not same:
            raise RapidMoEError(f"{folder} holds {holds} of another {what}. Choose another folder, or delete that one.")
