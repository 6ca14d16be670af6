"""Keeps the launches on one host off each other's cores.

A claim on a core is a read lock on one byte of the kernel's CPU folder. Every user can take and see such a lock, it
needs no file of ours, and the kernel drops it however the launcher ends.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from rapidmoe.coordinator.planner.cores import move_to_idle_cores, pinned_cores
from rapidmoe.protocols.plan import Plan
from rapidmoe.protocols.topology import Node

_LOCKED_FOLDER = "/sys/devices/system/cpu"
_CLAIMS_PER_CORE = 32  # Each core has this many bytes to lock, one for each launch, so that launches can be counted.
_FLOCK = struct.Struct("hhqqi4x")  # C's `struct flock` has a type, whence, a start, a length and a pid.
_MUTEX_TIMEOUT_S = 5.0
_MUTEX_POLL_S = 0.005


@contextmanager
def claiming_cores(plan: Plan, nodes: Sequence[Node]) -> Iterator[Plan]:
    """Yields the plan, moved to the cores that the fewest launches use, or as it is on a host without these locks.

    The chosen cores stay claimed until the context is left. `nodes` lists the cores that may be chosen.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            fd = os.open(_LOCKED_FOLDER, os.O_RDONLY)
            stack.callback(os.close, fd)
            with _excluding_other_launches(fd):
                free_offsets = {cpu: _free_offsets(fd, cpu) for node in nodes for cpu in node.cpus}
                launches = {cpu: _CLAIMS_PER_CORE - len(offsets) for cpu, offsets in free_offsets.items()}
                plan = move_to_idle_cores(plan, nodes, launches)
                for cpu in pinned_cores(plan):
                    if offsets := free_offsets.get(cpu):
                        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _lock_request(fcntl.F_RDLCK, offsets[0]))
        yield plan


@contextmanager
def _excluding_other_launches(fd: int) -> Iterator[None]:
    """Holds a host-wide mutex, so that simultaneous launches choose their cores one after the other.

    After `_MUTEX_TIMEOUT_S` it goes on without the mutex, since the launch that holds it may have been suspended.
    """
    deadline = time.monotonic() + _MUTEX_TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            time.sleep(_MUTEX_POLL_S)
    try:
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)


def _free_offsets(fd: int, cpu: int) -> list[int]:
    """Returns the offsets of those of a core's lock bytes that no launch holds. A launch claims it by locking one."""
    offsets = range(cpu * _CLAIMS_PER_CORE, (cpu + 1) * _CLAIMS_PER_CORE)
    return [offset for offset in offsets if not _is_locked(fd, offset)]


def _is_locked(fd: int, offset: int) -> bool:
    """Asks the kernel whether any lock would block a write lock on this byte."""
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _lock_request(fcntl.F_WRLCK, offset))
    blocking_lock_type, *_ = _FLOCK.unpack(answer)
    return bool(blocking_lock_type != fcntl.F_UNLCK)


def _lock_request(lock_type: int, offset: int) -> bytes:
    """Packs a request for a lock on one byte."""
    return _FLOCK.pack(lock_type, os.SEEK_SET, offset, 1, 0)
