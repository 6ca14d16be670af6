"""Carries steps to the GPU workers, and their results back.

Each worker has a Unix socket, on which a message follows its length, as in `multiprocessing.connection`. ZeroMQ would
wake a thread of its own at each end, twice for every token.
"""

import asyncio
import socket
import struct
from collections.abc import Callable, Sequence
from functools import partial

import msgspec

from rapidmoe.protocols.steps import Step, StepResult

_LENGTH = struct.Struct("!i")


class StepChannel:
    """Holds the coordinator's end of every GPU worker's socket."""

    def __init__(self, fds: Sequence[int]) -> None:
        self._fds = fds
        self._transports: list[asyncio.Transport] = []
        self._messages = asyncio.Queue[bytearray]()
        self._decoder = msgspec.msgpack.Decoder(StepResult)

    async def open(self) -> None:
        new_reader = partial(_MessageReader, self._messages.put_nowait)
        for fd in self._fds:
            transport, _ = await asyncio.get_running_loop().create_unix_connection(
                new_reader, sock=socket.socket(fileno=fd)
            )
            self._transports.append(transport)

    def send(self, step: Step) -> None:
        """Sends a step to every worker, and never blocks."""
        message = msgspec.msgpack.encode(step)
        for transport in self._transports:
            transport.write(_LENGTH.pack(len(message)) + message)

    async def receive(self) -> StepResult:
        """Waits for the next result from any worker."""
        return self._decoder.decode(await self._messages.get())


class _MessageReader(asyncio.Protocol):
    """Cuts what one socket brings into messages."""

    def __init__(self, deliver: Callable[[bytearray], None]) -> None:
        self._deliver = deliver
        self._unread = bytearray()

    def data_received(self, data: bytes) -> None:
        self._unread += data
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                return
            self._deliver(self._unread[_LENGTH.size : end])
            del self._unread[:end]
