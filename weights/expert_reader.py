"""Reads experts on all cores for a device that takes them from a single thread, as a GPU does."""

from collections.abc import Iterable, Iterator

import numpy as np

from rapidmoe.weights.parallel import prefetched
from rapidmoe.weights.planes import ExpertSource, Planes, expert_bytes


def read_experts(source: ExpertSource, experts: Iterable[int]) -> Iterator[Planes]:
    """Yields the planes of each of these experts in turn, while other threads read the next ones."""

    def read(expert: int) -> Planes:
        # A view of a mapped file has not been read yet. Asking for a writable array makes this thread read it.
        return [np.require(plane, requirements=["C_CONTIGUOUS", "WRITEABLE"]) for plane in source.planes(expert)]

    # An expert may be in memory twice, as it is stored and as its planes.
    return prefetched(read, experts, item_bytes=2 * expert_bytes(source.format))
