"""Accepts the connections of both transports, and keeps them from using up the server's descriptors or memory."""

import asyncio
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

# This limits the replies that all clients together have not read.
MAX_UNREAD_BYTES = 384 << 20
# A frame or a body must arrive within this time.
RECEIVE_TIMEOUT_S = 60

# This limits all messages that are still arriving. A small message is accepted even beyond it.
_MAX_RECEIVING_BYTES = 128 << 20
_SMALL_MESSAGE_BYTES = 1 << 16
_MAX_RESERVED_DESCRIPTORS = 512
_ACCEPT_RETRY_S = 0.1
_BACKLOG_POLL_S = 1.0
_MAX_STALL_S = 600.0


@dataclass
class _Backlog:
    """Tracks the replies that one client has not read, and for how long they have not shrunk."""

    unread_bytes: int = 0
    stalled_s: float = 0

    def update(self, unread_bytes: int) -> None:
        """Records the backlog's size. It must be called every `_BACKLOG_POLL_S` seconds."""
        if 0 < self.unread_bytes <= unread_bytes:
            self.stalled_s += _BACKLOG_POLL_S
        else:
            self.stalled_s = 0
        self.unread_bytes = unread_bytes


class _ReceiveBudget:
    """Counts the bytes of all messages that are still arriving."""

    def __init__(self) -> None:
        self._used_bytes = 0

    @property
    def exceeded(self) -> bool:
        return self._used_bytes > _MAX_RECEIVING_BYTES

    def charge(self, size_bytes: int) -> None:
        self._used_bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        self._used_bytes -= size_bytes


class IncomingMessage:
    """Collects a ZeroMQ frame or an HTTP body that is still arriving."""

    def __init__(self, budget: _ReceiveBudget) -> None:
        self.data = bytearray()
        self._budget = budget

    def append(self, piece: bytes) -> None:
        """Adds a piece. Raises BufferError if this message is large while all arriving ones are over their limit."""
        self.data += piece
        self._budget.charge(len(piece))
        if len(self.data) > _SMALL_MESSAGE_BYTES and self._budget.exceeded:
            raise BufferError("too many large requests are arriving at once")


class Connections:
    """Enforces the limits that all connections share: on descriptors, on arriving requests and on unread replies."""

    def __init__(self, max_unread_bytes: int = MAX_UNREAD_BYTES) -> None:
        self._max_unread_bytes = max_unread_bytes
        self._backlogs = WeakKeyDictionary[asyncio.WriteTransport, _Backlog]()
        self._receive_budget = _ReceiveBudget()

    @contextmanager
    def receiving(self) -> Iterator[IncomingMessage]:
        """Yields an empty message, whose bytes count against the shared limit until the block ends."""
        message = IncomingMessage(self._receive_budget)
        try:
            yield message
        finally:
            self._receive_budget.release(len(message.data))

    async def accept(self, listener: socket.socket, new_protocol: Callable[[], asyncio.BaseProtocol]) -> None:
        """Accepts connections on a listening socket, and gives each a new protocol, until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError:  # The whole system may be out of descriptors or memory.
                await asyncio.sleep(_ACCEPT_RETRY_S)
                continue
            if _is_reserved(accepted.fileno()):
                accepted.close()
                continue
            with suppress(OSError):  # The client may have left already.
                transport, _ = await loop.connect_accepted_socket(new_protocol, accepted)
                self._backlogs[transport] = _Backlog()

    async def drop_stalled(self) -> None:
        """Keeps disconnecting clients that do not read their replies, until it is cancelled."""
        while True:
            await asyncio.sleep(_BACKLOG_POLL_S)
            self._check_backlogs()

    def _check_backlogs(self) -> None:
        """Disconnects the clients that have read nothing for a long time.

        While all backlogs together are over the limit, it also disconnects clients that have read nothing since the
        last check, the largest backlog first. Over twice the limit, it disconnects slow readers as well.
        """
        for transport, backlog in self._backlogs.items():
            backlog.update(transport.get_write_buffer_size())
        largest_first = sorted(self._backlogs, key=lambda transport: -self._backlogs[transport].unread_bytes)
        total_bytes = sum(backlog.unread_bytes for backlog in self._backlogs.values())
        for transport in largest_first:
            backlog = self._backlogs[transport]
            allowed_stall_s = _BACKLOG_POLL_S if total_bytes > self._max_unread_bytes else _MAX_STALL_S
            if backlog.stalled_s >= allowed_stall_s or total_bytes > 2 * self._max_unread_bytes:
                transport.abort()
                total_bytes -= backlog.unread_bytes


def raise_descriptor_limit() -> None:
    """Raises the soft limit on file descriptors to the hard one, since each connection takes a descriptor."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _is_reserved(descriptor: int) -> bool:
    """Tells whether a descriptor is one of the highest, which are kept for sandboxes and files.

    The kernel gives out the lowest free number, so a high one means that all below it are in use.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserved = min(limit // 4, _MAX_RESERVED_DESCRIPTORS)
    return descriptor >= limit - reserved
