"""`rapidmoe calibrate` and `rapidmoe eval`, from options to output. Importing this loads torch."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from rapidmoe.convert.texts import evaluation_windows
from rapidmoe.launch.model import sources
from rapidmoe.launch.reports.progress import showing_progress
from rapidmoe.models.source import SourceModel
from rapidmoe.moe.profile import RuleName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable
from rapidmoe.quality import tables
from rapidmoe.quality.calibrate import Goal, calibrate
from rapidmoe.quality.evaluate import evaluate, require_alike, require_source
from rapidmoe.store.bundle import Bundle

log = logging.getLogger(__name__)

_PICTURES = (".png", ".svg", ".pdf")


def run_calibration(bundle: Bundle, goal: Goal, rule: RuleName, text: Path | None) -> None:
    log.info("Calibrating %s. If this is interrupted, the same command resumes.", bundle.folder)
    with showing_progress() as report:
        candidates = calibrate(bundle, goal, rule, text, report)
    click.echo(tables.candidate_table(candidates))
    log.info("Kept the first. The next launch refines %g by default.", candidates[0].profile.default_refine)


def run_evaluation(
    bundles: Sequence[Bundle],
    *,
    texts: Sequence[Path],
    source: str | None,
    reference: str | None,
    refine: Sequence[float],
    policies: float | None,
    windows: int,
    window_tokens: int,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Everything that can be refused is refused before the long part."""
    config, tokenizer = bundles[0].config, bundles[0].tokenizer()
    for asked in refine:
        config.checked_refine(asked)
    if policies is not None:
        config.checked_refine(policies, "--policies")
    if plot and plot.suffix.lower() not in _PICTURES:
        raise RapidMoEError(f"The name of the plot must end in one of {', '.join(_PICTURES)}.")
    if plot and not (plot.parent.is_dir() and os.access(plot.parent, os.W_OK)):
        raise RapidMoEError(f"Cannot write the plot: {plot.parent} is not a folder that you can write to.")
    cut = [evaluation_windows(tokenizer, text, windows, min(window_tokens, config.max_positions)) for text in texts]
    model = SourceModel(sources.fetch(source or sources.source_of(bundles[0])))
    require_source(model, bundles)
    if other := SourceModel(sources.fetch(reference)) if reference else None:
        require_alike(model, other)
    for bundle in bundles:
        bundle.verify()
        if bundle.calibration() is None and policies is not None:
            log.info("%s is not calibrated, so its UMIA and `layer only` rows have no layer factors.", bundle.folder)

    with showing_progress() as report:
        found = [
            evaluate(model, other, bundles, printable(text.name), tokens, refine, policies, report)
            for text, tokens in zip(texts, cut, strict=True)
        ]
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode({"evaluations": found})))
    else:
        click.echo("\n\n".join(map(tables.evaluation_tables, found)))
    if plot:
        from rapidmoe.quality.plot import plot as draw  # matplotlib takes a second to import

        draw(found, plot)
