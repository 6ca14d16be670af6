"""What `rapidmoe bench` prints."""

from rapidmoe.client.bench import Latency, Rate, Report, Serving
from rapidmoe.protocols.printing import table


def as_text(report: Report) -> str:
    sections = [f"{report.model} at R = {report.refine:g}."]
    if report.rates:
        rates = [
            [
                f"{cell.prompt_tokens}",
                f"{cell.batch}",
                *map(_speed, (cell.prefill, cell.decode)),
                f"{cell.mean_refined:.2f}",
            ]
            for cell in report.rates
        ]
        parts = [
            [phase, f"{cell.prompt_tokens}", f"{cell.batch}", *(f"{ms:.3f}" for ms in rate.ms_per_token.values())]
            for cell in report.rates
            for phase, rate in (("prefill", cell.prefill), ("decode", cell.decode))
        ]
        names = [name.capitalize() for name in report.rates[0].decode.ms_per_token]
        sections += ["Tokens a second, of the whole batch:"]
        sections += [table(["Prompt", "Batch", "Prefill", "Decode", "Mean refined"], rates)]
        sections += ["Where a token's time goes, in ms:"]
        sections += [table(["Phase", "Prompt", "Batch", *names], sorted(parts, key=lambda row: row[0]))]
    return "\n\n".join(sections + (_serving(report.serving) if report.serving else []))


def _speed(rate: Rate) -> str:
    return f"{rate.tokens_per_s:.1f}"


def _serving(run: Serving) -> list[str]:
    def row(name: str, latency: Latency) -> list[str]:
        times = (latency.p50_s, latency.p99_s, latency.allowed_s)
        return [name, *(f"{1000 * seconds:,.1f} ms" for seconds in times), f"{latency.attained:.1%}"]

    rows = [row("TTFT", run.ttft), row("TPOT", run.tpot), ["Both", "", "", "", f"{run.both_attained:.1%}"]]
    return [
        f"{run.requests} requests, {run.concurrency} at a time: {run.requests_per_s:.2f} requests and "
        f"{run.tokens_per_s:.1f} tokens of answer a second.",
        table(["", "p50", "p99", "Allowed", "Attained"], rows),
    ]
