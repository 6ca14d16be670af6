"""Parses the name of a model on the Hugging Face hub, and chooses which of its repository's files belong to it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import NamedTuple

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import CALIBRATION, TOKENIZER
from rapidmoe.store.file_names import BUNDLE_FILE, holds_bundle_files
from rapidmoe.store.manifest import MANIFEST
from rapidmoe.weights.checkpoint import CHECKPOINT_FILE, holds_checkpoint
from rapidmoe.weights.gguf_model import gguf_models

MAIN = "main"

# A revision or a quant may be a path, but never one that leads upwards.
_NAME = r"\w(?:(?!\.\.)[\w./+-])*"
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_MODEL_IDS = (
    re.compile(rf"{_REPO}(?:@(?P<revision>{_NAME}))?(?::(?P<quant>{_NAME}))?"),
    re.compile(rf"{_REPO}:(?P<quant>{_NAME})@(?P<revision>{_NAME})"),
)
# This matches the quant type at the end of a GGUF's name, such as Q4_K_M, UD-IQ1_S, BF16 or MXFP4.
_QUANT = re.compile(r"(?:^|[-./_])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F(?:P)?\d\d|MXFP4\w*))$", re.IGNORECASE)


class HubModel(NamedTuple):
    """Names a checkpoint or a bundle on the hub or, with `quant`, one of a repository's GGUF models."""

    repo: str
    quant: str | None
    revision: str = MAIN  # It is a branch, a tag or a commit.

    @classmethod
    def parse(cls, text: str) -> "HubModel | None":
        """Reads `owner/repo`, with `@REVISION` and `:QUANT` in either order. It returns None for any other text."""
        for pattern in _MODEL_IDS:
            if match := pattern.fullmatch(text):
                quant = match["quant"].upper() if match["quant"] else None
                return cls(repo=match["repo"], quant=quant, revision=match["revision"] or MAIN)
        return None

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{self.revision}"
        quant = f":{self.quant}" if self.quant else ""
        return f"{self.repo}{revision}{quant}"


def choose_files(model: HubModel, file_sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the model's files among a repository's, with their sizes. It never chooses a pickle or code."""
    if not model.quant and holds_checkpoint(file_sizes):
        return {name: size for name, size in file_sizes.items() if CHECKPOINT_FILE.fullmatch(name)}
    if not model.quant and holds_bundle_files(file_sizes):
        return _choose_bundle_files(model, file_sizes)
    return _choose_gguf_files(model, file_sizes)


def unfinished_upload(model: HubModel, how: str) -> RapidMoEError:
    """Returns the error for a bundle that is not whole on the hub, for the caller to raise. `how` is the evidence."""
    return RapidMoEError(
        f"{model} holds an unfinished upload of a bundle: {how}. Try again once its owner has finished it."
    )


def _choose_bundle_files(model: HubModel, file_sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the sizes of the files that may belong to the bundle. Its manifest decides which of them do."""
    if MANIFEST not in file_sizes:
        raise unfinished_upload(model, f"{MANIFEST} is missing")
    common_names = (MANIFEST, TOKENIZER, CALIBRATION)
    return {name: size for name, size in file_sizes.items() if name in common_names or BUNDLE_FILE.fullmatch(name)}


def _files_of_bundles(paths: Iterable[str]) -> set[str]:
    """Returns those of a repository's paths that are a bundle's own files, at its top or in a folder."""
    names_by_folder = defaultdict(list)
    for path in map(PurePath, paths):
        if BUNDLE_FILE.fullmatch(path.name):
            names_by_folder[path.parent].append(path.name)
    bundles = {folder: names for folder, names in names_by_folder.items() if holds_bundle_files(names)}
    return {str(folder / name) for folder, names in bundles.items() for name in names}


def _no_gguf_error(model: HubModel, file_sizes: Mapping[str, int]) -> RapidMoEError:
    """Returns the error for a repository that has no GGUF model, when that was the last thing that it might hold."""
    if holds_bundle_files(file_sizes):
        return RapidMoEError(f"{model.repo} holds a bundle, and no GGUF model. Leave out the colon and what follows.")
    if _files_of_bundles(file_sizes):
        return RapidMoEError(
            f"{model.repo} has a bundle in a folder, and only one at the top of a repository can be named. "
            "Fetch it with `hf download --local-dir`, and name that folder."
        )
    if model.quant:
        wanted = "GGUF file. Leave out the colon and what follows"
    else:
        wanted = "safetensors with a config, GGUF or bundle"
    return RapidMoEError(f"{model.repo} has no {wanted}. RapidMoE never loads pickled weights.")


def _choose_gguf_files(model: HubModel, file_sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the sizes of the shards of the GGUF model that `model.quant` names, by its quant type or its path.

    If it names none, or is None, this raises an error that lists the repository's GGUF models.
    """
    shards_by_stem = gguf_models(file_sizes.keys() - _files_of_bundles(file_sizes))
    if not shards_by_stem:
        raise _no_gguf_error(model, file_sizes)

    choices = []
    for stem, label in _unique_labels(shards_by_stem).items():
        shard_sizes = {name: file_sizes[name] for name in shards_by_stem[stem]}
        if model.quant in (label.upper(), stem.upper(), f"{stem}.gguf".upper()):
            return shard_sizes
        choices.append((sum(shard_sizes.values()), label))

    lines = [f"\n  {model._replace(quant=label)}  ({size / 1e9:.1f} GB)" for size, label in sorted(choices)]
    problem = f"has no single model named {model.quant}" if model.quant else "holds GGUF models"
    raise RapidMoEError(f"{model.repo} {problem}. Choose one:{''.join(lines)}")


def _unique_labels(stems: Iterable[str]) -> dict[str, str]:
    """Labels each GGUF model with its quant type, or with its whole path if another model has that type too.

    A stem is a model's path in the repository, without the shard's number and the suffix.
    """
    quants = {stem: _quant_of(stem) for stem in stems}
    models_per_quant = Counter(quants.values())
    return {stem: quant if models_per_quant[quant] == 1 else stem for stem, quant in quants.items()}


def _quant_of(stem: str) -> str:
    """Returns the quant type at the end of a file's name, or the name itself if it has none."""
    match = _QUANT.search(stem)
    return match[1].upper() if match else PurePath(stem).name
