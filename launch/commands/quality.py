"""Defines `rapidmoe calibrate` and `rapidmoe eval`. They import torch only once its settings are in place."""

from pathlib import Path
from typing import Any, Literal, get_args

import click
from click.core import ParameterSource

from rapidmoe.launch.commands import flags, parsers
from rapidmoe.launch.commands.program import reporting_errors
from rapidmoe.launch.hardware.topology import usable_cores
from rapidmoe.launch.model import sources
from rapidmoe.launch.model.conversion_job import prepare_torch
from rapidmoe.launch.model.template_trial import try_chat_template
from rapidmoe.moe.profile import RuleName
from rapidmoe.moe.recipes import RecipeName


@click.command(short_help="Tune a bundle for quality, or for a target speed.")
@click.argument("model", metavar="DIR")
@flags.cached_recipe
@click.option(
    "--refine", type=float, metavar="R", help="The most that either phase refines; default: a quarter of top-k."
)
@click.option("--ttft", type=parsers.Seconds(), help="The time allowed to the first token.")
@click.option("--tpot", type=parsers.Seconds(), help="The time allowed for each later token.")
@click.option(
    "--prompt-tokens",
    type=click.IntRange(1, 1 << 24),
    default=512,
    metavar="N",
    help="The prompt that the times are for; default: 512.",
)
@click.option(
    "--rule",
    type=click.Choice(get_args(RuleName)),
    default="token",
    help="Judge each token alone (the default), or a step's together.",
)
@flags.calibration
@reporting_errors
def calibrate(
    model: str,
    recipe: Literal["auto", RecipeName],
    refine: float | None,
    ttft: float | None,
    tpot: float | None,
    prompt_tokens: int,
    rule: RuleName,
    calibration: Path | None,
) -> None:
    """Fit the thresholds of DIR, a bundle or a model already converted, to a budget of refinement or of time."""
    has_time_budget = ttft is not None or tpot is not None
    if refine is not None and has_time_budget:
        raise click.UsageError("Give --refine, or --ttft and --tpot, not both.")
    prompt_tokens_source = click.get_current_context().get_parameter_source("prompt_tokens")
    if not has_time_budget and prompt_tokens_source != ParameterSource.DEFAULT:
        raise click.UsageError("--prompt-tokens goes with --ttft or --tpot.")
    bundle = sources.converted_bundle(model, recipe)
    if bundle.is_downloaded and calibration is None:
        try_chat_template(bundle)
    prepare_torch(usable_cores())
    from rapidmoe.launch.commands.quality_runs import run_calibration
    from rapidmoe.quality.calibrate import Goal

    goal = Goal(refine=refine, ttft_s=ttft, tpot_s=tpot, prompt_tokens=prompt_tokens)
    run_calibration(bundle, goal=goal, rule=rule, text=calibration)


@click.command("eval", short_help="Measure how much a bundle differs from its source.")
@click.argument("models", metavar="DIR...", nargs=-1, required=True)
@click.option(
    "--text",
    "texts",
    type=flags.EXISTING_FILE,
    multiple=True,
    required=True,
    help="Plain text to measure on. May be repeated.",
)
@flags.cached_recipe
@click.option(
    "--refine", callback=parsers.parse_numbers, metavar="R,...", help="Amounts to refine; default: the bundle's own."
)
@click.option("--policies", type=float, metavar="R", help="Also run the paper's comparison policies and ablation at R.")
@click.option(
    "--windows", type=click.IntRange(1), default=16, metavar="N", help="How many to take from each text; default: 16."
)
@click.option("--window-tokens", type=click.IntRange(16, 8192), default=512, metavar="N", help="Default: 512.")
@click.option("--source", metavar="M", help="Where the bundle's source is now; default: where it was.")
@click.option("--reference", metavar="M", help="Take KL from this instead, such as the original of a GGUF source.")
@flags.as_json
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Also draw it, in a .png, .svg or .pdf.")
@reporting_errors
def evaluate(models: tuple[str, ...], recipe: Literal["auto", RecipeName], **options: Any) -> None:
    """Measure how far each DIR, a bundle or a model already converted, strays from its source model."""
    bundles = [sources.converted_bundle(model, recipe) for model in models]
    prepare_torch(usable_cores())
    from rapidmoe.launch.commands.quality_runs import run_evaluation

    run_evaluation(bundles, **options)
