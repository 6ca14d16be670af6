"""Reads rapidmoe.toml, and turns each of its values into the text that a user would type after the flag."""

import difflib
import os
import re
import stat
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from rapidmoe.launch.commands import parsers
from rapidmoe.launch.downloads.hub_model import HubModel
from rapidmoe.launch.hardware.topology import shipped_topologies
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.home import expand_user
from rapidmoe.protocols.text import read_text

DEFAULT_FILE = Path("rapidmoe.toml")

_MAX_FILE_BYTES = 1 << 20
_IPC = "ipc://"

FileValues = dict[str, str | list[str]]


def read_config(path: Path, options: Mapping[str, click.Option]) -> FileValues:
    """Returns the file's values by their keys, which have underscores. `options` holds the flag for each valid key."""
    text = read_text(path, max_bytes=_MAX_FILE_BYTES)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RapidMoEError(f"{path.absolute()} is not valid TOML: {error}. {_advice(text, error)}") from None
    values: FileValues = {}
    for written_key, value in table.items():
        key = written_key.replace("-", "_")
        try:
            if key not in options:
                raise ValueError(_why_unknown(key, value, options))
            if key in values:
                raise ValueError("is given twice, with dashes and with underscores.")
            values[key] = _as_typed(value, options[key], folder=path.parent)
        except ValueError as error:
            raise RapidMoEError(f"In {path.absolute()}, {written_key!r:.80} {error}") from None
    return values


def read_default_config(options: Mapping[str, click.Option]) -> FileValues:
    """Reads the current folder's file, which the user has not asked for by name.

    In a shared folder, somebody else could use it to open the server to the network or to choose its keys. So unless
    the file is the user's own, it may only name the model, whose files are never trusted anyway.
    """
    if DEFAULT_FILE.exists() and not DEFAULT_FILE.is_file():
        raise RapidMoEError(f"{DEFAULT_FILE.absolute()} is not a regular file. Remove it, or give another --config.")
    values = read_config(DEFAULT_FILE, options)
    doubt = _why_untrusted(DEFAULT_FILE)
    if doubt and values.keys() - {"model"}:
        raise RapidMoEError(
            f"{DEFAULT_FILE.absolute()} {doubt}, so it is not used unasked. If you trust it, give --config "
            f"{DEFAULT_FILE}. To ignore it, give --config {os.devnull}."
        )
    return values


def _advice(text: str, error: Exception) -> str:
    """Says how to mend a file that is not TOML. It never quotes the line, which may hold an API key."""
    if place := re.search(r"at line (\d+), column (\d+)", str(error)):
        line = text.split("\n")[int(place[1]) - 1]
        rest = line[int(place[2]) - 1 :]
        if rest.startswith("```"):
            return "Delete that Markdown fence."
        if not rest[:1].isascii():  # Word processors and web pages bring these, and some are invisible.
            name = unicodedata.name(rest[0], ascii(rest[0]))
            return f"The character there is {name}. Type plain spaces, dashes and quotes, and put quotes around text."
    return 'Give each key once, and put quotes around text, as in context = "64k".'


def _why_untrusted(path: Path) -> str | None:
    """Says how somebody other than the user or root could have written the file, or returns None if nobody could."""
    status = path.stat()
    if not {status.st_uid, path.lstat().st_uid} <= {os.geteuid(), 0}:
        return "belongs to another user"
    # Many systems give each user a group of their own, and let that group write every new file.
    other_group_may_write = status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid()
    if other_group_may_write or status.st_mode & stat.S_IWOTH:
        return "can be changed by other users"
    return None


def _why_unknown(key: str, value: Any, options: Mapping[str, click.Option]) -> str:
    if isinstance(value, dict):
        return "is a section, but the file has none. Put every key at the top level."
    if near_keys := difflib.get_close_matches(key.lower(), options, n=1):
        return f"is not a setting. Did you mean {near_keys[0]!r}?"
    return "is not a setting. `rapidmoe-launch --help` lists the flags, whose names are the keys."


def _as_typed(value: Any, option: click.Option, folder: Path) -> str | list[str]:
    """Returns a value as text, so that the flag's own checks apply to it. A flag that may be repeated gets a list."""
    if option.multiple:
        return [_as_text(item, option, folder) for item in (value if isinstance(value, list) else [value])]
    if isinstance(value, list) and option.callback in parsers.LIST_PARSERS:
        return ",".join(_as_text(item, option, folder) for item in value)
    return _as_text(value, option, folder)


def _as_text(value: Any, option: click.Option, folder: Path) -> str:
    if option.is_flag:
        if not isinstance(value, bool):
            raise ValueError("must be true or false, without quotes.")
        return str(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError("must be one number, or one text in quotes.")
    text = str(value)
    if not text:
        raise ValueError("is empty. Delete the line to get the default.")
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError("holds a control character. Within double quotes, a backslash must be doubled.")
    return _relative_to(folder, text, option)


def _relative_to(folder: Path, text: str, option: click.Option) -> str:
    """Returns a value that is a path as it would be typed in the current folder, and any other value as it is."""
    if option.name in ("bind", "http") and text.startswith(_IPC):
        return f"{_IPC}{folder / expand_user(text.removeprefix(_IPC))}"
    path = folder / expand_user(text)
    if option.name == "model":
        hub_model = HubModel.parse(text)
        is_path = hub_model is None or hub_model.repo.endswith(".gguf") or os.path.lexists(path)
    elif option.name == "topology":
        is_path = text not in shipped_topologies()
    else:
        is_path = isinstance(option.type, click.Path) or option.metavar in ("FILE", "DIR")
    return str(path.absolute()) if is_path else text
