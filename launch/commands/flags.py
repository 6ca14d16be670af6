"""Defines the flags that several commands share, as decorators."""

import logging
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any, TypeAlias, get_args

import click

from rapidmoe.coordinator.planner.inputs import NumaMode
from rapidmoe.launch.commands import parsers, settings
from rapidmoe.launch.commands.program import reporting_errors
from rapidmoe.launch.hardware.topology import confined_to, shipped_topologies
from rapidmoe.launch.model.sources import DEFAULT_MODEL, RecipeChoice
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.steps import LaunchOptions
from rapidmoe.moe.recipes import RecipeName
from rapidmoe.protocols.api import MAX_TEMPERATURE
from rapidmoe.protocols.plan import DraftMode, Eviction

_Command: TypeAlias = Callable[..., None]
_Decorator: TypeAlias = Callable[[_Command], _Command]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SAMPLING_HELP = "For requests that set none; default: the model's own."

cached_recipe = click.option(
    "--recipe",
    type=click.Choice(["auto", *get_args(RecipeName)]),
    default="auto",
    help="Which of a model's bundles in the cache; default: the one that a launch serves.",
)
calibration = click.option(
    "--calibration",
    type=EXISTING_FILE,
    help="Plain text like what the model will see; default: a built-in mix.",
)
yes = click.option("--yes", is_flag=True, help="Agree to a conversion that takes over ten minutes.")
api_key = click.option(
    "--api-key",
    type=parsers.ApiKey(),
    envvar="RAPIDMOE_API_KEY",
    metavar="KEY",
    help="The key that every request carries.",
)
connect = click.option("--connect", metavar="ENDPOINT", help="Default: where rapidmoe-launch listens by default.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")


def _together(*decorators: _Decorator) -> _Decorator:
    """Returns one decorator that adds these flags, in this order."""

    def decorate(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


# These say where a model goes, so `rapidmoe plan` has them too.
planning = _together(
    click.option(
        "-m",
        "--model",
        metavar="M",
        help=f"owner/repo[@REVISION][:QUANT], a checkpoint, a GGUF or a bundle; default: {DEFAULT_MODEL}.",
    ),
    click.option(
        "--gpus",
        default="auto",
        metavar="N|auto",
        callback=parsers.parse_gpu_count,
        help="How many to use; 0 for none.",
    ),
    click.option(
        "--devices",
        metavar="cpu,cpu",
        callback=parsers.parse_names,
        help="Split the layers among these, instead of --gpus.",
    ),
    click.option(
        "--numa",
        type=click.Choice(get_args(NumaMode)),
        default="auto",
        help="Which NUMA nodes hold the weights in host memory, and work on them; default: auto.",
    ),
    click.option(
        "--topology", metavar="FILE", help=f"Instead of this host: a JSON file, or {', '.join(shipped_topologies())}."
    ),
    click.option(
        "--recipe",
        type=click.Choice(get_args(RecipeChoice)),
        default="auto",
        help="Default: auto, which takes a cached bundle, or else serves a GGUF as it is (exact) and converts a "
        "checkpoint (neuron).",
    ),
    click.option(
        "--refine", type=click.FloatRange(0), metavar="R", help="How much a bundle refines, in experts' worth."
    ),
    click.option(
        "--second-stage",
        metavar="auto|off|N",
        callback=parsers.parse_second_stage,
        help="Load the residuals' second stage for N layers; default: as many as the host has room for.",
    ),
    click.option(
        "--threads",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Threads for each worker; default: its node's cores.",
    ),
    click.option("--cpus", metavar="LIST", callback=parsers.parse_cpus, help="Run only on these CPUs, such as 0-7,16."),
    click.option(
        "--cores",
        type=click.IntRange(1, 4096),
        metavar="N",
        help="Use only so many physical cores, the idlest; default: all.",
    ),
    click.option(
        "--memory",
        metavar="SIZE",
        callback=parsers.parse_size,
        help="Plan with at most so much host memory; default: what is free.",
    ),
    click.option(
        "--context",
        metavar="N",
        callback=parsers.parse_token_count,
        help="The longest sequence; default: 32k or the most that fits.",
    ),
    click.option(
        "--yarn",
        type=parsers.Number(1, 64),
        default=Hardware.yarn,
        metavar="FACTOR",
        help="Extend the context so many times, if the model's publisher allows it.",
    ),
    click.option(
        "--kv-tokens",
        metavar="N",
        callback=parsers.parse_token_count,
        help="The size of the KV pool that all sequences share; default: as spare memory allows.",
    ),
    click.option(
        "--expert-cache",
        metavar="FRACTION",
        callback=parsers.parse_fraction,
        help="The share of its bases that each device holds; default: as many as fit.",
    ),
    click.option(
        "--eviction",
        type=click.Choice(get_args(Eviction)),
        default=Hardware.eviction,
        help=f"Which bases stay cached; default: {Hardware.eviction}.",
    ),
    click.option(
        "--stream-prefill",
        metavar="auto|off|N",
        callback=parsers.parse_stream_prefill,
        help="Stream prompts from a measured length, never, or from N tokens; default: auto on GPUs.",
    ),
    click.option(
        "--draft",
        type=click.Choice(get_args(DraftMode)),
        default="auto",
        help="Speculative decoding; default: auto, which uses prompt lookup, and any MTP head if memory is spare.",
    ),
    click.option("--kv-bits", type=click.Choice([16, 8]), default=16, help="Bits for each value in the KV cache."),
    click.option(
        "--prefix-memory",
        metavar="SIZE|off",
        callback=parsers.parse_size_or_off,
        help="Host memory for prefixes that the KV pool has evicted; default: a quarter of what is spare, up to 16G.",
    ),
    click.option("--prefix-store", metavar="DIR", help="Keep prefixes in this folder too, across restarts."),
    click.option(
        "--prefix-store-size", metavar="SIZE", callback=parsers.parse_size, help="The most that it holds; default: 32G."
    ),
    click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        help="The least important lines that any process logs; default: info.",
    ),
)

# These say how requests are served, by one server or by a cluster.
serving = _together(
    click.option("--chat-template", type=EXISTING_FILE, help="A Jinja file that replaces the model's chat template."),
    click.option("--temperature", type=parsers.Number(0, MAX_TEMPERATURE), help=_SAMPLING_HELP),
    click.option("--top-p", type=parsers.Number(0, 1), help=_SAMPLING_HELP),
    click.option("--top-k", type=click.IntRange(0, 1 << 32), metavar="N", help=_SAMPLING_HELP),
    click.option("--min-p", type=parsers.Number(0, 1), help=_SAMPLING_HELP),
    click.option("--http", metavar="HOST:PORT", help="Also serve a web page and OpenAI's and Anthropic's APIs."),
    click.option(
        "--api-key",
        "api_keys",
        type=parsers.ApiKey(),
        multiple=True,
        help="A key that requests must carry. Repeat it for several, which share no prefixes.",
    ),
    click.option("--insecure", is_flag=True, help="Listen beyond loopback without a key."),
    click.option(
        "--allow-origin",
        multiple=True,
        metavar="URL",
        callback=parsers.parse_origins,
        help="A web page that may call without a key.",
    ),
    click.option(
        "--allow-host",
        multiple=True,
        metavar="NAME",
        callback=parsers.parse_hosts,
        help="Another name of a server without a key.",
    ),
    click.option("--no-prefix-reuse", is_flag=True, help="Compute every prompt whole."),
    click.option(
        "--hang-timeout",
        type=parsers.Seconds(minimum=3),
        default=LaunchOptions.hang_timeout,
        help=f"Give up on a process with no progress for so long; default: {LaunchOptions.hang_timeout:g}.",
    ),
    click.option(
        "--drain-timeout",
        type=parsers.Seconds(minimum=0),
        default=LaunchOptions.drain_timeout,
        help=f"How long open requests may go on after SIGTERM; default: {LaunchOptions.drain_timeout:g}.",
    ),
    yes,
)

launcher = _together(
    planning,
    serving,
    click.option(
        "--bind",
        metavar="ENDPOINT",
        help="ipc://PATH or tcp://HOST:PORT; default: a private socket.",
    ),
    click.option("--chat", is_flag=True, help="Chat in this terminal, and stop the server on leaving."),
)

clustering = _together(
    click.option(
        "--replicas", type=click.IntRange(1, 1024), metavar="N", help="How many servers; default: one for each host."
    ),
    click.option(
        "--address",
        metavar="HOST:PORT|auto",
        help="Join the Ray cluster whose head is there; default: start one on this host.",
    ),
)


def with_hardware(command: _Command) -> _Command:
    """Passes a command with the `planning` flags those about the host as one `Hardware`, in its first argument.

    It also applies `--log-level` and `--cpus` to the command itself, and wraps it in `reporting_errors`.
    """

    @reporting_errors
    @wraps(command)
    def run(log_level: str | None, **options: Any) -> None:
        if log_level:
            logging.getLogger("rapidmoe").setLevel(log_level.upper())
        hardware = pop_hardware(options)
        with confined_to(hardware.cpus):
            command(hardware, **options)

    return run


def pop_hardware(options: dict[str, Any]) -> Hardware:
    """Takes the flags about the host out of a command's `options`, and settles those that exclude each other."""
    settings.keep_stronger(options, "gpus", "devices")
    settings.keep_stronger(options, "cpus", "topology")
    for tier in ("prefix_store", "prefix_memory"):
        if options.get("no_prefix_reuse") and options[tier]:  # Either may be set to off, which excludes nothing.
            settings.keep_stronger(options, "no_prefix_reuse", tier)
    return Hardware(**{field.name: options.pop(field.name) for field in fields(Hardware)})
