"""Runs the chat in a terminal, or over a pipe."""

import io
import re
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from rapidmoe.client.clients import Client, Stream
from rapidmoe.client.prompt import read_messages
from rapidmoe.protocols.api import Completion, StepTimes
from rapidmoe.protocols.errors import RapidMoEError, RequestError

HELP = """\
/refine R      set the quality: higher is closer to the original model, lower is faster
/system TEXT   set the system prompt; alone, show it; `/system -` goes back to the model's own
/think on|off  switch a reasoning model's thinking; `/think -` goes back to its default
/clear         forget the conversation
/stats         the last answer's speed, where its time went, and the server's state
/exit          leave (or Ctrl-D)
Ctrl-C stops an answer. For several lines: Alt-Enter, a backslash at the end of a line, or \"\"\" before and after."""

# A model's output must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PLAIN_NUMBER = re.compile(r"\d+\.?\d*|\.\d+")
_EXIT_COMMANDS = ("/exit", "/quit")
_READY_POLL_S = 0.2


class _CommandError(Exception):
    """Reports a slash command that was not carried out. The message says why."""


class _ShownAnswer(NamedTuple):
    """Holds as much of an answer as the user saw."""

    text: str
    arrivals_s: list[float]  # Each delta came this long after the request was sent.


def chat(endpoint: str | None, api_key: str | None) -> None:
    """Waits until the server is ready, and then chats with it until the user leaves."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe gets UTF-8 whatever the locale, which would otherwise turn some characters into question marks.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    with Client(endpoint, api_key=api_key) as client:
        if not client.status().ready:
            _note("Waiting for the model to load.")
        while not client.status().ready:
            time.sleep(_READY_POLL_S)
        Repl(client).run()


class Repl:
    """Holds one conversation and its settings, and carries out the user's messages and slash commands."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._server = client.status()
        self._refine = self._server.refine
        self._system_prompt: str | None = None
        self._thinking: bool | None = None
        self._messages: list[dict[str, str]] = []
        self._last_answer_stats = "No answer yet."
        self._commands_with_argument: dict[str, Callable[[str], None]] = {
            "/refine": self._set_refine,
            "/system": self._set_system,
            "/think": self._set_thinking,
        }
        self._plain_commands: dict[str, Callable[[], None]] = {
            "/clear": self._clear,
            "/stats": self._print_stats,
            "/help": lambda: print(HELP),
        }

    def run(self) -> None:
        """Reads and carries out the input. At the end of a pipe it raises if any line failed, so a script can tell."""
        _note(f"Chatting with {self._server.model}. /help lists the commands; Ctrl-D leaves.")
        failed = False
        command_names = [*self._commands_with_argument, *self._plain_commands, "/exit"]
        for text, is_command in read_messages(command_names):
            try:
                if not is_command:
                    self._answer(text)
                elif text in _EXIT_COMMANDS:
                    break
                else:
                    self._run_command(text)
            except _CommandError as error:
                failed = True
                _note(str(error))
            except RequestError as error:
                if error.retryable and not sys.stdin.isatty():
                    raise
                failed = True
                remedy = " /clear starts a new conversation." if error.code == "too_long" else ""
                _note(f"Error: {error}.{remedy}")
            except KeyboardInterrupt:
                _note("")
        if failed and not sys.stdin.isatty():
            raise RapidMoEError("Not every message was answered, or not every command carried out.")

    def _run_command(self, text: str) -> None:
        name = text.split(maxsplit=1)[0]
        argument = text.removeprefix(name).lstrip()
        if name in self._commands_with_argument:
            self._commands_with_argument[name](argument)
        elif text in self._plain_commands:
            self._plain_commands[text]()
        elif name in self._plain_commands or name in _EXIT_COMMANDS:
            raise _CommandError(f"Nothing may follow {name}. To send this as a message, start with a space.")
        else:
            raise _CommandError(
                f"There is no command {name}. /help lists them; to send this as a message, start with a space."
            )

    def _answer(self, text: str) -> None:
        """Sends the conversation with this new message, shows the answer, and adds both to the conversation."""
        messages = [*self._messages, {"role": "user", "content": text}]
        system = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
        times_before = self._client.status().times["decode"]
        sent_s = time.perf_counter()
        stream = self._client.stream(messages=system + messages, refine=self._refine, thinking=self._thinking)
        answer = _show_answer(stream, sent_s)

        # An answer that was cut short stays in the conversation as far as it was seen.
        if answer.text:
            self._messages = [*messages, {"role": "assistant", "content": answer.text}]
        if stream.completion and answer.arrivals_s:
            speed = _speed_summary(stream.completion, first_s=answer.arrivals_s[0], last_s=answer.arrivals_s[-1])
            decode_times = self._client.status().times["decode"] - times_before
            self._last_answer_stats = speed + _time_breakdown(decode_times)
            if stream.completion.finish_reason == "length":
                _note("[the context is full; /clear starts a new conversation]")

    def _set_refine(self, argument: str) -> None:
        """Carries out `/refine`. Without an argument, it only shows the current R."""
        if argument:
            if not _PLAIN_NUMBER.fullmatch(argument) or float(argument) > self._server.max_refine:
                raise _CommandError(
                    f"R must be a number from 0 to {self._server.max_refine}, written like 0.5, not {argument!r}."
                )
            self._refine = float(argument)
        if self._server.recipe == "exact":
            self._refine = self._server.refine
            print("R has no effect here: the GGUF is served as it is, with whole experts.")
            return
        print(f"Refining {self._refine:g} of {self._server.max_refine} experts' worth of neurons.")

    def _set_system(self, argument: str) -> None:
        """Carries out `/system`. No argument shows the system prompt, and `-` goes back to the model's own."""
        if argument:
            self._system_prompt = None if argument == "-" else argument
        print(
            f"System prompt: {self._system_prompt}" if self._system_prompt else "Using the model's own system prompt."
        )

    def _set_thinking(self, argument: str) -> None:
        """Carries out `/think`. No argument shows the setting, and `-` sets None, which leaves it to the model."""
        choices = {"on": True, "off": False, "-": None, "": self._thinking}
        if argument not in choices:
            raise _CommandError(f"/think takes on, off or -, not {argument!r}.")
        self._thinking = choices[argument]
        state = {True: "on", False: "off", None: "up to the model"}[self._thinking]
        print(f"Thinking is {state}.")

    def _clear(self) -> None:
        self._messages = []
        print("Forgot the conversation.")

    def _print_stats(self) -> None:
        server = self._client.status()
        roles = [worker.role for worker in server.workers]
        print(self._last_answer_stats)
        print(
            f"Conversation: {len(self._messages)} messages, refine {self._refine:g}, context {server.context} tokens."
        )
        workers = f"{roles.count('gpu')} GPU and {roles.count('cpu')} CPU workers"
        print(f"Server: {workers}, {server.running} requests running.")


def _show_answer(stream: Stream, sent_s: float) -> _ShownAnswer:
    """Prints an answer to stdout and its reasoning to stderr as they arrive, until it ends or Ctrl-C stops it.

    `sent_s` is when the request was sent, by `time.perf_counter`.
    """
    text = ""
    arrivals_s: list[float] = []
    has_reasoned = False
    try:
        for delta in stream:
            arrivals_s.append(time.perf_counter() - sent_s)
            if delta.reasoning:
                has_reasoned = True
                _note(_dimmed(_without_control_characters(delta.reasoning)), end="")
            if delta.text and has_reasoned and not text:
                _note("\n")
            text += delta.text
            print(_without_control_characters(delta.text), end="", flush=True)
    except KeyboardInterrupt:
        print()
        _note("[stopped]")
    else:
        print()
    return _ShownAnswer(text, arrivals_s)


def _speed_summary(completion: Completion, first_s: float, last_s: float) -> str:
    """Describes an answer whose first and last deltas came so many seconds after its request."""
    usage = completion.usage
    rate = f" at {(usage.completion_tokens - 1) / (last_s - first_s):.1f} tokens/s" if last_s > first_s else ""
    hits = f", {usage.expert_hit_rate:.0%} of experts cached" if usage.expert_hit_rate < 1 else ""
    reused = f" ({usage.cached_tokens} reused)" if usage.cached_tokens else ""
    return (
        f"Last answer: {usage.prompt_tokens} prompt tokens{reused} in {first_s:.2f} s, "
        f"then {usage.completion_tokens} tokens{rate}; mean refined {usage.mean_refined:.2f}{hits}."
    )


def _time_breakdown(times: StepTimes) -> str:
    """Describes where the time of an average decode step went, on a new line. It is empty if there was no step."""
    if not times.steps:
        return ""
    parts = ", ".join(f"{part} {1000 * seconds / times.steps:.2f}" for part, seconds in times.parts_s.items())
    return f"\nEach token took {1000 * times.total_s / times.steps:.2f} ms: {parts}."


def _without_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


def _dimmed(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text


def _note(text: str, end: str = "\n") -> None:
    """Prints to stderr, so that a pipe from stdout gets only answers and the output of commands."""
    print(text, end=end, file=sys.stderr, flush=True)
