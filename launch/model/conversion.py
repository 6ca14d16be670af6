"""Converts the model that the user named, once they have agreed to what that takes."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from rapidmoe.convert import cost, workspace
from rapidmoe.convert.texts import digest
from rapidmoe.launch.downloads import hub
from rapidmoe.launch.downloads.hub import HubModel
from rapidmoe.launch.hardware.preflight import software_lacking
from rapidmoe.launch.hardware.topology import discover_nodes
from rapidmoe.launch.model import cache, sources
from rapidmoe.launch.reports.progress import showing_progress
from rapidmoe.layers.config import ModelConfig
from rapidmoe.models.architectures import recognize
from rapidmoe.models.source import SourceModel
from rapidmoe.moe.recipes import RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import gib
from rapidmoe.protocols.topology import DeviceInfo
from rapidmoe.store.bundle import Bundle, Origin, is_bundle

log = logging.getLogger(__name__)

_ASK_ABOVE_S = 600


def usable_cores() -> int:
    return sum(len(node.cpus) for node in discover_nodes())


def prepare_torch() -> None:
    """Call it before importing torch."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # oneDNN's, and torch's in front of it
        os.environ.setdefault(name, "8")  # or they keep code for every expert's number of rows
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # NVML's
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))  # torch knows nothing of a CPU quota


def convert_model(
    model: str, out: Path | None, recipe: RecipeName, calibration: Path | None, agreed: bool, gpus: Sequence[DeviceInfo]
) -> Path:
    """Returns the bundle's folder: `out`, or its place in the cache. What can be refused is, before the download.

    It may use one of the `gpus`.
    """
    place = sources.locate_source(model)
    out = out or cache.folder_for(place, recipe)
    if isinstance(place, Path):
        source = SourceModel(sources.fetch(model))
        config, downloads = source.config, {}
    else:
        config, downloads = _vet_download(place, out, recipe, calibration), hub.missing_bytes(place)
        if is_bundle(out):
            Bundle(out).verify()
            return out
    gpu, is_gguf = None, place.is_file() if isinstance(place, Path) else bool(place.quant)
    if not is_bundle(out):
        gpu = _choose_gpu(config, gpus)
        cost.require_room(downloads | {out: cost.missing_bytes(config, recipe, out)})
        if not agreed:
            _ask(model, config, recipe, sum(downloads.values()), gpu, is_gguf)
    hub_id = hub_id_at_commit = None
    if isinstance(place, HubModel):
        source = SourceModel(sources.fetch(model))
        hub_id = str(place)
        hub_id_at_commit = str(hub.at_commit(place))

    prepare_torch()
    from rapidmoe.convert.pipeline import convert
    from rapidmoe.convert.place import checked_place
    from rapidmoe.kernels.cuda.gpu import explaining_memory

    log.info("Converting %s into %s. If this is interrupted, the same command resumes.", model, out)
    device = checked_place(gpu)
    with showing_progress() as report, explaining_memory("Free some of it, or give --gpus 0; either resumes."):
        convert(source, hub_id, out, recipe, calibration, report, device, hub_id_at_commit)
    return out


def _vet_download(model: HubModel, out: Path, recipe: RecipeName, calibration: Path | None) -> ModelConfig:
    """The conversion's own checks, as far as they can be made without the weights."""
    if is_bundle(out) and Bundle(out).name != str(model):
        raise RapidMoEError(f"{out} holds a bundle of {Bundle(out).source}. Choose another folder, or delete that one.")
    peeked = hub.peek(model, with_tokenizer=True)
    config = SourceModel(peeked).config if model.quant else recognize(peeked).config
    sequences = workspace.sequences_for(out, peeked, peeked.tokenizer(), calibration, config.max_positions)
    workspace.vet(out, Origin(recipe, workspace.NOT_YET_KNOWN, digest(sequences)))
    return config


def _choose_gpu(config: ModelConfig, gpus: Sequence[DeviceInfo]) -> str | None:
    if not (gpu := max((gpu for gpu in gpus if gpu.name != "cpu"), key=lambda gpu: gpu.free_bytes or 0, default=None)):
        return None
    if lack := software_lacking():
        log.info("Converting on the CPU, because %s", lack)
    elif (gpu.free_bytes or 0) < (needed := cost.gpu_bytes(config)):
        log.info("Converting on the CPU, because no GPU has %s free.", gib(needed))
    else:
        return gpu.name
    return None


def _ask(
    model: str, config: ModelConfig, recipe: RecipeName, download_bytes: int, gpu: str | None, is_gguf: bool
) -> None:
    if (seconds := cost.conversion_seconds(config, recipe, usable_cores())) <= _ASK_ABOVE_S:
        return
    after = f", after a download of {download_bytes / 1e9:.1f} GB" if download_bytes else ""
    gigabytes = cost.conversion_bytes(config, recipe) / 1e9
    statement = f"Converting {model} takes about {cost.duration(seconds)} and {gigabytes:.1f} GB{after}."
    statement += f" That time is for the CPU alone; {gpu} will take over part of the work." if gpu else ""
    statement += " `rapidmoe-launch --recipe exact` serves it as it is, without converting." if is_gguf else ""
    if not sys.stdin.isatty():
        raise RapidMoEError(f"{statement} Add --yes to agree.")
    click.confirm(f"{statement} Go on?", abort=True, err=True)
