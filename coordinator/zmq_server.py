"""The ZeroMQ front end (docs/protocol.md)."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from rapidmoe.coordinator.connections import Connections
from rapidmoe.coordinator.job import Job, Origin, host_of
from rapidmoe.coordinator.service import Service
from rapidmoe.coordinator.zmtp import Message, Peer
from rapidmoe.protocols import codec
from rapidmoe.protocols.api import Cancel, Delta, Error, Generate, Reply, Request, Score, Status, Tokenize
from rapidmoe.protocols.errors import RequestError

_HANDSHAKE_TIMEOUT_S = 10
_SLOW_READER_BYTES = 1 << 16  # With more than this unread, a stream's deltas are held back and merged.
_STALLED_READER_BYTES = 32 << 20  # With more than this unread, the client's requests wait to be read.
_FLUSH_POLL_S = 0.02


class ZmqServer:
    def __init__(self, service: Service, connections: Connections, listener_fd: int) -> None:
        self._service = service
        self._connections = connections
        self._listener = socket.socket(fileno=listener_fd)
        self._clients: set[_Client] = set()

    @property
    def busy(self) -> bool:
        return any(client.busy for client in self._clients)

    async def run(self) -> None:
        await self._connections.accept(
            self._listener, lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._serve)
        )

    async def close(self, grace_s: float) -> None:
        """Give the last replies time to leave."""
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                while self.busy:
                    await asyncio.sleep(_FLUSH_POLL_S)
        for client in self._clients:
            client.disconnect()
        while self._clients:
            await asyncio.sleep(_FLUSH_POLL_S)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = _Client(self._service, Peer(reader, writer, self._connections), writer)
        self._clients.add(client)
        try:
            await client.serve()
        finally:
            self._clients.remove(client)


class _Client:
    """One connection and its open requests."""

    def __init__(self, service: Service, peer: Peer, writer: asyncio.StreamWriter) -> None:
        self._service = service
        self._writer = writer
        self._peer = peer
        self._origin = Origin(host_of(writer.get_extra_info("peername")))
        self._jobs: dict[str, Job] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._large_reply = asyncio.Lock()

    @property
    def busy(self) -> bool:
        return bool(self._jobs) or self._unread_bytes > 0

    @property
    def _unread_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    async def serve(self) -> None:
        """Returns once the connection is closed and its requests, which are then cancelled, have ended."""
        try:
            with suppress(OSError, EOFError, BufferError):
                await asyncio.wait_for(self._peer.shake_hands(), _HANDSHAKE_TIMEOUT_S)
                while True:
                    if message := await self._peer.receive():
                        self._accept(message)
                    if self._unread_bytes > _STALLED_READER_BYTES:
                        await self._writer.drain()
                    await asyncio.sleep(0)  # a flood must not starve the steps
        finally:
            self.disconnect()
            for job in self._jobs.values():
                job.cancel()
        await asyncio.gather(*self._tasks)

    def disconnect(self) -> None:
        self._writer.transport.abort()

    def _accept(self, message: Message) -> None:
        request_id = None
        try:
            if message.frames != 1:
                raise RequestError(
                    "bad_request", f"a message must be one frame, not {message.frames}; use a DEALER socket"
                )
            fields = codec.unpack_request(message.last_frame)
            request_id = codec.readable_id(fields)
            envelope = codec.read_envelope(fields)
            self._service.check_key([(envelope.key or "").encode()], "`key`")
            self._begin(envelope.id, codec.read_request(fields))
        except RequestError as error:
            if request_id in self._jobs:  # under that id, this would pass for the open request's end
                self._send(None, Error(error.code, f"{error}; the request {request_id!r} is still open"))
            else:
                self._send(request_id, Error(error.code, error.message))

    def _begin(self, request_id: str, request: Request) -> None:
        job = self._jobs.get(request_id)
        if isinstance(request, Cancel):
            if job:  # else it has just ended, and has had its one last reply
                job.cancel()
        elif job:
            raise RequestError("bad_request", "the id is in use")
        elif isinstance(request, Status):
            self._send(request_id, self._service.status())
        else:
            job = Job(client=self, origin=self._origin, room_for_reply=self._room_for_reply)
            self._jobs[request_id] = job
            task = asyncio.create_task(self._answer(request_id, request, job))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, request_id: str, request: Generate | Score, job: Job) -> None:
        unsent: list[Delta] = []

        def flush() -> None:
            if unsent:
                self._send(request_id, Delta.joined(unsent))
                unsent.clear()

        def emit(delta: Delta) -> None:
            if isinstance(request, Generate) and request.stream:
                unsent.append(delta)
                if self._unread_bytes <= _SLOW_READER_BYTES:
                    flush()

        reply: Reply
        try:
            if isinstance(request, Tokenize):
                reply = await self._service.tokenize(request, job)
            elif isinstance(request, Generate):
                reply = await self._service.generate(request, job, emit)
            else:
                reply = await self._service.score(request, job)
        except RequestError as error:
            reply = Error(error.code, error.message)
        del self._jobs[request_id]
        flush()
        self._send(request_id, reply)

    @asynccontextmanager
    async def _room_for_reply(self) -> AsyncIterator[None]:
        """Lets one large reply be computed at a time, once the client has read those before it."""
        async with self._large_reply:
            with suppress(OSError):  # If the client has left, the request is about to be cancelled.
                await self._writer.drain()
            yield

    def _send(self, request_id: str | None, reply: Reply) -> None:
        self._peer.send(codec.pack_reply(request_id, reply))
