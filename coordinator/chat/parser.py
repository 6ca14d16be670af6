"""Sorts a model's text, as it comes, into reasoning, answer and tool calls. How the text is cut changes nothing."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Literal

from rapidmoe.coordinator.chat.tools import ToolFormat
from rapidmoe.protocols.api import Delta, Tool
from rapidmoe.tokenizer.chat_template import END_THINK, THINK

Reasoning = Literal["no", "maybe", "open"]  # the text has none, may begin with THINK, or begins after one


class Ending(Enum):
    FINISHED = auto()  # The model ended its turn.
    CUT_SHORT = auto()  # A limit or the client ended it.


class Parser:
    """Each state takes what it can be sure of from `_held`. Calls come whole, at the end."""

    def __init__(
        self,
        reasoning: Reasoning,
        stops: Sequence[str],
        format: ToolFormat | None = None,
        tools: Sequence[Tool] = (),
        constrained: bool = False,
    ) -> None:
        """A grammar holds only calls that are opened properly, so a `constrained` answer has no others."""
        self.stop: str | None = None  # once the answer has met one
        self.written_calls = ""  # the calls exactly as the model wrote them, if nothing else came with them
        self._stops = stops
        self._format = format
        self._tools = tools
        self._starts: tuple[str, ...] = ()
        if format:
            self._starts = format.openers if constrained else format.starts
        self._starts_in_reasoning = () if constrained else self._starts
        self._held = ""
        self._fresh = reasoning != "no"  # white space is skipped until this part has some text
        states = {"no": self._answer, "maybe": self._opening, "open": self._reasoning}
        self._state: Callable[[Ending | None], Delta] = states[reasoning]

    @property
    def reasons(self) -> bool:
        return self._state in (self._reasoning, self._calls_in_reasoning)

    def push(self, text: str, ending: Ending | None = None) -> Delta:
        self._held += text
        parts = []
        before = None
        while self._state != before and self.stop is None:
            before = self._state
            parts.append(self._state(ending))
        return Delta.joined(parts)

    def _opening(self, ending: Ending | None) -> Delta:
        begun = self._held.lstrip()
        if begun.startswith(THINK):
            self._held = begun.removeprefix(THINK)
            self._state = self._reasoning
        elif ending or not THINK.startswith(begun):
            self._state = self._answer
            self._fresh = False
        return Delta()

    def _reasoning(self, ending: Ending | None) -> Delta:
        at, marker = self._find([END_THINK, *self._starts_in_reasoning], ending)
        if marker == END_THINK:
            return self._end_reasoning()
        if marker:
            self._state = self._calls_in_reasoning
        return Delta(reasoning=self._release(len(self._held[:at].rstrip())))

    def _calls_in_reasoning(self, ending: Ending | None) -> Delta:
        """They are only drafts, unless the model ends its turn with them and never closes its reasoning."""
        if END_THINK in self._held:
            return self._end_reasoning()
        if not ending or not self._format:
            return Delta()
        cut_short = ending is Ending.CUT_SHORT
        calls, rest = self._format.read(self._held, self._tools, cut_short=cut_short, in_doubt=True)
        return Delta(reasoning=rest.rstrip(), tool_calls=calls)

    def _end_reasoning(self) -> Delta:
        reasoning, _, self._held = self._held.partition(END_THINK)
        self._state = self._answer
        self._fresh = True
        return Delta(reasoning=reasoning.rstrip())

    def _answer(self, ending: Ending | None) -> Delta:
        at, marker = self._find([*self._stops, *self._starts], ending)
        if marker in self._stops:
            self.stop = marker
        elif marker or (self._starts and not ending):  # white space before a call is not part of the answer
            at = len(self._held[:at].rstrip())
            self._state = self._calls if marker else self._answer
        return Delta(self._release(at))

    def _calls(self, ending: Ending | None) -> Delta:
        if not ending or not self._format:
            return Delta()
        calls, rest = self._format.read(self._held, self._tools, cut_short=ending is Ending.CUT_SHORT)
        if not rest:
            self.written_calls = self._held
        return Delta(rest, tool_calls=calls)

    def _find(self, markers: Sequence[str], ending: Ending | None) -> tuple[int, str | None]:
        """Where the marker that ends first begins. Without one: where one might be beginning, or else the end."""
        if self._fresh:
            self._held = self._held.lstrip()
            self._fresh = not self._held
        held = self._held
        if found := [(at + len(marker), at, marker) for marker in markers if (at := held.find(marker)) >= 0]:
            return min(found)[1:]
        places = () if ending else range(max(len(held) - max(map(len, markers), default=0), 0), len(held))
        return next((at for at in places if any(marker.startswith(held[at:]) for marker in markers)), len(held)), None

    def _release(self, count: int) -> str:
        released, self._held = self._held[:count], self._held[count:]
        return released
