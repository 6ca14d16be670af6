"""Tidies what a command inherits from its shell, before anything reads it."""

import os
import sys
from collections.abc import Sequence

_LINE_ENDINGS = "\r\n"


def strip_environment() -> None:
    """Removes the line endings that a file saved on Windows leaves in variables. Libraries and children gain too."""
    for name, value in list(os.environ.items()):
        if (stripped := value.rstrip(_LINE_ENDINGS)) != value:
            os.environ[name] = stripped


def strip_arguments(arguments: Sequence[str]) -> list[str]:
    """Does the same for arguments. A script's line that ends in a space has the carriage return as an argument."""
    if arguments and arguments[-1] == "\r":
        arguments = arguments[:-1]
    return [argument.rstrip(_LINE_ENDINGS) for argument in arguments]


def open_closed_streams() -> None:
    """Puts /dev/null where a standard stream is closed. Otherwise a socket would get its number, and the log."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            fd = os.open(os.devnull, os.O_RDWR)  # the lowest free number, which is this stream's
            os.set_inheritable(fd, True)
            setattr(sys, name, os.fdopen(fd, mode, errors="backslashreplace", closefd=False))
