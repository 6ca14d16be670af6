"""Tells a child that hangs from one that is only slow. It reads no clock and no process, so it is easy to test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rapidmoe.process.lifeline import HEARTBEAT_S
from rapidmoe.protocols.control import Heartbeat

MAX_STOPPED_S = 5.0  # A child may stay suspended by a signal for this long before the server is stopped.
# Loading gets this many hang timeouts, since a disk or a network can stall for long and starting again is costly.
_LOADING_TIMEOUT_FACTOR = 5


class Trouble(NamedTuple):
    """Says what seems wrong with a child, and whether it has lasted long enough to stop the server."""

    cause: str
    fatal: bool


@dataclass
class ChildHealth:
    """Tracks how long a child has gone without progress.

    Until its first heartbeat a child is loading. Its progress is then to touch new memory, which a spinning child does
    not.
    """

    name: str
    heartbeat: Heartbeat | None = None  # It is the latest one, or None while the child is loading.
    memory_activity: object = None
    stalled_s: float = 0  # This is the time since the child last made progress.
    stopped_s: float = 0  # This is how long a signal has kept it suspended, or 0 if it is not suspended.

    def record_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Counts a heartbeat as progress, unless the child is busy and reports the same as before."""
        if not heartbeat.busy or heartbeat != self.heartbeat:
            self.stalled_s = 0
        self.heartbeat = heartbeat

    def tick(self, elapsed_s: float, is_stopped: bool, memory_activity: object) -> None:
        """Lets time pass. `memory_activity` is any value that changes when the child touches new memory."""
        self.stopped_s = self.stopped_s + elapsed_s if is_stopped else 0
        self.stalled_s += elapsed_s
        if self.heartbeat is None and memory_activity != self.memory_activity:
            self.memory_activity = memory_activity
            self.stalled_s = 0

    def trouble(self, hang_timeout_s: float) -> Trouble | None:
        """Returns what seems wrong, or None if nothing does.

        A stall is reported after a quarter of the time that makes it fatal, but not before four heartbeats are overdue.
        """
        if self.stopped_s:
            cause = f"{self.name} was stopped by a signal, such as SIGSTOP"
            return Trouble(cause=cause, fatal=self.stopped_s >= MAX_STOPPED_S)
        is_loading = self.heartbeat is None
        limit_s = _LOADING_TIMEOUT_FACTOR * hang_timeout_s if is_loading else hang_timeout_s
        if self.stalled_s < max(limit_s / 4, 4 * HEARTBEAT_S):
            return None
        phase = " while loading" if is_loading else ""
        cause = f"{self.name} has made no progress for {self.stalled_s:.0f} s{phase} (see --hang-timeout)"
        return Trouble(cause=cause, fatal=self.stalled_s >= limit_s)


def diagnose(children: Sequence[ChildHealth], hang_timeout_s: float) -> Trouble | None:
    """Blames a child that a signal has suspended, or else the first that has stalled. Returns None if all is well.

    A child that waits for a hung one stalls too, so `children` must list those that are waited for first.
    """
    stopped_first = sorted(children, key=lambda child: not child.stopped_s)
    troubles = [trouble for child in stopped_first if (trouble := child.trouble(hang_timeout_s))]
    if not troubles:
        return None
    return Trouble(cause=troubles[0].cause, fatal=any(trouble.fatal for trouble in troubles))
