"""Carries one request through the service, and its replies back to a client that may be slow or gone."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rapidmoe.coordinator.http.dialect import Dialect
from rapidmoe.coordinator.job import Job
from rapidmoe.coordinator.service import Service
from rapidmoe.protocols.api import Delta
from rapidmoe.protocols.errors import RequestError

_KEEP_ALIVE_S = 10.0  # so that no client or proxy gives up during a long prefill or tool call
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


@contextmanager
def cancelled_on_departure(job: Job, receive: Receive) -> Iterator[None]:
    """Cancels the job when its client disconnects, or at the latest when the block is left."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        job.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        job.cancel()


class Exchange:
    """The answer is computed at its own pace. Deltas wait here, and are merged if several do."""

    def __init__(self, service: Service, dialect: Dialect, job: Job) -> None:
        self._dialect, self._job = dialect, job
        self._unsent: list[Delta] = []
        self._stirred = asyncio.Event()
        self._answer = asyncio.create_task(service.generate(dialect.request, job, self._emit))
        self._answer.add_done_callback(lambda _: self._stirred.set())

    async def reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises a RequestError only if nothing has been sent."""
        with cancelled_on_departure(self._job, receive):
            if self._dialect.request.stream:
                await self._stream(send)
            else:
                await json_response(self._dialect.whole(await self._answer))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(events: Iterable[bytes], more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"".join(events), "more_body": more})

        either: list[asyncio.Future[Any]] = [self._job.accepted, self._answer]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not self._job.accepted.done():
            await self._answer  # It raises its refusal, unless the client left while it was being prepared.
            return
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write(self._dialect.opening(self._job.accepted.result()))
        loop = asyncio.get_running_loop()
        written = loop.time()
        while self._unsent or not self._answer.done():
            self._stirred.clear()
            if not self._unsent:
                timer = loop.call_at(written + _KEEP_ALIVE_S, self._stirred.set)
                await self._stirred.wait()
                timer.cancel()
            delta, self._unsent = Delta.joined(self._unsent), []
            if (events := list(self._dialect.events(delta))) or loop.time() - written >= _KEEP_ALIVE_S:
                await write(events or [b": working\n\n"])
                written = loop.time()
        try:
            await write(self._dialect.closing(self._answer.result()), more=False)
        except RequestError as error:
            await write([self._dialect.failure(error)], more=False)

    def _emit(self, delta: Delta) -> None:
        if self._dialect.request.stream:
            self._unsent.append(delta)
            self._stirred.set()
