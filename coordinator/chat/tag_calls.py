"""Reads tool calls that have each argument between tags. Qwen's values have lines of their own, and others' are inline.

Nothing in a value is quoted or escaped, so a tag may be part of the value or a sign that the model has lost track of
the call's structure. A call is returned only if there is one plausible way to read it.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rapidmoe.coordinator.chat.cursor import LOSSLESS_JSON, Cursor, MalformedCallError, ParametersByTool, new_call
from rapidmoe.coordinator.chat.schema import Parameters, ValueSet
from rapidmoe.protocols.api import ToolCall

# These are Qwen's tags. An opening tag that is repeated counts once.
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

# A tag that has one of these beside it, on the side away from its value, may be only mentioned in prose.
_PROSE_BEFORE_OPENER = (" ", "`", "'", '"', "(")
_PROSE_AFTER_CLOSER = re.compile(r"""[`'".,;)]| +[^\s<]""")


@dataclass(frozen=True, kw_only=True)
class ArgumentTags:
    """Describes how one argument is written: `opener`, the value, `closer` and `line_break`.

    A string is written as it is, and any other value as JSON.
    """

    # This has `%s` in place of the parameter's name. It may have `%b` for `true` or `false`: is the value a string?
    opener: str
    closer: str
    line_break: str = ""
    no_arguments: str = ""  # The template writes this in a call without arguments.

    @property
    def marks_strings(self) -> bool:
        """Tells whether the opener says if the value is a string."""
        return "%b" in self.opener

    def opener_of(self, name: str, is_string: bool) -> str:
        return self.opener.replace("%b", json.dumps(is_string)).replace("%s", name)

    def write(self, arguments: dict[str, Any]) -> str:
        """Returns the text of a call's arguments."""
        texts = []
        for name, value in arguments.items():
            is_string = isinstance(value, str)
            text = value if is_string else json.dumps(value, ensure_ascii=False)
            texts.append(self.opener_of(name, is_string) + text + self.closer + self.line_break)
        return "".join(texts) or self.no_arguments


@dataclass(frozen=True, kw_only=True)
class InlineCallReader:
    """Reads calls in which a value is all the text between its tags. White space between other tags is ignored."""

    call_opener: str  # This has `%s` in place of the tool's name.
    tags: ArgumentTags
    call_closers: tuple[str, ...]  # These end a call, and then perhaps all the calls. One of them is enough.

    def __call__(self, cursor: Cursor, tools: ParametersByTool) -> list[ToolCall]:
        """Reads one call, and returns it as a list of one. Raises ValueError if it is broken."""
        tool_name = cursor.expect(_opener_pattern(self.call_opener, name=r"[\w.:/-]+"))["name"]
        parameters = tools.get(tool_name, Parameters({}))
        arguments: dict[str, Any] = {}
        while opener := cursor.accept(self._parameter_opener):
            name = opener["name"]
            text = self._read_value(cursor, parameters)
            if self.tags.marks_strings:
                value = _marked_value(text, parameters.allowed_values(name), is_string=opener["is_string"] == "true")
            else:
                value = _typed_value(text, parameters.allowed_values(name))
            if arguments.setdefault(name, value) != value:
                raise MalformedCallError
        cursor.expect(self._call_end)
        next_tag = self._value_tags.search(cursor.text, cursor.position)
        if next_tag and next_tag["closer"]:  # What looked like the call's end was only part of a value.
            raise MalformedCallError
        return [new_call(tool_name, arguments)]

    def _read_value(self, cursor: Cursor, parameters: Parameters) -> str:
        """Reads a value through its closer. Tags in the value must come in pairs, or else look like prose."""
        depth = 0
        closer_after_prose = None  # This is the value's end if no later closer is, and so the openers were prose.
        only_prose = True
        for tag in self._value_tags.finditer(cursor.text, cursor.position):
            if not tag["closer"]:
                depth += 1
                follows_prose = cursor.text.endswith(_PROSE_BEFORE_OPENER, 0, tag.start())
                only_prose = only_prose and follows_prose and tag["name"] not in parameters.properties
                continue
            after = Cursor(cursor.text, tag.end())
            if depth == 0:  # A closer that is repeated counts once.
                after.accept(rf"(?:\s*{re.escape(self.tags.closer)})+")
            may_end_value = after.peek(self._parameter_opener) or after.peek(self._call_end)
            if depth > 0:
                depth -= 1
                if may_end_value and only_prose and closer_after_prose is None:
                    closer_after_prose = tag
            elif may_end_value:
                value = cursor.read_until(tag.start())
                cursor.skip_to(after.position)
                return value
            elif not _PROSE_AFTER_CLOSER.match(cursor.text, tag.end()):
                raise MalformedCallError
        if closer_after_prose is None:
            raise MalformedCallError
        return _read_through(cursor, closer_after_prose)

    @cached_property
    def _parameter_opener(self) -> str:
        return _opener_pattern(self.tags.opener, name=r'[^<>\n"]+')

    @cached_property
    def _call_end(self) -> str:
        return rf"(?:\s*(?:{'|'.join(map(re.escape, self.call_closers))}))+"

    @cached_property
    def _value_tags(self) -> re.Pattern[str]:
        """Matches a parameter's opener, or its closer."""
        return re.compile(rf"(?P<closer>{re.escape(self.tags.closer)})|{self._parameter_opener}")


def _opener_pattern(opener: str, name: str) -> str:
    """Returns the pattern of an opener as a format gives it, with `name` as the pattern of its `%s`.

    The opener's tags may be repeated, and may have any white space between them.
    """
    patterns = []
    for index, piece in enumerate(re.findall(r"<[^<>]+>|%s", opener)):
        pattern = re.escape(piece).replace("%b", "(?P<is_string>true|false)").replace("%s", f"(?P<name>{name})")
        if piece != "%s":
            pattern = rf"(?P<tag{index}>{pattern})(?:\s*(?P=tag{index}))*"
        patterns.append(pattern)
    return r"\s*+".join(patterns)


def _read_through(cursor: Cursor, closer: re.Match[str]) -> str:
    """Moves past a closer, and returns the text before it."""
    value = cursor.read_until(closer.start())
    cursor.skip_to(closer.end())
    return value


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
            return _read_through(cursor, match).removeprefix("\n").removesuffix("\n")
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


def _marked_value(text: str, allowed: ValueSet | None, is_string: bool) -> Any:
    """Returns the value of an argument whose tag says whether it is a string. The schema overrules the tag."""
    with suppress(ValueError):
        value = text if is_string else LOSSLESS_JSON.decode(text)
        if allowed is None or value in allowed:
            return value
    return _typed_value(text, allowed)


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
