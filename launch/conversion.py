"""Converts the model that the user named, once they have agreed to what that takes."""

import logging
import os
import sys
from pathlib import Path

import click

from rapidmoe.convert import cost
from rapidmoe.launch import cache, hub, sources
from rapidmoe.launch.progress import showing_progress
from rapidmoe.launch.topology import discover_nodes
from rapidmoe.models.source import SourceModel
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.bundle import RecipeName, is_bundle
from rapidmoe.weights.config import ModelConfig

log = logging.getLogger(__name__)

_ASK_ABOVE_S = 600


def usable_cores() -> int:
    return sum(len(node.cpus) for node in discover_nodes())


def prepare_torch() -> None:
    """Call it before importing torch."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))  # torch knows nothing of a CPU quota


def convert_model(model: str, out: Path | None, recipe: RecipeName, calibration: Path | None, agreed: bool) -> Path:
    """Returns the bundle's folder: `out`, or its place in the cache. What can be refused is, before the download."""
    place = sources.locate_source(model)
    out = out or cache.folder_for(place, recipe)
    local = SourceModel(sources.fetch(model)) if isinstance(place, Path) else None
    config = local.config if local else sources.peek(model)
    if not is_bundle(out):
        downloads = {} if isinstance(place, Path) else hub.missing_bytes(place)
        cost.require_room(downloads | {out: cost.missing_bytes(config, recipe, out)})
        if not agreed:
            _ask(model, config, recipe, sum(downloads.values()))
    source = local or SourceModel(sources.fetch(model))

    prepare_torch()
    from rapidmoe.convert.pipeline import convert

    log.info("Converting %s into %s. If this is interrupted, the same command resumes.", model, out)
    with showing_progress() as report:
        convert(source, None if local else str(place), out, recipe, calibration, report)
    return out


def _ask(model: str, config: ModelConfig, recipe: RecipeName, download_bytes: int) -> None:
    if (seconds := cost.conversion_seconds(config, recipe, usable_cores())) <= _ASK_ABOVE_S:
        return
    after = f", after a download of {download_bytes / 1e9:.1f} GB" if download_bytes else ""
    gigabytes = cost.conversion_bytes(config, recipe) / 1e9
    statement = f"Converting {model} takes about {cost.duration(seconds)} and {gigabytes:.1f} GB{after}."
    if not sys.stdin.isatty():
        raise RapidMoEError(f"{statement} Add --yes to agree.")
    click.confirm(f"{statement} Go on?", abort=True, err=True)
