"""Reads tool calls whose arguments are JSON. JSON shows its own end, so the markers around it may be missing."""

import re

from rapidmoe.coordinator.chat.cursor import Cursor, Tools, malformed, new_call
from rapidmoe.protocols.api import ToolCall

CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
CALLS_END = "<｜tool▁calls▁end｜>"
CALL_BEGIN = "<｜tool▁call▁begin｜>"
CALL_END = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"

_NAME = r"([\w.:/-]+)"
_DEEPSEEK_HEAD = rf"(?:function(?:{SEPARATOR})+{_NAME}(?:\s*```(?:json)?)*|{_NAME}(?:{SEPARATOR})+)\s*(?=\{{)"
_REST_OF_VALUE = re.compile(r'[\]}]*+"|[\s\]}]*+,\s*+"[^"\n]*+"\s*:')
_BOOKKEEPING = {"id", "index", "type"}  # Models copy these from OpenAI's API.


def read_objects(cursor: Cursor, tools: Tools) -> list[ToolCall]:
    """Reads `{"name": ..., "arguments": ...}` once or several times, with or without the brackets of a list."""
    is_list = cursor.accept(r"\[")
    calls = [_call_of(cursor.json(), tools)]
    while cursor.accept(r",?\s*(?=\{\s*\")"):
        calls.append(_call_of(cursor.json(), tools))
    _check_value_has_ended(cursor)
    cursor.accept(r"(?:\s*\})*(?:\s*,(?=\s*[\]<]))?")
    if not cursor.accept(r"(?:\s*\])+") and is_list:
        cursor.expect(r"(?=\Z|[<\[])")
    _close(cursor, opener="<tool_call>", closer="</tool_call>")
    return calls


def read_deepseek(cursor: Cursor, tools: Tools) -> list[ToolCall]:
    """Reads one call of DeepSeek-V3 or of V3.1."""
    head = cursor.expect(rf"(?:{CALL_BEGIN}\s*)*{_DEEPSEEK_HEAD}")
    call = new_call(head[1] or head[2], cursor.json())
    _check_value_has_ended(cursor)
    cursor.accept(r"(?:\s*```)+")
    _close(cursor, opener=CALL_BEGIN, closer=CALL_END)
    cursor.accept(rf"(?:\s*{CALLS_END})+")
    return [call]


def _check_value_has_ended(cursor: Cursor) -> None:
    """Refuses a value that a bracket or a quote closed too early, as the rest of it would be lost."""
    if _REST_OF_VALUE.match(cursor.text, cursor.at):
        malformed()


def _close(cursor: Cursor, opener: str, closer: str) -> None:
    """Reads a call's closer, if it has one. Anything that stands before that belongs to the call, and is not JSON."""
    if not cursor.accept(rf"(?:\s*{closer})+"):
        following = re.compile(f"{opener}|{closer}").search(cursor.text, cursor.at)
        if following and following[0] == closer:
            malformed()


def _call_of(written: object, tools: Tools) -> ToolCall:
    """Every field must be accounted for, so that none is dropped."""
    if not isinstance(written, dict):
        malformed()
    if isinstance(written.get("function"), dict) and written.keys() <= {"function", *_BOOKKEEPING}:
        return _call_of(written["function"], tools)
    name = written.get("name")
    declared = tools[name].properties if isinstance(name, str) and name in tools else {}
    fields = {key: value for key, value in written.items() if key != "name"}
    for key in _BOOKKEEPING - declared.keys():
        if key != "type" or fields.get(key) == "function":
            fields.pop(key, None)
    for key in ("arguments", "parameters"):
        if key in fields:
            arguments = {} if fields[key] is None else fields[key]
            # Beside arguments that have their own `id`, another can only be the call's.
            doubled = _BOOKKEEPING & arguments.keys() if isinstance(arguments, dict) else set()
            if fields.keys() <= {key, *doubled}:
                return new_call(name, arguments)
    # The model has put the arguments beside the name. Only the tool's schema can confirm that.
    if fields and ("name" in declared or not fields.keys() <= declared.keys()):
        malformed()
    return new_call(name, fields)
