"""The server's end of one ZeroMQ connection: ZMTP 3.1 with the NULL mechanism (https://rfc.zeromq.org/spec/37/).

libzmq cannot face clients on a server's behalf. It aborts the process when it runs out of descriptors, it limits
queues by messages and not by bytes, it buffers a message of any number of frames, and it takes a web page's POST
for ZMTP 1.0. What a ROUTER owes one peer is little, so it is written out here.
"""

import asyncio
from enum import IntFlag
from typing import NamedTuple

from rapidmoe.coordinator.connections import RECEIVE_TIMEOUT_S, Connections
from rapidmoe.protocols.api import MAX_FRAME_BYTES

_SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
_VERSION = bytes([3, 1])
_MECHANISM = b"NULL".ljust(20, b"\0")
_GREETING_BYTES = 64
_READ_BYTES = 1 << 16
_READY = b"\x05READY"
_PING = b"\x04PING"
_PONG = b"\x04PONG"
_PING_TTL_BYTES = 2
_MAX_PING_CONTEXT_BYTES = 16
_ROUTER = b"\x0bSocket-Type\0\0\0\x06ROUTER"


class _Flags(IntFlag):
    NONE = 0
    MORE = 1
    LONG = 2
    COMMAND = 4


class Message(NamedTuple):
    last_frame: bytes
    frames: int


class Peer:
    """Its methods raise OSError, EOFError or BufferError once the client has left or has to be disconnected."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, connections: Connections) -> None:
        self._connections = connections
        self._reader = reader
        self._writer = writer

    async def shake_hands(self) -> None:
        self._writer.write((_SIGNATURE + _VERSION + _MECHANISM).ljust(_GREETING_BYTES, b"\0"))
        signature = await self._reader.readexactly(len(_SIGNATURE))
        if signature[0] != _SIGNATURE[0] or not signature[-1] & 1:
            raise ConnectionError("the client does not speak ZMTP")
        rest = await self._reader.readexactly(_GREETING_BYTES - len(_SIGNATURE))
        if rest[0] < _VERSION[0] or not rest[len(_VERSION) :].startswith(_MECHANISM):
            raise ConnectionError("the client's version or security mechanism is not supported")
        self._write(_Flags.COMMAND, _READY + _ROUTER)
        flags, command = await self._read()
        if _Flags.COMMAND not in flags or not command.startswith(_READY):
            raise ConnectionError("the client is not ready")

    async def receive(self) -> Message | None:
        """Returns the next message, or None after a command, such as a heartbeat, that it has dealt with."""
        frames = 0
        while True:
            flags, body = await self._read()
            if _Flags.COMMAND in flags:
                if body.startswith(_PING):
                    context = body[len(_PING) + _PING_TTL_BYTES :][:_MAX_PING_CONTEXT_BYTES]
                    self._write(_Flags.COMMAND, _PONG + context)
                if not frames:
                    return None
            else:
                frames += 1
                if _Flags.MORE not in flags:
                    return Message(body, frames)
            await asyncio.sleep(0)  # A message of endless frames must not starve the steps.

    def send(self, frame: bytes) -> None:
        self._write(_Flags.NONE, frame)

    async def _read(self) -> tuple[_Flags, bytes]:
        flags = _Flags((await self._reader.readexactly(1))[0])
        size = int.from_bytes(await self._reader.readexactly(8 if _Flags.LONG in flags else 1))
        if size > MAX_FRAME_BYTES:
            raise ConnectionError("the frame is too large")
        with self._connections.receiving() as frame:
            async with asyncio.timeout(RECEIVE_TIMEOUT_S):
                while missing := size - len(frame.data):
                    frame.append(await self._reader.readexactly(min(missing, _READ_BYTES)))
            return flags, bytes(frame.data)

    def _write(self, flags: _Flags, body: bytes) -> None:
        if not self._writer.is_closing():
            is_long = len(body) > 255
            header = bytes([flags | _Flags.LONG]) + len(body).to_bytes(8) if is_long else bytes([flags, len(body)])
            self._writer.writelines([header, body])
