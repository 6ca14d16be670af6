"""Sends one HTTP request to a replica's own server, and reads the reply as it comes."""

import asyncio
from collections.abc import AsyncIterator

import h11

from rapidmoe.launch.cluster.messages import Headers, HttpRequest, ReplyPart

_READ_BYTES = 1 << 20
_EVENT_END = b"\n\n"


async def relay(
    request: HttpRequest, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> AsyncIterator[ReplyPart]:
    """Yields a stream's events as they arrive, or any other reply in one part. Raises if the reply breaks off."""
    connection = h11.Connection(h11.CLIENT)
    own_headers = [(b"host", b"localhost"), (b"content-length", b"%d" % len(request.body))]
    head = h11.Request(method=request.method, target=request.target, headers=request.headers + own_headers)
    writer.write(connection.send(head) + connection.send(h11.Data(request.body)))

    status = 0
    headers: Headers = []
    unsent = bytearray()
    while True:
        event = connection.next_event()
        if isinstance(event, h11.Response):
            status = event.status_code
            headers = list(event.headers)
        elif isinstance(event, h11.Data):
            unsent += event.data
        elif isinstance(event, h11.EndOfMessage):
            yield ReplyPart(status=status, headers=headers, body=bytes(unsent), is_last=True)
            return
        else:
            if is_event_stream(headers) and _EVENT_END in unsent:
                events, _, unsent = unsent.rpartition(_EVENT_END)
                yield ReplyPart(status=status, headers=headers, body=bytes(events + _EVENT_END), is_last=False)
            connection.receive_data(await reader.read(_READ_BYTES))


def is_event_stream(headers: Headers) -> bool:
    return dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
