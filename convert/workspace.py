"""The output folder during a conversion: its lock, and the record from which a killed conversion resumes."""

import fcntl
import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.bundle import UNFINISHED, Bundle, Origin, is_bundle, layer_file, residual_file, write_json
from rapidmoe.weights.files import UNFINISHED_SUFFIX, replacing

log = logging.getLogger(__name__)

_PROGRESS = "converting.npz"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A second conversion into the same folder waits for the first."""
    folder.mkdir(parents=True, exist_ok=True)
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for another conversion into %s to end.", folder)
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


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


def save_progress(folder: Path, hidden: Tensor, thresholds: list[list[float]]) -> None:
    """Call it once a layer's files are in place. `thresholds` has a row for each finished layer."""
    with replacing(folder / _PROGRESS) as unfinished, unfinished.open("wb") as file:
        np.savez(file, hidden=hidden.numpy(), thresholds=np.array(thresholds))


def load_progress(folder: Path) -> tuple[Tensor, list[list[float]]] | None:
    try:
        with np.load(folder / _PROGRESS) as saved:
            hidden, thresholds = torch.from_numpy(saved["hidden"]), saved["thresholds"].tolist()
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        return None
    done = [name(layer) for layer in range(len(thresholds)) for name in (layer_file, residual_file)]
    return (hidden, thresholds) if all((folder / name).exists() for name in done) else None


def clear_progress(folder: Path) -> None:
    for name in (_PROGRESS, UNFINISHED):
        (folder / name).unlink(missing_ok=True)


def _require_same(folder: Path, holds: str, found: Origin, wanted: Origin) -> None:
    if found != wanted:
        other = "calibration text" if found.source_fingerprint == wanted.source_fingerprint else "model"
        raise RapidMoEError(f"{folder} holds {holds} of another {other}. Choose another folder, or delete that one.")
