"""Prepares a conversion: makes the checks that need no weights, gets the user's consent, and downloads the source."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from rapidmoe.convert import cost, workspace
from rapidmoe.convert.texts import digest
from rapidmoe.launch.downloads import hub
from rapidmoe.launch.downloads.hub_model import HubModel
from rapidmoe.launch.hardware.preflight import missing_gpu_software
from rapidmoe.launch.hardware.topology import usable_cores
from rapidmoe.launch.model import cache
from rapidmoe.launch.model.conversion_job import ConversionJob, run_job
from rapidmoe.launch.model.sources import NamedSource
from rapidmoe.launch.reports.progress import showing_progress
from rapidmoe.launch.terminal import may_use_terminal
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.models.common.registry import RecognizedModel, recognize
from rapidmoe.models.common.source import SourceModel
from rapidmoe.moe.recipes import SPLIT_RECIPES, RecipeName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import gib
from rapidmoe.protocols.topology import DeviceInfo
from rapidmoe.store import mtp
from rapidmoe.store.bundle import Bundle, is_bundle
from rapidmoe.store.manifest import Origin
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.source import Source

log = logging.getLogger(__name__)

_ASK_ABOVE_S = 600  # A conversion that is estimated to take longer than this needs the user's consent.


def convert_model(
    model: str,
    *,
    out: Path | None,
    recipe: RecipeName,
    stages: int | None = None,
    narrow_matrices: bool | None = None,
    calibration: Path | None = None,
    agreed: bool = False,
    gpus: Sequence[DeviceInfo] = (),
) -> Path:
    """Converts a model in this process, perhaps on one of the `gpus`, and returns the bundle's folder.

    If `out` is None, the bundle goes into the bundle cache. If `calibration` is None, the built-in text is used.
    `agreed` stands for `--yes`, which skips the question before a long conversion. `prepare_conversion` explains
    `stages` and `narrow_matrices`.
    """
    source = NamedSource(model)
    out = out or cache.folder_for(source.location, recipe)
    if gpus and (problem := missing_gpu_software()):
        log.info("Converting on the CPU, because %s", problem)
        gpus = ()
    job = prepare_conversion(
        source,
        out=out,
        recipe=recipe,
        stages=stages,
        narrow_matrices=narrow_matrices,
        calibration=calibration,
        gpus=gpus,
        cores=usable_cores(),
        agreed=agreed,
    )
    if job:
        with showing_progress() as report:
            run_job(job, report)
    return out


def prepare_conversion(
    source: NamedSource,
    *,
    out: Path,
    recipe: RecipeName,
    calibration: Path | None,
    gpus: Sequence[DeviceInfo],
    cores: int,
    agreed: bool,
    stages: int | None = None,
    narrow_matrices: bool | None = None,
) -> ConversionJob | None:
    """Makes every check that needs no weights, then downloads the source and returns the job to run.

    Returns None, without a download, if `out` already holds this conversion of a model on the hub. Unless the user
    has `agreed`, it asks before a conversion that would take long on this many `cores`.

    The residuals get so many `stages`, even in a finished bundle. By default, a new bundle gets as many as its disk has
    room for. `narrow_matrices` is as in `workspace.has_narrow_matrices`.
    """
    hub_model = source.location if isinstance(source.location, HubModel) else None
    model = _checked_model(source)
    narrow_matrices = workspace.has_narrow_matrices(out, source.headers, narrow_matrices)
    config = model.config.narrowed() if narrow_matrices else model.config
    if hub_model:
        _require_same_model(out, hub_model)
        hub.download_small_files(hub_model)
        _check_folder(out, headers=source.headers, config=config, recipe=recipe, calibration=calibration)
        if is_bundle(out) and not workspace.lacks_stages(out, stages):
            Bundle(out).verify()
            return None

    gpu = None
    if not is_bundle(out):
        gpu = _choose_gpu(config, gpus)
        stages = _stages_with_room(source, config, mtp_layers=model.mtp_layers, recipe=recipe, wanted=stages, out=out)
        if not agreed:
            size_bytes = cost.conversion_bytes(config, recipe, stages)
            _ask_if_slow(source, config=config, recipe=recipe, size_bytes=size_bytes, gpu=gpu, cores=cores)
    elif workspace.lacks_stages(out, stages):
        gpu = _choose_gpu(config, gpus)
        size_bytes = cost.missing_second_stage_bytes(config, out)
        cost.require_room(source.missing_bytes() | {out: size_bytes})
        if not agreed:
            _ask_if_slow(source, config=config, recipe=recipe, size_bytes=size_bytes, gpu=gpu, cores=cores)

    job = ConversionJob(
        source=source.fetch(),
        out=out,
        recipe=recipe,
        stages=stages,
        narrow_matrices=narrow_matrices,
        calibration=calibration,
        gpu=gpu,
        cores=cores,
        hub_id=str(hub_model) if hub_model else None,
        hub_id_at_commit=str(hub.at_commit(hub_model)) if hub_model else None,
    )
    if workspace.lacks_stages(out, stages):
        log.info("Adding the second stage to %s. If this is interrupted, the same command resumes.", out)
    elif is_bundle(out):
        log.info("%s already holds a bundle, so it is only checked. Delete it to convert %s again.", out, source.name)
    else:
        log.info("Converting %s into %s. If this is interrupted, the same command resumes.", source.name, out)
    return job


def _checked_model(source: NamedSource) -> RecognizedModel:
    """Recognizes the model, and checks every tensor's name, type and shape if those are known yet."""
    is_hub_checkpoint = isinstance(source.location, HubModel) and not source.location.quant
    if is_hub_checkpoint:  # Its tensors are listed in files that come with the download.
        return recognize(source.headers)
    return SourceModel(source.headers).recognized


def _require_same_model(out: Path, model: HubModel) -> None:
    """Raises if `out` already holds a bundle of another model."""
    if not is_bundle(out):
        return
    bundle = Bundle(out)
    if bundle.name != str(model):
        raise RapidMoEError(f"{out} holds a bundle of {bundle.name}. Choose another folder, or delete that one.")


def _check_folder(
    out: Path, *, headers: Source, config: ModelConfig, recipe: RecipeName, calibration: Path | None
) -> None:
    """Makes the converter's own checks of the folder and the calibration text, as far as they need no weights."""
    sequences = workspace.sequences_for(
        out, source=headers, tokenizer=headers.tokenizer(), text=calibration, max_positions=config.max_positions
    )
    origin = Origin(
        recipe=recipe,
        source_fingerprint=workspace.NOT_YET_KNOWN,
        calibration_sha256=digest(sequences),
        narrow_matrices=bool(config.narrow_matrices),
    )
    workspace.check_folder(out, origin)


def _stages_with_room(
    source: NamedSource, config: ModelConfig, *, mtp_layers: int, recipe: RecipeName, wanted: int | None, out: Path
) -> int:
    """Returns the stages that a new bundle gets. Raises unless the disks have room for those `wanted`, or one."""
    mtp_bytes = mtp.estimated_bytes(config, mtp_layers)

    def needs(stages: int) -> dict[Path, int]:
        return source.missing_bytes() | {out: cost.missing_bytes(config, recipe, stages, out, mtp_bytes)}

    cost.require_room(needs(wanted or 1))
    stages = wanted or SPLIT_RECIPES[recipe].max_stages
    try:
        cost.require_room(needs(stages))
    except RapidMoEError:
        log.warning("The disk has no room for the second stage. `rapidmoe convert --second-stage` can add it later.")
        return 1
    return stages


def _choose_gpu(config: ModelConfig, gpus: Sequence[DeviceInfo]) -> str | None:
    """Returns the name of the GPU with the most free memory if that is enough, or None to convert on the CPU."""
    if not gpus:
        return None
    gpu = max(gpus, key=lambda gpu: gpu.free_bytes or 0)
    needed_bytes = cost.gpu_bytes(config)
    if (gpu.free_bytes or 0) < needed_bytes:
        log.info("Converting on the CPU, because no GPU has %s free.", gib(needed_bytes))
        return None
    return gpu.name


def _ask_if_slow(
    source: NamedSource, *, config: ModelConfig, recipe: RecipeName, size_bytes: int, gpu: str | None, cores: int
) -> None:
    """Asks the user to agree to a long conversion. Without a terminal to ask at, it refuses one."""
    seconds = cost.conversion_seconds(config, recipe, cores)
    if seconds <= _ASK_ABOVE_S:
        return
    bundle_gb = size_bytes / 1e9
    download_gb = sum(source.missing_bytes().values()) / 1e9
    after_download = f", after a download of {download_gb:.1f} GB" if download_gb else ""
    statement = f"Converting {source.name} takes about {cost.duration(seconds)} and {bundle_gb:.1f} GB{after_download}."
    if gpu:
        statement += f" That time is for the CPU alone; {gpu} will take over part of the work."
    if isinstance(source.headers, GgufModel):
        statement += " `rapidmoe-launch --recipe exact` serves it as it is, without converting."
    if not (may_use_terminal() and sys.stdin.isatty()):
        raise RapidMoEError(f"{statement} Add --yes to agree.")
    click.confirm(f"{statement} Go on?", abort=True, err=True)
