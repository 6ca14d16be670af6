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

# An opener that is repeated counts once.
_FUNCTION = r"<function=(?P<name>[^<>\s]+)>(?:\s*<function=(?P=name)>)*"
_PARAMETER = r"<parameter=(?P<name>[^<>\n]+)>(?:\s*<parameter=(?P=name)>)*"
_CALL_END = r"(?:\s*</function>)+(?:\s*</tool_call>)*|(?:\s*</tool_call>)+"
_AFTER_VALUE = r"\s*+(?:<parameter=|</function>|</tool_call>)"

# These are the things that matter within a value, in the order in which they are tried.
_WITHIN_VALUE = re.compile(
    rf"""
      (?P<quoted_call> <function=[^<>\s]+> (?=\s*<) (?:(?!<function=|</function>).)*+ </function> )
    | (?P<xml_element> <parameter[\ >] (?:(?!</?parameter).)*+ </parameter> (?!{_AFTER_VALUE}) )
    | (?P<end> (?: ^</parameter> (?:\s*</parameter>){{0,8}} | (?:</parameter>){{1,8}} ) (?={_AFTER_VALUE}) )
    | (?P<structure>  # Only the call itself would put a tag there, so the value's closer has been lost.
          ^[\ \t]*+ </parameter>
        | ^[\ \t]*+ <(?:parameter|function)=[^<>\n]*+> [\ \t]*+$
        | </function> \s*+ (?:</?tool_call>|<function=[^<>\n]*+>) [\ \t]*+$
      )
    | (?P<tag> </?(?:parameter|function)[=>] )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_ANY_TAG = re.compile(r"</?(?:parameter|function|tool_call)\b")
_DAMAGED_OPENER = re.compile(r"""parameter(?:=| name=)["']?([^<>\n"']{1,256})["']?>""")
_DAMAGED_CLOSER = re.compile(r"(?:</[^<>\n]*>?|<[a-z_]*(?:=[^<>\n]*)?|^[/a-z_=]*>)\s*\Z")
_NEXT_CALL_OR_END_OF_VALUE = re.compile(rf"<function=|(?P<end></parameter>{_AFTER_VALUE})")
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
    if _goes_on(cursor) or _has_swallowed_a_parameter(texts, parameters):
        malformed()
    return [new_call(name, {key: _typed(text, parameters.values(key)) for key, text in texts.items()})]


def _closed_value(cursor: Cursor) -> str | None:
    """Reads a value through its `</parameter>`. Returns None if a tag shows that this is missing."""
    has_own_lines = cursor.text.startswith("\n", cursor.at)  # If so, a tag in the middle of a line is prose.
    for found in _WITHIN_VALUE.finditer(cursor.text, cursor.at):
        if found["end"]:
            value = cursor.text[cursor.at : found.start()]
            cursor.at = found.end()
            return value.removeprefix("\n").removesuffix("\n")
        if found["structure"] or (found["tag"] and not has_own_lines):
            break
    return None


def _unclosed_value(cursor: Cursor, parameters: Parameters) -> str:
    """Reads a value that lacks its `</parameter>`, if it stands on lines of its own before the next tag."""
    tag = _ANY_TAG.search(cursor.text, cursor.at) or malformed()
    lines = cursor.text[cursor.at : tag.start()]
    cursor.at = tag.start()
    following = cursor.peek(_PARAMETER)
    if not (following["name"] in parameters.properties if following else cursor.peek(_CALL_END)):
        malformed()
    # An empty last line may be the value's or the lost tag's, and any other closer may be meant as that tag.
    last_line = lines.removesuffix("\n").rpartition("\n")[2]
    if not lines.startswith("\n") or not lines.endswith("\n") or not last_line or _DAMAGED_CLOSER.search(last_line):
        malformed()
    return lines[1:-1]


def _goes_on(cursor: Cursor) -> bool:
    """Tells whether a value ends after what looked like the end of the call, which was then only part of a value."""
    following = _NEXT_CALL_OR_END_OF_VALUE.search(cursor.text, cursor.at)
    return bool(following and following["end"] and not cursor.peek("<tool_call>"))


def _has_swallowed_a_parameter(texts: dict[str, str], parameters: Parameters) -> bool:
    """Tells whether a value holds the opener of a parameter that the tool has and the call lacks."""
    opened = {name for text in texts.values() for name in _DAMAGED_OPENER.findall(text)}
    return any(name in parameters.properties for name in opened - texts.keys())


def _typed(text: str, allowed: Values | None) -> Any:
    """A string stands bare, so only the schema can tell "12" from 12. Text that is not JSON stays as it is."""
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
    return text if text in allowed or allowed.all_types <= {"string", "null"} else value
