"""Describes the extension that bindings.cpp builds. mailbox.hpp has the mailbox's layout and protocol."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIGNAL_BYTES: int
STAGED_EXPERTS: int  # One staging request asks for at most this many experts.

def bind_to_node(region: NDArray[np.uint8], node: int) -> None:
    """Has the kernel take the region's pages from one NUMA node when they are first touched."""

class Signal:
    """Wraps a 32-bit word in shared memory that processes can wait on."""

    @staticmethod
    def at(region: NDArray[np.uint8]) -> Signal:
        """Returns the signal that lies at the start of the region."""

    def store(self, value: int) -> None:
        """Sets the value and wakes every waiter."""

    def reaches(self, count: int, own_core: bool, timeout_s: float) -> bool:
        """Waits until the value, a counter that wraps around, reaches `count`. Returns False on a timeout.

        A thread on its `own_core` spins for a while before it sleeps.
        """

class MailboxShape:
    """Gives the capacity of a mailbox."""

    rows: int  # This is the most tokens in one step.
    top_k: int
    width: int  # Each expert has this many neurons.
    hidden: int
    slices: int  # This many CPU workers answer each request.
    def __init__(
        self, rows: int, top_k: int, width: int, hidden: int, slices: int = 1, staging_bytes: int = 0
    ) -> None: ...
    @property
    def bytes(self) -> int:
        """Returns the size of the region that such a mailbox needs."""

class Tray:
    """Has room for one request and its reply."""

    parts: dict[str, NDArray[Any]]  # These are views of the arrays that a GPU's kernels address, by name.
    requested: list[int]  # These are the addresses of the flags, one for each slice.
    answered: list[int]
    staged: NDArray[np.uint8]  # This holds the reply to `ask_for_weights`.
    busy_ns: int  # The slowest CPU worker has spent this long on the tray so far.
    def post(self) -> None:
        """Hands the request that has been written to every CPU worker, and wakes them."""

    def ask_for_weights(self, layer: int, experts: Sequence[int], stage: int) -> None:
        """Posts a staging request for a stage of the experts' residuals, or with 0 for their bases."""

    def await_answer(self, spin: bool) -> None:
        """Waits until every CPU worker has answered. Raises RuntimeError if one refuses or takes too long.

        With `spin`, the thread polls for a few milliseconds before it sleeps.
        """

    def check_refusal(self) -> None:
        """Raises RuntimeError if a CPU worker has refused a request since the last check."""

    def answer(self) -> None:
        """Raises every CPU worker's `answered` flag in its stead, which releases a CUDA stream that waits for them."""

class Mailbox:
    """Holds the trays through which one GPU worker talks to its CPU workers."""

    shape: MailboxShape
    region: NDArray[np.uint8]
    refining: Tray
    missing: Tray
    staging: list[Tray]
    def __init__(self, shape: MailboxShape, region: NDArray[np.uint8], doorbells: tuple[Signal, ...]) -> None: ...
    def expect(self, requests: bool) -> None:
        """Tells the CPU workers whether to poll for requests. A CUDA stream posts them without ringing a doorbell."""
