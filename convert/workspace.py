"""A bundle's folder during long work: its lock, and the records from which killed work resumes."""

import logging
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.bundle import UNFINISHED, Bundle, Origin, is_bundle, layer_files, write_json
from rapidmoe.weights.config import ModelConfig
from rapidmoe.weights.files import UNFINISHED_SUFFIX, locked, replacing

log = logging.getLogger(__name__)

Report = Callable[[str, int, int], None]  # a stage, its steps done, and its steps in all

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


def claim(folder: Path, origin: Origin) -> None:
    """Mark an empty folder as this conversion's. One that holds anything else is refused and left as it is."""
    if is_bundle(folder):
        bundle = Bundle(folder)
        _require_same(folder, "a bundle", bundle.manifest.origin, origin)
        bundle.verify()
    elif (folder / UNFINISHED).exists():
        try:
            found = msgspec.json.decode((folder / UNFINISHED).read_bytes(), type=Origin)
        except msgspec.DecodeError:
            raise RapidMoEError(f"{folder / UNFINISHED} is damaged. Delete the folder and convert again.") from None
        _require_same(folder, "an unfinished conversion", found, origin)
    elif names := sorted({path.name for path in folder.iterdir()} - {UNFINISHED + UNFINISHED_SUFFIX, "lost+found"}):
        raise RapidMoEError(f"{folder} already holds other files, such as {names[0]}. Choose a new or empty folder.")
    else:
        write_json(folder / UNFINISHED, origin)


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


def save_progress(folder: Path, done: int, hidden: Tensor, scores: list[list[float]]) -> None:
    """Call it once `done` layers' files are in place. `scores` has a row for each that has experts."""
    save_arrays(folder / _PROGRESS, {"done": done, "hidden": hidden.numpy(), "scores": scores})


def load_progress(folder: Path, config: ModelConfig) -> tuple[int, Tensor, list[list[float]]] | None:
    if "done" not in (saved := load_arrays(folder / _PROGRESS)):
        return None
    done = int(saved["done"])
    whole = all((folder / name).exists() for layer in range(done) for name in layer_files(config, layer))
    return (done, torch.from_numpy(saved["hidden"]), saved["scores"].tolist()) if whole else None


def clear_progress(folder: Path) -> None:
    for name in (_PROGRESS, UNFINISHED):
        (folder / name).unlink(missing_ok=True)


def _require_same(folder: Path, holds: str, found: Origin, wanted: Origin) -> None:
    if found != wanted:
        same_model = found.source_fingerprint == wanted.source_fingerprint
        other = "model" if not same_model else "recipe" if found.recipe != wanted.recipe else "calibration text"
        raise RapidMoEError(f"{folder} holds {holds} of another {other}. Choose another folder, or delete that one.")
