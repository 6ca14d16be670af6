"""Mailboxes and doorbells over shared regions. mailbox.hpp has the layout and the protocol."""

from rapidmoe.shm._native import SIGNAL_BYTES, Mailbox, MailboxShape, Signal
from rapidmoe.shm.region import create_shared, map_private, map_shared

__all__ = ["Mailbox", "MailboxShape", "create_doorbell", "create_mailbox", "open_mailboxes", "private_mailbox"]


def create_doorbell() -> int:
    return create_shared("doorbell", SIGNAL_BYTES)


def create_mailbox(shape: MailboxShape) -> int:
    return create_shared("mailbox", shape.bytes)


def open_mailboxes(shape: MailboxShape, fds: list[int], doorbell_fd: int) -> list[Mailbox]:
    doorbell = Signal.at(map_shared(doorbell_fd))
    return [Mailbox(shape, map_shared(fd), doorbell) for fd in fds]


def private_mailbox(shape: MailboxShape) -> Mailbox:
    """For a process that refines for itself."""
    return Mailbox(shape, map_private(shape.bytes), Signal.at(map_private(SIGNAL_BYTES)))
