"""How each family of models writes tool calls."""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec

from rapidmoe.protocols.api import Tool, ToolCall

ID_LENGTH = 9  # Mistral's templates refuse any other

_CALLS, _CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_CALL, _CALL_END, _SEPARATOR = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"


class _Cursor:
    """Reads past white space. Raises ValueError at anything that it did not expect."""

    def __init__(self, text: str, at: int) -> None:
        self.text, self.at = text, at

    def accept(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        return self.accept(pattern) or _malformed()

    def json(self) -> Any:
        value, self.at = _DECODER.raw_decode(self.text, self.expect("").end())
        return value


def _malformed(*_: object) -> NoReturn:
    raise ValueError("not a tool call")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_malformed)  # models do write raw line breaks into strings
_Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's parameters


def _call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        _malformed()
    try:
        msgspec.msgpack.encode([name, arguments])
    except OverflowError:  # no reply could carry that number
        _malformed()
    return ToolCall(name, arguments, "".join(secrets.choice(string.ascii_letters) for _ in range(ID_LENGTH)))


def _read_json(cursor: _Cursor, _: _Schemas) -> list[ToolCall]:
    found = cursor.json()
    cursor.accept("</tool_call>")
    entries = [
        each if isinstance(each, dict) else _malformed() for each in (found if isinstance(found, list) else [found])
    ]
    return [_call(entry.get("name"), entry.get("arguments", entry.get("parameters", {}))) for entry in entries]


def _read_deepseek(cursor: _Cursor, _: _Schemas) -> list[ToolCall]:
    calls: list[ToolCall] = []
    head = rf"{_CALL}(?:function{_SEPARATOR}([^\s`{{]+)\s*```(?:json)?|([^\s<]+){_SEPARATOR})"
    with suppress(ValueError):  # the calls before a broken one stand
        while found := (ahead := _Cursor(cursor.text, cursor.at)).accept(head):
            call = _call(found[1] or found[2], ahead.json())
            cursor.at = ahead.expect(rf"(?:```)?\s*{_CALL_END}").end()
            calls.append(call)
    cursor.accept(_CALLS_END)
    return calls


def _read_tags(cursor: _Cursor, schemas: _Schemas) -> list[ToolCall]:
    name, arguments = cursor.expect(r"<function=([^>\s]+)>")[1], {}
    while found := cursor.accept(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"):
        arguments[found[1]] = _typed(found[2], properties_of(schemas.get(name, {})).get(found[1]))
    cursor.expect("</function>")
    cursor.accept("</tool_call>")
    return [_call(name, arguments)]


def _typed(text: str, schema: object) -> Any:
    """A tag holds a string bare, so only the schema can tell "12" from 12."""
    kinds = kinds_of(schema)
    spelled = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    if "string" in kinds and not ("null" in kinds and spelled == "null"):
        return text
    try:
        return _DECODER.decode(spelled)
    except ValueError:
        return text


def properties_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def kinds_of(schema: object) -> list[object]:
    """The JSON types that a schema names."""
    if not isinstance(schema, dict):
        return []
    own, options = schema.get("type", []), schema.get("anyOf")
    others = [kind for option in options for kind in kinds_of(option)] if isinstance(options, list) else []
    return (own if isinstance(own, list) else [own]) + others


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written: an opener, `lead`, then `head`, arguments and `tail` for each with `between`, and `end`."""

    signs: tuple[str, ...]  # a template that has all of these uses this format
    openers: tuple[str, ...]
    lead: str
    head: str  # with %s for the name
    tail: str
    between: str
    end: str
    read_one: Callable[[_Cursor, _Schemas], list[ToolCall]]  # what follows one opener
    inline: bool = False  # its templates drop or garble past calls, so we write them into the message's text
    tagged: bool = False  # arguments are <parameter> tags, not JSON

    @property
    def markers(self) -> set[str]:
        """Those of them that are special tokens must not be dropped from the model's text."""
        return {*self.openers, "</tool_call>", _CALLS_END, _CALL, _CALL_END, _SEPARATOR}

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        each = (self.head % name + json.dumps(arguments, ensure_ascii=False) + self.tail for name, arguments in calls)
        return self.openers[0] + self.lead + self.between.join(each) + self.end

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[list[ToolCall], str]:
        """The calls, and all the text that is not part of one."""
        schemas, openers = {tool.name: tool.parameters for tool in tools}, "|".join(map(re.escape, self.openers))
        calls, kept, done = list[ToolCall](), "", 0
        for opener in re.finditer(openers, text):
            with suppress(ValueError, RecursionError):
                if opener.start() >= done and (more := self.read_one(cursor := _Cursor(text, opener.end()), schemas)):
                    calls, kept, done = calls + more, kept + text[done : opener.start()].rstrip(), cursor.at
        return calls, (kept + text[done:]).rstrip() if calls else text


_NAMED, _NEXT = '{"name": "%s", "arguments": ', "\n<tool_call>\n"
# fmt: off
FORMATS = {
    "deepseek-v3": ToolFormat(
        (_CALLS, "```json"), (_CALLS,), "", f"{_CALL}function{_SEPARATOR}%s\n```json\n", f"\n```{_CALL_END}", "\n",
        _CALLS_END, _read_deepseek, inline=True,
    ),
    "deepseek-v3.1": ToolFormat(
        (_CALLS,), (_CALLS,), "", f"{_CALL}%s{_SEPARATOR}", _CALL_END, "", _CALLS_END, _read_deepseek, inline=True
    ),
    "qwen3-coder": ToolFormat(
        ("<tool_call>", "<function="), ("<tool_call>",), "\n", "<function=%s>\n", "</function>\n</tool_call>", _NEXT,
        "", _read_tags, tagged=True,
    ),
    # Granite 3.1 is told the first opener, and often writes the second.
    "granite": ToolFormat(
        ("<|tool_call|>",), ("<|tool_call|>", "<tool_call>"), "[", _NAMED, "}", ", ", "]", _read_json, inline=True
    ),
    "mistral": ToolFormat(("[TOOL_CALLS]",), ("[TOOL_CALLS]",), " [", _NAMED, "}", ", ", "]", _read_json),
    "hermes": ToolFormat(("<tool_call>",), ("<tool_call>",), "\n", _NAMED, "}\n</tool_call>", _NEXT, "", _read_json),
}
# fmt: on


def format_of(template: str) -> ToolFormat | None:
    return next((format for format in FORMATS.values() if all(sign in template for sign in format.signs)), None)
