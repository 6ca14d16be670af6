"""Creates and opens the mailboxes through which a GPU worker sends requests to its CPU workers.

A tray is the part of a mailbox that holds one request and its reply. A doorbell is the counter on which a CPU worker
sleeps until a request comes. mailbox.hpp has the layout and the protocol.
"""

from collections.abc import Sequence

from rapidmoe.shm._native import SIGNAL_BYTES, STAGED_EXPERTS, Mailbox, MailboxShape, Signal, Tray
from rapidmoe.shm.region import create_shared, map_private, map_shared

__all__ = ["STAGED_EXPERTS", "Mailbox", "MailboxShape", "Tray"]


def create_doorbell() -> int:
    """Creates the doorbell of one CPU worker, and returns its file descriptor."""
    return create_shared("doorbell", SIGNAL_BYTES)


def create_mailbox(shape: MailboxShape) -> int:
    """Creates the mailbox of one GPU worker, and returns its file descriptor."""
    return create_shared("mailbox", shape.bytes)


def open_mailboxes(shape: MailboxShape, fds: Sequence[int], doorbell_fds: Sequence[int]) -> list[Mailbox]:
    """Maps mailboxes that the same CPU workers answer. Their doorbells must be in the order of their slices."""
    doorbells = tuple(Signal.at(map_shared(fd)) for fd in doorbell_fds)
    return [Mailbox(shape, map_shared(fd), doorbells) for fd in fds]


def private_mailbox(shape: MailboxShape) -> Mailbox:
    """Returns a mailbox in private memory, for a process that answers its own requests."""
    doorbells = tuple(Signal.at(map_private(SIGNAL_BYTES)) for _ in range(shape.slices))
    return Mailbox(shape, map_private(shape.bytes), doorbells)
