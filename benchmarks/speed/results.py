"""Collects the measurements of all rounds, and prints them as a table."""

import statistics
from collections.abc import Iterator, Sequence

from measurement import Measurement, Timing

from rapidmoe.protocols.printing import table

_HEADINGS = ["Work", "By", "Median (range)", "RapidMoE is faster by"]


class Results:
    """Holds a list of rounds for each row of the table. Rows keep the order in which they were first measured."""

    def __init__(self) -> None:
        self._rounds: dict[str, dict[str, list[Measurement]]] = {}

    def add(self, measurement: Measurement) -> None:
        label = measurement.engine if isinstance(measurement, Timing) else measurement.unit
        self._rounds.setdefault(measurement.work, {}).setdefault(label, []).append(measurement)

    def table(self) -> str:
        rows = []
        for work, rounds_by_label in self._rounds.items():
            for index, cells in enumerate(_rows_of_work(rounds_by_label)):
                rows.append([work if index == 0 else "", *cells])
        return table(_HEADINGS, rows)


def _rows_of_work(rounds_by_label: dict[str, list[Measurement]]) -> Iterator[list[str]]:
    """Yields the last three cells of each row. The first engine is RapidMoE as it ships, and is the baseline."""
    baseline_s: list[float] = []
    for label, rounds in rounds_by_label.items():
        values = [each.seconds if isinstance(each, Timing) else each.value for each in rounds]
        if not isinstance(rounds[0], Timing):
            yield ["", _spread(values, unit=label), ""]
        elif not baseline_s:
            baseline_s = values
            yield [label, _duration(values), ""]
        else:
            # Ratios are taken within a round, because a machine's speed drifts. The last round may be unfinished.
            ratios = [theirs / ours for theirs, ours in zip(values, baseline_s, strict=False)]
            yield [label, _duration(values), _spread(ratios, unit="x")]


def _duration(seconds: Sequence[float]) -> str:
    if min(seconds) >= 1:
        return _spread(seconds, unit="s")
    if min(seconds) >= 1e-4:
        return _spread([each * 1e3 for each in seconds], unit="ms")
    return _spread([each * 1e6 for each in seconds], unit="us")


def _spread(values: Sequence[float], unit: str) -> str:
    """Formats the median and the range."""
    return f"{_rounded(statistics.median(values))} {unit} ({_rounded(min(values))} to {_rounded(max(values))})"


def _rounded(value: float) -> str:
    """Formats a value to about three significant digits."""
    if value < 10:
        return f"{value:.2f}"
    if value < 100:
        return f"{value:.1f}"
    return f"{value:.0f}"
