"""Describes a format for tool calls, and writes and finds calls in it. `tools.py` lists the formats."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from rapidmoe.coordinator.chat.cursor import Cursor, ParametersByTool, new_call_id
from rapidmoe.coordinator.chat.schema import Parameters
from rapidmoe.coordinator.chat.tag_calls import ArgumentTags
from rapidmoe.protocols.api import Message, Tool, ToolCall

# Each failed attempt may scan the rest of the text, and a model in a loop can begin thousands of calls.
_MAX_BROKEN_CALLS = 32
# What follows an opener begins as JSON or a tag does, or is a tool's name before a tag.
_BODY_START = r"[\[{<]|[\w.:/-]++\n?<"


class _CallSpan(NamedTuple):
    """Marks a stretch of the model's text that reads as one or more calls."""

    start: int
    end: int
    calls: list[ToolCall]
    # The calls may be only a quotation, so they count only if the model ended its turn with them.
    may_be_quoted: bool


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Describes how a family of models writes tool calls. Two calls are laid out like this:

    opener, `calls_prefix`, CALL, `separator`, CALL, `calls_suffix`

    Each CALL is `call_prefix`, the arguments and `call_suffix`.
    """

    template_signs: tuple[str, ...]  # A chat template that contains all of these uses this format.
    openers: tuple[str, ...]  # The model may write any of these. The server writes the first.
    calls_prefix: str = ""
    call_prefix: str  # This has `%s` in place of the tool's name, and may have `%d` for the call's number.
    call_suffix: str
    separator: str = ""
    calls_suffix: str = ""
    inner_markers: tuple[str, ...]  # These may be special tokens that follow an opener.
    # This reads what follows an opener, and raises ValueError if that is not a call.
    read_calls: Callable[[Cursor, ParametersByTool], list[ToolCall]] = field(repr=False)
    start_without_opener: str | None = None  # This begins each call, even if the model has left out the opener.
    # The templates drop or garble past calls, so the server writes them into the message's text.
    past_calls_as_text: bool = False
    tags: ArgumentTags | None = None  # Each argument stands between these. Without them, the arguments are JSON.
    # This gives a conversation's calls and results the ids and the order that the templates need.
    adapt_past_calls: Callable[[Sequence[Message]], list[Message]] = field(default=list, repr=False)
    needs_descriptions: bool = False  # The templates fail on a tool that has no description.

    @property
    def starts(self) -> tuple[str, ...]:
        """Returns every text that a call may begin with."""
        if self.start_without_opener:
            return (*self.openers, self.start_without_opener)
        return self.openers

    @property
    def markers(self) -> set[str]:
        """Returns the markers that must stay in the decoded text, even if they are special tokens."""
        return {*self.openers, *self.inner_markers}

    def call_prefix_of(self, name: str) -> list[str]:
        """Returns the `call_prefix` of a tool: as two parts if the call's number goes between them, or else as one."""
        return [part.replace("%s", name) for part in self.call_prefix.split("%d")]

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Returns the text of some calls, each given as a name and arguments."""
        call_texts = []
        for number, (name, arguments) in enumerate(calls):
            text = self.tags.write(arguments) if self.tags else json.dumps(arguments, ensure_ascii=False)
            call_texts.append(str(number).join(self.call_prefix_of(name)) + text + self.call_suffix)
        return self.openers[0] + self.calls_prefix + self.separator.join(call_texts) + self.calls_suffix

    def read(
        self, text: str, tools: Sequence[Tool], cut_short: bool = False, may_be_quoted: bool = False
    ) -> tuple[list[ToolCall], str]:
        """Returns the calls in the model's text, and all the text that is not part of one.

        A call that follows a broken one may be a quotation within the broken one's arguments. With `may_be_quoted`,
        every call is suspected of being a quotation. Such a call counts only if the model ended its turn with it: only
        calls follow it, and the text was not `cut_short`.
        """
        spans = list(self._find_spans(text, tools, may_be_quoted))
        trailing_start = len(text) if cut_short else _start_of_trailing_calls(text, spans)
        accepted = [span for span in spans if not span.may_be_quoted or span.start >= trailing_start]
        if not accepted:
            return [], text

        calls: list[ToolCall] = []
        other_text = []
        position = 0
        for span in accepted:
            calls += span.calls
            other_text.append(text[position : span.start].rstrip())
            position = span.end
        other_text.append(text[position:])
        return _with_distinct_ids(calls), "".join(other_text).rstrip()

    def _find_spans(self, text: str, tools: Sequence[Tool], may_be_quoted: bool) -> Iterator[_CallSpan]:
        """Tries to read calls at each place where one starts, and yields those that are well formed.

        With `may_be_quoted`, every span is marked as a possible quotation. Otherwise only those after a broken call
        are.
        """
        parameters_by_tool = {tool.name: Parameters(tool.parameters or {}) for tool in tools}
        any_opener = "|".join(map(re.escape, self.openers))
        any_start = re.compile("|".join(map(re.escape, self.starts)))
        position = 0
        last_call_end = None
        broken_calls = 0
        while broken_calls < _MAX_BROKEN_CALLS:
            start = any_start.search(text, position)
            if start is None:
                return
            cursor = Cursor(text, start.start())
            has_opener = cursor.accept(rf"(?:\s*(?:{any_opener}))+") is not None
            follows_a_call = last_call_end is not None and not text[last_call_end : start.start()].strip()
            has_body = cursor.peek(_BODY_START) is not None  # Without one, the text only mentions an opener.
            position = max(cursor.position, start.end())
            try:
                calls = self.read_calls(cursor, parameters_by_tool)
            except (ValueError, RecursionError):
                broken_calls += 1
                if has_body:
                    may_be_quoted = True
                continue
            position = cursor.position
            if self.tags and not has_opener and not follows_a_call:
                # Without an opener, a call is only an example if it names no tool or stands in a code block.
                is_example = calls[0].name not in parameters_by_tool or cursor.peek("`")
                if is_example:
                    continue
            last_call_end = position
            yield _CallSpan(start=start.start(), end=position, calls=calls, may_be_quoted=may_be_quoted)


def _with_distinct_ids(calls: list[ToolCall]) -> list[ToolCall]:
    """Gives a new id to any call that has an earlier one's, which can happen where the model writes the ids."""
    by_id: dict[str, ToolCall] = {}
    for call in calls:
        call_id = new_call_id() if call.id in by_id else call.id
        by_id[call_id] = replace(call, id=call_id)
    return list(by_id.values())


def _start_of_trailing_calls(text: str, spans: Sequence[_CallSpan]) -> int:
    """Returns the position from which the text holds nothing but calls and white space."""
    start = len(text)
    for span in reversed(spans):
        if text[span.end : start].strip():
            break
        start = span.start
    return start
