"""The commands and their flags."""

import logging
import math
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any, get_args

import click
import msgspec
from click.core import ParameterSource

from rapidmoe.client import bench, repl
from rapidmoe.convert import texts
from rapidmoe.coordinator.planner.inputs import NumaMode
from rapidmoe.launch.commands import startup
from rapidmoe.launch.hardware.topology import choose_devices, discover, shipped_topologies
from rapidmoe.launch.model import cache, sources
from rapidmoe.launch.model.conversion import convert_model, prepare_torch
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.reports import bench_report, doctor, plan_report, plan_text
from rapidmoe.launch.serve import Options, serve
from rapidmoe.moe.profile import RuleName
from rapidmoe.moe.recipes import RecipeName, ServedRecipe
from rapidmoe.process.stderr import guard_stderr
from rapidmoe.protocols.endpoint import clean_api_key
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Eviction

log = logging.getLogger("rapidmoe")

_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 120}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_recipe = click.option(
    "--recipe", type=click.Choice(get_args(RecipeName)), help="How experts are split; default: neuron."
)
_calibration = click.option(
    "--calibration", type=_FILE, help="Plain text like what the model will see; default: a built-in mix."
)
_yes = click.option("--yes", is_flag=True, help="Agree to a conversion that takes over ten minutes.")
_api_key = click.option(
    "--api-key", envvar="RAPIDMOE_API_KEY", metavar="KEY", help="The key that every request carries."
)
_connect = click.option("--connect", metavar="ENDPOINT", help="Default: where rapidmoe-launch listens by default.")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
_version = click.version_option(package_name="rapidmoe")


class _Program(click.Command):
    """A command that the shell starts."""

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        startup.open_closed_streams()
        startup.strip_environment()
        return super().main(startup.strip_arguments(sys.argv[1:] if args is None else args), *rest, **options)


class _ProgramGroup(_Program, click.Group):
    """A program with subcommands."""


class _Stderr(logging.Handler):
    """Looks stderr up each time, because a progress bar replaces it. Gives each warning once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (line := self.format(record)) not in self._warned:
            print(line, file=sys.stderr, flush=True)
        if record.levelno == logging.WARNING:
            self._warned.add(line)


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """A user's mistake, or the system's refusal, is a few lines and never a traceback."""

    @wraps(command)
    def run(**options: Any) -> None:
        log.handlers, log.propagate = [_Stderr()], False
        log.setLevel(logging.INFO)
        for name, value in options.items():
            if value == "" or (
                isinstance(value, tuple) and "" in value
            ):  # most likely an unset shell variable, which must not mean the default
                raise click.UsageError(f"The value of {name.replace('_', '-')} is empty.")
        try:
            if options.get("api_key"):
                options["api_key"] = clean_api_key(options["api_key"])
            command(**options)
        except (RapidMoEError, OSError, UnicodeError) as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            log.info("\nStopped.")
            sys.exit(130)

    return run


def _is_count(text: str) -> bool:
    return re.fullmatch(r"\d{1,10}", text) is not None


def _gpu_count(context: click.Context, option: click.Parameter, value: str) -> int | None:
    if value != "auto" and not _is_count(value):
        raise click.BadParameter(f"{value!r} is neither a count nor auto.")
    return None if value == "auto" else int(value)


def _fraction(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    with suppress(ValueError):
        if value is None or 0 <= (share := float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)) <= 1:
            return None if value is None else share
    raise click.BadParameter(f"{value!r} is not a share from 0 to 1, such as 0.25 or 25%.")


def _stream_from(context: click.Context, option: click.Parameter, value: str | None) -> int | str | None:
    if value in (None, "auto", "off"):
        return value
    if not (value and _is_count(value) and 0 < int(value) < 1 << 31):
        raise click.BadParameter(f"{value!r} is not auto, off or a number of tokens.")
    return int(value)


def _names(context: click.Context, option: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else [name.strip() for name in value.split(",")]


def _origins(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Returns them as browsers send them: in lower case, and without a final slash or their scheme's usual port."""
    origins = [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", each.lower().rstrip("/")) for each in values]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/\s*,]+", origin):
            raise click.BadParameter(f"{origin!r} is not an origin such as https://app.example, or '*'.")
    return origins


def _hosts(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Returns the names without their ports, which are not compared."""
    hosts = []
    for value in values:
        if not (found := re.fullmatch(r"(\*|[\w.-]+|\[[\da-f:.]+\])(?::\d+)?", value.lower())):
            raise click.BadParameter(f"{value!r} is not a host's name such as llm.example, or '*'.")
        hosts.append(found[1].strip("[]."))
    return hosts


def _counts(context: click.Context, option: click.Parameter, value: str) -> list[int]:
    if not all(_is_count(part.strip()) and int(part) > 0 for part in value.split(",")):
        raise click.BadParameter(f"{value!r} is not a list of counts such as 1,4.")
    return [int(part) for part in value.split(",")]


def _numbers(context: click.Context, option: click.Parameter, value: str | None) -> list[float]:
    try:
        return [] if value is None else [float(part) for part in value.split(",")]
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a list of numbers such as 1,2,4.") from None


class _Seconds(click.ParamType):  # type: ignore[type-arg]
    name = "seconds"

    def __init__(self, least: float | None = None) -> None:
        self._least = least

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds: float = click.FLOAT.convert(value, param, ctx)
        if not (seconds > 0 if self._least is None else seconds >= self._least) or seconds == math.inf:
            bound = "above 0" if self._least is None else f"from {self._least:g} up"
            self.fail(f"{seconds:g} is not a time in seconds {bound}.")
        return seconds


def _planning(command: Callable[..., None]) -> Callable[..., None]:
    """The flags that `rapidmoe-launch` and `rapidmoe plan` share. Those about the host reach `command` as one."""

    @click.option("--model", metavar="M", help="owner/repo[@REVISION][:QUANT], a checkpoint, a GGUF or a bundle.")
    @click.option("--gpus", default="auto", metavar="N|auto", callback=_gpu_count, help="How many to use; 0 for none.")
    @click.option("--devices", metavar="cpu,cpu", callback=_names, help="One GPU worker on each, instead of --gpus.")
    @click.option("--numa", type=click.Choice(get_args(NumaMode)), default="auto", help="Bind and pin by node.")
    @click.option(
        "--topology", metavar="FILE", help=f"Instead of this host: a JSON file, or {', '.join(shipped_topologies())}."
    )
    @click.option(
        "--recipe", type=click.Choice(get_args(ServedRecipe)), help="Default: neuron. exact serves a GGUF as it is."
    )
    @click.option(
        "--refine", type=click.FloatRange(0), metavar="R", help="The quality dial, from 0 to the model's top-k."
    )
    @click.option(
        "--threads", type=click.IntRange(1, 1024), metavar="N", help="For each worker; default: its node's cores."
    )
    @click.option(
        "--context", type=click.IntRange(2), metavar="N", help="In tokens; default: 32768 or the most that fits."
    )
    @click.option(
        "--expert-cache",
        metavar="FRACTION",
        callback=_fraction,
        help="The share of its bases that each device holds; default: as many as fit.",
    )
    @click.option(
        "--eviction",
        type=click.Choice(get_args(Eviction)),
        default=Hardware.eviction,
        help=f"Which bases stay cached; default: {Hardware.eviction}.",
    )
    @click.option(
        "--stream-prefill",
        metavar="auto|off|N",
        callback=_stream_from,
        help="Stream prompts from a measured length, never, or from N tokens; default: auto on GPUs.",
    )
    @click.option("--kv-bits", type=click.Choice([16, 8]), default=16, help="Of each cached key and value.")
    @_reporting
    @wraps(command)
    def run(**options: Any) -> None:
        if options["devices"] is not None and options["gpus"] is not None:
            raise click.UsageError("Give --gpus or --devices, not both.")
        command(Hardware(**{field.name: options.pop(field.name) for field in fields(Hardware)}), **options)

    return run


@click.command(cls=_Program, context_settings=_SETTINGS)
@_planning
@click.option("--bind", metavar="ENDPOINT", help="ipc://PATH or tcp://HOST:PORT; default: a private socket.")
@click.option("--http", metavar="HOST:PORT", help="Also serve OpenAI's and Anthropic's APIs there.")
@_api_key
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without a key.")
@click.option(
    "--allow-origin", multiple=True, metavar="URL", callback=_origins, help="A web page that may call without a key."
)
@click.option(
    "--allow-host", multiple=True, metavar="NAME", callback=_hosts, help="Another name of a server without a key."
)
@click.option("--no-prefix-reuse", is_flag=True, help="Compute every prompt whole.")
@click.option(
    "--hang-timeout",
    type=_Seconds(3),
    default=60,
    help="Give up on a process with no progress for so long; default: 60.",
)
@click.option(
    "--drain-timeout", type=_Seconds(0), default=30, help="How long open requests may go on after SIGTERM; default: 30."
)
@click.option("--chat", is_flag=True, help="Chat in this terminal, and stop the server on leaving.")
@_yes
@_version
def launch(hardware: Hardware, **options: Any) -> None:
    """Serve a model, converting it first if need be."""
    guard_stderr(wait_for_reader=options["chat"])  # a chat writes the model's reasoning there
    if not sys.stderr.isatty():  # in a log, every line names its process
        log.handlers[0].setFormatter(logging.Formatter("launcher: %(message)s"))
    serve(Options(**options), hardware)


@click.group(cls=_ProgramGroup, context_settings=_SETTINGS)
@_version
def rapidmoe() -> None:
    """Tools for RapidMoE. `rapidmoe-launch` starts the server."""


@rapidmoe.command()
@_connect
@_api_key
@_reporting
def chat(connect: str | None, api_key: str | None) -> None:
    """Chat with a running server."""
    repl.chat(connect, api_key)


@rapidmoe.command()
@_planning
@_json
def plan(
    hardware: Hardware, model: str | None, recipe: ServedRecipe | None, refine: float | None, as_json: bool
) -> None:
    """Show where a launch would put a model, whether it fits, and about how fast it would be."""
    report = plan_report.make_report(model or sources.default_model(), recipe, refine, hardware)
    click.echo(msgspec.json.format(msgspec.json.encode(report)) if as_json else plan_text.as_text(report))


@rapidmoe.command("bench")
@_connect
@_api_key
@click.option("--lengths", default="128,1024", callback=_counts, metavar="N,...", help="Of prompts; default: 128,1024.")
@click.option("--batches", default="1,4", callback=_counts, metavar="N,...", help="Requests at once; default: 1,4.")
@click.option(
    "--answer-tokens", type=click.IntRange(2, 1 << 24), default=64, metavar="N", help="Of each answer; default: 64."
)
@click.option(
    "--requests", type=click.IntRange(0, 1_000_000), default=24, metavar="N", help="In the serving run; default: 24."
)
@click.option(
    "--concurrency", type=click.IntRange(1, 128), default=4, metavar="N", help="Of those at once; default: 4."
)
@click.option("--interval", type=_Seconds(), help="Mean time between their random arrivals; default: no pause.")
@click.option("--ttft", type=_Seconds(), default=5, help="The time allowed to the first token; default: 5.")
@click.option("--tpot", type=_Seconds(), default=0.1, help="The time allowed for each later token; default: 0.1.")
@click.option("--refine", type=click.FloatRange(0), metavar="R", help="The quality dial; default: the server's.")
@click.option("--text", type=_FILE, help="Plain text to cut prompts from; default: a built-in mix.")
@_json
@_reporting
def benchmark(connect: str | None, api_key: str | None, text: Path | None, as_json: bool, **options: Any) -> None:
    """Measure a running server: its rates by length and batch, its latencies under load, and where the time goes."""
    report = bench.measure(connect, api_key, texts.sample_text(text), bench.Workload(**options))
    click.echo(msgspec.json.format(msgspec.json.encode(report)) if as_json else bench_report.as_text(report))


@rapidmoe.command("doctor")
@_json
@_reporting
def examine(as_json: bool) -> None:
    """Check this host: versions, instruction sets, NUMA, bandwidths and each GPU's self-test."""
    findings = doctor.examine()
    click.echo(msgspec.json.format(msgspec.json.encode(findings)) if as_json else doctor.as_text(findings))
    sys.exit(bool(findings.faults))


@rapidmoe.group("cache")
def cache_commands() -> None:
    """The bundles that launches have converted, in RAPIDMOE_HOME."""


@cache_commands.command("ls")
@_reporting
def list_cache() -> None:
    """List them, with their sizes and sources."""
    click.echo(cache.listing())


@cache_commands.command("rm")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--recipe", type=click.Choice(get_args(RecipeName)), help="Only bundles of this recipe.")
@_reporting
def remove_from_cache(names: tuple[str, ...], recipe: RecipeName | None) -> None:
    """Delete bundles, by a name that `ls` shows or by their source. Sources are left alone."""
    cache.remove(names, recipe)


@rapidmoe.command()
@click.argument("model")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Default: the cache that a launch uses.")
@_recipe
@_calibration
@click.option(
    "--gpus", default="auto", metavar="N|auto", callback=_gpu_count, help="Use one of the first N; 0 for none."
)
@_yes
@_reporting
def convert(
    model: str, out: Path | None, recipe: RecipeName | None, calibration: Path | None, gpus: int | None, yes: bool
) -> None:
    """Convert MODEL, which is owner/repo[@REVISION][:QUANT], a checkpoint folder or a GGUF file, into a bundle."""
    devices, _ = choose_devices(discover(), gpus, None)
    out = convert_model(model, out, recipe or sources.DEFAULT_RECIPE, calibration, yes, devices)
    log.info("Done. Serve it with: rapidmoe-launch --model %s", shlex.quote(str(out)))


@rapidmoe.command()
@click.argument("model", metavar="DIR")
@_recipe
@click.option(
    "--refine", type=float, metavar="R", help="The most that either phase refines; default: a quarter of top-k."
)
@click.option("--ttft", type=_Seconds(), help="The time allowed to the first token.")
@click.option("--tpot", type=_Seconds(), help="The time allowed for each later token.")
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
@_calibration
@_reporting
def calibrate(
    model: str,
    recipe: RecipeName | None,
    refine: float | None,
    ttft: float | None,
    tpot: float | None,
    prompt_tokens: int,
    rule: RuleName,
    calibration: Path | None,
) -> None:
    """Fit the thresholds of DIR, a bundle or a model already converted, to a budget of refinement or of time."""
    if refine is not None and (ttft or tpot):
        raise click.UsageError("Give --refine, or --ttft and --tpot, not both.")
    if (
        not (ttft or tpot)
        and click.get_current_context().get_parameter_source("prompt_tokens") != ParameterSource.DEFAULT
    ):
        raise click.UsageError("--prompt-tokens goes with --ttft or --tpot.")
    bundle = sources.converted_bundle(model, recipe)
    prepare_torch()
    from rapidmoe.launch.commands.quality import run_calibration
    from rapidmoe.quality.calibrate import Goal

    run_calibration(bundle, Goal(refine, ttft, tpot, prompt_tokens), rule, calibration)


@rapidmoe.command("eval")
@click.argument("models", metavar="DIR...", nargs=-1, required=True)
@click.option(
    "--text", "texts", type=_FILE, multiple=True, required=True, help="Plain text to measure on. May be repeated."
)
@_recipe
@click.option("--refine", callback=_numbers, metavar="R,...", help="Settings of the dial; default: the bundle's own.")
@click.option("--policies", type=float, metavar="R", help="Also run the paper's comparison policies and ablation at R.")
@click.option(
    "--windows", type=click.IntRange(1), default=16, metavar="N", help="How many to take from each text; default: 16."
)
@click.option("--window-tokens", type=click.IntRange(16, 8192), default=512, metavar="N", help="Default: 512.")
@click.option("--source", metavar="M", help="Where the bundle's source is now; default: where it was.")
@click.option("--reference", metavar="M", help="Take KL from this instead, such as the original of a GGUF source.")
@_json
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Also draw it, in a .png, .svg or .pdf.")
@_reporting
def evaluate(models: tuple[str, ...], recipe: RecipeName | None, **options: Any) -> None:
    """Measure how far each DIR, a bundle or a model already converted, strays from its source model."""
    bundles = [sources.converted_bundle(model, recipe) for model in models]
    prepare_torch()
    from rapidmoe.launch.commands.quality import run_evaluation

    run_evaluation(bundles, **options)
