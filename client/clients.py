"""The blocking client and the asyncio one. Their keyword arguments are the wire's fields (docs/protocol.md)."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import zmq

from rapidmoe.client.connection import Connection, Done
from rapidmoe.protocols.api import Completion, Delta, Scores, ServerStatus, Tokens

_TICK_S = 0.1  # how often a wait looks at the connection's deadline


class _StreamBase:
    def __init__(self, connection: Connection, options: dict[str, Any]) -> None:
        self.completion: Completion | None = None  # set once the deltas have ended
        self._connection = connection
        self._id = connection.open("generate", options | {"stream": True})

    def cancel(self) -> None:
        """Stop generating. The deltas already on their way still come, then a completion marked `cancelled`."""
        self._connection.cancel(self._id)


class Client:
    """For one thread. It connects on demand, and again after a server's restart."""

    def __init__(
        self, endpoint: str | None = None, *, api_key: str | None = None, connect_timeout_s: float = 3
    ) -> None:
        self._connection = Connection(endpoint, api_key, connect_timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def generate(self, **options: Any) -> Completion:
        return self._call("generate", options, Completion)

    def stream(self, **options: Any) -> "Stream":
        return Stream(self._connection, options)

    def tokenize(self, **options: Any) -> list[int]:
        return self._call("tokenize", options, Tokens).tokens

    def score(self, tokens: Sequence[int], **options: Any) -> Scores:
        return self._call("score", {"tokens": list(map(int, tokens)), **options}, Scores)

    def status(self) -> ServerStatus:
        return self._call("status", {}, ServerStatus)

    def _call(self, op: str, fields: dict[str, Any], done: type[Done]) -> Done:
        request_id = self._connection.open(op, fields)
        try:
            while isinstance(reply := _wait(self._connection, request_id, done), Delta):
                pass
            return reply
        finally:
            self._connection.abandon(request_id)


class Stream(_StreamBase):
    """Iterate for the deltas. Leaving the loop early cancels the request."""

    def __iter__(self) -> Iterator[Delta]:
        try:
            while isinstance(reply := _wait(self._connection, self._id, Completion), Delta):
                yield reply
            self.completion = reply
        finally:
            self._connection.abandon(self._id)


def _wait(connection: Connection, request_id: str, done: type[Done]) -> Delta | Done:
    while (reply := connection.take(request_id, done)) is None:
        zmq.select(list(connection.sockets), [], [], _TICK_S)
        connection.pump()
    return reply


class AsyncClient:
    """For one event loop, and any number of requests at once."""

    def __init__(
        self, endpoint: str | None = None, *, api_key: str | None = None, connect_timeout_s: float = 3
    ) -> None:
        self._waiter = _Waiter(Connection(endpoint, api_key, connect_timeout_s))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._waiter.close()

    async def generate(self, **options: Any) -> Completion:
        return await self._call("generate", options, Completion)

    def stream(self, **options: Any) -> "AsyncStream":
        return AsyncStream(self._waiter, options)

    async def tokenize(self, **options: Any) -> list[int]:
        return (await self._call("tokenize", options, Tokens)).tokens

    async def score(self, tokens: Sequence[int], **options: Any) -> Scores:
        return await self._call("score", {"tokens": list(map(int, tokens)), **options}, Scores)

    async def status(self) -> ServerStatus:
        return await self._call("status", {}, ServerStatus)

    async def _call(self, op: str, fields: dict[str, Any], done: type[Done]) -> Done:
        request_id = self._waiter.connection.open(op, fields)
        try:
            while isinstance(reply := await self._waiter.wait(request_id, done), Delta):
                pass
            return reply
        finally:
            self._waiter.connection.abandon(request_id)


class AsyncStream(_StreamBase):
    """As `Stream`, with `async for`."""

    def __init__(self, waiter: "_Waiter", options: dict[str, Any]) -> None:
        super().__init__(waiter.connection, options)
        self._waiter = waiter

    async def __aiter__(self) -> AsyncIterator[Delta]:
        try:
            while isinstance(reply := await self._waiter.wait(self._id, Completion), Delta):
                yield reply
            self.completion = reply
        finally:
            self._connection.abandon(self._id)


class _Waiter:
    """Wakes every waiting task when a socket stirs; each then looks in its own inbox."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._stirred = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def wait(self, request_id: str, done: type[Done]) -> Delta | Done:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            for socket in self.connection.sockets:
                self._loop.add_reader(socket.fileno(), self._pump)
        while (reply := self.connection.take(request_id, done)) is None:
            self._stirred.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._stirred.wait()
                    continue
            self._pump()
        return reply

    def close(self) -> None:
        if self._loop:
            for socket in self.connection.sockets:
                self._loop.remove_reader(socket.fileno())
            self._loop = None
        self.connection.close()
        self._stirred.set()

    def _pump(self) -> None:
        self.connection.pump()
        self._stirred.set()
