"""Draws evaluations: KL against the bytes that the CPU reads, and refinement by layer (the paper's Figure 14)."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from rapidmoe.quality.evaluate import SERVER_POLICY, Evaluation, Result
from rapidmoe.quality.tables import partly_refined
from rapidmoe.weights.files import replacing

_LINE_STYLE_BY_PHASE = {"prefill": "-", "both": "-", "decode": "--"}
# Of the paper's other policies, only these are drawn.
_MARKER_BY_POLICY = {"static, rest skipped": "x", "static": "s", "Q4_K": "*"}
_FONT_POINTS = 8
_GRID_ALPHA = 0.3


class _Point(NamedTuple):
    """Locates one result in the upper panel."""

    cpu_megabytes: float
    kl: float
    refine: float


@rc_context({"text.parse_math": False})  # A file's name may hold dollar signs.
def write_plot(evaluations: Sequence[Evaluation], path: Path) -> None:
    """Saves a figure with a column of two panels for each text. The path's suffix sets the format."""
    figure = Figure(figsize=(6 * len(evaluations), 7.5), layout="constrained")
    upper_panels, lower_panels = figure.subplots(
        nrows=2, ncols=len(evaluations), sharey="row", squeeze=False, height_ratios=(3, 2)
    )
    for evaluation, upper, lower in zip(evaluations, upper_panels, lower_panels, strict=True):
        bundles = dict.fromkeys(result.bundle for result in evaluation.results)
        colours = {bundle: f"C{index}" for index, bundle in enumerate(bundles)}
        _draw_quality(upper, evaluation, colours)
        _draw_layers(lower, evaluation, colours)
    with replacing(path) as unfinished:
        figure.savefig(unfinished, format=path.suffix.removeprefix(".").lower())


def _draw_quality(axes: Axes, evaluation: Evaluation, colours: dict[str, str]) -> None:
    """Draws the server's policy as a curve for each bundle, and some other policies as single markers."""
    for bundle, colour in colours.items():
        results = [result for result in evaluation.results if result.bundle == bundle]
        _draw_server_policy(axes, bundle, results, colour)
    for result in evaluation.results:
        if result.policy in _MARKER_BY_POLICY:
            _draw_other_policy(axes, result, colours[result.bundle])
    baseline = "source" if evaluation.source_kl is None else "reference"
    axes.set(
        title=evaluation.text,
        xlabel="MB that the CPU reads a token",
        ylabel=f"KL from the {baseline}, nats",
        yscale="log",
    )
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=FormatStrFormatter("%g"),
        minor_formatter=NullFormatter(),
    )
    axes.grid(alpha=_GRID_ALPHA)
    axes.legend(fontsize=_FONT_POINTS)


def _draw_server_policy(axes: Axes, bundle: str, results: Sequence[Result], colour: str) -> None:
    """Draws one bundle's curve for each phase, or one curve if the phases agree, and writes R beside each point."""
    server_results = [result for result in results if result.policy == SERVER_POLICY]
    prefill = sorted(_point(result) for result in server_results if result.phase == "prefill")
    decode = sorted(_point(result) for result in server_results if result.phase == "decode")
    curves = {"both": prefill} if prefill == decode else {"prefill": prefill, "decode": decode}
    for phase, points in curves.items():
        axes.plot(
            [point.cpu_megabytes for point in points],
            [point.kl for point in points],
            _LINE_STYLE_BY_PHASE[phase],
            marker="o",
            color=colour,
            label=bundle if phase == "both" else f"{bundle}, {phase}",
        )
    for point in prefill:
        axes.annotate(
            f"R = {point.refine:g}",
            xy=(point.cpu_megabytes, point.kl),
            xytext=(9, 3),
            textcoords="offset points",
            fontsize=_FONT_POINTS,
            color=colour,
        )


def _draw_other_policy(axes: Axes, result: Result, bundle_colour: str) -> None:
    """Draws one of the paper's comparison policies as a single marker."""
    if result.policy == "Q4_K":
        # These experts are quantized from the source, so they are drawn as belonging to no bundle.
        label = "Q4_K experts"
        colour = "black"
    else:
        label = f"{result.bundle}, {result.policy}"
        colour = bundle_colour
    point = _point(result)
    marker = _MARKER_BY_POLICY[result.policy]
    axes.plot(point.cpu_megabytes, point.kl, marker, color=colour, fillstyle="none", markersize=8, label=label)


def _draw_layers(axes: Axes, evaluation: Evaluation, colours: dict[str, str]) -> None:
    """Draws how much each layer refines, at each bundle's median value of R."""
    for bundle, group in groupby(partly_refined(evaluation), key=lambda result: result.bundle):
        results = list(group)
        median_refine = sorted(result.refine for result in results)[len(results) // 2]
        for result in results:
            if result.refine != median_refine:
                continue
            phase = "both phases" if result.phase == "both" else result.phase
            axes.plot(
                result.refined_by_layer,
                _LINE_STYLE_BY_PHASE[result.phase],
                marker=".",
                color=colours[bundle],
                label=f"{bundle}, R = {median_refine:g}, {phase}",
            )
        axes.legend(fontsize=_FONT_POINTS)
    axes.set(xlabel="MoE layer", ylabel="Experts' worth refined")
    axes.grid(alpha=_GRID_ALPHA)


def _point(result: Result) -> _Point:
    return _Point(cpu_megabytes=result.cpu_bytes_per_token / 1e6, kl=result.kl, refine=result.refine)
