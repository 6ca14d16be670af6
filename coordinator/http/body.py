"""Reads a request's body as JSON, within limits on its time, its bytes and the objects that it would become."""

import asyncio
import json

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from rapidmoe.coordinator.chat.cursor import JSON_STRING
from rapidmoe.coordinator.connections import RECEIVE_TIMEOUT_S, Connections
from rapidmoe.coordinator.http.dialect import Json
from rapidmoe.protocols import codec
from rapidmoe.protocols.api import MAX_CONTAINERS, MAX_FRAME_BYTES, MAX_VALUES
from rapidmoe.protocols.errors import RequestError


async def read_json(request: Request, connections: Connections) -> Json:
    body = await _read_bytes(request, connections)
    try:
        text = body.decode("utf-8-sig")
        check_size(text)
        fields: Json = msgspec.convert(_parse(text), Json)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise RequestError("bad_request", f"the body must be a JSON object in UTF-8: {error}") from None
    codec.check_records(fields)
    return fields


def check_size(text: str) -> None:
    """Refuses JSON of too many values before it is parsed. Leaving its strings out takes time, so that comes second."""
    if text.count("[") + text.count("{") > MAX_CONTAINERS or text.count(",") > MAX_VALUES:
        structure = JSON_STRING.sub("", text, count=MAX_VALUES)
        codec.check_counts(structure.count("[") + structure.count("{"), structure.count(","))


def _parse(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:  # JavaScript leaves half a surrogate pair when it cuts a string short
        mended = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        return msgspec.json.decode(mended)


async def _read_bytes(request: Request, connections: Connections) -> bytearray:
    try:
        with connections.receiving() as body:
            async with asyncio.timeout(RECEIVE_TIMEOUT_S):
                async for piece in request.stream():
                    body.append(piece)
                    if max(len(body.data), int(request.headers.get("content-length", 0))) > MAX_FRAME_BYTES:
                        raise HTTPException(413, f"a body may have {MAX_FRAME_BYTES} bytes at most")
            return body.data
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {RECEIVE_TIMEOUT_S} s") from None
    except BufferError as error:
        raise RequestError("overloaded", f"{error}; try again shortly") from None
