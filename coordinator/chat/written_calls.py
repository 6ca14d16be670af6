"""Remembers the exact text of the model's tool calls, for the formats in which the server writes past calls itself.

A client sends a call back as a name and arguments. Written in any other way than the model's own, with another opener
or order of keys, it would change the tokens, and the prefix cache would miss from there on.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import msgspec

from rapidmoe.protocols.api import ToolCall

_MAX_CHARS = 16 << 20
_OVERHEAD_CHARS_PER_ENTRY = 256  # This stands for the memory of an entry's key and bookkeeping.


class WrittenCalls:
    """Maps an answer's calls to their text, in an LRU cache. Evicted calls are written in their format's usual way."""

    def __init__(self) -> None:
        self._texts = OrderedDict[Hashable, str]()
        self._chars = 0

    def remember(self, cache_scope: Hashable, calls: Sequence[ToolCall], text: str) -> None:
        """Stores the text of one answer's calls, for the requests that share prefixes within `cache_scope`."""
        for call_id in (calls[0].id, ""):  # A client over ZeroMQ may send the calls back without their ids.
            key = _cache_key(cache_scope, call_id, calls)
            if key not in self._texts:
                self._texts[key] = text
                self._chars += len(text) + _OVERHEAD_CHARS_PER_ENTRY
        while self._chars > _MAX_CHARS:
            _, evicted_text = self._texts.popitem(last=False)
            self._chars -= len(evicted_text) + _OVERHEAD_CHARS_PER_ENTRY

    def recall(self, cache_scope: Hashable, calls: Sequence[ToolCall]) -> str:
        """Returns the text of exactly these calls if the model wrote them in this scope, or else the empty string."""
        if not calls or not self._texts:
            return ""
        key = _cache_key(cache_scope, calls[0].id, calls)
        if key not in self._texts:
            return ""
        self._texts.move_to_end(key)
        return self._texts[key]


def _cache_key(cache_scope: Hashable, first_call_id: str, calls: Sequence[ToolCall]) -> Hashable:
    """Returns a key that does not depend on the order of the arguments, which a client may change."""
    contents = msgspec.json.encode([(call.name, call.arguments) for call in calls], order="sorted")
    return cache_scope, first_call_id, hashlib.sha256(contents).digest()
