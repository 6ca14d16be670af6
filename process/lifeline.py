"""The socket between the launcher and each of its children.

The launcher sends the child's start message and the child answers `Ready` or `Stop`. From then on both send a `Pulse`
twice a second. Either learns of the other's death when the socket closes, which no signal can prevent.
"""

import asyncio
import ctypes
import logging
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from rapidmoe.process.stderr import guard_stderr
from rapidmoe.protocols.control import Control, Pulse, Ready, Stop
from rapidmoe.protocols.errors import RapidMoEError

PULSE_S = 0.5
_MAX_MESSAGE_BYTES = 1 << 20
_PR_SET_PDEATHSIG = 1


class Lifeline:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._take_pulse: Callable[[], Pulse] | None = None

    def send(self, message: Control) -> None:
        """A dead peer is not an error here: `receive` reports it. Pulses leave room for the others, or are dropped."""
        if isinstance(message, Pulse) and not self._polls(select.POLLOUT, 0):
            return
        with suppress(ConnectionError):
            self.socket.send(msgspec.msgpack.encode(message))

    def receive(self) -> Control | None:
        """None once the peer has died."""
        try:
            data = self.socket.recv(_MAX_MESSAGE_BYTES)
        except ConnectionResetError:  # it died with a pulse unread. That is reported once, ahead of its last words
            data = self.socket.recv(_MAX_MESSAGE_BYTES)
        message: Control | None = msgspec.msgpack.decode(data, type=Control) if data else None
        return message

    async def receive_async(self) -> Control | None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self.socket.fileno())
        return self.receive()

    def exit_with_peer(self) -> None:
        """End this process when the peer dies, whatever the main thread is waiting for."""

        def watch() -> None:
            while not self._polls(select.POLLIN, PULSE_S) or self.receive():
                if self._take_pulse:
                    self.send(self._take_pulse())
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()

    def report_ready(self, allocated_bytes: int, take_pulse: Callable[[], Pulse]) -> None:
        """For a worker, after `exit_with_peer`, whose thread then sends the pulses."""
        self.send(Ready({os.getpid(): allocated_bytes}))
        self._take_pulse = take_pulse

    def _polls(self, event: int, timeout_s: float) -> bool:
        poll = select.poll()
        poll.register(self.socket, event)
        return bool(poll.poll(1000 * timeout_s))


def remove_leftovers(paths: list[str]) -> None:
    """Sockets, and the empty folders that held them."""
    for path in map(Path, paths):
        with suppress(OSError):
            path.rmdir() if path.is_dir() else path.unlink()


def run_child(main: Callable[[Any, Lifeline], None]) -> NoReturn:
    """The entry point of every child: `python -m ROLE NAME FD`."""
    name, fd = sys.argv[1:]
    guard_stderr()
    logging.basicConfig(format=f"{name}: %(message)s")
    ctypes.CDLL(None).prctl(
        _PR_SET_PDEATHSIG, int(signal.SIGCONT)
    )  # so that even a stopped child sees the launcher die
    lifeline = Lifeline(socket.socket(fileno=int(fd)))
    try:
        if start := lifeline.receive():
            main(start, lifeline)
    except Exception as error:
        expected = isinstance(error, RapidMoEError | OSError | MemoryError)
        if not expected:
            logging.exception("unexpected failure")
        lifeline.send(Stop(str(error) if expected and str(error) else repr(error)))
        os._exit(1)
    os._exit(0)
