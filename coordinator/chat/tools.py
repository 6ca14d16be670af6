"""How each family of models writes tool calls."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rapidmoe.coordinator.chat.cursor import ID_LENGTH, Cursor, Tools
from rapidmoe.coordinator.chat.json_calls import (
    CALL_BEGIN,
    CALL_END,
    CALLS_BEGIN,
    CALLS_END,
    SEPARATOR,
    read_deepseek,
    read_objects,
)
from rapidmoe.coordinator.chat.schema import Parameters
from rapidmoe.coordinator.chat.tag_calls import read_tags
from rapidmoe.protocols.api import Tool, ToolCall

# Each failed attempt may scan the rest of the text, and a model in a loop can begin thousands of calls.
_MAX_BROKEN_CALLS = 32


class _Span(NamedTuple):
    """A stretch of the model's text that reads as calls."""

    start: int
    end: int
    calls: list[ToolCall]
    in_doubt: bool


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are written: an opener, `lead`, then `head`, arguments and `tail` for each with `between`, and `end`."""

    signs: tuple[str, ...]  # A template that has all of these uses this format.
    openers: tuple[str, ...]
    lead: str = ""
    head: str  # It has %s for the name.
    tail: str
    between: str = ""
    end: str = ""
    read_calls: Callable[[Cursor, Tools], list[ToolCall]] = field(repr=False)  # It reads what follows an opener.
    bare_start: str | None = None  # This begins each call, even if the model has left out the opener.
    inline: bool = False  # Its templates drop or garble past calls, so we write them into the message's text.
    tagged: bool = False  # Its arguments are <parameter> tags, not JSON.
    fixed_length_ids: bool = False  # Its templates refuse a call id that does not have ID_LENGTH characters.

    def template_call_id(self, client_id: str) -> str:
        """Returns a call id that the template accepts. A conversation begun on another server has that one's ids."""
        if not self.fixed_length_ids or len(client_id) in (0, ID_LENGTH):
            return client_id
        return hashlib.sha256(client_id.encode()).hexdigest()[:ID_LENGTH]

    @property
    def starts(self) -> tuple[str, ...]:
        """Returns everything that a call may begin with."""
        return (*self.openers, self.bare_start) if self.bare_start else self.openers

    @property
    def markers(self) -> set[str]:
        """Those of them that are special tokens must not be dropped from the model's text."""
        return {*self.openers, "</tool_call>", CALLS_END, CALL_BEGIN, CALL_END, SEPARATOR}

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        each = (self.head % name + json.dumps(arguments, ensure_ascii=False) + self.tail for name, arguments in calls)
        return self.openers[0] + self.lead + self.between.join(each) + self.end

    def read(
        self, text: str, tools: Sequence[Tool], cut_short: bool = False, in_doubt: bool = False
    ) -> tuple[list[ToolCall], str]:
        """Returns the calls, and all the text that is not part of one.

        A call after a broken one may be a quotation in its arguments. It is in doubt, as all are if the caller says so,
        and counts only if nothing but calls follows it in a text that was not `cut_short`.
        """
        spans = list(self._spans(text, tools, in_doubt))
        final = len(spans)  # The spans from this one on are all that remains of the text.
        while final and not cut_short:
            following = spans[final].start if final < len(spans) else len(text)
            if text[spans[final - 1].end : following].strip():
                break
            final -= 1
        calls: list[ToolCall] = []
        kept: list[str] = []
        kept_until = 0
        for place, span in enumerate(spans):
            if place >= final or not span.in_doubt:
                calls += span.calls
                kept.append(text[kept_until : span.start].rstrip())
                kept_until = span.end
        return calls, "".join([*kept, text[kept_until:]]).rstrip() if calls else text

    def _spans(self, text: str, tools: Sequence[Tool], in_doubt: bool) -> Iterator[_Span]:
        parameters = {tool.name: Parameters(tool.parameters or {}) for tool in tools}
        openers = "|".join(map(re.escape, self.openers))
        starts = re.compile("|".join(map(re.escape, self.starts)))
        at = 0
        broken = 0
        while broken < _MAX_BROKEN_CALLS and (start := starts.search(text, at)):
            cursor = Cursor(text, start.start())
            opened = cursor.accept(rf"(?:\s*(?:{openers}))+")
            is_begun = cursor.peek(r"[\[{<]") is not None  # Otherwise the text only mentions an opener.
            at = max(cursor.at, start.end())
            try:
                calls = self.read_calls(cursor, parameters)
            except (ValueError, RecursionError):
                in_doubt |= is_begun
                broken += 1
                continue
            at = cursor.at
            # Without an opener, what is not a tool of the request or stands in a code block is an example.
            if opened or not self.tagged or (calls[0].name in parameters and not cursor.peek("`")):
                yield _Span(start.start(), cursor.at, calls, in_doubt)


_JSON_HEAD = '{"name": "%s", "arguments": '

FORMATS = {
    "deepseek-v3": ToolFormat(
        signs=(CALLS_BEGIN, "```json"),
        openers=(CALLS_BEGIN,),
        head=f"{CALL_BEGIN}function{SEPARATOR}%s\n```json\n",
        tail=f"\n```{CALL_END}",
        between="\n",
        end=CALLS_END,
        read_calls=read_deepseek,
        bare_start=CALL_BEGIN,
        inline=True,
    ),
    "deepseek-v3.1": ToolFormat(
        signs=(CALLS_BEGIN,),
        openers=(CALLS_BEGIN,),
        head=f"{CALL_BEGIN}%s{SEPARATOR}",
        tail=CALL_END,
        end=CALLS_END,
        read_calls=read_deepseek,
        bare_start=CALL_BEGIN,
        inline=True,
    ),
    "qwen3-coder": ToolFormat(
        signs=("<tool_call>", "<function="),
        openers=("<tool_call>",),
        lead="\n",
        head="<function=%s>\n",
        tail="</function>\n</tool_call>",
        between="\n<tool_call>\n",
        read_calls=read_tags,
        bare_start="<function=",
        tagged=True,
    ),
    "granite": ToolFormat(
        signs=("<|tool_call|>",),
        openers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 is told the first, and often writes the second.
        lead="[",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        end="]",
        read_calls=read_objects,
        inline=True,
    ),
    "mistral": ToolFormat(
        signs=("[TOOL_CALLS]",),
        openers=("[TOOL_CALLS]",),
        lead=" [",
        head=_JSON_HEAD,
        tail="}",
        between=", ",
        end="]",
        read_calls=read_objects,
        fixed_length_ids=True,
    ),
    "hermes": ToolFormat(
        signs=("<tool_call>",),
        openers=("<tool_call>",),
        lead="\n",
        head=_JSON_HEAD,
        tail="}\n</tool_call>",
        between="\n<tool_call>\n",
        read_calls=read_objects,
    ),
}


def format_of(template: str) -> ToolFormat | None:
    return next((format for format in FORMATS.values() if all(sign in template for sign in format.signs)), None)
