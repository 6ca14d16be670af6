"""Builds the output items of a response from an answer's deltas, with the events that announce each change."""

import base64
import re
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import ClassVar, Literal, TypeAlias

import msgspec

from rapidmoe.coordinator.chat.lossless_json import json_text
from rapidmoe.coordinator.http.fields import Json
from rapidmoe.coordinator.http.openai import logprob_entries
from rapidmoe.coordinator.http.responses_tools import CUSTOM_ARGUMENT, TOOL_SEARCH, Toolbox, ToolIdentity
from rapidmoe.coordinator.http.stored_ids import new_id
from rapidmoe.protocols.replies import CallPiece, Delta, SampledToken

Status: TypeAlias = Literal["in_progress", "completed", "incomplete"]

ENCODED_REASONING_PREFIX = "rapidmoe-base64:"  # This tells our `encrypted_content` from that of other servers.

_CUSTOM_OPENING = f'{{"{CUSTOM_ARGUMENT}":"'
_JSON_STRING_CONTENT = re.compile(r'(?:[^"\\]+|\\.)*')


class _Item(ABC):
    """Holds one output item, which grows by fragments of text. Its methods yield events without sequence numbers."""

    _ID_PREFIX: ClassVar[str]

    def __init__(self, output_index: int) -> None:
        self.status: Status = "in_progress"
        self._id = new_id(self._ID_PREFIX)
        self._output_index = output_index
        self._fragments: list[str] = []

    def as_json(self) -> Json:
        """Returns the item as it now stands."""
        return {"id": self._id, "status": self.status, **self._fields()}

    def start(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._output_index, "item": self.as_json()}

    def finish(self, status: Status) -> Iterator[Json]:
        self.status = status
        yield from self._closing_events()
        yield {"type": "response.output_item.done", "output_index": self._output_index, "item": self.as_json()}

    @property
    def _text(self) -> str:
        return "".join(self._fragments)

    def _event(self, event_name: str, **fields: object) -> Json:
        return {"type": f"response.{event_name}", "item_id": self._id, "output_index": self._output_index, **fields}

    @abstractmethod
    def _fields(self) -> Json:
        """Returns the fields that are particular to the item's type."""

    @abstractmethod
    def _closing_events(self) -> Iterator[Json]:
        """Yields the events that come just before `response.output_item.done`."""


class _Message(_Item):
    """Holds the answer's text, in one content part."""

    _ID_PREFIX = "msg"

    def __init__(self, output_index: int) -> None:
        super().__init__(output_index)
        self._logprobs: list[Json] = []

    def append(self, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not self._fragments:
            yield self._event("content_part.added", content_index=0, part=self._part())
        self._fragments.append(text)
        self._logprobs += logprobs
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _part(self) -> Json:
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": list(self._logprobs)}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()] if self._fragments else []}

    def _closing_events(self) -> Iterator[Json]:
        yield self._event("output_text.done", content_index=0, text=self._text, logprobs=self._logprobs)
        yield self._event("content_part.done", content_index=0, part=self._part())


class _Reasoning(_Item):
    """Holds the model's whole reasoning, as its content or else as its summary."""

    _ID_PREFIX = "rs"

    def __init__(self, output_index: int, *, as_summary: bool, encoded: bool) -> None:
        """With `encoded`, the finished item also has the reasoning in `encrypted_content`."""
        super().__init__(output_index)
        self._encoded = encoded
        self._parts_field = "summary" if as_summary else "content"
        self._part_type = "summary_text" if as_summary else "reasoning_text"
        self._part_event = "reasoning_summary_part" if as_summary else "content_part"
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"
        self._part_index = {f"{self._parts_field}_index": 0}

    def append(self, text: str) -> Iterator[Json]:
        if not self._fragments:
            yield self._event(f"{self._part_event}.added", **self._part_index, part=self._part())
        self._fragments.append(text)
        yield self._event(f"{self._text_event}.delta", **self._part_index, delta=text)

    def _part(self) -> Json:
        return {"type": self._part_type, "text": self._text}

    def _fields(self) -> Json:
        fields: Json = {"type": "reasoning", "summary": [], "content": []}
        if self._fragments:
            fields[self._parts_field] = [self._part()]
        if self._encoded and self.status != "in_progress":
            fields["encrypted_content"] = ENCODED_REASONING_PREFIX + base64.b64encode(self._text.encode()).decode()
        return fields

    def _closing_events(self) -> Iterator[Json]:
        yield self._event(f"{self._text_event}.done", **self._part_index, text=self._text)
        yield self._event(f"{self._part_event}.done", **self._part_index, part=self._part())


class _Call(_Item):
    """Holds a tool call. Its fragments are the JSON of its arguments."""

    def __init__(self, output_index: int, *, tool: ToolIdentity, call_id: str) -> None:
        super().__init__(output_index)
        self._call_id = call_id
        self._names = {"name": tool.name}
        if tool.namespace:
            self._names["namespace"] = tool.namespace

    @abstractmethod
    def append(self, arguments: str) -> Iterator[Json]:
        """Adds a fragment of the arguments' JSON."""


class _FunctionCall(_Call):
    """Holds a call of a function."""

    _ID_PREFIX = "fc"

    def append(self, arguments: str) -> Iterator[Json]:
        self._fragments.append(arguments)
        yield self._event("function_call_arguments.delta", delta=arguments)

    def _fields(self) -> Json:
        return {"type": "function_call", "call_id": self._call_id, **self._names, "arguments": self._text}

    def _closing_events(self) -> Iterator[Json]:
        if self.status == "completed":
            yield self._event("function_call_arguments.done", name=self._names["name"], arguments=self._text)


class _CustomCall(_Call):
    """Holds a call of a custom tool, whose input is the string that the model writes as its one argument."""

    _ID_PREFIX = "ctc"

    def __init__(self, output_index: int, *, tool: ToolIdentity, call_id: str) -> None:
        super().__init__(output_index, tool=tool, call_id=call_id)
        self._input: list[str] = []
        self._opening = ""  # This is as much of the arguments' start as has come, up to the length of the usual one.
        self._string_has_ended = False

    def append(self, arguments: str) -> Iterator[Json]:
        """Streams the input if the arguments begin as they should. Any others have to be whole to be understood."""
        self._fragments.append(arguments)
        missing_chars = len(_CUSTOM_OPENING) - len(self._opening)
        self._opening += arguments[:missing_chars]
        if self._opening != _CUSTOM_OPENING or self._string_has_ended:
            return
        rest = arguments[missing_chars:]
        content = _JSON_STRING_CONTENT.match(rest)  # A fragment never ends within an escape.
        assert content
        self._string_has_ended = content.end() < len(rest)
        yield from self._append_input(msgspec.json.decode(f'"{content[0]}"'))

    def _append_input(self, text: str) -> Iterator[Json]:
        if text:
            self._input.append(text)
            yield self._event("custom_tool_call_input.delta", delta=text)

    def _fields(self) -> Json:
        # Codex runs a call whatever its status, and half of a script could do harm.
        text = "" if self.status == "incomplete" else "".join(self._input)
        return {"type": "custom_tool_call", "call_id": self._call_id, **self._names, "input": text}

    def _closing_events(self) -> Iterator[Json]:
        if self.status != "completed":
            return
        if self._opening != _CUSTOM_OPENING:
            yield from self._append_input(_unusual_input(msgspec.json.decode(self._text)))
        yield self._event("custom_tool_call_input.done", input="".join(self._input))


class _ToolSearchCall(_Call):
    """Holds a search for further tools, which the client carries out. The API has no deltas for it."""

    _ID_PREFIX = "tsc"

    def append(self, arguments: str) -> Iterator[Json]:
        self._fragments.append(arguments)
        return iter(())

    def _fields(self) -> Json:
        arguments = msgspec.json.decode(self._text) if self.status == "completed" else {}
        return {"type": "tool_search_call", "call_id": self._call_id, "execution": "client", "arguments": arguments}

    def _closing_events(self) -> Iterator[Json]:
        return iter(())


_CALL_CLASS_BY_TOOL_TYPE: dict[str, type[_Call]] = {
    "function": _FunctionCall,
    "custom": _CustomCall,
    TOOL_SEARCH: _ToolSearchCall,
}


class _TextTokens:
    """Picks the tokens that spell the answer's text, from among those of its reasoning, markers and calls."""

    def __init__(self) -> None:
        self._tokens: list[SampledToken] = []
        self._spelling = bytearray()
        self._token_ends: list[int] = []  # These are offsets in `_spelling`.
        self._taken_bytes = 0
        self._taken_tokens = 0

    def extend(self, tokens: list[SampledToken]) -> None:
        for token in tokens:
            self._tokens.append(token)
            self._spelling += token.piece
            self._token_ends.append(len(self._spelling))

    def take(self, text: str) -> list[SampledToken]:
        """Returns the tokens in which the next fragment of text lies, except any that an earlier fragment has had."""
        wanted = text.encode()
        # The reasoning may contain the first fragment too, but it comes earlier.
        start = self._spelling.find(wanted, self._taken_bytes) if self._taken_bytes else self._spelling.rfind(wanted)
        if start >= 0:
            self._taken_bytes = start + len(wanted)
        else:  # The text has a replacement character where the tokens are not valid UTF-8.
            start = self._taken_bytes
            self._taken_bytes = len(self._spelling)
        first = max(bisect_right(self._token_ends, start), self._taken_tokens)
        self._taken_tokens = bisect_left(self._token_ends, self._taken_bytes) + 1
        return self._tokens[first : self._taken_tokens]


class Output:
    """Builds a response's `output`. Each item is finished before the next one starts."""

    def __init__(self, toolbox: Toolbox, *, summarizes_reasoning: bool, encodes_reasoning: bool) -> None:
        self._toolbox = toolbox
        self._summarizes_reasoning = summarizes_reasoning
        self._encodes_reasoning = encodes_reasoning
        self._items: list[_Item] = []
        self._open_item: _Item | None = None
        self._text_tokens = _TextTokens()

    def items_so_far(self) -> list[Json]:
        """Returns every item that has been announced, each at its `output_index`."""
        return [item.as_json() for item in self._items]

    def final_items(self) -> list[Json]:
        """Returns the items without any unfinished call, which an agent would otherwise try to run."""
        return [item.as_json() for item in self._items if item.status == "completed" or not isinstance(item, _Call)]

    def add(self, delta: Delta) -> Iterator[Json]:
        """Adds a piece of the answer, and yields its events."""
        if delta.text_follows_calls:
            yield from self._add_calls(delta.call_pieces)
            yield from self._add_text(delta)
        else:
            yield from self._add_text(delta)
            yield from self._add_calls(delta.call_pieces)

    def finish_item(self, status: Status) -> Iterator[Json]:
        """Finishes the open item, if there is one, and yields its events."""
        if self._open_item:
            yield from self._open_item.finish(status)
            self._open_item = None

    def _add_text(self, delta: Delta) -> Iterator[Json]:
        self._text_tokens.extend(delta.logprobs)
        if delta.reasoning:
            reasoning = self._open_item
            if not isinstance(reasoning, _Reasoning):
                reasoning = _Reasoning(
                    len(self._items), as_summary=self._summarizes_reasoning, encoded=self._encodes_reasoning
                )
                yield from self._start_item(reasoning)
            yield from reasoning.append(delta.reasoning)
        if delta.text:
            message = self._open_item
            if not isinstance(message, _Message):
                message = _Message(len(self._items))
                yield from self._start_item(message)
            yield from message.append(delta.text, logprob_entries(self._text_tokens.take(delta.text)))

    def _add_calls(self, pieces: list[CallPiece]) -> Iterator[Json]:
        for piece in pieces:
            call = self._open_item
            if not isinstance(call, _Call):
                tool = self._toolbox.identify(piece.name)
                call = _CALL_CLASS_BY_TOOL_TYPE[tool.type](len(self._items), tool=tool, call_id=piece.id)
                yield from self._start_item(call)
            if piece.arguments:
                yield from call.append(piece.arguments)
            if piece.end:
                yield from self.finish_item("completed" if piece.end == "complete" else "incomplete")

    def _start_item(self, item: _Item) -> Iterator[Json]:
        yield from self.finish_item("completed")
        self._items.append(item)
        self._open_item = item
        yield from item.start()


def _unusual_input(arguments: Json) -> str:
    """Returns a custom tool's input from arguments that do not begin with it, as when the model names it otherwise."""
    value = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get(CUSTOM_ARGUMENT, arguments)
    return value if isinstance(value, str) else json_text(value)
