"""Reads the user's messages: with editing and history at a terminal, and line by line from a pipe."""

import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import read_lines

_FENCE = '"""'


class Typed(NamedTuple):
    text: str
    is_command: bool


def read_messages(commands: list[str]) -> Iterator[Typed]:
    """Ends at Ctrl-D or the end of the input. A slash starts a command only as the very first character."""
    for typed in _from_terminal(commands) if sys.stdin.isatty() else _from_pipe():
        text = typed.strip()
        if text.startswith(_FENCE) and text.endswith(_FENCE):
            text = text[len(_FENCE) : -len(_FENCE)].strip("\n")
        if text.strip():
            yield Typed(text, is_command=re.match(r"/[a-z]+(\s|$)", typed) is not None)


def _fence_is_open(text: str) -> bool:
    return text.lstrip().startswith(_FENCE) and text.count(_FENCE) % 2 == 1


def _from_pipe() -> Iterator[str]:
    text = ""
    for line in read_lines(cast(io.BufferedIOBase, sys.stdin.buffer), "the input"):
        text += line.removeprefix("\ufeff")  # each file that `cat` joins may bring a byte-order mark
        if _fence_is_open(text):
            text += "\n"
        elif text.endswith("\\"):
            text = text[:-1] + "\n"
        else:
            yield text
            text = ""
    if _fence_is_open(text):
        raise RapidMoEError(f"The input ends before the {_FENCE} that closes its last message, so that was not sent.")
    yield text


def _from_terminal(commands: list[str]) -> Iterator[str]:
    keys = KeyBindings()
    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=keys,
        history=_history(),
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
    )

    @keys.add("enter", filter=Condition(lambda: session.app.current_buffer is session.default_buffer))
    def send_or_continue(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _fence_is_open(buffer.text):
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            print("Ctrl-D or /exit leaves.", file=sys.stderr)
        except EOFError:
            return


def _history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "rapidmoe" / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
