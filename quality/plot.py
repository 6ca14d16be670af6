"""The picture of an evaluation: quality against CPU bytes, and refinement by layer (the paper's Figure 14)."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from rapidmoe.quality.evaluate import DIAL, Evaluation, Result
from rapidmoe.quality.tables import partly_refined
from rapidmoe.weights.files import replacing

_LINES = {"prefill": "-", "both": "-", "decode": "--"}
_MARKERS = {"static, rest skipped": "x", "static": "s", "Q4_K": "*"}


@rc_context({"text.parse_math": False})  # a file's name may hold dollar signs
def plot(evaluations: Sequence[Evaluation], path: Path) -> None:
    """A column for each text."""
    figure = Figure(figsize=(6 * len(evaluations), 7.5), layout="constrained")
    columns = figure.subplots(2, len(evaluations), sharey="row", squeeze=False, height_ratios=(3, 2)).T
    for (top, bottom), evaluation in zip(columns, evaluations, strict=True):
        bundles = dict.fromkeys(result.bundle for result in evaluation.results)
        colours = {bundle: f"C{number}" for number, bundle in enumerate(bundles)}
        _quality(top, evaluation, colours)
        _layers(bottom, evaluation, colours)
    with replacing(path) as unfinished:
        figure.savefig(unfinished, format=path.suffix[1:].lower())


def _quality(axes: Axes, evaluation: Evaluation, colours: dict[str, str]) -> None:
    def place(result: Result) -> tuple[float, float]:
        return result.cpu_bytes_per_token / 1e6, result.kl

    dialled = [result for result in evaluation.results if result.policy == DIAL]
    for bundle, colour in colours.items():
        prefill, decode = (
            sorted((*place(each), each.refine) for each in dialled if (each.bundle, each.phase) == (bundle, phase))
            for phase in ("prefill", "decode")
        )
        for phase, points in (
            {"both": prefill} if prefill == decode else {"prefill": prefill, "decode": decode}
        ).items():
            megabytes, kl, _ = zip(*points, strict=True)
            label = bundle if phase == "both" else f"{bundle}, {phase}"
            axes.plot(megabytes, kl, _LINES[phase], marker="o", color=colour, label=label)
        for x, y, refine in prefill:
            axes.annotate(f"R = {refine:g}", (x, y), (9, 3), textcoords="offset points", fontsize=8, color=colour)
    for result in evaluation.results:
        if marker := _MARKERS.get(result.policy):
            label, colour = (
                ("Q4_K experts", "k")
                if marker == "*"
                else (f"{result.bundle}, {result.policy}", colours[result.bundle])
            )
            axes.plot(*place(result), marker, color=colour, fillstyle="none", markersize=8, label=label)
    axes.set(
        title=evaluation.text, xlabel="MB that the CPU reads a token", ylabel="KL from the source, nats", yscale="log"
    )
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=FormatStrFormatter("%g"),
        minor_formatter=NullFormatter(),
    )
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)


def _layers(axes: Axes, evaluation: Evaluation, colours: dict[str, str]) -> None:
    """At each bundle's middle setting of the dial."""
    for bundle, group in groupby(partly_refined(evaluation), lambda result: result.bundle):
        results = list(group)
        middle = sorted(result.refine for result in results)[len(results) // 2]
        for each in results:
            if each.refine == middle:
                label = f"{bundle}, R = {middle:g}, {'both phases' if each.phase == 'both' else each.phase}"
                axes.plot(each.refined_by_layer, _LINES[each.phase], marker=".", color=colours[bundle], label=label)
        axes.legend(fontsize=8)
    axes.set(xlabel="MoE layer", ylabel="Experts' worth refined")
    axes.grid(alpha=0.3)
