"""Reads a request's body as JSON, within limits on its time, its bytes and the objects that it would become."""

import asyncio
import json

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from rapidmoe.coordinator.chat.lossless_json import JSON_STRING
from rapidmoe.coordinator.connections import RECEIVE_TIMEOUT_S, Connections
from rapidmoe.coordinator.http.fields import Json
from rapidmoe.protocols import codec
from rapidmoe.protocols.api import MAX_CONTAINERS, MAX_FRAME_BYTES, MAX_VALUES
from rapidmoe.protocols.errors import RequestError


async def read_json(request: Request, connections: Connections) -> Json:
    """Returns the JSON object in a request's body. The body counts against the buffers that `connections` limits."""
    return parse_body(await read_bytes(request, connections))


def parse_body(body: bytes | bytearray) -> Json:
    """Returns the JSON object in a body, or raises a `RequestError` that says what is wrong with it."""
    try:
        text = body.decode("utf-8-sig")
        check_value_count(text)
        fields = parse_json(text)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        message = f"the body must be a JSON object in UTF-8, but {_flaw(error)}"
        raise RequestError("bad_request", message, reason="the body is not JSON") from None
    if not isinstance(fields, dict):
        message = 'the body must be a JSON object, such as {"messages": [...]}'
        raise RequestError("bad_request", message, reason="the body is not a JSON object")
    codec.check_records(fields)
    return fields


def check_value_count(json_text: str) -> None:
    """Refuses JSON with too many values, before it is parsed, by counting its brackets and commas.

    Those within strings do not count. Removing the strings takes time, so it is done only if the first count is over.
    """
    if _count_containers(json_text) <= MAX_CONTAINERS and json_text.count(",") <= MAX_VALUES:
        return
    without_strings = JSON_STRING.sub("", json_text, count=MAX_VALUES)
    codec.check_counts(_count_containers(without_strings), without_strings.count(","))


def _flaw(error: Exception) -> str:
    """Says why a body could not be parsed."""
    if isinstance(error, UnicodeDecodeError):
        return f"byte {error.start} is not UTF-8"
    if isinstance(error, json.JSONDecodeError):
        if error.pos >= len(error.doc.rstrip()):
            return "it ends too soon" if error.doc else "it is empty"
        return f"it is not valid JSON at line {error.lineno}, column {error.colno}"
    if isinstance(error, RecursionError):
        return "it nests too deeply"
    return "it has a number that is infinite, NaN or too large"


def _count_containers(json_text: str) -> int:
    return json_text.count("[") + json_text.count("{")


def parse_json(text: str) -> object:
    """Parses JSON, in which half a surrogate pair becomes `?`. JavaScript leaves one when it cuts a string short."""
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        # Python's own parser accepts half a pair, and encoding then replaces it.
        repaired = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        return msgspec.json.decode(repaired)


async def read_bytes(request: Request, connections: Connections) -> bytearray:
    """Returns a request's body. Refuses one that is too large or too slow, or for which there is no memory now."""
    declared_bytes = int(request.headers.get("content-length", 0))
    try:
        with connections.receiving() as body:
            async with asyncio.timeout(RECEIVE_TIMEOUT_S):
                async for chunk in request.stream():
                    body.append(chunk)
                    if max(len(body.data), declared_bytes) > MAX_FRAME_BYTES:
                        raise HTTPException(413, f"a body may have {MAX_FRAME_BYTES} bytes at most; send a shorter one")
            return body.data
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {RECEIVE_TIMEOUT_S} s") from None
    except BufferError as error:
        raise RequestError("overloaded", f"{error}; try again shortly") from None
