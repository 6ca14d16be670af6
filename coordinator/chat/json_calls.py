"""Reads tool calls whose arguments are JSON. JSON shows its own end, so the markers around it may be missing."""

from contextlib import suppress

from rapidmoe.coordinator.chat.cursor import Cursor, Tools, malformed, new_call
from rapidmoe.protocols.api import ToolCall

CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
CALLS_END = "<｜tool▁calls▁end｜>"
CALL_BEGIN = "<｜tool▁call▁begin｜>"
CALL_END = "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"

_NAME = r"([\w.:/-]+)"
_DEEPSEEK_HEAD = rf"(?:function(?:{SEPARATOR})+{_NAME}(?:\s*```(?:json)?)*|{_NAME}(?:{SEPARATOR})+)\s*(?=\{{)"
# If this follows a value, a bracket closed it too early, and the rest of its fields would be lost.
_MORE_FIELDS = r'[\s\]}]*+(?:,|"[^"\n]*"\s*:)'


def read_objects(cursor: Cursor, tools: Tools) -> list[ToolCall]:
    """Reads `{"name": ..., "arguments": ...}` once or several times, with or without the brackets of a list."""
    cursor.accept(r"\[")
    calls = [_call_of(cursor.json(), tools)]
    while cursor.accept(r",?\s*(?=\{\s*\")"):
        calls.append(_call_of(cursor.json(), tools))
    cursor.accept(r",(?=\s*\])")
    if cursor.peek(_MORE_FIELDS):
        malformed()
    cursor.accept(r"(?:\s*[\]}])+")
    cursor.accept(r"(?:\s*</tool_call>)+")
    return calls


def read_deepseek(cursor: Cursor, tools: Tools) -> list[ToolCall]:
    """Reads the calls of DeepSeek-V3 and of V3.1. Those before a broken one stand."""
    calls: list[ToolCall] = []
    ahead = Cursor(cursor.text, cursor.at)
    with suppress(ValueError):
        while head := ahead.accept(rf"(?:{CALL_BEGIN}\s*)*{_DEEPSEEK_HEAD}"):
            call = new_call(head[1] or head[2], ahead.json())
            if ahead.peek(_MORE_FIELDS):
                break
            ahead.accept(rf"(?:\s*(?:```|{CALL_END}|{CALLS_END}))+")
            calls.append(call)
            cursor.at = ahead.at
            if not ahead.peek(CALL_BEGIN):  # Without this marker, the next name may have lost its start.
                break
    return calls or malformed()


def _call_of(written: object, tools: Tools) -> ToolCall:
    """Every field must be accounted for, so that none is dropped."""
    if not isinstance(written, dict):
        malformed()
    if isinstance(written.get("function"), dict) and written.keys() <= {"function", "type", "id"}:
        return _call_of(written["function"], tools)
    fields = dict(written)
    name = fields.pop("name", None)
    for key in ("arguments", "parameters"):
        if key in fields and fields.keys() <= {key, "type", "id"}:
            return new_call(name, {} if fields[key] is None else fields[key])
    # The model has put the arguments beside the name. Only the tool's schema can confirm that.
    declared = tools[name].properties if isinstance(name, str) and name in tools else {}
    if fields and ("name" in declared or not fields.keys() <= declared.keys()):
        malformed()
    return new_call(name, fields)
