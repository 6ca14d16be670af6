"""Gives every flag of a launch the same sources, in this order: the command line, the environment, the config file.

click does the looking up: each flag gets an `envvar`, and the file becomes the context's `default_map`.
"""

import logging
import os
import re
import stat
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from rapidmoe.launch.commands import config_file
from rapidmoe.launch.commands.program import Program
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)

_SOURCES = (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT, ParameterSource.DEFAULT_MAP)
_CONFIG_PATH = "rapidmoe.config_path"  # Under this key, a context's `meta` holds the file that was read.


class ConfigurableProgram(Program):
    """Represents a command whose flags may also be set by variables and by a file."""

    allow_extra_args = True  # `parse_args` refuses them itself.

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._options_by_key: dict[str, click.Option] = {}

    def accept_settings_of(self, *commands: click.Command) -> None:
        """Adds `--config`, and a variable for each flag that this command shares with the `commands`.

        The file may set any of their flags, so that one file serves every command.
        """
        self._options_by_key = options_by_key(*commands)
        for option in _settable_options(self):
            if _key(option) in self._options_by_key:
                option.envvar = _variables(option)
        config = click.Option(
            ["--config"],
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            envvar="RAPIDMOE_CONFIG",
            is_eager=True,
            expose_value=False,
            callback=self._read_config,
            help=f"A TOML file that sets flags by their names; default: ./{config_file.DEFAULT_FILE}.",
        )
        self.params.insert(0, config)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            extra_args = super().parse_args(ctx, args)
        except click.BadParameter as error:
            if error.param and (source := _describe_source(ctx, error.param)):
                error.param_hint = source
            raise
        if extra_args and not ctx.resilient_parsing:
            if ctx.get_parameter_source("api_keys") is ParameterSource.COMMANDLINE:  # The argument may be a key.
                ctx.fail("Got an unexpected extra argument. To give several keys, repeat --api-key.")
            ctx.fail(f"Got an unexpected extra argument, {extra_args[0]!r}.")
        return extra_args

    def invoke(self, ctx: click.Context) -> Any:
        """Runs the command. If its error names a flag that the user has not typed, it says where that was set."""
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            named_flags = set(re.findall(r"--[\w-]+", error.message))
            lines = [error.format_message()]
            for option in _settable_options(self):
                source = _describe_source(ctx, option)
                if source and named_flags.intersection(option.opts):
                    lines.append(f"{_flag(option)} is set by {source}.")
            if isinstance(error, click.UsageError):
                raise click.UsageError("\n".join(lines), ctx) from None
            raise click.ClickException("\n".join(lines)) from None

    def _read_config(self, context: click.Context, option: click.Parameter, path: Path | None) -> None:
        """Makes the file's values the defaults of the other flags, which click has not yet looked at."""
        try:
            if path is not None:
                values = config_file.read_config(path, self._options_by_key)
            elif os.path.lexists(config_file.DEFAULT_FILE):
                values = config_file.read_default_config(self._options_by_key)
            else:
                return
        except (RapidMoEError, OSError) as error:
            raise click.ClickException(str(error)) from None
        context.meta[_CONFIG_PATH] = path or config_file.DEFAULT_FILE
        context.default_map = {str(self._options_by_key[key].name): value for key, value in values.items()}


def options_by_key(*commands: click.Command) -> dict[str, click.Option]:
    """Returns the commands' flags by the names that they have in a config file, and as keywords."""
    return {_key(option): option for command in commands for option in _settable_options(command)}


def keep_stronger(options: dict[str, Any], first: str, second: str) -> None:
    """Of two flags that exclude each other, unsets the one from the weaker source. Both from one source are refused."""
    context = click.get_current_context()

    def rank(name: str) -> int:
        source = context.get_parameter_source(name)
        return _SOURCES.index(source) if source in _SOURCES else len(_SOURCES)

    if rank(first) != rank(second):
        options[max(first, second, key=rank)] = None
    elif options[first] is not None and options[second] is not None:
        raise click.UsageError(f"Give --{first} or --{second}, not both.".replace("_", "-"))


def log_sources() -> None:
    """Logs the names of the settings that the user has not typed, but never their values."""
    context = click.get_current_context()
    from_environment = []
    from_file = []
    for option in _settable_options(context.command):
        source = context.get_parameter_source(str(option.name))
        if source is ParameterSource.ENVIRONMENT:
            from_environment.append(_variable_in_use(option))
        elif source is ParameterSource.DEFAULT_MAP:
            from_file.append(_key(option))
    if from_environment:
        log.info("Settings from the environment: %s.", ", ".join(from_environment))
    if path := context.meta.get(_CONFIG_PATH):
        log.info("Settings from %s in %s: %s.", path.name, path.parent.absolute(), ", ".join(from_file) or "none")
        if "api_key" in from_file and path.stat().st_mode & stat.S_IROTH:
            log.warning("%s holds an API key, and other users can read it. Make it private with chmod 600.", path)


def _settable_options(command: click.Command) -> list[click.Option]:
    """Returns the flags that have a value for the command, unlike `--help` or `--config`."""
    return [option for option in command.params if isinstance(option, click.Option) and option.expose_value]


def _flag(option: click.Parameter) -> str:
    return max(option.opts, key=len)


def _key(option: click.Parameter) -> str:
    return _flag(option).removeprefix("--").replace("-", "_")


def _variables(option: click.Parameter) -> list[str]:
    """Returns the variables that set a flag. `--bind` also follows the one by which clients find the server."""
    own_variable = f"RAPIDMOE_{_key(option).upper()}"
    return [own_variable, "RAPIDMOE_ENDPOINT"] if option.name == "bind" else [own_variable]


def _variable_in_use(option: click.Parameter) -> str:
    return next(name for name in _variables(option) if os.environ.get(name))


def _describe_source(context: click.Context, option: click.Parameter) -> str | None:
    """Names the variable, or the key and the file, that set a flag. Returns None if neither did."""
    source = context.get_parameter_source(str(option.name))
    if source is ParameterSource.ENVIRONMENT:
        return f"the variable {_variable_in_use(option)}"
    if source is ParameterSource.DEFAULT_MAP:
        return f"{_key(option)!r} in {context.meta[_CONFIG_PATH].absolute()}"
    return None
