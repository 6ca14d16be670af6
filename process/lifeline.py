"""Provides the lifeline, which is the socket between the launcher and one of its children, and a child's entry point.

The launcher sends the child's start message. A worker then sends `Loading` after each layer, and every child ends its
start with `Ready` or `Stop`. From then on, both ends send a `Heartbeat` twice a second. Each learns of the other's
death when the socket closes, which no signal can prevent.
"""

import asyncio
import ctypes
import itertools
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

from rapidmoe.process.background_log import BackgroundHandler
from rapidmoe.process.replica_id import log_prefix
from rapidmoe.process.stderr import guard_stderr
from rapidmoe.protocols.control import Control, Heartbeat, Loading, Ready, Stop
from rapidmoe.protocols.errors import RapidMoEError

HEARTBEAT_S = 0.5
LOG_LEVEL_VARIABLE = "RAPIDMOE_LOG_LEVEL"  # The launcher sets it for each child.
_MAX_MESSAGE_BYTES = 1 << 20
_PR_SET_PDEATHSIG = 1


class Lifeline:
    """Wraps one end of the socket between the launcher and a child. Each packet on it is one control message."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._make_heartbeat: Callable[[], Heartbeat] | None = None

    def send(self, message: Control) -> None:
        """Sends a message. A dead peer is no error here, because `receive` reports it.

        A `Heartbeat` is dropped if the socket is filling up, so that unread ones leave room for the other messages.
        """
        if isinstance(message, Heartbeat) and not self._poll(select.POLLOUT, timeout_s=0):
            return
        with suppress(ConnectionError):
            self.socket.send(msgspec.msgpack.encode(message))

    def receive(self) -> Control | None:
        """Waits for the next message. Returns None once the peer has died."""
        try:
            data = self.socket.recv(_MAX_MESSAGE_BYTES)
        except ConnectionResetError:
            # The peer died before it had read all our messages. That is reported once, ahead of its last message.
            data = self.socket.recv(_MAX_MESSAGE_BYTES)
        if not data:
            return None
        message: Control = msgspec.msgpack.decode(data, type=Control)
        return message

    async def receive_async(self) -> Control | None:
        """Does what `receive` does, without blocking the event loop."""
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self.socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self.socket.fileno())
        return self.receive()

    def exit_with_peer(self) -> None:
        """Starts a thread that ends this process when the peer dies, whatever the main thread is waiting for."""
        threading.Thread(target=self._watch_peer, daemon=True).start()

    def loading_reporter(self, loads: int) -> Callable[[], None]:
        """Returns a function that tells the launcher that one more of so many `loads` is done."""
        done = itertools.count(1)
        return lambda: self.send(Loading(share=next(done) / loads))

    def report_ready(self, allocated_bytes: int, make_heartbeat: Callable[[], Heartbeat]) -> None:
        """Tells the launcher that this worker has loaded.

        From then on, the thread that `exit_with_peer` has started keeps sending what `make_heartbeat` returns.
        """
        self.send(Ready(allocated_bytes={os.getpid(): allocated_bytes}))
        self._make_heartbeat = make_heartbeat

    def _watch_peer(self) -> NoReturn:
        """Ends this process once the peer has died, and discards the peer's messages until then.

        After `report_ready`, it also sends the heartbeats.
        """
        while True:
            readable = self._poll(select.POLLIN, timeout_s=HEARTBEAT_S)
            if readable and self.receive() is None:
                os._exit(1)
            if self._make_heartbeat is not None:
                self.send(self._make_heartbeat())

    def _poll(self, event: int, timeout_s: float) -> bool:
        """Tells whether the socket becomes ready for the event within the timeout."""
        poll = select.poll()
        poll.register(self.socket, event)
        return bool(poll.poll(1000 * timeout_s))


def remove_leftovers(paths: list[str]) -> None:
    """Removes socket files, and the empty folders that held them. A path that cannot be removed is skipped."""
    for path in map(Path, paths):
        with suppress(OSError):
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()


def run_child(main: Callable[[Any, Lifeline], None]) -> NoReturn:
    """Runs a child that was started as `python -m ROLE NAME FD`, where FD is its end of the lifeline.

    It calls `main` with the start message and the lifeline. If that fails, it tells the launcher why.

    NAME begins each line of the child's log.
    """
    name, fd = sys.argv[1:]
    guard_stderr()
    log_handler = BackgroundHandler()
    logging.basicConfig(format=f"{log_prefix()}{name}: %(message)s", handlers=[log_handler])
    log = logging.getLogger("rapidmoe")
    log.setLevel(os.environ.get(LOG_LEVEL_VARIABLE, "info").upper())
    log.debug("Started as process %d.", os.getpid())
    # The kernel is to wake this process when the launcher dies, so that even a stopped child sees its lifeline close.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))
    lifeline = Lifeline(socket.socket(fileno=int(fd)))
    try:
        start = lifeline.receive()
        if start is not None:
            main(start, lifeline)
    except (RapidMoEError, OSError, MemoryError) as error:
        log_handler.flush()
        lifeline.send(Stop(cause=str(error) or repr(error)))
        os._exit(1)
    except Exception as error:
        logging.exception("unexpected failure")
        log_handler.flush()
        lifeline.send(Stop(cause=repr(error)))
        os._exit(1)
    log_handler.flush()
    os._exit(0)
