"""From the model that the user named to a bundle: finds it, or fetches and converts it."""

import gc
import hashlib
import logging
import os
import re
import shlex
import sys
import tomllib
from pathlib import Path
from urllib.parse import unquote_to_bytes

import click
import msgspec

from rapidmoe.launch.progress import showing_progress
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.bundle import UNFINISHED, Bundle, RecipeName, is_bundle

log = logging.getLogger(__name__)

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_RECIPE: RecipeName = "neuron"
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


def cached_folder(model: str, recipe: RecipeName) -> Path:
    """Where a model's bundle goes by default. A local checkpoint gets a new place when its files change."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rapidmoe"
    home = Path(os.environ.get("RAPIDMOE_HOME") or cache).expanduser().absolute()
    if (local := _local_folder(model)) is None:
        return home / "bundles" / f"{model.replace('/', '--')}.{recipe}"
    paths = sorted(path for path in local.iterdir() if path.suffix in (".safetensors", ".json", ".jinja"))
    stamp = repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths])
    return home / "bundles" / f"{local.name}-{hashlib.sha256(stamp.encode()).hexdigest()[:12]}.{recipe}"


def find_bundle(model: str, recipe: RecipeName | None) -> Bundle | None:
    """The bundle that `model` is, or its conversion in the cache."""
    if (local := _local_folder(model)) and is_bundle(local):
        if recipe not in (None, (bundle := Bundle(local)).recipe):
            raise RapidMoEError(f"{local} has the {bundle.recipe} recipe. For {recipe}, name its source model instead.")
        return bundle
    folder = cached_folder(model, recipe or DEFAULT_RECIPE)
    return Bundle(folder) if is_bundle(folder) else None


def converted_bundle(model: str, recipe: RecipeName | None) -> Bundle:
    if bundle := find_bundle(model, recipe):
        return bundle
    recipe = recipe or DEFAULT_RECIPE
    raise RapidMoEError(
        f"{model} is not a bundle, and has not been converted with the {recipe} recipe. "
        f"First run: rapidmoe convert {shlex.quote(model)} --recipe {recipe}"
    )


def obtain_bundle(model: str, recipe: RecipeName | None, agreed: bool) -> Bundle:
    """Touches the network, and torch, only if there is something to convert."""
    return find_bundle(model, recipe) or Bundle(convert_model(model, None, recipe, None, agreed))


def source_folder(model: str) -> Path:
    if (local := _local_folder(model)) and is_bundle(local):
        raise RapidMoEError(f"{local} is a bundle. The source is the checkpoint that it was converted from.")
    return local or _download(model, ["*.json", "*.jinja", "*.safetensors"])


def source_of(bundle: Bundle) -> Path:
    location = bundle.manifest.source_location
    if not location.startswith("file://"):
        return source_folder(location)
    folder = Path(os.fsdecode(unquote_to_bytes(location.removeprefix("file://"))))
    if not folder.is_dir():
        raise RapidMoEError(f"{bundle.folder} was converted from {folder}, which is gone. Say where with --source.")
    return folder


def prepare_torch() -> None:
    """Call it before importing torch."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors


def convert_model(
    model: str, out: Path | None, recipe: RecipeName | None, calibration: Path | None, agreed: bool
) -> Path:
    """Returns the bundle's folder: `out`, or its place in the cache."""
    prepare_torch()
    from rapidmoe.convert import pipeline
    from rapidmoe.models import read_config
    from rapidmoe.weights.checkpoint import Checkpoint

    recipe = recipe or DEFAULT_RECIPE
    out = out or cached_folder(model, recipe)
    if (local := _local_folder(model)) and is_bundle(local):
        raise RapidMoEError(f"{local} is already a bundle. Serve it with: rapidmoe-launch --model {model}")
    config = read_config(Checkpoint(local or _download(model, ["config.json"])))
    if (seconds := pipeline.estimate_seconds(config, pipeline.RECIPES[recipe])) > _ASK_ABOVE_S and not agreed:
        gigabytes = pipeline.estimate_bytes(config, pipeline.RECIPES[recipe]) / 1e9
        cost = f"Converting {model} takes about {seconds / 60:.0f} minutes and {gigabytes:.1f} GB."
        if not sys.stdin.isatty():
            raise RapidMoEError(f"{cost} Add --yes to agree.")
        click.confirm(f"{cost} Go on?", abort=True, err=True)
    source = source_folder(model)

    log.info("Converting %s into %s. If this is interrupted, the same command resumes.", model, out)
    with showing_progress() as report:
        pipeline.convert(source, None if local else model, out, recipe, calibration, report)
    return out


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
