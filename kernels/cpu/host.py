"""Provides threads and memory for the C++ kernels. The CPU worker imports this, so it must not need torch."""

import logging
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapidmoe.kernels.cpu import _native, panels
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm._native import bind_to_node
from rapidmoe.shm.region import Region, map_private
from rapidmoe.weights.parallel import on_all_cores
from rapidmoe.weights.planes import BlockFormat, ExpertFormat, ExpertSource, Planes, expert_bytes, narrowed

log = logging.getLogger(__name__)

HeldExperts = _native.CodedExperts | _native.BlockExperts

_SLAB_BYTES = 256 << 20
_ALIGNMENT_BYTES = 64


def instruction_set() -> str:
    """Returns the fastest instruction set that this CPU runs, unless `RAPIDMOE_ISA` forces another."""
    available = _native.instruction_sets()
    chosen = os.environ.get("RAPIDMOE_ISA") or available[0]
    if chosen not in available:
        raise RapidMoEError(f"RAPIDMOE_ISA is {chosen}, but this CPU runs only: {', '.join(available)}.")
    return chosen


class Host:
    """Owns a thread pool and weight memory. If Linux refuses to bind or pin them, it warns once and goes on."""

    def __init__(self, affinity: CpuAffinity) -> None:
        self.stream = _native.Stream(instruction_set(), len(affinity.cpus), affinity.own_cores)
        self.allocated_bytes = 0
        self._affinity = affinity
        self._node = affinity.node
        self._slab = map_private(0)

    @property
    def binds(self) -> bool:
        """Tells whether memory is being bound to a NUMA node."""
        return self._node is not None

    def pin(self) -> None:
        """Pins the pool's threads, of which the caller becomes the first.

        Call it from the thread that will run kernels. Start any other threads first, or they inherit its one core.
        """
        if self._affinity.node is not None and not self.stream.pin(self._affinity.cpus):
            log.warning(
                "cannot pin threads to CPUs %s; they will run wherever the kernel puts them", self._affinity.cpus
            )

    def allocate(self, size_bytes: int) -> Region:
        """Returns zeroed memory. Small tensors are cut from large slabs, so that they share huge pages."""
        self.allocated_bytes += size_bytes
        if size_bytes > _SLAB_BYTES // 4:  # It would soon end the slab, and waste the rest of that slab's last page.
            return self._map(size_bytes)
        if size_bytes > len(self._slab):
            self._slab = self._map(_SLAB_BYTES)
        region = self._slab[:size_bytes]
        aligned_bytes = size_bytes + -size_bytes % _ALIGNMENT_BYTES
        self._slab = self._slab[aligned_bytes:]
        return region

    def hold(self, array: NDArray[Any]) -> NDArray[Any]:
        """Copies an array into this host's memory. A mapped file's pages could not be bound to a NUMA node."""
        held = self.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        np.copyto(held, array)
        return held

    def hold_experts(self, source: ExpertSource, neurons: range | None = None) -> HeldExperts:
        """Copies a layer's experts on all cores, each into the slot of its own number.

        Given a range of `neurons`, it keeps only those of each expert.
        """
        format = source.format
        neurons = neurons or range(format.width)
        held = self.new_experts(narrowed(format, neurons), source.count)

        def fill(expert: int) -> None:
            fill_experts(held, expert, format.cut(source.planes(expert), neurons))

        on_all_cores(fill, range(source.count), item_bytes=expert_bytes(format))
        return held

    def new_experts(self, format: ExpertFormat, count: int) -> HeldExperts:
        """Returns `count` empty slots, for `fill_experts`."""
        if isinstance(format, BlockFormat):
            return panels.new_block_experts(self.allocate, format, count)
        planes = [
            self.allocate(count * spec.size_bytes).view(spec.dtype).reshape(count, *spec.shape)
            for spec in format.plane_specs
        ]
        gate_up, gate_up_scales, down, down_scales = planes
        held = _native.CodedExperts(format.codebook, gate_up, gate_up_scales, down, down_scales, hidden=format.hidden)
        held.planes = planes
        return held

    def bind(self, region: Region) -> None:
        """Binds memory to the host's NUMA node, if it has one."""
        if self._node is None:
            return
        try:
            bind_to_node(region, self._node)
        except OSError as error:
            log.warning("cannot bind memory to NUMA node %d (%s); going on unbound", self._node, error.strerror)
            self._node = None

    def _map(self, size_bytes: int) -> Region:
        region = map_private(size_bytes)
        self.bind(region)
        return region


def fill_experts(held: HeldExperts, slot: int, planes: Planes) -> None:
    """Copies one expert into a slot, in the layout that the kernels read."""
    if isinstance(held, _native.BlockExperts):
        panels.fill_expert(held, slot, planes)
        return
    for target, plane in zip(held.planes, planes, strict=True):
        target[slot] = plane
