"""The public wire: one msgpack map a frame, holding an envelope (`v`, `id`, `key`) and a message's fields."""

from collections.abc import Sized
from typing import Annotated, Any

import msgpack
import msgspec

from rapidmoe.protocols.api import MAX_CONTAINERS, MAX_RECORDS, MAX_VALUES, WIRE_VERSION, Reply, Request
from rapidmoe.protocols.errors import RequestError

_MAX_ID_LENGTH = 256


class Envelope(msgspec.Struct, frozen=True):
    v: int
    id: Annotated[str, msgspec.Meta(max_length=_MAX_ID_LENGTH)]
    key: str | None = None


def check_counts(containers: int, values: int) -> None:
    if containers > MAX_CONTAINERS or values > MAX_VALUES:
        raise RequestError(
            "bad_request", f"a request may have {MAX_CONTAINERS} lists and maps, and {MAX_VALUES} values in them"
        )


def check_records(fields: dict[str, Any]) -> None:
    """Refuses a conversation with so many pieces that merely checking them would hold up other clients."""

    def items(holder: object, key: str) -> list[object]:
        return found if isinstance(holder, dict) and isinstance(found := holder.get(key), list) else []

    messages = items(fields, "messages")
    records = len(messages) + len(items(fields, "tools"))
    records += sum(len(items(each, key)) for each in messages[:MAX_RECORDS] for key in ("content", "tool_calls"))
    if records > MAX_RECORDS:
        raise RequestError("too_long", f"a request may have {MAX_RECORDS} messages, parts, calls and tools in all")


def unpack_request(frame: bytes) -> dict[str, Any]:
    """Unpacks a client's frame, and gives up as soon as it has more values than any request needs."""
    containers = values = 0

    def count(container: Sized) -> Sized:
        nonlocal containers, values
        containers += 1
        values += len(container)
        check_counts(containers, values)
        return container

    return unpack(frame, list_hook=count, object_hook=count, max_array_len=MAX_VALUES, max_ext_len=0)


def unpack(frame: bytes, **options: Any) -> dict[str, Any]:
    try:
        fields = msgpack.unpackb(frame, **options)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise RequestError("bad_request", f"the frame is not msgpack ({str(error) or type(error).__name__})") from None
    if not isinstance(fields, dict):
        raise RequestError("bad_request", f"a message must be a msgpack map, not {type(fields).__name__}")
    return fields


def readable_id(fields: dict[str, Any]) -> str | None:
    """The id to answer under, however wrong the rest is."""
    found = fields.get("id")
    return found if isinstance(found, str) and len(found) <= _MAX_ID_LENGTH else None


def read_envelope(fields: dict[str, Any]) -> Envelope:
    envelope: Envelope = convert(fields, Envelope)
    if envelope.v != WIRE_VERSION:
        raise RequestError("bad_request", f"`v` is {envelope.v}, and this server speaks version {WIRE_VERSION}")
    return envelope


def read_request(fields: dict[str, Any]) -> Request:
    check_records(fields)
    request: Request = convert({k: v for k, v in fields.items() if k not in Envelope.__struct_fields__}, Request)
    return request


def pack_request(request_id: str, op: str, fields: dict[str, Any], key: str | None) -> bytes:
    return _pack({**fields, "v": WIRE_VERSION, "id": request_id, "op": op} | ({} if key is None else {"key": key}))


def pack_reply(request_id: str | None, reply: Reply) -> bytes:
    return _pack({"id": request_id, **msgspec.to_builtins(reply, builtin_types=[bytes])})


def _pack(fields: dict[str, Any]) -> bytes:
    frame: bytes = msgpack.packb(fields, default=msgspec.to_builtins)
    return frame


def convert(fields: object, kind: Any) -> Any:
    """What a client sent, as a checked record."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise RequestError("bad_request", str(error)[:500]) from None
