"""Zeroed stretches of memory, as byte arrays. A page costs nothing until it is touched."""

import ctypes
import mmap
import os
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

Region = NDArray[np.uint8]

_MFD_CLOEXEC = 1


def create_shared(name: str, size_bytes: int) -> int:
    """A memfd to pass to children. It has no path, so it cannot outlive them or depend on the size of /dev/shm."""
    # Conda builds its Python for an old C library, and so leaves out `os.memfd_create`.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(f"rapidmoe-{name}".encode(), _MFD_CLOEXEC)
    if fd < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"Cannot create shared memory: {os.strerror(number)}")
    os.ftruncate(fd, size_bytes)
    return fd


def map_shared(fd: int) -> Region:
    return np.frombuffer(mmap.mmap(fd, 0), np.uint8)


def map_private(size_bytes: int) -> Region:
    """On huge pages where the kernel has them: weights are read once a token, and would miss the TLB throughout."""
    memory = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size_bytes)
