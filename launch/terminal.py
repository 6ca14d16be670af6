"""Lets RapidMoE's own commands use the terminal, and keeps a `Server` in another program from doing so."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_ours = ContextVar("terminal_is_ours", default=False)


@contextmanager
def owning_terminal() -> Iterator[None]:
    """Lets the work in this context ask questions and draw progress bars."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def may_use_terminal() -> bool:
    return _is_ours.get()
