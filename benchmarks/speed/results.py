"""Collects the measurements of all rounds, and prints them as Markdown tables."""

import statistics
from collections.abc import Iterator, Sequence

from expert_layer import TOP_K
from measurement import RAPIDMOE, AttentionPart, AttentionTiming, Figure, Measurement, Options, Timing, TypeTiming

from rapidmoe.protocols.printing import table
from rapidmoe.weights.kinds import Kind

_HEADINGS = ["Work", "By", "Median (range)", "RapidMoE is faster by"]


class Results:
    """Holds a list of rounds for each row of the tables. Rows keep the order in which they were first measured."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._by_work: dict[str, dict[str, list[Timing | Figure]]] = {}
        self._by_type: dict[Kind, dict[str, list[TypeTiming]]] = {}
        self._by_form: dict[str, dict[tuple[AttentionPart, int], list[float]]] = {}

    def add(self, measurement: Measurement) -> None:
        if isinstance(measurement, TypeTiming):
            self._by_type.setdefault(measurement.kind, {}).setdefault(measurement.engine, []).append(measurement)
        elif isinstance(measurement, AttentionTiming):
            column = measurement.part, measurement.context_tokens
            self._by_form.setdefault(measurement.form, {}).setdefault(column, []).append(measurement.seconds)
        else:
            label = measurement.engine if isinstance(measurement, Timing) else measurement.unit
            self._by_work.setdefault(measurement.work, {}).setdefault(label, []).append(measurement)

    def tables(self) -> Iterator[str]:
        """Yields each table that has any rows."""
        if self._by_work:
            yield self._work_table()
        if self._by_type:
            yield self._type_table()
        if self._by_form:
            yield self._attention_table()

    def _work_table(self) -> str:
        rows = []
        for work, rounds_by_label in self._by_work.items():
            for index, cells in enumerate(_rows_of_work(rounds_by_label)):
                rows.append([work if index == 0 else "", *cells])
        return table(_HEADINGS, rows)

    def _type_table(self) -> str:
        """Returns a row for each type, under a line that says what was timed."""
        options = self._options
        peers = [peer.name for peer in options.peers]
        speedups = [f"Speedup over {peer}" for peer in peers]
        headings = ["Type", "One token, ms", *speedups, f"{options.prompt_tokens} tokens, ms", *speedups]
        rows = []
        for kind, rounds_by_engine in self._by_type.items():
            token_s = {engine: [each.token_s for each in rounds] for engine, rounds in rounds_by_engine.items()}
            prompt_s = {engine: [each.prompt_s for each in rounds] for engine, rounds in rounds_by_engine.items()}
            rows.append([kind.name, *_time_and_speedups(token_s, peers), *_time_and_speedups(prompt_s, peers)])
        rows_per_expert = options.prompt_tokens * TOP_K / options.experts
        caption = (
            f"Each token uses {TOP_K} of {options.experts} experts, "
            f"so a prompt gives an expert {rows_per_expert:.0f} tokens on average."
        )
        return f"{caption}\n\n{table(headings, rows)}"

    def _attention_table(self) -> str:
        """Returns a row for each form of sparse attention, under a line that says what was timed."""
        contexts = sorted({context for columns in self._by_form.values() for _, context in columns})
        columns = [(part, context) for part in AttentionPart for context in contexts]
        headings = ["Model", *(f"{part}, {context // 1024}K" for part, context in columns), "Sparse grows by"]
        rows = []
        for form, seconds in self._by_form.items():
            times = [_rounded(1e6 * statistics.median(seconds[each])) if each in seconds else "-" for each in columns]
            shortest_s = seconds.get((AttentionPart.SPARSE, contexts[0]))
            longest_s = seconds.get((AttentionPart.SPARSE, contexts[-1]))
            rows.append([form, *times, _speedup(shortest_s, longest_s) if shortest_s and longest_s else "-"])
        return f"One token in one layer, in microseconds, by the length of its context.\n\n{table(headings, rows)}"


def _time_and_speedups(seconds_by_engine: dict[str, list[float]], peers: Sequence[str]) -> Iterator[str]:
    """Yields RapidMoE's median time in milliseconds, and its speedup over each peer, or a dash if that has no time."""
    ours_s = seconds_by_engine[RAPIDMOE]
    yield _rounded(1e3 * statistics.median(ours_s))
    for peer in peers:
        yield _speedup(ours_s, seconds_by_engine[peer]) if peer in seconds_by_engine else "-"


def _rows_of_work(rounds_by_label: dict[str, list[Timing | Figure]]) -> Iterator[list[str]]:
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
            yield [label, _duration(values), _speedup(baseline_s, values)]


def _speedup(ours_s: Sequence[float], theirs_s: Sequence[float]) -> str:
    # Ratios are taken within a round, because a machine's speed drifts. The last round may be unfinished.
    return _spread([theirs / ours for theirs, ours in zip(theirs_s, ours_s, strict=False)], unit="x")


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
