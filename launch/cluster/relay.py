"""Sends one HTTP request to a replica's own server, and reads the reply as it comes."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import closing, suppress

import h11

from rapidmoe.launch.cluster.messages import Headers, HttpRequest, ReplyPart

_READ_BYTES = 1 << 20
_UNDELAYED_PARTS = 3  # The first token is among these.
_EVENT_END = b"\n\n"


class _ReplyReader:
    """Sends a request, and collects its reply until that is taken. It raises if the reply breaks off."""

    def __init__(self, request: HttpRequest, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.is_complete = False
        self._reader = reader
        self._connection = h11.Connection(h11.CLIENT)
        self._status = 0
        self._headers: Headers = []
        self._body = bytearray()
        own_headers = [(b"host", b"localhost"), (b"content-length", b"%d" % len(request.body))]
        head = h11.Request(method=request.method, target=request.target, headers=request.headers + own_headers)
        writer.write(self._connection.send(head) + self._connection.send(h11.Data(request.body)))

    @property
    def has_events(self) -> bool:
        """Tells whether the reply is a stream, of which a whole event is waiting to be taken."""
        content_type = dict(self._headers).get(b"content-type", b"")
        return content_type.startswith(b"text/event-stream") and _EVENT_END in self._body

    async def read(self) -> None:
        """Waits for more of the reply."""
        self._connection.receive_data(await self._reader.read(_READ_BYTES))
        while not self.is_complete and (event := self._connection.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Response):
                self._status = event.status_code
                self._headers = list(event.headers)
            elif isinstance(event, h11.Data):
                self._body += event.data
            elif isinstance(event, h11.EndOfMessage):
                self.is_complete = True

    def take(self) -> ReplyPart:
        """Returns the rest of a complete reply, or else the whole events that have arrived."""
        end = len(self._body) if self.is_complete else self._body.rindex(_EVENT_END) + len(_EVENT_END)
        body = bytes(self._body[:end])
        del self._body[:end]
        return ReplyPart(status=self._status, headers=self._headers, body=body, is_last=self.is_complete)


async def relay(
    request: HttpRequest, socket_path: str, *, interval_s: Callable[[], float]
) -> AsyncGenerator[ReplyPart, None]:
    """Yields a stream's events as they arrive, or any other reply in one part. Closing it cancels the request.

    In the middle of a stream, events are gathered so that the parts are `interval_s` apart.
    """
    reader, writer = await asyncio.open_unix_connection(socket_path)
    with closing(writer):
        reply = _ReplyReader(request, reader, writer)
        parts = 0
        while not reply.is_complete:
            if parts >= _UNDELAYED_PARTS:
                await _read_for(reply, interval_s())
            while not (reply.is_complete or reply.has_events):
                await reply.read()
            yield reply.take()
            parts += 1


async def _read_for(reply: _ReplyReader, duration_s: float) -> None:
    """Reads for so long, or until the reply is complete."""
    with suppress(TimeoutError):
        async with asyncio.timeout(duration_s):
            while not reply.is_complete:
                await reply.read()
