"""Threads and memory for the C++ kernels. The CPU worker imports this, so it must not need torch."""

import logging
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapidmoe.kernels.cpu import _native
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import Seat
from rapidmoe.shm._native import bind_to_node
from rapidmoe.shm.region import Region, map_private
from rapidmoe.weights.blocks import Blocks, ternary_grid
from rapidmoe.weights.codes import CodedExperts
from rapidmoe.weights.files import StoredExperts

log = logging.getLogger(__name__)

HeldExperts = _native.CodedExperts | _native.BlockExperts

_SLAB_BYTES = 256 << 20


def instruction_set() -> str:
    """The fastest that this CPU runs, unless `RAPIDMOE_ISA` forces another."""
    available = _native.instruction_sets()
    chosen = os.environ.get("RAPIDMOE_ISA") or available[0]
    if chosen not in available:
        raise RapidMoEError(f"RAPIDMOE_ISA is {chosen}, but this CPU runs only: {', '.join(available)}.")
    return chosen


class Host:
    """A thread pool and weight memory at one seat. If the kernel refuses to bind or pin, it warns once and goes on."""

    def __init__(self, seat: Seat) -> None:
        self.stream = _native.Stream(instruction_set(), len(seat.cpus), seat.own_cores)
        self.allocated_bytes = 0
        self._seat = seat
        self._node = seat.node
        self._slab = map_private(0)

    @property
    def binds(self) -> bool:
        return self._node is not None

    def pin(self) -> None:
        """Call it from the thread that will launch, after starting other threads: they would inherit its one core."""
        if self._seat.node is not None and not self.stream.pin(self._seat.cpus):
            log.warning("cannot pin threads to CPUs %s; they will run wherever the kernel puts them", self._seat.cpus)

    def allocate(self, size_bytes: int) -> Region:
        """Zeroed memory for the life of the worker, cut from large slabs so that small tensors share huge pages."""
        self.allocated_bytes += size_bytes
        if size_bytes > len(self._slab):
            self._slab = map_private(max(size_bytes, _SLAB_BYTES))
            self.bind(self._slab)
        region, self._slab = self._slab[:size_bytes], self._slab[-(-size_bytes // 64) * 64 :]
        return region

    def hold(self, array: NDArray[Any]) -> NDArray[Any]:
        """A private copy. A mapped file would stay in the page cache, which cannot be bound to a node."""
        held = self.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        np.copyto(held, array)
        return held

    def hold_experts(self, experts: StoredExperts) -> HeldExperts:
        if isinstance(experts, CodedExperts):
            return _native.CodedExperts(*map(self.hold, vars(experts).values()))
        matrices = ((int(blocks.kind), self._hold_panels(blocks)) for blocks in vars(experts).values())
        return _native.BlockExperts(experts.width, experts.hidden, ternary_grid(), *matrices)

    def _hold_panels(self, blocks: Blocks) -> NDArray[Any]:
        """Laid out as `BlockMatrices` (kernels.hpp) says."""
        words, size = blocks.data.view(np.uint32), _native.PANEL_ROWS
        if missing := -words.shape[1] % size:
            words = np.pad(words, ((0, 0), (0, missing), (0, 0)))
        return self.hold(words.reshape(len(words), -1, size, words.shape[2]).swapaxes(2, 3))

    def bind(self, region: Region) -> None:
        if self._node is None:
            return
        try:
            bind_to_node(region, self._node)
        except OSError as error:
            log.warning("cannot bind memory to NUMA node %d (%s); going on unbound", self._node, error.strerror)
            self._node = None
