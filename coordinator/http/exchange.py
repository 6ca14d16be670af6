"""Carries one request through the service, and its replies back to a client that may be slow or gone."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rapidmoe.coordinator.http.access_log import log_entry
from rapidmoe.coordinator.http.adapter import Adapter
from rapidmoe.coordinator.job import Job
from rapidmoe.coordinator.service import Service
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.replies import Completion, Delta

Output = TypeVar("Output", Completion, Delta)
Formatted = TypeVar("Formatted")

# A silent stream sends something this often, so that no client or proxy gives up during a long prefill or tool call.
_KEEP_ALIVE_S = 10.0
STREAM_HEADERS = Headers(
    {
        "content-type": "text/event-stream; charset=utf-8",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",  # This tells nginx to pass each event on at once.
    }
)


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status_code=status, headers=headers, media_type="application/json")


async def wait_for_disconnect(receive: Receive) -> None:
    """Returns when the client has left or the reply has ended. It discards any body that is still unread."""
    while (await receive())["type"] != "http.disconnect":
        pass


@contextmanager
def cancel_on_disconnect(job: Job, receive: Receive) -> Iterator[None]:
    """Cancels the job when its client disconnects, or at the latest when the block is left."""

    async def watch() -> None:
        await wait_for_disconnect(receive)
        job.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        job.cancel()


class Exchange:
    """Runs one generation and sends its reply.

    The generation never waits for the client. Its deltas queue here, and those that pile up are sent as one.
    """

    def __init__(self, service: Service, adapter: Adapter, job: Job) -> None:
        self._adapter = adapter
        self._job = job
        self._unsent: list[Delta] = []
        self._wake_up = asyncio.Event()  # A new delta, the end of the generation and the keep-alive timer set this.
        self._generation = asyncio.create_task(service.generate(adapter.request, job, self._queue_delta))
        self._generation.add_done_callback(lambda _: self._wake_up.set())

    async def reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the reply over ASGI. Raises a `RequestError` only if nothing has been sent yet."""
        with cancel_on_disconnect(self._job, receive):
            if self._adapter.request.stream:
                await self._stream(send)
            else:
                completion = await self._generation
                body = await _format(self._adapter.response_body, completion)
                response = json_response(body)
                await response(scope, receive, send)
        try:
            log_entry(scope).record_reply(self._generation.result())
        except RequestError as error:  # It has ended a stream that had begun.
            log_entry(scope).record_error(error)

    async def _stream(self, send: Send) -> None:
        """Sends server-sent events. They begin once the request is accepted, so that a refusal gets its own status."""
        accepted_or_ended: list[asyncio.Future[Any]] = [self._job.accepted, self._generation]
        await asyncio.wait(accepted_or_ended, return_when=asyncio.FIRST_COMPLETED)
        if not self._job.accepted.done():
            await self._generation  # This raises the refusal, unless the client left while its prompt was prepared.
            return

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS.raw})
        await _send_events(send, self._adapter.start_events(prompt_tokens=self._job.accepted.result()))
        await self._stream_deltas(send)
        try:
            await _send_events(send, self._adapter.end_events(self._generation.result()), is_last=True)
        except RequestError as error:
            await _send_events(send, [self._adapter.error_event(error)], is_last=True)

    async def _stream_deltas(self, send: Send) -> None:
        """Sends deltas as they come, and keep-alive events between them, until the generation has ended."""
        loop = asyncio.get_running_loop()
        keep_alive_at_s = loop.time() + _KEEP_ALIVE_S
        while self._unsent or not self._generation.done():
            self._wake_up.clear()
            if not self._unsent:
                timer = loop.call_at(keep_alive_at_s, self._wake_up.set)
                await self._wake_up.wait()
                timer.cancel()
            deltas = Delta.joined_by_choice(self._unsent)
            self._unsent = []
            self._adapter.refresh_usage(self._job.usage_so_far)
            events = [event for delta in deltas for event in await _format(self._delta_events, delta)]
            if not events and loop.time() >= keep_alive_at_s:
                events = [self._adapter.keep_alive_event()]
            if events:
                await _send_events(send, events)
                keep_alive_at_s = loop.time() + _KEEP_ALIVE_S

    def _delta_events(self, delta: Delta) -> list[bytes]:
        return list(self._adapter.delta_events(delta))

    def _queue_delta(self, delta: Delta) -> None:
        """Queues a delta for a streamed reply. Any other reply is made from the completion, and needs no deltas."""
        if self._adapter.request.stream:
            self._unsent.append(delta)
            self._wake_up.set()


async def _format(formatter: Callable[[Output], Formatted], output: Output) -> Formatted:
    """Formats an answer or a piece of one. A prompt's logprobs can take a second, so a thread does those."""
    if output.echo and output.echo.logprobs:
        return await asyncio.to_thread(formatter, output)
    return formatter(output)


async def _send_events(send: Send, events: Iterable[bytes], is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": b"".join(events), "more_body": not is_last})
