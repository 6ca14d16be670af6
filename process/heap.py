"""Tunes glibc's allocator for a worker, which frees much while it loads, and then the same few sizes at every step."""

import ctypes

HEAP_ENVIRONMENT = {
    # These keep a step's tensors on the heap. Otherwise each layer of a prefill pays for fresh pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    # Otherwise each loading thread gets a heap of its own, whose free end `malloc_trim` does not return. One heap is
    # no bottleneck, since Python's threads allocate under the GIL, and the C++ pool leaves allocating to its caller.
    "MALLOC_ARENA_MAX": "1",
}


def trim_heap() -> None:
    """Returns the heap's free pages to the system."""
    ctypes.CDLL(None).malloc_trim(0)
