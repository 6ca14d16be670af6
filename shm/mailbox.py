"""Mailboxes and doorbells over shared regions. mailbox.hpp has the layout and the protocol."""

from collections.abc import Sequence

from rapidmoe.shm._native import SIGNAL_BYTES, STAGED_EXPERTS, Mailbox, MailboxShape, Signal, Tray
from rapidmoe.shm.region import create_shared, map_private, map_shared

__all__ = ["STAGED_EXPERTS", "Mailbox", "MailboxShape", "Tray"]


def create_doorbell() -> int:
    return create_shared("doorbell", SIGNAL_BYTES)


def create_mailbox(shape: MailboxShape) -> int:
    return create_shared("mailbox", shape.bytes)


def open_mailboxes(shape: MailboxShape, fds: Sequence[int], doorbell_fds: Sequence[int]) -> list[Mailbox]:
    """They are all answered by the same CPU workers, whose doorbells come in the order of their slices."""
    doorbells = tuple(Signal.at(map_shared(fd)) for fd in doorbell_fds)
    return [Mailbox(shape, map_shared(fd), doorbells) for fd in fds]


def private_mailbox(shape: MailboxShape) -> Mailbox:
    """For a process that refines for itself."""
    doorbells = tuple(Signal.at(map_private(SIGNAL_BYTES)) for _ in range(shape.slices))
    return Mailbox(shape, map_private(shape.bytes), doorbells)
