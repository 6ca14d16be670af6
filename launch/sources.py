"""From the model that the user named to a bundle: finds it, or fetches and converts it."""

import gc
import hashlib
import logging
import os
import re
import sys
import tomllib
from pathlib import Path

import click
import msgspec
from rich import progress
from rich.console import Console

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.bundle import UNFINISHED, Bundle, is_bundle

log = logging.getLogger(__name__)

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_ASK_ABOVE_S = 600


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    model: str | None = None


def default_model() -> str:
    if model := os.environ.get("RAPIDMOE_MODEL"):
        log.info("Model: %s, from RAPIDMOE_MODEL.", model)
        return model
    if (path := Path("rapidmoe.toml")).exists():
        try:
            model = msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), _Settings).model
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise RapidMoEError(f'Cannot use {path.absolute()}: {error}. It should say: model = "..."') from None
        if model:
            log.info("Model: %s, from %s.", model, path)
            return model
    log.info("Model: %s, the default. Choose another with --model.", DEFAULT_MODEL)
    return DEFAULT_MODEL


def cached_folder(model: str) -> Path:
    """Where a model's bundle goes by default. A local checkpoint gets a new place when its files change."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rapidmoe"
    home = Path(os.environ.get("RAPIDMOE_HOME") or cache).expanduser().absolute()
    if (local := _local_folder(model)) is None:
        return home / "bundles" / model.replace("/", "--")
    paths = sorted(path for path in local.iterdir() if path.suffix in (".safetensors", ".json", ".jinja"))
    stamp = repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
    return home / "bundles" / f"{local.name}-{hashlib.sha256(stamp.encode()).hexdigest()[:12]}"


def obtain_bundle(model: str, agreed: bool) -> Bundle:
    """Touches the network, and torch, only if there is something to convert."""
    if (local := _local_folder(model)) and is_bundle(local):
        return Bundle(local)
    if not is_bundle(folder := cached_folder(model)):
        convert_model(model, folder, None, agreed)
    return Bundle(folder)


def convert_model(model: str, out: Path, calibration: Path | None, agreed: bool) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors; torch reads it on import
    from rapidmoe.convert import pipeline
    from rapidmoe.models import read_config
    from rapidmoe.weights.checkpoint import Checkpoint

    if (local := _local_folder(model)) and is_bundle(local):
        raise RapidMoEError(f"{local} is already a bundle. Serve it with: rapidmoe-launch --model {model}")
    config = read_config(Checkpoint(local or _download(model, ["config.json"])))
    if (seconds := pipeline.estimate_seconds(config)) > _ASK_ABOVE_S and not agreed:
        gigabytes = pipeline.estimate_bytes(config) / 1e9
        cost = f"Converting {model} takes about {seconds / 60:.0f} minutes and {gigabytes:.1f} GB."
        if not sys.stdin.isatty():
            raise RapidMoEError(f"{cost} Add --yes to agree.")
        click.confirm(f"{cost} Go on?", abort=True, err=True)
    source = local or _download(model, ["*.json", "*.jinja", "*.safetensors"])

    log.info("Converting %s into %s. If this is interrupted, the same command resumes.", model, out)
    console = Console(stderr=True)
    columns = (
        "Converting",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "layers",
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console, speed_estimate_period=3600, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=config.layers)

        def report(done: int, total: int) -> None:
            bar.update(task, completed=done)
            if not console.is_terminal:
                log.info("Converted %d of %d layers.", done, total)

        pipeline.convert(source, local.name if local else model, out, calibration, report)


def _local_folder(model: str) -> Path | None:
    """None for a hub id."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.is_dir():
        if not is_bundle(path) and not (path / "config.json").exists():
            raise RapidMoEError(
                f"{path} is an unfinished bundle. Run its `rapidmoe convert` again to resume."
                if (path / UNFINISHED).exists()
                else f"{path} is neither a checkpoint nor a bundle: it has no config.json and no manifest.json."
            )
        return path.resolve()
    if path.exists():
        raise RapidMoEError(f"{path} is a file. Name a folder of safetensors, a bundle or a Hugging Face id.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise RapidMoEError(f"There is no folder {model}, and it is not a Hugging Face id such as {DEFAULT_MODEL}.")
    return None


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(model, allow_patterns=patterns))
        gc.collect()  # the library leaves its progress bars open, and they would redraw over our lines
        return folder
    except errors.GatedRepoError:
        remedy = "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        remedy = "there is no such folder or public model. Check the name, or run `hf auth login` if it is private"
    except Exception as error:  # the library lets its HTTP client's own errors through
        remedy = f"{str(error).strip().partition(chr(10))[0].rstrip('.')}. Check the name, the network and the disk"
    raise RapidMoEError(f"Cannot download {model}: {remedy}.")
