"""Keeps a failing or blocked stderr from ending a server or holding it up. What stderr cannot take is dropped."""

import io
import os
import select
import sys
from contextlib import suppress
from typing import Any

_STALL_MS = 1000


class _DroppingFile(io.FileIO):
    """Reports every write as a success, so that no buffer is left with bytes that would fail again at exit."""

    def __init__(self, fd: int, wait_for_reader: bool) -> None:
        super().__init__(fd, "w", closefd=False)
        self._wait_for_reader = wait_for_reader
        self._stalled = False

    def write(self, data: Any) -> int:
        """Writes as much of `data` as the file takes and drops the rest, but always returns the whole length."""
        remaining = bytes(data)
        with suppress(OSError):
            while remaining and self._has_room():
                # A pipe that polls as writable takes this much without blocking.
                written = os.write(self.fileno(), remaining[: select.PIPE_BUF])
                remaining = remaining[written:]
        return len(data)

    def _has_room(self) -> bool:
        """Tells whether to write now, rather than drop the bytes.

        It waits up to `_STALL_MS` for a reader that has fallen behind. If that runs out, later calls do not wait at
        all, until the reader has made room again. With `wait_for_reader`, the answer is always yes.
        """
        if self._wait_for_reader:
            return True
        poll = select.poll()
        poll.register(self, select.POLLOUT)
        timeout_ms = 0 if self._stalled else _STALL_MS
        self._stalled = not poll.poll(timeout_ms)
        return not self._stalled


def guard_stderr(wait_for_reader: bool = False) -> None:
    """Makes `sys.stderr` outlast a closed pipe or terminal, a full disk, and a reader that has stopped reading.

    With `wait_for_reader`, a slow reader blocks the process as usual, and only failed writes are dropped.
    """
    file = _DroppingFile(sys.stderr.fileno(), wait_for_reader)
    sys.stderr = io.TextIOWrapper(
        io.BufferedWriter(file), encoding=sys.stderr.encoding, errors="backslashreplace", line_buffering=True
    )
