"""Carries hidden states from one GPU worker to the next.

    sent      Signal                      how many steps the sender has finished
    hidden    f32 [slots, rows, hidden]
    counts    i32 [slots, rows, n]        each row's `Counts` so far

The sender writes all three. Step n uses slot n % slots, and the coordinator keeps at most `slots` steps in flight, so
a slot has always been read before it is written again.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.steps import COUNTS
from rapidmoe.shm._native import SIGNAL_BYTES, Signal
from rapidmoe.shm.region import create_shared, map_shared

# Far beyond any real step: the launcher ends this process as soon as a peer dies.
_TIMEOUT_S = 3600.0


@dataclass(frozen=True)
class LinkShape:
    slots: int
    rows: int
    hidden: int


def create_link(shape: LinkShape) -> int:
    return create_shared("link", SIGNAL_BYTES + 4 * shape.slots * shape.rows * (shape.hidden + COUNTS))


class Link:
    def __init__(self, shape: LinkShape, fd: int) -> None:
        region = map_shared(fd)
        hidden, counts = np.split(region[SIGNAL_BYTES:], [4 * shape.slots * shape.rows * shape.hidden])
        self._sent = Signal.at(region)
        self._hidden = hidden.view(np.float32).reshape(shape.slots, shape.rows, shape.hidden)
        self._counts = counts.view(np.int32).reshape(shape.slots, shape.rows, COUNTS)

    def send(self, step_id: int, hidden: NDArray[np.float32], counts: NDArray[np.int32]) -> None:
        slot = step_id % len(self._hidden)
        self._hidden[slot, : len(hidden)] = hidden
        self._counts[slot, : len(hidden)] = counts
        self._sent.store((step_id + 1) % 2**32)

    def receive(
        self, step_id: int, rows: int, own_core: bool, timeout_s: float = _TIMEOUT_S
    ) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
        """Views, valid until the step ends."""
        if not self._sent.reaches((step_id + 1) % 2**32, own_core, timeout_s):
            raise RapidMoEError(f"the previous GPU worker did not finish step {step_id} in {timeout_s:.0f} s")
        slot = step_id % len(self._hidden)
        return self._hidden[slot, :rows], self._counts[slot, :rows]
