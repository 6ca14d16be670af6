"""What the readers of every tool-call format share: a place in the model's text, and JSON that is read exactly."""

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

ID_LENGTH = 9  # Mistral's templates refuse any other.
# The closing quote is optional, so that a search through broken JSON still takes linear time.
JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

Tools = Mapping[str, Parameters]


class Cursor:
    """Reads past white space. Raises ValueError at anything that it did not expect."""

    def __init__(self, text: str, at: int) -> None:
        self.text = text
        self.at = at

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(rf"\s*+(?:{pattern})").match(self.text, self.at)

    def accept(self, pattern: str) -> re.Match[str] | None:
        if found := self.peek(pattern):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        return self.accept(pattern) or malformed()

    def json(self) -> Any:
        value, self.at = EXACT_JSON.raw_decode(self.text, self.expect("").end())
        return value


def malformed(*_: object) -> NoReturn:
    raise ValueError("not a tool call")


def new_call(name: object, arguments: object) -> ToolCall:
    """Raises ValueError for a call that no reply could carry as it is, or that no request could send back."""
    if isinstance(arguments, str):
        arguments = EXACT_JSON.decode(arguments)
    if not isinstance(name, str) or not name or not isinstance(arguments, dict):
        malformed()
    try:
        msgspec.msgpack.encode([name, arguments])
    except OverflowError:
        malformed()
    return ToolCall(name, arguments, "".join(secrets.choice(string.ascii_letters) for _ in range(ID_LENGTH)))


def _exact_float(text: str) -> float:
    """Refuses a number that a float would turn into infinity or zero."""
    number = float(text)
    underflowed = number == 0 and re.match(r"[-0.]*[1-9]", text)
    return malformed() if math.isinf(number) or underflowed else number


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key with two values, which is how two calls look once they have run together."""
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[key] != value for key, value in pairs):
        malformed()
    return fields


# It is not `strict`, because models do write raw line breaks into strings.
EXACT_JSON = json.JSONDecoder(
    strict=False, parse_constant=malformed, parse_float=_exact_float, object_pairs_hook=_without_conflicts
)
