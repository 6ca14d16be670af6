"""Looks after a bundle's folder during a conversion or a calibration: it locks it, and lets killed work resume."""

import logging
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from rapidmoe.convert.texts import calibration_sequences, digest
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.moe.arbiter import SHARES
from rapidmoe.moe.recipes import SplitRecipe
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.store import version1
from rapidmoe.store.bundle import UNFINISHED, Bundle, is_bundle, layer_files, write_json
from rapidmoe.store.manifest import Origin
from rapidmoe.store.version1_profile import upgrade_scores
from rapidmoe.tokenizer.tokenizer import Tokenizer
from rapidmoe.weights.files import UNFINISHED_SUFFIX, locked, replacing
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.source import Source
from rapidmoe.weights.tensors import Floats

log = logging.getLogger(__name__)

# A progress callback takes the name of a stage, the number of its steps that are done, and their total.
ProgressCallback = Callable[[str, int, int], None]

# This stands for the fingerprint of a source that is still to be downloaded.
NOT_YET_KNOWN = ""
_PROGRESS_FILE = "converting.npz"
_SECOND_STAGE_PROGRESS_FILE = "adding.npz"
# A folder that holds only these counts as empty. The first is left by a conversion that was killed as it began.
_IGNORED_FILES = {UNFINISHED + UNFINISHED_SUFFIX, "lost+found"}


class ConversionProgress(NamedTuple):
    """Holds what a conversion needs in order to go on after its finished layers."""

    layers_done: int
    values: Intermediates[Floats]  # Those layers gave these for the calibration tokens.
    scores: list[list[float]]  # This has a score table for each of those layers that has experts.


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Creates and locks the folder. A second conversion or calibration of the same folder waits for the first."""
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
    """Returns the calibration tokens, cut as the first release cut them if it began the conversion in `folder`.

    `text` is the calibration file, or None for the built-in text. The first release tokenized some models differently,
    and a conversion can resume only on the tokens that it began with.
    """
    sequences = calibration_sequences(tokenizer, text, max_positions)
    stored = _stored_origin(folder)
    if stored is not None and stored.calibration_sha256 != digest(sequences):
        version1_sequences = calibration_sequences(version1.calibration_tokenizer(source), text, max_positions)
        if stored.calibration_sha256 == digest(version1_sequences):
            return version1_sequences
    return sequences


def has_narrow_matrices(folder: Path, source: Source, wanted: bool | None) -> bool:
    """Tells whether the bundle in a folder is to have narrow matrices.

    By default it stays as it began. A new one has them unless its source is a GGUF, which they would round twice.
    """
    if wanted is not None:
        return wanted
    stored = _stored_origin(folder)
    return stored.narrow_matrices if stored else not isinstance(source, GgufModel)


def check_folder(folder: Path, origin: Origin) -> bool:
    """Returns True if the folder holds this conversion or a part of it, and False if it is empty or missing.

    Raises a RapidMoEError if it holds anything else.
    """
    stored = _stored_origin(folder)
    if stored is not None:
        _require_same_origin(folder, stored=stored, wanted=origin)
        return True
    other_files = {path.name for path in folder.glob("*")} - _IGNORED_FILES
    if other_files:
        raise RapidMoEError(
            f"{folder} already holds other files, such as {min(other_files)}. Choose a new or empty folder."
        )
    return False


def claim(folder: Path, origin: Origin) -> None:
    """Marks an empty folder as this conversion's. If the folder holds the finished bundle, it verifies that instead."""
    if not check_folder(folder, origin):
        write_json(folder / UNFINISHED, origin)
    elif is_bundle(folder):
        Bundle(folder).verify()


def lacks_stages(folder: Path, stages: int | None) -> bool:
    """Tells whether the folder holds a finished bundle that has fewer stages than were asked for, if any were."""
    return stages is not None and is_bundle(folder) and Bundle(folder).manifest.stages < stages


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes an .npz file atomically, so that a kill leaves either the old file or the new one."""
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        np.savez(file, **arrays)


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Reads an .npz file. A missing or damaged one gives no arrays, so that the work is done again."""
    try:
        with np.load(path) as saved:
            return dict(saved)
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        return {}


def named_arrays(name: str, values: Intermediates[Floats]) -> dict[str, Floats]:
    """Names the values for `save_arrays`. The hidden states get `name` itself."""
    return {name: values.hidden} | {f"{name}.{key}": array for key, array in values.carried.items()}


def saved_values(name: str, saved: Mapping[str, Floats], config: ModelConfig) -> Intermediates[Floats]:
    """Finds what `named_arrays` named among the arrays of a file."""
    return Intermediates(saved[name], {key: saved[f"{name}.{key}"] for key in config.intermediate_widths.carried})


def save_progress(folder: Path, progress: ConversionProgress) -> None:
    """Saves a conversion's progress. The files of the finished layers must already be in the folder."""
    counts = {"done": progress.layers_done, "tables": progress.scores}
    save_arrays(folder / _PROGRESS_FILE, counts | named_arrays("hidden", progress.values))


def load_progress(folder: Path, config: ModelConfig, recipe: SplitRecipe) -> ConversionProgress | None:
    """Returns the saved progress, or None if there is none or a finished layer's file has gone.

    Those layers need no second stage, since that can be added to them.
    """
    saved = load_arrays(folder / _PROGRESS_FILE)
    if "done" not in saved:
        return None
    layers_done = int(saved["done"])
    finished_files = [name for layer in range(layers_done) for name in layer_files(config, layer, stages=1)]
    if not all((folder / name).exists() for name in finished_files):
        return None
    is_first_release = "scores" in saved
    scores = saved["scores" if is_first_release else "tables"].tolist()
    if is_first_release and recipe.refines_neurons:
        scores = [upgrade_scores(table, SHARES.tolist()) for table in scores]
    return ConversionProgress(layers_done=layers_done, values=saved_values("hidden", saved, config), scores=scores)


def save_second_stage_progress(folder: Path, layers_done: int, values: Intermediates[Floats]) -> None:
    """Saves what so many layers gave for the calibration tokens, while a second stage is added."""
    save_arrays(folder / _SECOND_STAGE_PROGRESS_FILE, {"done": layers_done, **named_arrays("hidden", values)})


def load_second_stage_progress(folder: Path, config: ModelConfig) -> tuple[int, Intermediates[Floats]] | None:
    """Returns what `save_second_stage_progress` saved, if anything."""
    saved = load_arrays(folder / _SECOND_STAGE_PROGRESS_FILE)
    return (int(saved["done"]), saved_values("hidden", saved, config)) if "done" in saved else None


def clear_progress(folder: Path) -> None:
    """Removes the files that only an unfinished conversion has."""
    for name in (_PROGRESS_FILE, UNFINISHED):
        (folder / name).unlink(missing_ok=True)


def clear_second_stage_progress(folder: Path) -> None:
    (folder / _SECOND_STAGE_PROGRESS_FILE).unlink(missing_ok=True)


def _stored_origin(folder: Path) -> Origin | None:
    """Returns what the folder's bundle or unfinished conversion was made from, or None if it holds neither."""
    if is_bundle(folder):
        return Bundle(folder).manifest.origin
    if not (folder / UNFINISHED).exists():
        return None
    try:
        return msgspec.json.decode((folder / UNFINISHED).read_bytes(), type=Origin)
    except msgspec.DecodeError:
        raise RapidMoEError(f"{folder / UNFINISHED} is damaged. Delete the folder and convert again.") from None


def _require_same_origin(folder: Path, stored: Origin, wanted: Origin) -> None:
    """Refuses a folder whose contents were made from something else, and names the first thing that differs."""
    if wanted.source_fingerprint not in (NOT_YET_KNOWN, stored.source_fingerprint):
        difference = "model"
    elif wanted.recipe != stored.recipe:
        difference = "recipe"
    elif wanted.calibration_sha256 != stored.calibration_sha256:
        difference = "calibration text or tokenizer"
    elif wanted.narrow_matrices != stored.narrow_matrices:
        difference = "choice of --dense"
    else:
        return
    contents = "a bundle" if is_bundle(folder) else "an unfinished conversion"
    raise RapidMoEError(
        f"{folder} holds {contents} of another {difference}. Choose another folder, or delete that one."
    )
