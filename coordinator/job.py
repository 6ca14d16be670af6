"""An open request, as the transports, the service and the engine all see it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.steps import Outcome, Segment

Result = TypeVar("Result")

_GRACE_S = 0.05  # Cancelled work gets this long to finish, because stopping it kills its sandbox.


class Progress(NamedTuple):
    segment: Segment
    outcome: Outcome


class Origin(NamedTuple):
    """Where a request came from."""

    host: str = "localhost"
    user: str | None = None  # It is the end user, if the client names one.


def host_of(peer: object) -> str:
    """Returns the host of a socket's peer. The usual ways to connect from this machine all have one name."""
    return peer[0] if isinstance(peer, tuple) and peer[0] not in ("127.0.0.1", "::1") else "localhost"


class Abandoned(Exception):
    """The request was cancelled before it reached the engine."""


class Job:
    """One open request's inbox. Whatever ends it early arrives in turn, after the progress already made."""

    def __init__(
        self,
        client: Hashable = None,
        origin: Origin = Origin(),  # noqa: B008
        room_for_reply: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> None:
        self.client = client  # whose share of the server it counts against
        self.origin = origin
        self.room_for_reply = room_for_reply  # It is entered before a large reply is computed.
        self.accepted = asyncio.Future[int]()  # the length of its prompt, once it has passed every check
        self._inbox: asyncio.Queue[Progress | RequestError | None] = asyncio.Queue()
        self._ended = asyncio.Future[RequestError | Abandoned]()

    def cancel(self) -> None:
        self._end(None)

    def fail(self, error: RequestError) -> None:
        self._end(error)

    def report(self, progress: Progress) -> None:
        self._inbox.put_nowait(progress)

    def __aiter__(self) -> "Job":
        """Iterates over the results of its segments. That ends if it is cancelled, and raises if it fails."""
        return self

    async def __anext__(self) -> Progress:
        event = await self._inbox.get()
        if event is None:
            raise StopAsyncIteration
        if isinstance(event, RequestError):
            raise event
        if not event.outcome.finite:
            raise RequestError("internal", "the model's output for this request was NaN or infinite")
        return event

    async def unless_ended(self, work: Awaitable[Result]) -> Result:
        """Awaits some work. If the request ends first, stops the work and raises Abandoned or the request's error."""
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._ended]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                await asyncio.wait([task], timeout=_GRACE_S)
        finally:
            if task.cancel():
                await asyncio.wait([task])
        if task.cancelled():
            raise self._ended.result()
        return task.result()

    def _end(self, error: RequestError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error or Abandoned())
            self._inbox.put_nowait(error)
