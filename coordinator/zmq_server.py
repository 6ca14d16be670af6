"""The ZeroMQ front end (docs/protocol.md)."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from rapidmoe.coordinator.engine import Job
from rapidmoe.coordinator.service import Service
from rapidmoe.protocols import codec
from rapidmoe.protocols.api import (
    HEARTBEAT_MS,
    MAX_FRAME_BYTES,
    Cancel,
    Delta,
    Error,
    Generate,
    Reply,
    Request,
    Score,
    Status,
    Tokenize,
)
from rapidmoe.protocols.errors import RequestError

_RETRY_S = 0.02
_MAX_BACKLOG = 100_000
_LINGER_MS = 500
# ZeroMQ stops reading, heartbeats included, for a client whose own queue is full. Give it long to catch up.
_HEARTBEAT_TIMEOUT_MS = 600_000


@dataclass
class _Backlog:
    """What one client has not been able to take yet."""

    replies: list[tuple[str | None, Reply]] = field(default_factory=list)

    def add(self, request_id: str | None, reply: Reply) -> None:
        """A delta joins its request's last one, so a stream takes one place however long the client stalls."""
        if isinstance(reply, Delta):
            for place in reversed(range(len(self.replies))):
                other_id, other = self.replies[place]
                if other_id == request_id:
                    if isinstance(other, Delta):
                        self.replies[place] = request_id, Delta.joined([other, reply])
                        return
                    break
        self.replies.append((request_id, reply))


class ZmqServer:
    def __init__(self, service: Service, endpoint: str, listener_fd: int) -> None:
        self._service = service
        self._context = zmq.asyncio.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True  # or a reply to a slow client is dropped in silence
        self._socket.maxmsgsize = MAX_FRAME_BYTES
        self._socket.heartbeat_ivl = HEARTBEAT_MS
        self._socket.heartbeat_timeout = _HEARTBEAT_TIMEOUT_MS
        self._socket.ipv6 = "[" in endpoint
        self._socket.use_fd = listener_fd
        self._departures = self._socket.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._gone: set[int] = set()  # descriptors that were closed, and whose messages may still be queued
        self._socket.bind(endpoint)
        self._jobs: dict[tuple[bytes, str], Job] = {}
        self._connections: dict[Job, int] = {}  # the descriptor that each came from
        self._tasks: set[asyncio.Task[None]] = set()
        self._backlogs: defaultdict[bytes, _Backlog] = defaultdict(_Backlog)

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    async def run(self) -> None:
        poller = zmq.asyncio.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._departures, zmq.POLLIN)
        while True:
            await poller.poll()
            message = await self._socket.recv_multipart(copy=False) if await self._socket.poll(0) else None
            await self._cancel_departed()  # first, because this message's client may have reused a descriptor
            if message and (connection := int(message[-1].get(zmq.SRCFD))) not in self._gone:
                client, *frames = (frame.bytes for frame in message)
                self._accept(client, connection, frames)
            await asyncio.sleep(0)  # a flood must not starve the steps

    async def close(self, grace_s: float) -> None:
        """Give the last replies time to leave."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=grace_s)
        self._socket.disable_monitor()
        self._context.destroy(linger=_LINGER_MS)

    async def _cancel_departed(self) -> None:
        while await self._departures.poll(0):
            event = parse_monitor_message(await self._departures.recv_multipart())
            if event["event"] == zmq.EVENT_ACCEPTED:
                self._gone.discard(event["value"])
                continue
            self._gone.add(event["value"])
            for job, connection in self._connections.items():
                if connection == event["value"]:
                    job.cancel()

    def _accept(self, client: bytes, connection: int, frames: list[bytes]) -> None:
        if client in self._backlogs and len(self._backlogs[client].replies) >= _MAX_BACKLOG:
            self._cancel_all(client)  # it goes on asking and never reads, so not even a refusal would reach it
            return
        request_id = None
        try:
            if len(frames) != 1:
                raise RequestError(
                    "bad_request", f"a message must be one frame, not {len(frames)}; use a DEALER socket"
                )
            fields = codec.unpack(frames[0])
            request_id = codec.readable_id(fields)
            envelope = codec.read_envelope(fields)
            self._service.check_key([(envelope.key or "").encode()], "`key`")
            self._begin(client, connection, envelope.id, codec.read_request(fields))
        except RequestError as error:
            if (client, request_id) in self._jobs:  # under that id, this would pass for the open request's end
                self._send(client, None, Error(error.code, f"{error}; the request {request_id!r} is still open"))
            else:
                self._send(client, request_id, Error(error.code, error.message))

    def _begin(self, client: bytes, connection: int, request_id: str, request: Request) -> None:
        job = self._jobs.get((client, request_id))
        if isinstance(request, Cancel):
            if job:  # else it has just ended, and has had its one last reply
                job.cancel()
        elif job:
            raise RequestError("bad_request", "the id is in use")
        elif isinstance(request, Status):
            self._send(client, request_id, self._service.status())
        else:
            job = self._jobs[client, request_id] = Job(client)
            self._connections[job] = connection
            self._keep(asyncio.create_task(self._answer(client, request_id, request, job)))

    async def _answer(self, client: bytes, request_id: str, request: Generate | Score, job: Job) -> None:
        def emit(delta: Delta) -> None:
            if isinstance(request, Generate) and request.stream:
                self._send(client, request_id, delta)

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
        del self._jobs[client, request_id], self._connections[job]
        self._send(client, request_id, reply)

    def _send(self, client: bytes, request_id: str | None, reply: Reply) -> None:
        if client not in self._backlogs:
            if self._try_send(client, request_id, reply):
                return
            self._keep(asyncio.create_task(self._drain(client)))
        self._backlogs[client].add(request_id, reply)

    async def _drain(self, client: bytes) -> None:
        replies = self._backlogs[client].replies
        while replies:
            if self._try_send(client, *replies[0]):
                del replies[0]
            else:
                await asyncio.sleep(_RETRY_S)
        del self._backlogs[client]

    def _try_send(self, client: bytes, request_id: str | None, reply: Reply) -> bool:
        """False if the client's queue is full. If it has left and another has its descriptor, only this shows it."""
        try:
            sent = self._socket.send_multipart([client, codec.pack_reply(request_id, reply)], zmq.DONTWAIT)
            asyncio.ensure_future(sent).result()  # without waiting, it is already done
        except zmq.Again:
            return False
        except zmq.ZMQError:
            self._cancel_all(client)
        return True

    def _cancel_all(self, client: bytes) -> None:
        for (owner, _), job in self._jobs.items():
            if owner == client:
                job.cancel()

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
