"""Parses the values of flags that click's own types do not cover. Each `parse_` function is a click callback."""

import math
import os
import re
from contextlib import suppress
from typing import Any

import click

from rapidmoe.protocols.endpoint import clean_api_key
from rapidmoe.protocols.errors import RapidMoEError

_MAX_TOKENS = (1 << 31) - 1
_SIZE_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_MAX_SIZE_BYTES = 1 << 60


class Seconds(click.ParamType):  # type: ignore[type-arg]
    """Accepts a finite time from `minimum` up, or above zero if there is no minimum. It refuses NaN."""

    name = "seconds"

    def __init__(self, minimum: float | None = None) -> None:
        self._minimum = minimum

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        seconds: float = click.FLOAT.convert(value, param, ctx)
        if self._minimum is None:
            is_long_enough = seconds > 0
            bound = "above 0"
        else:
            is_long_enough = seconds >= self._minimum
            bound = f"from {self._minimum:g} up"
        if not is_long_enough or seconds == math.inf:
            self.fail(f"{seconds:g} is not a time in seconds {bound}.")
        return seconds


class Number(click.FloatRange):
    """Accepts a number within a range. Unlike click's own type, it refuses NaN."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value!r} is not a valid number.")
        return number


class ApiKey(click.ParamType):  # type: ignore[type-arg]
    """Accepts an API key, and never repeats it in an error."""

    name = "key"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return clean_api_key(value)
        except RapidMoEError as error:
            self.fail(str(error))

    def split_envvar_value(self, rv: str) -> list[str]:
        """Takes a variable for one key, because a key may have spaces in it and the clients read the same variable."""
        return [rv]


def parse_gpu_count(context: click.Context, option: click.Parameter, value: str) -> int | None:
    """Reads a number of GPUs. It returns None for `auto`, which leaves the choice to the command."""
    if value == "auto":
        return None
    if not _is_count(value):
        raise click.BadParameter(f"{value!r} is neither a count nor auto.")
    return int(value)


def parse_token_count(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    """Reads a number of tokens, in which a final `k` stands for 1024."""
    if value is None:
        return None
    text = value.strip().lower()
    digits = text.removesuffix("k")
    unit = 1024 if text.endswith("k") else 1
    if not (_is_count(digits) and 2 <= int(digits) * unit <= _MAX_TOKENS):
        raise click.BadParameter(f"{value!r} is not a number of tokens from 2 up, such as 4096 or 64k.")
    return int(digits) * unit


def parse_size(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    """Reads a number of bytes. K, M, G and T stand for powers of 1024, whether or not `B` or `iB` follows."""
    if value is None:
        return None
    match = re.fullmatch(r"(\d{1,19}(?:\.\d{1,19})?) ?(?:([kmgt])i?)?b?", value.strip().lower())
    if not match:
        raise click.BadParameter(f"{value!r} is not a size such as 500M or 20G.")
    return min(int(float(match[1]) * _SIZE_UNITS[match[2] or ""]), _MAX_SIZE_BYTES)


def parse_size_or_off(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    """Does what `parse_size` does, and reads `off` as 0."""
    return 0 if value == "off" else parse_size(context, option, value)


def parse_fraction(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    """Reads a number from 0 to 1, or a percentage."""
    if value is None:
        return None
    with suppress(ValueError):
        fraction = float(value.removesuffix("%"))
        if value.endswith("%"):
            fraction /= 100
        if 0 <= fraction <= 1:
            return fraction
    raise click.BadParameter(f"{value!r} is not a share from 0 to 1, such as 0.25 or 25%.")


def parse_stream_prefill(context: click.Context, option: click.Parameter, value: str | None) -> int | str | None:
    """Returns "auto", "off", the length of the shortest prompt to stream, or None if the flag was not given."""
    if value is None or value in ("auto", "off"):
        return value
    if not (_is_count(value) and 0 < int(value) <= _MAX_TOKENS):
        raise click.BadParameter(f"{value!r} is not auto, off or a number of tokens.")
    return int(value)


def parse_second_stage(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    """Returns the number of layers whose second stage to load, or None to leave that to the planner."""
    if value is None or value == "auto":
        return None
    if value == "off":
        return 0
    if not _is_count(value):
        raise click.BadParameter(f"{value!r} is not auto, off or a number of layers.")
    return int(value)


def parse_names(context: click.Context, option: click.Parameter, value: str | None) -> list[str] | None:
    """Splits a list at its commas. It returns None if the flag was not given."""
    return None if value is None else [name.strip() for name in value.split(",")]


def parse_cpus(context: click.Context, option: click.Parameter, value: str | None) -> set[int] | None:
    """Reads a list of CPUs in the notation of taskset, such as `0-3,8`. This process must be allowed to use them."""
    if value is None:
        return None
    allowed = os.sched_getaffinity(0)
    cpus: set[int] = set()
    for part in value.split(","):
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise click.BadParameter(f"{value!r} is not a list of CPUs such as 0-7,16.")
        cpus.update(span)
    if unusable := cpus - allowed:
        usable = ",".join(map(str, sorted(allowed)))
        raise click.BadParameter(f"CPU {min(unusable)} is not among those that this process may use: {usable}.")
    return cpus


def parse_origins(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Returns web origins as browsers send them: in lower case, and without a final slash or a default port."""
    origins = []
    for value in values:
        origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", value.lower().rstrip("/"))
        if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/\s*,]+", origin):
            raise click.BadParameter(f"{origin!r} is not an origin such as https://app.example, or '*'.")
        origins.append(origin)
    return origins


def parse_hosts(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Returns host names as the server compares them: in lower case, without a port, brackets or a final dot."""
    hosts = []
    for value in values:
        match = re.fullmatch(r"(?P<name>\*|[\w.-]+|\[[\da-f:.]+\])(?::\d+)?", value.lower())
        if not match:
            raise click.BadParameter(f"{value!r} is not a host's name such as llm.example, or '*'.")
        hosts.append(match["name"].strip("[]."))
    return hosts


def parse_counts(context: click.Context, option: click.Parameter, value: str) -> list[int]:
    """Reads positive integers with commas between them."""
    parts = [part.strip() for part in value.split(",")]
    if not all(_is_count(part) and int(part) > 0 for part in parts):
        raise click.BadParameter(f"{value!r} is not a list of counts such as 1,4.")
    return [int(part) for part in parts]


def parse_numbers(context: click.Context, option: click.Parameter, value: str | None) -> list[float]:
    """Reads numbers with commas between them. The list is empty if the flag was not given."""
    if value is None:
        return []
    try:
        return [float(part) for part in value.split(",")]
    except ValueError:
        raise click.BadParameter(f"{value!r} is not a list of numbers such as 1,2,4.") from None


# These read items with commas between them, which a config file may also write as an array.
LIST_PARSERS = (parse_names, parse_cpus)


def _is_count(text: str) -> bool:
    return re.fullmatch(r"\d{1,10}", text) is not None
