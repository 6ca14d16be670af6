"""The chat in a terminal."""

import io
import re
import sys
import time
from collections.abc import Callable

from rapidmoe.client.clients import Client
from rapidmoe.client.prompt import read_messages
from rapidmoe.protocols.api import Completion, Times
from rapidmoe.protocols.errors import RapidMoEError, RequestError

HELP = """\
/refine R      the quality dial: higher is closer to the original model, lower is faster
/system TEXT   set the system prompt; alone, show it; `/system -` goes back to the model's own
/think on|off  switch a reasoning model's thinking; `/think -` goes back to its default
/clear         forget the conversation
/stats         the last answer's speed, where its time went, and the server's state
/exit          leave (or Ctrl-D)
Ctrl-C stops an answer. For several lines: Alt-Enter, a backslash at the end of a line, or \"\"\" before and after."""

# A model's output must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_EXITS = ("/exit", "/quit")


class _CommandError(Exception):
    """A slash command that was not carried out. The message says why."""


def chat(endpoint: str | None, api_key: str | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe gets UTF-8 whatever the locale, which would otherwise turn some characters into question marks.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    with Client(endpoint, api_key=api_key) as client:
        if not client.status().ready:
            _note("Waiting for the model to load.")
        while not client.status().ready:
            time.sleep(0.2)
        Repl(client).run()


class Repl:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._server = client.status()
        self._refine = self._server.refine
        self._system: str | None = None
        self._thinking: bool | None = None
        self._turns: list[dict[str, str]] = []
        self._last_answer = "No answer yet."
        self._settings: dict[str, Callable[[str], None]] = {
            "/refine": self._set_refine,
            "/system": self._set_system,
            "/think": self._set_thinking,
        }
        self._actions: dict[str, Callable[[], None]] = {
            "/clear": self._clear,
            "/stats": self._stats,
            "/help": lambda: print(HELP),
        }

    def run(self) -> None:
        """Raises at the end of a pipe if any of its lines failed, so that a script can tell."""
        _note(f"Chatting with {self._server.model}. /help lists the commands; Ctrl-D leaves.")
        failed = False
        for text, is_command in read_messages([*self._settings, *self._actions, "/exit"]):
            try:
                if not is_command:
                    self._answer(text)
                elif text in _EXITS:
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
                _note(f"Error: {error}." + (" /clear starts a new conversation." if error.code == "too_long" else ""))
            except KeyboardInterrupt:
                _note("")
        if failed and not sys.stdin.isatty():
            raise RapidMoEError("Not every message was answered, or not every command carried out.")

    def _run_command(self, text: str) -> None:
        name, *rest = text.split(maxsplit=1)
        if name in self._settings:
            self._settings[name]("".join(rest))
        elif text in self._actions:
            self._actions[text]()
        elif name in (*self._actions, *_EXITS):
            raise _CommandError(f"Nothing may follow {name}. To send this as a message, start with a space.")
        else:
            raise _CommandError(
                f"There is no command {name}. /help lists them; to send this as a message, start with a space."
            )

    def _answer(self, text: str) -> None:
        turns = [*self._turns, {"role": "user", "content": text}]
        system = [{"role": "system", "content": self._system}] if self._system else []
        before = self._client.status().times["decode"]
        started, arrivals, shown, reasoning = time.perf_counter(), list[float](), "", False
        stream = self._client.stream(messages=system + turns, refine=self._refine, thinking=self._thinking)
        try:
            for delta in stream:
                arrivals.append(time.perf_counter() - started)
                if delta.reasoning:
                    reasoning = True
                    _note(_dimmed(_CONTROL_CHARACTERS.sub("", delta.reasoning)), end="")
                if delta.text and reasoning and not shown:
                    _note("\n")
                shown += delta.text
                print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
        except KeyboardInterrupt:
            print()
            _note("[stopped]")
        else:
            print()
        if shown:  # an answer that was cut short stays in the conversation as far as it was seen
            self._turns = [*turns, {"role": "assistant", "content": shown}]
        if stream.completion and arrivals:
            self._last_answer = _summary(stream.completion, arrivals[0], arrivals[-1])
            self._last_answer += _breakdown(self._client.status().times["decode"] - before)
            if stream.completion.finish_reason == "length":
                _note("[the context is full; /clear starts a new conversation]")

    def _set_refine(self, argument: str) -> None:
        if argument:
            if not re.fullmatch(r"\d+\.?\d*|\.\d+", argument) or float(argument) > self._server.max_refine:
                raise _CommandError(
                    f"R must be a number from 0 to {self._server.max_refine}, written like 0.5, not {argument!r}."
                )
            self._refine = float(argument)
        print(f"Refining {self._refine:g} of {self._server.max_refine} experts' worth of neurons.")

    def _set_system(self, argument: str) -> None:
        if argument:
            self._system = None if argument == "-" else argument
        print(f"System prompt: {self._system}" if self._system else "Using the model's own system prompt.")

    def _set_thinking(self, argument: str) -> None:
        switches = {"on": True, "off": False, "-": None, "": self._thinking}
        if argument not in switches:
            raise _CommandError(f"/think takes on, off or -, not {argument!r}.")
        self._thinking = switches[argument]
        state = {True: "on", False: "off", None: "up to the model"}[self._thinking]
        print(f"Thinking is {state}.")

    def _clear(self) -> None:
        self._turns = []
        print("Forgot the conversation.")

    def _stats(self) -> None:
        server = self._client.status()
        gpus = sum(worker.role == "gpu" for worker in server.workers)
        print(self._last_answer)
        print(f"Conversation: {len(self._turns)} messages, refine {self._refine:g}, context {server.context} tokens.")
        print(f"Server: {gpus} GPU and {len(server.workers) - gpus} CPU workers, {server.running} requests running.")


def _summary(completion: Completion, first_s: float, last_s: float) -> str:
    usage = completion.usage
    rate = f" at {(usage.completion_tokens - 1) / (last_s - first_s):.1f} tokens/s" if last_s > first_s else ""
    hits = f", {usage.expert_hit_rate:.0%} of experts cached" if usage.expert_hit_rate < 1 else ""
    reused = f" ({usage.cached_tokens} reused)" if usage.cached_tokens else ""
    return (
        f"Last answer: {usage.prompt_tokens} prompt tokens{reused} in {first_s:.2f} s, "
        f"then {usage.completion_tokens} tokens{rate}; mean refined {usage.mean_refined:.2f}{hits}."
    )


def _breakdown(times: Times) -> str:
    if not times.steps:
        return ""
    parts = ", ".join(f"{part} {1000 * seconds / times.steps:.2f}" for part, seconds in times.parts_s.items())
    return f"\nEach token took {1000 * times.total_s / times.steps:.2f} ms: {parts}."


def _dimmed(text: str) -> str:
    return f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text


def _note(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
