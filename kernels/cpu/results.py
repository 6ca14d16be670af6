"""Allocates the results of the `cpu` device's operations."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.cpu import _native
from rapidmoe.shm.region import map_private

_Outputs = TypeVar("_Outputs")

_SLAB_BYTES = 64 << 20
_LINE_BYTES = 64


class Results:
    """Hands out uncleared tensors, and records steps.

    A recorded step gets its tensors from a pool, as a CUDA graph does. Once nothing refers to one, a later operation or
    another graph reuses its memory. So all graphs together need little more than one layer's results, and those are
    still in the CPU's cache when the next layer writes them.
    """

    def __init__(self, stream: _native.Stream) -> None:
        self._stream = stream
        self._recording = False
        self._loans: list[Callable[[], object]] = []  # Each gives a block back, unless it has already done so.
        self._slab: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._free_by_size: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if not self._recording or size_bytes == 0:
            return torch.empty(shape, dtype=dtype)
        block_bytes = max(1 << (size_bytes - 1).bit_length(), _LINE_BYTES)
        free = self._free_by_size[block_bytes]
        block = free.pop() if free else self._cut(block_bytes)
        lent = block[:size_bytes]  # The tensor and all its views keep this array alive.
        self._loans.append(weakref.finalize(lent, free.append, block))
        return torch.from_numpy(lent).view(dtype).view(shape)

    def record(self, step: Callable[[], _Outputs]) -> tuple[_native.Graph, _Outputs]:
        """Records the launches of `step` without running them. Its outputs last until any graph is replayed."""
        self._recording = True
        self._stream.start_recording()
        try:
            outputs = step()
        finally:
            self._recording = False
            graph = self._stream.stop_recording()
            while self._loans:
                self._loans.pop()()
        return graph, outputs

    def _cut(self, size_bytes: int) -> NDArray[np.uint8]:
        if size_bytes > len(self._slab):
            self._slab = map_private(max(size_bytes, _SLAB_BYTES))
            self._stream.add_graph_memory(self._slab)
        block, self._slab = np.split(self._slab, [size_bytes])
        return block
