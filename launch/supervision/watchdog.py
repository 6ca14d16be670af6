"""Tells a child that hangs from one that is only slow. No processes or clocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rapidmoe.process.lifeline import PULSE_S
from rapidmoe.protocols.control import Pulse

STOPPED_S = 5.0
_LOADING_PATIENCE = 5  # times the hang timeout: a disk or a network can stall for long, and starting again is dear


class Trouble(NamedTuple):
    cause: str
    fatal: bool


@dataclass
class Vitals:
    """Until its first pulse a child is loading, and its progress is to touch new memory, which a spin does not."""

    name: str
    pulse: Pulse | None = None
    memory: object = None
    stalled_s: float = 0
    stopped_s: float = 0

    def hear(self, pulse: Pulse) -> None:
        if not pulse.busy or pulse != self.pulse:
            self.stalled_s = 0
        self.pulse = pulse

    def tick(self, elapsed_s: float, stopped: bool, memory: object) -> None:
        self.stopped_s = self.stopped_s + elapsed_s if stopped else 0
        self.stalled_s += elapsed_s
        if self.pulse is None and memory != self.memory:
            self.memory, self.stalled_s = memory, 0

    def trouble(self, hang_s: float) -> Trouble | None:
        """It is suspected long before it is given up."""
        if self.stopped_s:
            return Trouble(f"{self.name} was stopped by a signal, such as SIGSTOP", self.stopped_s >= STOPPED_S)
        limit_s, when = (hang_s, "") if self.pulse else (_LOADING_PATIENCE * hang_s, " while loading")
        if self.stalled_s < max(limit_s / 4, 4 * PULSE_S):
            return None
        cause = f"{self.name} has made no progress for {self.stalled_s:.0f} s{when} (see --hang-timeout)"
        return Trouble(cause, self.stalled_s >= limit_s)


def diagnose(children: Sequence[Vitals], hang_s: float) -> Trouble | None:
    """A child that waits for a hung one stalls too, so `children` must list those that are waited for first."""
    stopped_first = sorted(children, key=lambda child: not child.stopped_s)
    troubles = [trouble for child in stopped_first if (trouble := child.trouble(hang_s))]
    return Trouble(troubles[0].cause, any(trouble.fatal for trouble in troubles)) if troubles else None
