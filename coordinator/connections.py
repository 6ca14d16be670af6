"""Accepts the connections of both transports, and keeps them from using up the server's descriptors or memory."""

import asyncio
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

MAX_UNREAD_BYTES = 384 << 20
RECEIVE_TIMEOUT_S = 60

_MAX_RECEIVING_BYTES = 128 << 20
_SMALL_MESSAGE_BYTES = 1 << 16
_MAX_RESERVED_DESCRIPTORS = 512
_ACCEPT_RETRY_S = 0.1
_POLL_S = 1.0
_MAX_STALL_S = 600.0


@dataclass
class _Backlog:
    """What one client has not read yet."""

    unread_bytes: int = 0
    stalled_s: float = 0

    def update(self, unread_bytes: int) -> None:
        self.stalled_s = self.stalled_s + _POLL_S if 0 < self.unread_bytes <= unread_bytes else 0
        self.unread_bytes = unread_bytes


@dataclass
class _Budget:
    used_bytes: int = 0


class Incoming:
    """A message that is still arriving."""

    def __init__(self, budget: _Budget) -> None:
        self.data = bytearray()
        self._budget = budget

    def append(self, piece: bytes) -> None:
        """Raises BufferError if this message is not small, and all that are arriving take too much memory."""
        self.data += piece
        self._budget.used_bytes += len(piece)
        if len(self.data) > _SMALL_MESSAGE_BYTES and self._budget.used_bytes > _MAX_RECEIVING_BYTES:
            raise BufferError("too many large requests are arriving at once")


class Connections:
    def __init__(self, max_unread_bytes: int = MAX_UNREAD_BYTES) -> None:
        self._max_unread_bytes = max_unread_bytes
        self._backlogs = WeakKeyDictionary[asyncio.WriteTransport, _Backlog]()
        self._receiving = _Budget()

    @contextmanager
    def receiving(self) -> Iterator[Incoming]:
        incoming = Incoming(self._receiving)
        try:
            yield incoming
        finally:
            self._receiving.used_bytes -= len(incoming.data)

    async def accept(self, listener: socket.socket, new_protocol: Callable[[], asyncio.BaseProtocol]) -> None:
        """Serves a listening socket until it is cancelled."""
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
            with suppress(OSError):  # Its client may have left already.
                transport, _ = await loop.connect_accepted_socket(new_protocol, accepted)
                self._backlogs[transport] = _Backlog()

    async def drop_stalled(self) -> None:
        """Drops clients that have long read nothing, and at once while too many bytes wait for all of them together."""
        while True:
            await asyncio.sleep(_POLL_S)
            for transport, backlog in self._backlogs.items():
                backlog.update(transport.get_write_buffer_size())
            largest_first = sorted(self._backlogs.items(), key=lambda item: -item[1].unread_bytes)
            excess_bytes = sum(backlog.unread_bytes for _, backlog in largest_first) - self._max_unread_bytes
            for transport, backlog in largest_first:
                patience_s = _POLL_S if excess_bytes > 0 else _MAX_STALL_S
                if backlog.stalled_s >= patience_s or excess_bytes > self._max_unread_bytes:
                    transport.abort()
                    excess_bytes -= backlog.unread_bytes


def _is_reserved(descriptor: int) -> bool:
    """The kernel gives out the lowest free number, so the highest ones are kept for sandboxes and files."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return descriptor >= limit - min(limit // 4, _MAX_RESERVED_DESCRIPTORS)
