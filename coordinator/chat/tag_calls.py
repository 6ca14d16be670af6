"""Reads Qwen3-Coder's tool calls, in which each argument stands bare between `<parameter=NAME>` and `</parameter>`.

Nothing in a value is escaped, so a tag may be part of the value or a sign that the model lost its place. A call is
returned only if there is one plausible way to read it.
"""

import json
import re
from typing import Any

from rapidmoe.coordinator.chat.cursor import EXACT_JSON, Cursor, Tools, malformed, new_call
from rapidmoe.coordinator.chat.schema import Parameters, Values
from rapidmoe.protocols.api import ToolCall

_FUNCTION = r"<function=(?P<name>[^<>\s]+)>(?:\s*<function=(?P=name)>)*"
_PARAMETER = r"<parameter=(?P<name>[^<>\n]+)>(?:\s*<parameter=(?P=name)>)*"
_CALL_END = r"(?:\s*(?:</function>|</tool_call>))+"
_AFTER_VALUE = r"<parameter=|</function>|</tool_call>|</parameter>"
_TAG = re.compile(r"<parameter[= >]|</parameter>|<function=|</function>|</?tool_call>")
_QUOTED_CALL = re.compile(r"<function=[^<>\s]+>(?=\s*<)(?:(?!<function=|</function>).)*+</function>", re.DOTALL)
_TAG_FRAGMENT = re.compile(r"(?:</?[a-z_]*(?:=[^<>\n]*)?|^[/a-z_=]*>)\s*\Z")
_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}  # The template writes past calls so.


def read_tags(cursor: Cursor, tools: Tools) -> list[ToolCall]:
    """Reads one call, from its `<function=NAME>`."""
    name = cursor.expect(_FUNCTION)["name"]
    parameters = tools.get(name, Parameters({}))
    texts: dict[str, str] = {}
    while opener := cursor.accept(_PARAMETER):
        text = _closed_value(cursor)
        if text is None:
            text = _unclosed_value(cursor, parameters)
        if texts.setdefault(opener["name"], text) != text:
            malformed()
    cursor.expect(_CALL_END)
    # A closer that nothing has opened shows that this call is part of a value, or that its last value went on.
    following = re.compile(r"<parameter=|</parameter>|<function=").search(cursor.text, cursor.at)
    if following and following[0] != "<function=" and not _begins_another_call(cursor):
        malformed()
    return [new_call(name, {key: _typed(text, parameters.values(key)) for key, text in texts.items()})]


def _begins_another_call(cursor: Cursor) -> bool:
    return bool(cursor.peek(r"<tool_call>\s*(?:<f[^<\n]*\s*)?<parameter="))


def _closed_value(cursor: Cursor) -> str | None:
    """Reads a value through its `</parameter>`. Returns None if a tag shows that this is missing."""
    text = cursor.text
    start = at = cursor.at
    has_own_lines = text.startswith("\n", start)
    open_elements = 0  # The value may be XML with `<parameter>` elements of its own.
    while tag := _TAG.search(text, at):
        at = tag.end()
        after = Cursor(text, at)
        begins_line = not text[max(text.rfind("\n", 0, tag.start()), start) : tag.start()].strip()
        is_prose = has_own_lines and not begins_line
        if tag[0] in ("<parameter>", "<parameter "):
            open_elements += 1
        elif tag[0] == "</parameter>":
            if (open_elements or is_prose) and after.peek("</parameter>"):
                open_elements = max(open_elements - 1, 0)
            elif after.peek(_AFTER_VALUE):
                cursor.at = at
                cursor.accept(r"(?:\s*</parameter>)+")
                return text[start : tag.start()].removeprefix("\n").removesuffix("\n")
            elif open_elements:
                open_elements -= 1
            elif not is_prose or text.startswith(("\n", "<"), at):  # The tag that should come next may be lost.
                return None
        elif tag[0] == "<function=" and (quoted := _QUOTED_CALL.match(text, tag.start())):
            at = quoted.end()
        elif tag[0] in ("<parameter=", "<function="):
            if not is_prose or re.compile(r"[^<>\n]*>\n").match(text, at):
                return None
        elif tag[0] == "</function>" and after.peek(r"</tool_call>|<tool_call>|<function="):
            return None
    return None


def _unclosed_value(cursor: Cursor, parameters: Parameters) -> str:
    """Reads a value that lacks its `</parameter>`, if it stands on lines of its own before the next tag."""
    tag = _TAG.search(cursor.text, cursor.at) or malformed()
    lines = cursor.text[cursor.at : tag.start()]
    cursor.at = tag.start()
    following = cursor.peek(_PARAMETER)
    if not (following["name"] in parameters.properties if following else cursor.peek(_CALL_END)):
        malformed()
    # An empty last line may be the value's or the lost tag's, and a fragment may be what is left of that tag.
    last_line = lines.removesuffix("\n").rpartition("\n")[2]
    if not lines.startswith("\n") or not lines.endswith("\n") or not last_line or _TAG_FRAGMENT.search(last_line):
        malformed()
    return lines[1:-1]


def _typed(text: str, allowed: Values | None) -> Any:
    """A string stands bare, so only the schema can tell "12" from 12. Text that fits no type stays as it is."""
    spelling = _PYTHON_SPELLINGS.get(text.strip(), text)
    try:
        value = EXACT_JSON.decode(spelling)
    except ValueError:
        return text
    if allowed is None:  # Nothing says that "3.10" is the number 3.1.
        reads_back = isinstance(value, dict | list) or json.dumps(value) == spelling
        return value if reads_back and not isinstance(value, str) else text
    if value is None and None in allowed:
        return None
    return value if text not in allowed and value in allowed else text
