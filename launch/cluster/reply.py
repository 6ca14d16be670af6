"""Passes a replica's reply on to the client, and ends it in the client's API if the replica breaks off."""

import msgspec
from starlette.requests import Request
from starlette.types import Send

from rapidmoe.coordinator.http import anthropic, openai
from rapidmoe.coordinator.http.access_log import log_entry
from rapidmoe.coordinator.http.adapter import error_status, server_sent_event
from rapidmoe.coordinator.http.fields import Json
from rapidmoe.coordinator.http.responses import failure_event
from rapidmoe.launch.cluster.messages import ReplyPart
from rapidmoe.protocols.errors import RequestError

_GATEWAYS_OWN_HEADERS = {b"connection", b"date", b"server", b"transfer-encoding", b"vary"}


class Reply:
    """Sends one reply, which ends exactly once."""

    def __init__(self, request: Request, send: Send) -> None:
        self._request = request
        self._send = send
        self._first_part: ReplyPart | None = None
        self._last_part: ReplyPart | None = None

    async def send(self, part: ReplyPart, *, replica: str | None = None) -> None:
        """Sends a part. The first also sends the head, which names the `replica` that has answered."""
        if not self._first_part:
            headers = [(name, value) for name, value in part.headers if name not in _GATEWAYS_OWN_HEADERS]
            if replica:
                headers.append((b"x-rapidmoe-replica", replica.encode()))
            await self._send({"type": "http.response.start", "status": part.status, "headers": headers})
            self._first_part = part
        await self._send({"type": "http.response.body", "body": part.body, "more_body": not part.is_last})
        self._last_part = part

    async def fail(self, error: RequestError) -> None:
        """Ends a stream with an error event. If nothing has been sent yet, it raises the error instead."""
        if not self._first_part:
            raise error
        last_part = self._last_part or self._first_part
        if last_part.is_last:
            return
        log_entry(self._request.scope).record_error(error)
        path = self._request.scope["path"]
        if path == "/v1/messages":
            event = server_sent_event(anthropic.error_body(error, error_status(error)), name="error")
        elif path == "/v1/responses":
            failure = failure_event(_events_of(self._first_part)[0]["response"], error)
            sequence_number = _events_of(last_part)[-1]["sequence_number"] + 1
            event = server_sent_event(failure | {"sequence_number": sequence_number}, name=failure["type"])
        else:
            event = server_sent_event(openai.error_body(error))
        await self._send({"type": "http.response.body", "body": event, "more_body": False})


def _events_of(part: ReplyPart) -> list[Json]:
    lines = part.body.split(b"\n")
    return [msgspec.json.decode(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: ")]
