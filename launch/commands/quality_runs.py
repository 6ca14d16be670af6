"""Runs `rapidmoe calibrate` and `rapidmoe eval`, and prints their results. Importing this loads torch."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import click

from rapidmoe.convert.texts import evaluation_windows
from rapidmoe.launch.commands.program import print_json
from rapidmoe.launch.model import sources
from rapidmoe.launch.reports.progress import showing_progress
from rapidmoe.models.common.source import SourceModel
from rapidmoe.moe.profile import RuleName
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.printing import printable
from rapidmoe.quality import tables
from rapidmoe.quality.calibrate import Goal, calibrate
from rapidmoe.quality.evaluate import evaluate, require_alike, require_source
from rapidmoe.store.bundle import Bundle

log = logging.getLogger(__name__)

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run_calibration(bundle: Bundle, *, goal: Goal, rule: RuleName, text: Path | None) -> None:
    """Fits the bundle's thresholds, and prints the candidates, best first.

    `text` is the calibration text, or None for the built-in one.
    """
    log.info("Calibrating %s. If this is interrupted, the same command resumes.", bundle.folder)
    with showing_progress() as report:
        candidates = calibrate(bundle, goal=goal, rule=rule, text=text, report=report)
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
    """Evaluates the bundles on each text, and prints the results. All inputs are checked before the long part.

    The parameters are the flags of `rapidmoe eval`. Without `source`, the first bundle's own source is used, and
    without `reference`, KL is measured from the source. An empty `refine` means each bundle's default. `policies` is
    the R at which other ways to choose what is refined are measured too, or None to leave them out.
    """
    config = bundles[0].config
    tokenizer = bundles[0].tokenizer()
    for bundle in bundles:
        for setting in refine:
            bundle.spec.checked_refine(setting)
        if policies is not None:
            bundle.spec.checked_refine(policies, "--policies")
    if plot:
        _check_plot_path(plot)
    window_tokens = min(window_tokens, config.max_positions)
    windows_by_text = [evaluation_windows(tokenizer, text, windows, window_tokens) for text in texts]

    model = SourceModel(sources.fetch(source or sources.source_of(bundles[0])))
    require_source(model, bundles)
    reference_model = None
    if reference:
        reference_model = SourceModel(sources.fetch(reference))
        require_alike(model, reference_model)
    for bundle in bundles:
        bundle.verify()
        if bundle.calibration() is None and policies is not None:
            log.info("%s is not calibrated, so its UMIA and `layer only` rows have no layer factors.", bundle.folder)

    with showing_progress() as report:
        evaluations = [
            evaluate(
                model,
                reference_model,
                bundles,
                text=printable(text.name),
                windows=tokens,
                refines=refine,
                compare_at=policies,
                report=report,
            )
            for text, tokens in zip(texts, windows_by_text, strict=True)
        ]
    if as_json:
        print_json({"evaluations": evaluations})
    else:
        click.echo("\n\n".join(map(tables.evaluation_tables, evaluations)))
    if plot:
        from rapidmoe.quality.plot import write_plot  # matplotlib takes a second to import.

        write_plot(evaluations, plot)


def _check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise RapidMoEError(f"The name of the plot must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise RapidMoEError(f"Cannot write the plot: {path.parent} is not a folder that you can write to.")
