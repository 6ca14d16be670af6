"""Defines the commands that make and delete bundles: `rapidmoe convert` and `rapidmoe cache`."""

import logging
import shlex
from pathlib import Path
from typing import get_args

import click

from rapidmoe.launch.commands import flags, parsers
from rapidmoe.launch.commands.program import reporting_errors
from rapidmoe.launch.hardware.topology import choose_devices, discover
from rapidmoe.launch.model import cache, sources
from rapidmoe.launch.model.conversion import convert_model
from rapidmoe.moe.recipes import SPLIT_RECIPES, RecipeName

log = logging.getLogger(__name__)


@click.group("cache", short_help="List or delete converted and downloaded models.")
def cache_commands() -> None:
    """Manage the bundles that were converted or downloaded, in RAPIDMOE_HOME."""


@cache_commands.command("ls")
@reporting_errors
def list_cache() -> None:
    """List them, with their sizes and sources."""
    click.echo(cache.listing())


@cache_commands.command("rm")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--recipe", type=click.Choice(get_args(RecipeName)), help="Only bundles of this recipe.")
@reporting_errors
def remove_from_cache(names: tuple[str, ...], recipe: RecipeName | None) -> None:
    """Delete bundles, by a name that `ls` shows or by their source. What they were converted from stays."""
    cache.remove(names, recipe)


@click.command(short_help="Convert a model into a bundle, without serving it.")
@click.argument("model")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Default: the cache that a launch uses.")
@click.option(
    "--recipe",
    type=click.Choice(get_args(RecipeName)),
    default=sources.DEFAULT_RECIPE,
    help=f"How experts are split; default: {sources.DEFAULT_RECIPE}.",
)
@click.option(
    "--second-stage/--no-second-stage",
    default=None,
    help="Write the residuals' second stage, even into a finished bundle, or leave it out; default: write it "
    "into a new bundle if the disk has room.",
)
@click.option(
    "--dense",
    type=click.Choice(["narrow", "q8_0"], case_sensitive=False),
    help="Store attention, shared experts and the head in 4 or 5 bits, or in 8; default: narrow, but q8_0 for a GGUF.",
)
@flags.calibration
@click.option(
    "--gpus",
    default="auto",
    metavar="N|auto",
    callback=parsers.parse_gpu_count,
    help="Use one of the first N; 0 for none.",
)
@flags.yes
@reporting_errors
def convert(
    model: str,
    out: Path | None,
    recipe: RecipeName,
    second_stage: bool | None,
    dense: str | None,
    calibration: Path | None,
    gpus: int | None,
    yes: bool,
) -> None:
    """Convert MODEL, which is owner/repo[@REVISION][:QUANT], a checkpoint folder or a GGUF file, into a bundle."""
    if second_stage and SPLIT_RECIPES[recipe].max_stages < 2:
        raise click.UsageError(f"The {recipe} recipe has no second stage.")
    devices, _ = choose_devices(discover(), gpus, None)
    out = convert_model(
        model,
        out=out,
        recipe=recipe,
        stages={None: None, False: 1, True: 2}[second_stage],
        narrow_matrices=None if dense is None else dense == "narrow",
        calibration=calibration,
        agreed=yes,
        gpus=[device for device in devices if device.is_gpu],
    )
    log.info("Done. Serve it with: rapidmoe-launch --model %s", shlex.quote(str(out)))
