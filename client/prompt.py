"""Reads the user's messages: with editing and history at a terminal, and line by line from a pipe."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

_FENCE = '"""'


def read_messages(commands: list[str]) -> Iterator[str]:
    """Ends at Ctrl-D or the end of the input."""
    for typed in _from_terminal(commands) if sys.stdin.isatty() else _from_pipe():
        text = typed.strip()
        text = text.removeprefix(_FENCE).removesuffix(_FENCE) if text.startswith(_FENCE) else text
        if text.strip():
            yield text.strip("\n")


def _fence_is_open(text: str) -> bool:
    text = text.strip()
    return text.startswith(_FENCE) and not text.removeprefix(_FENCE).endswith(_FENCE)


def _from_pipe() -> Iterator[str]:
    text = ""
    for line in sys.stdin.buffer:
        text += line.decode("utf-8-sig", "replace").rstrip("\r\n")
        if _fence_is_open(text):
            text += "\n"
        elif text.endswith("\\"):
            text = text[:-1] + "\n"
        else:
            yield text
            text = ""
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
