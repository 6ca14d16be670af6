"""Carries out the user's messages and slash commands."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from rapidmoe.client.clients import Client
from rapidmoe.client.repl.answer import ShownAnswer
from rapidmoe.client.repl.conversation import Conversation, Turn
from rapidmoe.client.repl.files import read_file, typed_path
from rapidmoe.client.repl.prompt import read_messages
from rapidmoe.client.repl.stats import describe_answer, describe_server
from rapidmoe.client.repl.terminal import can_redraw, note, say
from rapidmoe.protocols.api import MAX_TEMPERATURE, ReasoningEffort
from rapidmoe.protocols.errors import RapidMoEError, RequestError
from rapidmoe.protocols.printing import counted, printable

HELP = """\
/refine R       set the quality: higher is closer to the original model, lower is faster
/temperature T  set the temperature; 0 always takes the likeliest token
/system TEXT    set the system prompt
/think on|off   switch a reasoning model's thinking
/effort LEVEL   set how long it thinks, such as low, medium or high
/read FILE      send a text file with the next message
/retry          answer the last message again
/save FILE      write the conversation as JSON
/load FILE      go on with a saved conversation instead of this one
/clear          forget the conversation
/stats          the last answer's speed, where its time went, and the server's state
/exit           leave (or Ctrl-D)
A setting alone shows its value, and `-` goes back to its default, as in `/system -`.
Ctrl-C stops an answer. For several lines: Alt-Enter, a backslash at the end of a line, or \"\"\" before and after."""

_PLAIN_NUMBER = re.compile(r"\d+\.?\d*|\.\d+")
_EXIT_COMMANDS = ("/exit", "/quit")
_DEFAULT = "-"
_MAX_READ_BYTES = 4 << 20


class Repl:
    """Holds one conversation and its settings. A command that cannot be carried out raises a `RapidMoEError`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._server = client.status()
        self._refine = self._server.refine
        self._temperature: float | None = None
        self._thinking: bool | None = None
        self._effort: str | None = None
        self._conversation = Conversation()
        self._unsent_files: list[str] = []  # Each is a file's name and text, as the model will read them.
        self._unanswered: Turn | None = None  # This is the last message, if it was refused or stopped before any text.
        self._last_answer_stats = "No answer yet."
        self._commands_with_argument: dict[str, Callable[[str], None]] = {
            "/refine": self._set_refine,
            "/temperature": self._set_temperature,
            "/system": self._set_system,
            "/think": self._set_thinking,
            "/effort": self._set_effort,
            "/read": self._read,
            "/save": self._save,
            "/load": self._load,
        }
        self._plain_commands: dict[str, Callable[[], None]] = {
            "/retry": self._retry,
            "/clear": self._clear,
            "/stats": self._print_stats,
            "/help": lambda: say(HELP),
        }

    def run(self) -> None:
        """Reads and carries out the input. At the end of a pipe it raises if any line failed, so a script can tell."""
        note(f"Chatting with {self._server.model}. /help lists the commands; Ctrl-D leaves.")
        failed = False
        command_names = [*self._commands_with_argument, *self._plain_commands, "/exit"]
        for text, is_command in read_messages(command_names):
            try:
                if not is_command:
                    self._send(text)
                elif text in _EXIT_COMMANDS:
                    break
                else:
                    self._run_command(text)
            except RequestError as error:
                if error.retryable and not sys.stdin.isatty():
                    raise
                failed = True
                remedy = " /clear starts a new conversation." if error.code == "too_long" else ""
                note(f"Error: {error.message.removesuffix('.')}.{remedy}")
            except RapidMoEError as error:
                failed = True
                note(str(error))
            except KeyboardInterrupt:
                note("")
        if sys.stdin.isatty():
            return
        if failed:
            raise RapidMoEError("Not every message was answered, or not every command carried out.")
        if self._unsent_files:
            note("No message followed /read, so its file was not sent.")

    def _run_command(self, text: str) -> None:
        name = text.split(maxsplit=1)[0]
        argument = text.removeprefix(name).lstrip()
        if name in self._commands_with_argument:
            self._commands_with_argument[name](argument)
        elif text in self._plain_commands:
            self._plain_commands[text]()
        elif name in self._plain_commands or name in _EXIT_COMMANDS:
            raise RapidMoEError(f"Nothing may follow {name}. To send this as a message, start with a space.")
        else:
            raise RapidMoEError(
                f"There is no command {name}. /help lists them; to send this as a message, start with a space."
            )

    def _send(self, text: str) -> None:
        """Sends a new message, after the files that were read for it."""
        self._unanswered = Turn("user", "\n\n".join([*self._unsent_files, text]))
        self._unsent_files = []
        self._answer(self._conversation.followed_by(self._unanswered))

    def _retry(self) -> None:
        """Carries out `/retry`. The earlier answer stays in the conversation unless a new one comes."""
        asked = self._conversation.followed_by(self._unanswered) if self._unanswered else self._conversation
        asked = asked.up_to_last_question()
        if not asked.turns:
            raise RapidMoEError("There is no message to answer again yet.")
        self._answer(asked)

    def _answer(self, asked: Conversation) -> None:
        """Shows the answer to a conversation. If the answer has any text, the two become the current conversation."""
        times_before = self._client.status().times["decode"]
        self._last_answer_stats = "Last answer: it failed or was abandoned."
        stream = self._client.stream(
            messages=asked.messages,
            refine=self._refine,
            temperature=self._temperature,
            thinking=self._thinking,
            reasoning_effort=None if self._thinking is False else self._effort,
            progress=can_redraw(sys.stderr),
        )
        answer = ShownAnswer(stream)
        try:
            answer.show()
        finally:
            # An answer that was cut short stays in the conversation as far as it was seen.
            if answer.text:
                self._conversation = asked.followed_by(Turn("assistant", answer.text))
                self._unanswered = None

        assert stream.completion
        decode_times = self._client.status().times["decode"] - times_before
        self._last_answer_stats = describe_answer(answer, stream.completion.usage, decode_times)
        if stream.completion.finish_reason == "length":
            note("[the context is full; /clear starts a new conversation]")

    def _set_refine(self, argument: str) -> None:
        if argument == _DEFAULT:
            self._refine = self._server.refine
        elif argument:
            self._refine = _number(argument, name="R", maximum=self._server.max_refine)
        if self._server.recipe == "exact":
            self._refine = self._server.refine
            say("R has no effect here: the GGUF is served as it is, with whole experts.")
            return
        say(f"Refining {self._refine:g} of {self._server.max_refine} experts' worth.")

    def _set_temperature(self, argument: str) -> None:
        if argument == _DEFAULT:
            self._temperature = None
        elif argument:
            self._temperature = _number(argument, name="The temperature", maximum=MAX_TEMPERATURE)
        value = "the server's default" if self._temperature is None else f"{self._temperature:g}"
        say(f"The temperature is {value}.")

    def _set_system(self, argument: str) -> None:
        if argument:
            self._conversation = replace(self._conversation, system_prompt=None if argument == _DEFAULT else argument)
        system_prompt = self._conversation.system_prompt
        say(f"System prompt: {system_prompt}" if system_prompt else "Using the model's own system prompt.")

    def _set_thinking(self, argument: str) -> None:
        choices = {"on": True, "off": False, _DEFAULT: None, "": self._thinking}
        if argument not in choices:
            raise RapidMoEError(f"/think takes on, off or -, not {argument!r}.")
        self._thinking = choices[argument]
        state = {True: "on", False: "off", None: "up to the model"}[self._thinking]
        say(f"Thinking is {state}.")

    def _set_effort(self, argument: str) -> None:
        levels = get_args(ReasoningEffort)
        if argument == _DEFAULT:
            self._effort = None
        elif argument in levels:
            self._effort = argument
        elif argument:
            raise RapidMoEError(f"/effort takes {', '.join(levels)} or -, not {argument!r}.")
        proviso = ", once thinking is on again" if self._effort and self._thinking is False else ""
        say(f"The reasoning effort is {self._effort or 'up to the model'}{proviso}.")

    def _read(self, argument: str) -> None:
        """Carries out `/read`. A file that could never be answered is refused now, before a message is typed for it."""
        path = _file_argument("/read", argument)
        text = read_file(path, max_bytes=_MAX_READ_BYTES)
        if not text.strip():
            raise RapidMoEError(f"{path} is empty.")
        files = [*self._unsent_files, _quoted_file(path, text)]
        try:
            fits = len(self._client.tokenize(prompt="".join(files))) < self._server.context
        except RequestError as error:
            if error.code != "too_long":
                raise
            fits = False
        if not fits:
            others = ", together with the files read before it" if self._unsent_files else ""
            raise RapidMoEError(f"{path} is too long for the context of {self._server.context} tokens{others}.")
        self._unsent_files = files
        say(f"Read {counted(len(text.splitlines()), 'line')} of {path}, to go with your next message.")

    def _save(self, argument: str) -> None:
        path = _file_argument("/save", argument)
        replaced = self._conversation.save(path)
        replacing = ", in place of the conversation that it held" if replaced else ""
        say(f"Saved {counted(len(self._conversation.turns), 'message')} to {path}{replacing}.")

    def _load(self, argument: str) -> None:
        path = _file_argument("/load", argument)
        self._conversation = Conversation.load(path)
        self._unanswered = None
        system_prompt = " and a system prompt" if self._conversation.system_prompt else ""
        say(f"Loaded {counted(len(self._conversation.turns), 'message')}{system_prompt} from {path}.")

    def _clear(self) -> None:
        self._conversation = replace(self._conversation, turns=())
        self._unsent_files = []
        self._unanswered = None
        say("Forgot the conversation.")

    def _print_stats(self) -> None:
        server = self._client.status()
        messages = counted(len(self._conversation.turns), "message")
        say(self._last_answer_stats)
        say(f"Conversation: {messages}, refine {self._refine:g}, context {server.context} tokens.")
        say(describe_server(server))


def _number(argument: str, *, name: str, maximum: float) -> float:
    if not _PLAIN_NUMBER.fullmatch(argument) or float(argument) > maximum:
        raise RapidMoEError(f"{name} must be a number from 0 to {maximum}, written like 0.5, not {argument!r}.")
    return float(argument)


def _file_argument(command: str, argument: str) -> Path:
    if not argument:
        raise RapidMoEError(f"{command} needs the name of a file.")
    return typed_path(argument)


def _quoted_file(path: Path, text: str) -> str:
    """Returns a file's name, and its text in a Markdown fence that nothing in the text can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(longest_run + 1, 3)
    body = text.removesuffix("\n")
    return f"{printable(path.name)}:\n{fence}\n{body}\n{fence}"
