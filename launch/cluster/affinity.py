"""Finds the replica that holds a conversation's prefix, or a stored response."""

import zlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from rapidmoe.coordinator.http.fields import RequestFields
from rapidmoe.coordinator.http.responses_request import is_item_reference
from rapidmoe.coordinator.http.stored_ids import holder_of
from rapidmoe.launch.cluster.messages import Affinity

MAX_REMEMBERED_PROMPTS = 2048

_STORED_RESPONSE_PATH = "/v1/responses/"
_PROMPT_FIELDS = ("messages", "input", "prompt")
# Clients move cache marks and drop reasoning from earlier turns, so only what is under these keys counts.
_TEXT_KEYS = ("content", "text", "output")
_MAX_DEPTH = 8


class _Fingerprint(NamedTuple):
    """Stands for a prompt. A collision costs one cache miss at worst, so a fast checksum will do."""

    length: int
    checksum: int


class AffinityTable:
    """Finds the replica that a request should go to.

    A follow-up begins with the whole of an earlier request, so only whole prompts are remembered. Conversations that
    merely share a system prompt or some examples therefore spread over the replicas. No text is kept.
    """

    def __init__(self) -> None:
        self._replica_by_prompt = OrderedDict[_Fingerprint, str]()  # The oldest comes first.

    def find(self, path: str, fields: RequestFields, prompt: bytes) -> Affinity:
        """Returns the holder of the stored response that a request names, or else of its longest earlier turn."""
        for stored_id in _stored_ids(path, fields):
            if replica := holder_of(stored_id):
                return Affinity(replica=replica, is_required=True)
        replica = None
        earlier = _Fingerprint(length=0, checksum=0)
        for length in sorted({known.length for known in self._replica_by_prompt if known.length <= len(prompt)}):
            earlier = _Fingerprint(length, zlib.crc32(prompt[earlier.length : length], earlier.checksum))
            replica = self._replica_by_prompt.get(earlier, replica)
        return Affinity(replica=replica)

    def remember(self, prompt: bytes, replica: str) -> None:
        if not prompt:
            return
        fingerprint = _Fingerprint(len(prompt), zlib.crc32(prompt))
        self._replica_by_prompt[fingerprint] = replica
        self._replica_by_prompt.move_to_end(fingerprint)
        if len(self._replica_by_prompt) > MAX_REMEMBERED_PROMPTS:
            self._replica_by_prompt.popitem(last=False)


def prompt_text(fields: RequestFields, owner: str) -> bytes:
    """Returns the text of a request's prompt in any of the APIs, or nothing if it has none. Its `owner` comes first.

    The body has not been validated. Whatever has an unexpected type is left out here, and refused by the replica.
    """
    text = "".join(_texts([fields.take(name) for name in _PROMPT_FIELDS], _MAX_DEPTH))
    return f"{owner}\n{text}".encode(errors="replace") if text else b""


def _texts(value: object, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, int):  # It is a token.
        yield f"{value},"
    elif isinstance(value, dict) and depth:
        yield from _texts([value.get(key) for key in _TEXT_KEYS], depth)
    elif isinstance(value, list) and depth:
        for item in value:
            yield from _texts(item, depth - 1)


def _stored_ids(path: str, fields: RequestFields) -> list[str]:
    """Returns the ids of the stored responses and items that a request names."""
    ids = [fields.take("previous_response_id")]
    if path.startswith(_STORED_RESPONSE_PATH):
        ids.append(path.removeprefix(_STORED_RESPONSE_PATH).partition("/")[0])
    if isinstance(items := fields.take("input"), list):
        ids += [item.get("id") for item in items if isinstance(item, dict) and is_item_reference(item)]
    return [stored_id for stored_id in ids if isinstance(stored_id, str)]
