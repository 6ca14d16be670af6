"""Connects an open request's transport, which may end it, with the engine, which reports its progress."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple, Self, TypeVar

from rapidmoe.coordinator.timeline import Timeline
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.replies import Usage
from rapidmoe.protocols.steps import Outcome, Segment

Result = TypeVar("Result")

_GRACE_S = 0.05  # Cancelled work gets this long to finish, because stopping it kills its sandbox.
_LOOPBACK_ADDRESSES = ("127.0.0.1", "::1")


class Progress(NamedTuple):
    """Pairs a finished segment with its result."""

    segment: Segment
    outcome: Outcome


class Origin(NamedTuple):
    """Says where a request came from."""

    host: str = "localhost"
    user: str | None = None  # This is the end user, if the client names one.
    key_digest: str | None = None  # This stands for the API key that the request carried, if the server has keys.


def host_of(peer: object) -> str:
    """Returns the host in a socket's peer address. It is "localhost" for 127.0.0.1, ::1 and Unix sockets alike."""
    if isinstance(peer, tuple) and peer[0] not in _LOOPBACK_ADDRESSES:
        return str(peer[0])
    return "localhost"


class Abandoned(Exception):
    """Marks a cancellation. It is raised only if the request has not reached the engine."""


class Job:
    """Represents an open request. Iterating over it gives the results of its segments as they come.

    A cancellation ends the iteration and a failure raises its error, in both cases after the results that came before.

    Attributes:
        client: The request counts against this client's quotas.
        origin: It decides whom the request shares prefixes with.
        room_for_reply: This context is entered before a large reply is computed. It lets the transport wait until the
            client has read its earlier replies.
        timeline: The engine records the request's steps in it.
        accepted: This future gets the length of the prompt, once the request has passed every check.
        usage_so_far: It returns what the request has used until now, or None before its generation has begun.
    """

    def __init__(
        self,
        client: Hashable = None,
        origin: Origin = Origin(),  # noqa: B008
        room_for_reply: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
        timeline: Timeline | None = None,
    ) -> None:
        self.client = client
        self.origin = origin
        self.room_for_reply = room_for_reply
        self.timeline = timeline or Timeline()
        self.accepted = asyncio.Future[int]()
        self.usage_so_far: Callable[[], Usage | None] = lambda: None
        self._events: asyncio.Queue[Progress | RequestError | Abandoned] = asyncio.Queue()
        self._ended = asyncio.Future[RequestError | Abandoned]()
        self._branches: list[Job] = []

    def accept(self, *, prompt_tokens: int) -> None:
        """Announces that the request has passed every check, so that a streamed reply can begin."""
        if not self.accepted.done():
            self.accepted.set_result(prompt_tokens)

    def measure_with(self, read_usage: Callable[[], Usage]) -> None:
        """Makes `usage_so_far` call this function."""
        self.usage_so_far = read_usage

    def branch(self) -> "Job":
        """Returns a job for the results of one of this request's sequences. It ends when this one does."""
        branch = Job(self.client, self.origin, timeline=self.timeline)
        self._branches.append(branch)
        if self._ended.done():
            branch._end(self._ended.result())
        return branch

    def report(self, progress: Progress) -> None:
        self._events.put_nowait(progress)

    def cancel(self) -> None:
        self._end(Abandoned())

    def fail(self, error: RequestError) -> None:
        self._end(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Progress:
        event = await self._events.get()
        if isinstance(event, Abandoned):
            raise StopAsyncIteration
        if isinstance(event, RequestError):
            raise event
        if not event.outcome.finite:
            raise RequestError("internal", "the model's output for this request was NaN or infinite")
        return event

    async def unless_ended(self, work: Awaitable[Result]) -> Result:
        """Awaits some work. If the request ends first, stops the work and raises `Abandoned` or the request's error."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._ended]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                await asyncio.wait([task], timeout=_GRACE_S)
        finally:
            if not task.done():
                task.cancel()
                await asyncio.wait([task])
        if task.cancelled():
            raise self._ended.result()
        return task.result()

    def _end(self, cause: RequestError | Abandoned) -> None:
        """Ends the request, after the results that are already queued. Only the first cause counts."""
        if not self._ended.done():
            self._ended.set_result(cause)
            self._events.put_nowait(cause)
            for branch in self._branches:
                branch._end(cause)
