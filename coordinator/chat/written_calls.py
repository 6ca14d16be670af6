"""Remembers how the model spelled its tool calls, for the formats in which we write past calls ourselves.

A client sends a call back as a name and arguments. Written in any other way than the model's own, with another opener
or order of keys, it would change the tokens, and the prefix cache would miss from there on.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import msgspec

from rapidmoe.protocols.api import ToolCall

_MAX_CHARACTERS = 16 << 20
_ENTRY_CHARACTERS = 256  # This stands for an entry's own memory.


class WrittenCalls:
    """The least recently used are forgotten first. They are then written in the format's usual way."""

    def __init__(self) -> None:
        self._texts = OrderedDict[Hashable, str]()
        self._characters = 0

    def remember(self, scope: Hashable, calls: Sequence[ToolCall], text: str) -> None:
        for call_id in (calls[0].id, ""):  # Ids are optional over ZeroMQ.
            if (key := _key(scope, call_id, calls)) not in self._texts:
                self._texts[key] = text
                self._characters += len(text) + _ENTRY_CHARACTERS
        while self._characters > _MAX_CHARACTERS:
            _, forgotten = self._texts.popitem(last=False)
            self._characters -= len(forgotten) + _ENTRY_CHARACTERS

    def recall(self, scope: Hashable, calls: Sequence[ToolCall]) -> str:
        """Returns the empty string unless the model wrote exactly these calls within this cache scope."""
        if not calls or not self._texts or (key := _key(scope, calls[0].id, calls)) not in self._texts:
            return ""
        self._texts.move_to_end(key)
        return self._texts[key]


def _key(scope: Hashable, call_id: str, calls: Sequence[ToolCall]) -> Hashable:
    contents = msgspec.json.encode([(call.name, call.arguments) for call in calls], order="sorted")
    return scope, call_id, hashlib.sha256(contents).digest()
