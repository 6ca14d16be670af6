"""Reads the tool calls of Qwen3-Coder and Qwen3.5, whose arguments stand between `<parameter=NAME>` and `</parameter>`.

Nothing in a value is quoted or escaped, so a tag may be part of the value or a sign that the model has lost track of
the call's structure. A call is returned only if there is one plausible way to read it.
"""

import json
import re
from typing import Any

from rapidmoe.coordinator.chat.cursor import LOSSLESS_JSON, Cursor, MalformedCallError, ParametersByTool, new_call
from rapidmoe.coordinator.chat.schema import Parameters, ValueSet
from rapidmoe.protocols.api import ToolCall

# An opening tag that is repeated counts once.
_FUNCTION_OPENER = r"<function=(?P<name>[^<>\s]+)>(?:\s*<function=(?P=name)>)*"
_PARAMETER_OPENER = r"<parameter=(?P<name>[^<>\n]+)>(?:\s*<parameter=(?P=name)>)*"
_CALL_END = r"(?:\s*</function>)+(?:\s*</tool_call>)*|(?:\s*</tool_call>)+"
_AFTER_VALUE = r"\s*+(?:<parameter=|</function>|</tool_call>)"

# These are the things that matter within a value, in the order in which they are tried.
_WITHIN_VALUE = re.compile(
    rf"""
      # A whole call or a whole XML element that is quoted in the value is skipped.
      (?P<quoted_call> <function=[^<>\s]+> (?=\s*<) (?:(?!<function=|</function>).)*+ </function> )
    | (?P<xml_element> <parameter[\ >] (?:(?!</?parameter).)*+ </parameter> (?!{_AFTER_VALUE}) )
    | (?P<closer> (?: ^</parameter> (?:\s*</parameter>){{0,8}} | (?:</parameter>){{1,8}} ) (?={_AFTER_VALUE}) )
    | (?P<misplaced_tag>  # Only the call itself would put a tag there, so the value's closer has been lost.
          ^[\ \t]*+ </parameter>
        | ^[\ \t]*+ <(?:parameter|function)=[^<>\n]*+> [\ \t]*+$
        | </function> \s*+ (?:</?tool_call>|<function=[^<>\n]*+>) [\ \t]*+$
      )
    | (?P<other_tag> </?(?:parameter|function)[=>] )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_ANY_TAG = re.compile(r"</?(?:parameter|function|tool_call)\b")
_DAMAGED_OPENER = re.compile(r"""parameter(?:=| name=)["']?([^<>\n"']{1,256})["']?>""")
_DAMAGED_CLOSER = re.compile(r"(?:</[^<>\n]*>?|<[a-z_]*(?:=[^<>\n]*)?|^[/a-z_=]*>)\s*\Z")
_NEXT_CALL_OR_CLOSER = re.compile(rf"<function=|(?P<closer></parameter>{_AFTER_VALUE})")
# The templates write past calls with Python's constants, so a model may do the same.
_JSON_BY_PYTHON_CONSTANT = {"True": "true", "False": "false", "None": "null"}


def read_tagged_call(cursor: Cursor, tools: ParametersByTool) -> list[ToolCall]:
    """Reads one call from its `<function=NAME>`, and returns it as a list of one. Raises ValueError if it is broken."""
    tool_name = cursor.expect(_FUNCTION_OPENER)["name"]
    parameters = tools.get(tool_name, Parameters({}))
    texts: dict[str, str] = {}  # These are the arguments by name, before they get their types.
    while opener := cursor.accept(_PARAMETER_OPENER):
        name = opener["name"]
        text = _read_closed_value(cursor)
        if text is None:
            text = _read_unclosed_value(cursor, parameters)
        if name in texts and texts[name] != text:
            raise MalformedCallError
        texts[name] = text
    cursor.expect(_CALL_END)
    if _value_continues_past_call_end(cursor) or _has_swallowed_a_parameter(texts, parameters):
        raise MalformedCallError
    arguments = {name: _typed_value(text, parameters.allowed_values(name)) for name, text in texts.items()}
    return [new_call(tool_name, arguments)]


def _read_closed_value(cursor: Cursor) -> str | None:
    """Reads a value through its `</parameter>`. Returns None, without moving, if that closer is missing."""
    has_own_lines = cursor.text.startswith("\n", cursor.position)  # If so, a tag in the middle of a line is prose.
    for match in _WITHIN_VALUE.finditer(cursor.text, cursor.position):
        if match["closer"]:
            value = cursor.read_until(match.start())
            cursor.skip_to(match.end())
            return value.removeprefix("\n").removesuffix("\n")
        if match["misplaced_tag"] or (match["other_tag"] and not has_own_lines):
            break
    return None


def _read_unclosed_value(cursor: Cursor, parameters: Parameters) -> str:
    """Reads a value that lacks its `</parameter>`.

    The value must stand on lines of its own, before one of the tool's parameters or the end of the call.
    """
    next_tag = _ANY_TAG.search(cursor.text, cursor.position)
    if next_tag is None:
        raise MalformedCallError
    lines = cursor.read_until(next_tag.start())

    next_parameter = cursor.peek(_PARAMETER_OPENER)
    is_before_parameter = next_parameter is not None and next_parameter["name"] in parameters.properties
    if not is_before_parameter and not cursor.peek(_CALL_END):
        raise MalformedCallError
    if not lines.startswith("\n") or not lines.endswith("\n"):
        raise MalformedCallError
    # An empty last line may be the value's or the lost tag's, and any other closer may be meant as that tag.
    _, _, last_line = lines.removesuffix("\n").rpartition("\n")
    if not last_line or _DAMAGED_CLOSER.search(last_line):
        raise MalformedCallError
    return lines[1:-1]


def _value_continues_past_call_end(cursor: Cursor) -> bool:
    """Tells whether a value's closer follows what looked like the call's end, which was then only part of the value."""
    following = _NEXT_CALL_OR_CLOSER.search(cursor.text, cursor.position)
    return bool(following and following["closer"] and not cursor.peek("<tool_call>"))


def _has_swallowed_a_parameter(texts: dict[str, str], parameters: Parameters) -> bool:
    """Tells whether a value holds the opener of a parameter that the tool has and the call lacks."""
    names_in_values = {name for text in texts.values() for name in _DAMAGED_OPENER.findall(text)}
    return any(name in parameters.properties for name in names_in_values - texts.keys())


def _typed_value(text: str, allowed: ValueSet | None) -> Any:
    """Returns the JSON value that an argument's text stands for. Text that is not JSON stays a string.

    Strings have no quotes in this format, so only the schema's `allowed` values can tell "12" from 12.
    """
    json_text = _JSON_BY_PYTHON_CONSTANT.get(text.strip(), text)
    try:
        value = LOSSLESS_JSON.decode(json_text)
    except ValueError:
        return text
    if allowed is None:
        # Without a schema, nothing says that "3.10" is the number 3.1. So a scalar must print as it was written.
        round_trips = isinstance(value, dict | list) or json.dumps(value) == json_text
        return value if round_trips and not isinstance(value, str) else text
    if value is None and None in allowed:
        return None
    if text in allowed or allowed.all_types <= {"string", "null"}:
        return text
    return value
