"""Maps regions of zeroed memory as byte arrays. A page costs nothing until it is touched."""

import ctypes
import mmap
import os
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

Region = NDArray[np.uint8]

_MFD_CLOEXEC = 1


def create_shared(name: str, size_bytes: int) -> int:
    """Creates a region that can be passed to child processes, and returns its file descriptor.

    The region is a memfd. It has no path, so it cannot outlive the processes or depend on the size of /dev/shm.
    """
    # Conda builds its Python for an old C library, and so leaves out `os.memfd_create`.
    libc = ctypes.CDLL(None, use_errno=True)
    fd: int = libc.memfd_create(f"rapidmoe-{name}".encode(), _MFD_CLOEXEC)
    if fd < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, f"Cannot create shared memory: {os.strerror(errno)}")
    os.ftruncate(fd, size_bytes)
    return fd


def map_shared(fd: int) -> Region:
    """Maps the whole of a region that `create_shared` made."""
    return np.frombuffer(mmap.mmap(fd, 0), np.uint8)


def map_private(size_bytes: int) -> Region:
    """Maps a region for this process alone, on huge pages if the kernel has them.

    Weights are read once for each token, so on small pages they would miss the TLB throughout.
    """
    memory = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size_bytes)
