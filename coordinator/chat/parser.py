"""Sorts a model's text, as it streams, into reasoning, answer and tool calls.

The result does not depend on how the text is cut into pieces.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from msgspec.structs import replace

from rapidmoe.coordinator.chat.call_finder import CallFinder, is_in_code_after
from rapidmoe.coordinator.chat.tool_format import ToolFormat
from rapidmoe.protocols.api import Tool
from rapidmoe.protocols.replies import Delta
from rapidmoe.tokenizer.chat_template import END_THINK, THINK

# This says how the model's text begins. "no": it has no reasoning. "maybe": it may open its reasoning with `<think>`.
# "open": the prompt has already opened the reasoning. "closed": the prompt ends with `</think>`, so line breaks may
# come before the answer. "channels": it begins within a message's header, as `channels.py` describes.
ReasoningStart = Literal["no", "maybe", "open", "closed", "channels"]


class Ending(Enum):
    """Says why the model's text has ended."""

    FINISHED = auto()  # The model ended its turn.
    CUT_SHORT = auto()  # A limit or the client ended it.


State = Callable[[Ending | None], Delta]


class _MarkerSearch(NamedTuple):
    """Holds the result of a search for markers in the pending text."""

    safe_chars: int  # This many characters come before any marker, whatever text follows.
    marker: str | None  # This marker comes right after them, if a whole one was found.
    is_stop: bool = False  # The marker is a stop string.


class Parser:
    """Parses one answer, as a state machine whose states are the methods named `_parse_*`.

    Each state releases as much of the pending text as it can be sure of, and may switch to another state. From the
    first tool call on, a `CallFinder` reads the text.
    """

    reasoning_closer = END_THINK  # This ends the reasoning.

    def __init__(
        self,
        reasoning: ReasoningStart,
        stops: Sequence[str],
        tool_format: ToolFormat | None = None,
        tools: Sequence[Tool] = (),
        constrained: bool = False,
        may_call_several: bool = True,
    ) -> None:
        """Takes the request's stop strings as `stops`, and whether a grammar constrains the answer as `constrained`."""
        self.stop: str | None = None  # This is the stop string that ended the answer, once one has.
        self._stops = sorted(stops)  # Every search sorts them again, which then takes only one pass.
        self._tool_format = tool_format
        self._tools = tools
        self._constrained = constrained
        self._may_call_several = may_call_several
        self._finder: CallFinder | None = None
        self._draft: list[str] = []  # This is the reasoning from its first call on.
        self._is_in_code = False  # The answer's text so far has left Markdown's code open.

        self._call_starts: tuple[str, ...] = ()
        self._call_starts_in_reasoning: tuple[str, ...] = ()
        if tool_format and constrained:
            # The grammar checks only calls that have an opener and follow the reasoning, so no others may count.
            self._call_starts = tool_format.openers
        elif tool_format:
            self._call_starts = tool_format.starts
            self._call_starts_in_reasoning = tool_format.starts

        self._pending = ""
        self._stoppable_chars = 0  # A stop string counts if it ends within so many of the text's last characters.
        self._skips_white_space = reasoning != "no"  # This holds until the reasoning or the answer has some text.
        self._state = self._first_state(reasoning)

    @property
    def in_reasoning(self) -> bool:
        """Tells whether the reasoning is open at the end of the text so far."""
        return self._state in (self._parse_reasoning, self._parse_calls_in_reasoning)

    @property
    def may_reason(self) -> bool:
        """Tells whether the reasoning is open, or may yet be opened."""
        return self.in_reasoning or self._state == self._parse_opening

    @property
    def written_calls(self) -> str:
        """Returns the text of the answer's calls, once it has ended, if no other text came among them."""
        return self._finder.written_calls if self._finder and not self.in_reasoning else ""

    def push(self, text: str, ending: Ending | None = None, *, may_stop: bool = True) -> Delta:
        """Takes the next piece of text, and returns what can be released. The last piece comes with an `ending`.

        Unless `may_stop`, a stop string that ends in this piece is ordinary text.
        """
        self._pending += text
        self._stoppable_chars = self._stoppable_chars + len(text) if may_stop else 0
        deltas = []
        previous_state = None
        while self._state != previous_state and self.stop is None:
            previous_state = self._state
            deltas.append(self._state(ending))
        return Delta.joined(deltas)

    def _first_state(self, reasoning: ReasoningStart) -> State:
        return {"maybe": self._parse_opening, "open": self._parse_reasoning}.get(reasoning, self._parse_answer)

    def _parse_opening(self, ending: Ending | None) -> Delta:
        """Waits until the text shows whether it begins with `<think>`."""
        text = self._pending.lstrip()
        if text.startswith(THINK):
            self._pending = text.removeprefix(THINK)
            self._state = self._parse_reasoning
        elif ending or not THINK.startswith(text):
            self._state = self._parse_answer
            self._skips_white_space = False
        return Delta()

    def _parse_reasoning(self, ending: Ending | None) -> Delta:
        """Releases reasoning, up to `</think>` or the start of a call."""
        safe_chars, marker, _ = self._find_marker([END_THINK, *self._call_starts_in_reasoning], ending)
        if marker == END_THINK:
            return self._close_reasoning()
        if marker:
            self._state = self._parse_calls_in_reasoning
        return Delta(reasoning=self._release_without_trailing_space(safe_chars))

    def _parse_calls_in_reasoning(self, ending: Ending | None) -> Delta:
        """Holds back calls within reasoning. They are only drafts, unless the model ends its turn with them."""
        safe_chars, marker, _ = self._find_marker([END_THINK], ending)
        if marker:
            self._pending = "".join(self._draft) + self._pending
            self._finder = None
            return self._close_reasoning()
        self._draft.append(self._release(safe_chars))
        found = self._find_calls(self._draft[-1], ending)
        return replace(found, text="", reasoning=found.text.rstrip())

    def _parse_answer(self, ending: Ending | None) -> Delta:
        """Releases the answer's text, up to a stop string or the start of a call."""
        safe_chars, marker, is_stop = self._find_marker(self._call_starts, ending, self._stops)
        if is_stop:
            self.stop = marker
            return Delta(text=self._release(safe_chars))
        if marker:
            self._state = self._parse_calls
        call_may_follow = bool(self._call_starts) and not ending
        if marker or call_may_follow:  # White space before a call is not part of the answer.
            text = self._release_without_trailing_space(safe_chars)
            self._is_in_code = is_in_code_after(text, was_in_code=self._is_in_code)
            return Delta(text=text)
        return Delta(text=self._release(safe_chars))

    def _parse_calls(self, ending: Ending | None) -> Delta:
        """Passes on everything from the first call on. No stop string applies to it, as one could only break a call."""
        return self._find_calls(self._release(len(self._pending)), ending)

    def _find_calls(self, text: str, ending: Ending | None) -> Delta:
        """Gives some text to the finder, which it makes when the first call begins."""
        if self._finder is None:
            assert self._tool_format is not None  # Without a format, nothing starts a call.
            self._finder = CallFinder(
                self._tool_format.syntax,
                self._tools,
                may_call_several=self._may_call_several,
                may_be_quoted=self.in_reasoning,
                is_in_code=self._is_in_code,
            )
        if ending:
            return self._finder.finish(text, cut_short=ending is Ending.CUT_SHORT)
        return self._finder.push(text)

    def _close_reasoning(self) -> Delta:
        """Releases the pending text before `</think>` as reasoning, and leaves the rest for the answer."""
        reasoning, _, self._pending = self._pending.partition(END_THINK)
        self._state = self._parse_answer
        self._skips_white_space = True
        return Delta(reasoning=reasoning.rstrip())

    def _find_marker(self, markers: Sequence[str], ending: Ending | None, stops: Sequence[str] = ()) -> _MarkerSearch:
        """Searches the pending text for markers and stop strings, after dropping any white space that begins a part.

        Of several markers, the one that ends first wins, as it would if the text came a character at a time.

        Until the text has an `ending`, a tail that could still grow into a marker does not count as safe.
        """
        if self._skips_white_space:
            self._pending = self._pending.lstrip()
            self._skips_white_space = not self._pending
        text = self._pending
        found = []
        for stop in stops:
            if stop in text:
                start = text.find(stop, max(len(text) - self._stoppable_chars - len(stop) + 1, 0))
                if start >= 0:
                    found.append(_MarkerSearch(safe_chars=start, marker=stop, is_stop=True))
        found += [_MarkerSearch(safe_chars=text.find(marker), marker=marker) for marker in markers if marker in text]
        if found:
            return min(found, key=lambda each: (each.safe_chars + len(each.marker or ""), each.safe_chars))
        safe_chars = len(text) if ending else _start_of_partial_marker(text, [*stops, *markers])
        return _MarkerSearch(safe_chars=safe_chars, marker=None)

    def _release(self, chars: int) -> str:
        """Removes so many characters from the start of the pending text, and returns them."""
        released = self._pending[:chars]
        self._pending = self._pending[chars:]
        return released

    def _release_without_trailing_space(self, chars: int) -> str:
        """Releases up to `chars` characters. White space at their end stays pending, since a marker may follow it."""
        return self._release(len(self._pending[:chars].rstrip()))


def _start_of_partial_marker(text: str, markers: Sequence[str]) -> int:
    """Returns the first position from which the rest of the text could grow into a marker, or else its length."""
    markers = sorted(markers)
    longest_marker = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest_marker, 0), len(text)):
        tail = text[start:]
        index = bisect_left(markers, tail)  # If any marker begins with the tail, this one does.
        if index < len(markers) and markers[index].startswith(tail):
            return start
    return len(text)
