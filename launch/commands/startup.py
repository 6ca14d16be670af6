"""Tidies what a command inherits from its shell, before anything reads it."""

import os
import sys
from collections.abc import Sequence

_LINE_ENDINGS = "\r\n"


def strip_environment() -> None:
    """Removes the line endings that a file saved on Windows leaves in variables, for libraries and children too."""
    for name, value in list(os.environ.items()):
        stripped = value.rstrip(_LINE_ENDINGS)
        if stripped != value:
            os.environ[name] = stripped


def strip_arguments(arguments: Sequence[str]) -> list[str]:
    """Removes the line endings that a script saved on Windows leaves on arguments.

    If the script's line ends in a space, the carriage return arrives as a last argument of its own, which is dropped.
    """
    if arguments and arguments[-1] == "\r":
        arguments = arguments[:-1]
    return [argument.rstrip(_LINE_ENDINGS) for argument in arguments]


def open_closed_streams() -> None:
    """Opens /dev/null in place of each standard stream that is closed.

    Otherwise a socket could be given that stream's descriptor, and the log would be written into the socket.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            fd = os.open(os.devnull, os.O_RDWR)  # It gets the lowest free number, which is this stream's.
            os.set_inheritable(fd, True)
            setattr(sys, name, os.fdopen(fd, mode, errors="backslashreplace", closefd=False))
