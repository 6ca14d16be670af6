"""Provides what all readers of tool calls share: a cursor in the model's text, and a lossless JSON parser."""

import json
import math
import re
import secrets
import string
from collections.abc import Mapping
from typing import Any, NoReturn

import msgspec

from rapidmoe.coordinator.chat.schema import Parameters
from rapidmoe.protocols.api import ToolCall

CALL_ID_LENGTH = 9  # Some templates refuse any other length.
# The closing quote is optional, so that a search through broken JSON still takes linear time.
JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

ParametersByTool = Mapping[str, Parameters]


class MalformedCallError(ValueError):
    """Says that the model's text is not a tool call, or has more than one reading."""


class Cursor:
    """Holds a position in the model's text. White space before a pattern or a JSON value is skipped."""

    def __init__(self, text: str, position: int) -> None:
        self.text = text
        self.position = position

    def peek(self, pattern: str) -> re.Match[str] | None:
        """Matches a regular expression without moving."""
        return re.compile(rf"\s*+(?:{pattern})").match(self.text, self.position)

    def accept(self, pattern: str) -> re.Match[str] | None:
        """Moves past a regular expression and returns its match. If it does not match, returns None without moving."""
        match = self.peek(pattern)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str) -> re.Match[str]:
        """Moves past a regular expression that must match."""
        match = self.accept(pattern)
        if match is None:
            raise MalformedCallError
        return match

    def read_json(self) -> Any:
        """Moves past one JSON value and returns it. Raises ValueError if there is none."""
        self.accept(r"\s*")
        value, self.position = LOSSLESS_JSON.raw_decode(self.text, self.position)
        return value

    def read_until(self, end: int) -> str:
        """Moves to a later position, and returns all the text before that, with its white space."""
        text = self.text[self.position : end]
        self.position = end
        return text

    def skip_to(self, position: int) -> None:
        self.position = position


def new_call(name: object, arguments: object) -> ToolCall:
    """Returns a call with a fresh id. Its `arguments` may be an object, or a string that holds one as JSON.

    Raises ValueError for a call that no reply could carry as it is, or that no request could send back.
    """
    if isinstance(arguments, str):
        arguments = LOSSLESS_JSON.decode(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        raise MalformedCallError
    try:
        msgspec.msgpack.encode([name, arguments])
    except OverflowError:  # The wire has no integers beyond 64 bits.
        raise MalformedCallError from None
    return ToolCall(name=name, arguments=arguments, id=new_call_id())


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters) for _ in range(CALL_ID_LENGTH))


def _refuse_constant(name: str) -> NoReturn:
    """Refuses `NaN` and `Infinity`, which Python's parser accepts although they are not JSON."""
    raise MalformedCallError(name)


def _parse_representable_float(text: str) -> float:
    """Refuses a number that a float would turn into infinity or zero."""
    number = float(text)
    underflowed = number == 0 and re.match(r"[-0.]*[1-9]", text)
    if math.isinf(number) or underflowed:
        raise MalformedCallError
    return number


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key with two values, which is how two calls look once they have run together."""
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs):
        raise MalformedCallError
    return fields


# This parser refuses whatever it would have to alter. It is not `strict`, because models do write raw line breaks
# into strings.
LOSSLESS_JSON = json.JSONDecoder(
    strict=False,
    parse_constant=_refuse_constant,
    parse_float=_parse_representable_float,
    object_pairs_hook=_object_without_conflicts,
)
