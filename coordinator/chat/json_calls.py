"""Reads tool calls whose arguments are JSON. JSON shows its own end, so the markers around it may be missing."""

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from rapidmoe.coordinator.chat.cursor import Cursor, MalformedCallError, ParametersByTool, new_call
from rapidmoe.protocols.api import ToolCall

# These are DeepSeek's markers.
CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
CALLS_END = "<｜tool▁calls▁end｜>"
CALL_BEGIN = "<｜tool▁call▁begin｜>"
CALL_END = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"

# V3 writes `function`, the separator, the name and a code fence. V3.1 writes the name and the separator.
_DEEPSEEK_V3_NAME = rf"function(?:{SEPARATOR})+(?P<v3_name>[\w.:/-]+)(?:\s*```(?:json)?)*"
_DEEPSEEK_V31_NAME = rf"(?P<v31_name>[\w.:/-]+)(?:{SEPARATOR})+"
_DEEPSEEK_CALL_PREFIX = rf"(?:{CALL_BEGIN}\s*)*(?:{_DEEPSEEK_V3_NAME}|{_DEEPSEEK_V31_NAME})\s*(?=\{{)"

# These are Kimi's markers.
KIMI_CALLS_BEGIN = "<|tool_calls_section_begin|>"
KIMI_CALLS_END = "<|tool_calls_section_end|>"
KIMI_CALL_BEGIN = "<|tool_call_begin|>"
KIMI_CALL_END = "<|tool_call_end|>"
KIMI_SEPARATOR = "<|tool_call_argument_begin|>"

_KIMI_CALL_PREFIX = (
    rf"(?:{re.escape(KIMI_CALL_BEGIN)}\s*)*(?P<id>(?:functions\.)?(?P<name>[\w.:/-]+):[0-9]+)"
    rf"(?:\s*{re.escape(KIMI_SEPARATOR)})+\s*(?=\{{)"
)

# In the harmony format, the channel may follow the recipient, and the type of the content may follow both.
_HARMONY_CALL_PREFIX = r"(?:functions\.)?(?P<name>[\w.:/-]++)(?:<\|channel\|>|<\|constrain\|>|[\w ])*+<\|message\|>"
# This is all that comes before the next message's recipient or text.
_HARMONY_NEXT_HEADER = r"<\|end\|>(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)?(?:<\|message\|>)?"

# After a whole JSON value, this matches the end of a string or a further key.
_REST_OF_VALUE = re.compile(r'[\]}]*+"|[\s\]}]*+,\s*+"[^"\n]*+"\s*:')
_BEFORE_NEXT_OBJECT = r",?\s*(?=\{\s*\")"
_SURPLUS_BRACES_AND_COMMA = r"(?:\s*\})*(?:\s*,(?=\s*[\]<]))?"
_END_OF_TEXT_OR_MARKER = r"(?=\Z|[<\[])"

_METADATA_KEYS = {"id", "index", "type"}  # Models copy these from OpenAI's API.


def read_json_calls(cursor: Cursor, tools: ParametersByTool) -> list[ToolCall]:
    """Reads `{"name": ..., "arguments": ...}` once or several times, with or without the brackets of a list."""
    list_was_opened = cursor.accept(r"\[")
    calls = [_call_from_object(cursor.read_json(), tools)]
    while cursor.accept(_BEFORE_NEXT_OBJECT):
        calls.append(_call_from_object(cursor.read_json(), tools))
    _check_value_has_ended(cursor)
    cursor.accept(_SURPLUS_BRACES_AND_COMMA)
    list_was_closed = cursor.accept(r"(?:\s*\])+")
    if list_was_opened and not list_was_closed:
        cursor.expect(_END_OF_TEXT_OR_MARKER)
    _read_optional_closer(cursor, opener="<tool_call>", closer="</tool_call>")
    return calls


def read_deepseek_call(cursor: Cursor, tools: ParametersByTool) -> list[ToolCall]:
    """Reads one call in the format of DeepSeek-V3 or of V3.1."""
    prefix = cursor.expect(_DEEPSEEK_CALL_PREFIX)
    call = new_call(prefix["v3_name"] or prefix["v31_name"], cursor.read_json())
    _check_value_has_ended(cursor)
    cursor.accept(r"(?:\s*```)+")
    _read_optional_closer(cursor, opener=CALL_BEGIN, closer=CALL_END)
    cursor.accept(rf"(?:\s*{CALLS_END})+")
    return [call]


def read_kimi_call(cursor: Cursor, tools: ParametersByTool) -> list[ToolCall]:
    """Reads one call in Kimi's format. It keeps the id that the model gave it, which holds the tool's name."""
    prefix = cursor.expect(_KIMI_CALL_PREFIX)
    call = new_call(prefix["name"], cursor.read_json())
    _check_value_has_ended(cursor)
    _read_optional_closer(cursor, opener=KIMI_CALL_BEGIN, closer=KIMI_CALL_END)
    cursor.accept(rf"(?:\s*{re.escape(KIMI_CALLS_END)})+")
    return [replace(call, id=prefix["id"])]


def read_harmony_call(cursor: Cursor, tools: ParametersByTool) -> list[ToolCall]:
    """Reads one call in the harmony format, from the recipient in its message's header to the end of that message."""
    name = cursor.expect(_HARMONY_CALL_PREFIX)["name"]
    call = new_call(name, cursor.read_json())
    cursor.expect(rf"{_HARMONY_NEXT_HEADER}|\Z")
    return [call]


def _check_value_has_ended(cursor: Cursor) -> None:
    """Refuses a value that a bracket or a quote closed too early, as the rest of it would be lost."""
    if _REST_OF_VALUE.match(cursor.text, cursor.position):
        raise MalformedCallError


def _read_optional_closer(cursor: Cursor, opener: str, closer: str) -> None:
    """Moves past a call's closing marker, which may be missing or repeated.

    If other text comes before the closer, the call is refused: that text belongs to the call, and is not JSON.
    """
    if cursor.accept(rf"(?:\s*{re.escape(closer)})+"):
        return
    next_marker = re.compile(f"{re.escape(opener)}|{re.escape(closer)}").search(cursor.text, cursor.position)
    if next_marker and next_marker[0] == closer:
        raise MalformedCallError


def _call_from_object(written: object, tools: ParametersByTool) -> ToolCall:
    """Turns a JSON object into a call. Every field must be accounted for, so that no argument is dropped."""
    if not isinstance(written, dict):
        raise MalformedCallError
    is_openai_wrapper = isinstance(written.get("function"), dict) and written.keys() <= {"function", *_METADATA_KEYS}
    if is_openai_wrapper:
        return _call_from_object(written["function"], tools)

    name = written.get("name")
    declared = tools[name].properties.keys() if isinstance(name, str) and name in tools else set[str]()
    fields = _without_name_and_metadata(written, declared)
    for key in ("arguments", "parameters"):
        if key in fields:
            arguments = {} if fields[key] is None else fields[key]
            # Where the arguments have an `id` of their own, another one beside them can only be the call's.
            call_metadata = _METADATA_KEYS & arguments.keys() if isinstance(arguments, dict) else set()
            if fields.keys() <= {key, *call_metadata}:
                return new_call(name, arguments)

    # The model has put the arguments beside the name. Only the tool's schema can confirm that.
    if fields and ("name" in declared or not fields.keys() <= declared):
        raise MalformedCallError
    return new_call(name, fields)


def _without_name_and_metadata(written: dict[str, Any], declared_parameters: Collection[str]) -> dict[str, Any]:
    """Returns the fields of a call that may be arguments. A metadata key stays if the tool has such a parameter.

    `type` counts as metadata only with the value "function", as in OpenAI's API.
    """
    fields = {}
    for key, value in written.items():
        is_metadata = key in _METADATA_KEYS and key not in declared_parameters
        if key == "type" and value != "function":
            is_metadata = False
        if key != "name" and not is_metadata:
            fields[key] = value
    return fields
