"""Defines the commands that talk to a running server: `rapidmoe chat` and `rapidmoe bench`."""

from pathlib import Path
from typing import Any

import click

from rapidmoe.client import bench
from rapidmoe.convert import texts
from rapidmoe.launch.commands import flags, parsers
from rapidmoe.launch.commands.program import print_json, reporting_errors
from rapidmoe.launch.reports import bench_report


@click.command()
@flags.connect
@flags.api_key
@reporting_errors
def chat(connect: str | None, api_key: str | None) -> None:
    """Chat with a running server."""
    from rapidmoe.client import repl  # Its line editor is slow to import, and a launch should not wait for that.

    repl.chat(connect, api_key)


@click.command("bench", short_help="Measure the speed of a running server.")
@flags.connect
@flags.api_key
@click.option(
    "--lengths",
    default="128,1024",
    callback=parsers.parse_counts,
    metavar="N,...",
    help="Prompt lengths in tokens; default: 128,1024.",
)
@click.option(
    "--batches", default="1,4", callback=parsers.parse_counts, metavar="N,...", help="Requests at once; default: 1,4."
)
@click.option(
    "--answer-tokens",
    type=click.IntRange(2, 1 << 24),
    default=64,
    metavar="N",
    help="Tokens in each answer; default: 64.",
)
@click.option(
    "--requests",
    type=click.IntRange(0, 1_000_000),
    default=24,
    metavar="N",
    help="Requests in the serving run; default: 24.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, 128),
    default=4,
    metavar="N",
    help="The most requests open at once in that run; default: 4.",
)
@click.option("--interval", type=parsers.Seconds(), help="Mean time between their random arrivals; default: no pause.")
@click.option("--ttft", type=parsers.Seconds(), default=5, help="The time allowed to the first token; default: 5.")
@click.option(
    "--tpot", type=parsers.Seconds(), default=0.1, help="The time allowed for each later token; default: 0.1."
)
@click.option("--refine", type=click.FloatRange(0), metavar="R", help="How much to refine; default: the server's.")
@click.option("--text", type=flags.EXISTING_FILE, help="Plain text to cut prompts from; default: a built-in mix.")
@flags.as_json
@reporting_errors
def benchmark(connect: str | None, api_key: str | None, text: Path | None, as_json: bool, **workload: Any) -> None:
    """Measure a running server: its rates by length and batch, its latencies under load, and where the time goes."""
    report = bench.measure(connect, api_key, texts.sample_text(text), bench.Workload(**workload))
    if as_json:
        print_json(report)
    else:
        click.echo(bench_report.as_text(report))
