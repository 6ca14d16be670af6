"""Reads the keywords of `Server` as the launcher's flags, so that both have the same names, defaults and checks."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from rapidmoe.launch.commands import config_file, flags, settings
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.steps import LaunchOptions
from rapidmoe.protocols.errors import RapidMoEError

_COMMAND_ONLY_KEYS = {"chat", "replicas", "address"}


@click.command()
@flags.launcher
@flags.clustering
def _launcher() -> None:
    """Declares every flag that a config file may set, without its variable. It only parses, and is never run."""


def read_keywords(keywords: Mapping[str, Any]) -> tuple[LaunchOptions, Hardware]:
    """Returns the settings that the keywords stand for. A value of None means the default.

    A program gets what it asks for wherever it runs, so neither variables nor the current folder's file are read.
    """
    options_by_key = settings.options_by_key(_launcher)
    valid_keys = options_by_key.keys() - _COMMAND_ONLY_KEYS
    arguments = []
    for key, value in keywords.items():
        if key == "config":
            continue
        if key not in valid_keys:
            near_keys = difflib.get_close_matches(key, valid_keys, n=1)
            advice = f"Did you mean {near_keys[0]!r}?" if near_keys else "Its keywords are the launcher's flags."
            raise TypeError(f"Server has no keyword {key!r}. {advice}")
        if value is not None:
            arguments += _as_arguments(key, value, options_by_key[key])

    file_values = {}
    if keywords.get("config") is not None:
        file_values = config_file.read_config(Path(keywords["config"]), options_by_key)
    defaults = {options_by_key[key].name: value for key, value in file_values.items()}
    try:
        with _launcher.make_context("Server", arguments, default_map=defaults) as context:
            values = {name: value for name, value in context.params.items() if name not in _COMMAND_ONLY_KEYS}
            hardware = flags.pop_hardware(values)
    except click.UsageError as error:
        raise RapidMoEError(error.format_message()) from None
    return LaunchOptions(**values), hardware


def _as_arguments(key: str, value: Any, option: click.Option) -> list[str]:
    """Returns what a user would type to give a flag this value."""
    flag = "--" + key.replace("_", "-")
    if option.is_flag:
        if not isinstance(value, bool):
            raise TypeError(f"{key} must be True or False.")
        return [flag] if value else []
    items = value if isinstance(value, list | tuple | set | frozenset | range) else [value]
    if any(item is None or isinstance(item, bool | bytes) for item in items):
        raise TypeError(f"{key} takes text or numbers, as {flag} does.")
    texts = [str(item) for item in items]
    if not option.multiple:
        texts = [",".join(texts)]
    if "" in texts:
        raise RapidMoEError(f"The value of {key} is empty. Give None to get the default.")
    return [f"{flag}={text}" for text in texts]
