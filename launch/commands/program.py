"""Gives every command the same start-up, logging, output and handling of errors."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import click
import msgspec

from rapidmoe.launch.commands import startup
from rapidmoe.launch.terminal import owning_terminal
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger("rapidmoe")

_INTERRUPTED_STATUS = 130  # A shell reports this for a command that SIGINT ended.


class Program(click.Command):
    """Represents a command that the shell starts.

    Before click parses anything, it reopens closed standard streams, and strips stray line endings from the arguments
    and the environment.
    """

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        startup.open_closed_streams()
        startup.strip_environment()
        arguments = startup.strip_arguments(sys.argv[1:] if args is None else args)
        return super().main(arguments, *rest, **options)


class ProgramGroup(Program, click.Group):
    """Represents a program with subcommands."""


class _StderrHandler(logging.Handler):
    """Writes the log, and each warning only once. It looks stderr up each time, because a progress bar replaces it."""

    def __init__(self) -> None:
        super().__init__()
        self._given_warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record)
        if line not in self._given_warnings:
            print(line, file=sys.stderr, flush=True)
        if record.levelno == logging.WARNING:
            self._given_warnings.add(line)


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Sets up the log, and reports a user's mistake or the system's refusal in a few lines, without a traceback."""

    @wraps(command)
    def run(**options: Any) -> None:
        log.handlers = [_StderrHandler()]
        log.propagate = False
        log.setLevel(logging.INFO)
        _refuse_empty_values(options)
        try:
            with owning_terminal():
                command(**options)
        except (RapidMoEError, OSError, UnicodeError) as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            log.info("\nStopped.")
            sys.exit(_INTERRUPTED_STATUS)

    return run


def prefix_log(process_name: str) -> None:
    """Starts every later line of the log with the name of its process."""
    for handler in log.handlers:
        handler.setFormatter(logging.Formatter(f"{process_name}: %(message)s"))


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def _refuse_empty_values(options: Mapping[str, Any]) -> None:
    """Raises for an empty value. That is most likely an unset shell variable, which must not mean the default."""
    for name, value in options.items():
        values = value if isinstance(value, tuple) else (value,)
        if "" in values:
            raise click.UsageError(f"The value of {name.replace('_', '-')} is empty.")
