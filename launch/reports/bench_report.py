"""Formats what `rapidmoe bench` has measured."""

from rapidmoe.client.bench import Latency, Report, Serving
from rapidmoe.protocols.printing import table


def as_text(report: Report) -> str:
    sections = [f"{report.model} at R = {report.refine:g}."]
    if report.rates:
        sections += ["Tokens a second, of the whole batch:", _rates_table(report)]
        sections += ["Where a token's time goes, in ms:", _time_table(report)]
    if report.serving:
        sections += [_serving_summary(report.serving), _latency_table(report.serving)]
    return "\n\n".join(sections)


def _rates_table(report: Report) -> str:
    rows = [
        [
            str(case.prompt_tokens),
            str(case.batch),
            f"{case.prefill.tokens_per_s:.1f}",
            f"{case.decode.tokens_per_s:.1f}",
            f"{case.mean_refined:.2f}",
        ]
        for case in report.rates
    ]
    return table(["Prompt", "Batch", "Prefill", "Decode", "Mean refined"], rows)


def _time_table(report: Report) -> str:
    """Returns a table with a column for each part of a step."""
    rows = []
    for phase in ("decode", "prefill"):
        for case in report.rates:
            rate = case.decode if phase == "decode" else case.prefill
            times_ms = [f"{ms:.3f}" for ms in rate.ms_per_token.values()]
            rows.append([phase, str(case.prompt_tokens), str(case.batch), *times_ms])
    part_names = [name.capitalize() for name in report.rates[0].decode.ms_per_token]
    return table(["Phase", "Prompt", "Batch", *part_names], rows)


def _serving_summary(run: Serving) -> str:
    return (
        f"{run.requests} requests, {run.concurrency} at a time: {run.requests_per_s:.2f} requests and "
        f"{run.tokens_per_s:.1f} tokens of answer a second."
    )


def _latency_table(run: Serving) -> str:
    rows = [
        _latency_row("TTFT", run.ttft),
        _latency_row("TPOT", run.tpot),
        ["Both", "", "", "", f"{run.both_attained:.1%}"],
    ]
    return table(["", "p50", "p99", "Allowed", "Attained"], rows)


def _latency_row(name: str, latency: Latency) -> list[str]:
    """Returns a row of cells. The last is the share of requests that stayed within the allowed time."""
    times = [f"{1000 * seconds:,.1f} ms" for seconds in (latency.p50_s, latency.p99_s, latency.allowed_s)]
    return [name, *times, f"{latency.attained:.1%}"]
