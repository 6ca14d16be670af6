"""Sorts a model's text, as it comes, into reasoning, answer and tool calls. How the text is cut changes nothing."""

from collections.abc import Callable, Sequence
from typing import Literal

from rapidmoe.coordinator.chat.tools import ToolFormat
from rapidmoe.protocols.api import Delta, Tool

THINK, END_THINK = "<think>", "</think>"

Reasoning = Literal["no", "maybe", "open"]  # the text has none, may begin with THINK, or begins after one


class Parser:
    """Each state takes what it can be sure of from `_held`. Calls come whole, at the end."""

    def __init__(
        self, reasoning: Reasoning, stops: Sequence[str], format: ToolFormat | None = None, tools: Sequence[Tool] = ()
    ) -> None:
        self.stop: str | None = None  # once the answer has met one
        self._stops, self._format, self._tools = stops, format, tools
        self._openers = format.openers if format else ()
        self._held = ""
        self._fresh = reasoning != "no"  # white space is skipped until this part has some text
        states = {"no": self._answer, "maybe": self._opening, "open": self._reasoning}
        self._state: Callable[[bool], Delta] = states[reasoning]

    @property
    def reasons(self) -> bool:
        return self._state == self._reasoning

    def push(self, text: str, final: bool = False) -> Delta:
        self._held += text
        parts, before = [], None
        while self._state != before and self.stop is None:
            before = self._state
            parts.append(self._state(final))
        return Delta.joined(parts)

    def _opening(self, final: bool) -> Delta:
        begun = self._held.lstrip()
        if begun.startswith(THINK):
            self._held, self._state = begun.removeprefix(THINK), self._reasoning
        elif final or not THINK.startswith(begun):
            self._state, self._fresh = self._answer, False
        return Delta()

    def _reasoning(self, final: bool) -> Delta:
        at, marker = self._find([END_THINK], final)
        reasoning = self._release(len(self._held[:at].rstrip()))
        if marker:
            self._held, self._state, self._fresh = self._held.partition(marker)[2], self._answer, True
        return Delta(reasoning=reasoning)

    def _answer(self, final: bool) -> Delta:
        at, marker = self._find([*self._stops, *self._openers], final)
        if marker in self._stops:
            self.stop = marker
        elif marker or (self._openers and not final):  # white space before a call is not part of the answer
            at = len(self._held[:at].rstrip())
            self._state = self._calls if marker else self._answer
        return Delta(self._release(at))

    def _calls(self, final: bool) -> Delta:
        if not final or not self._format:
            return Delta()
        calls, text = self._format.read(self._held, self._tools)
        return Delta(text, tool_calls=calls)

    def _find(self, markers: Sequence[str], final: bool) -> tuple[int, str | None]:
        """Where the marker that ends first begins. Without one: where one might be beginning, or else the end."""
        if self._fresh:
            self._held = self._held.lstrip()
            self._fresh = not self._held
        held = self._held
        if found := [(at + len(marker), at, marker) for marker in markers if (at := held.find(marker)) >= 0]:
            return min(found)[1:]
        places = () if final else range(max(len(held) - max(map(len, markers), default=0), 0), len(held))
        return next((at for at in places if any(marker.startswith(held[at:]) for marker in markers)), len(held)), None

    def _release(self, count: int) -> str:
        released, self._held = self._held[:count], self._held[count:]
        return released
