"""HybriMoE's scheduling and prefetch, as plain functions of how many rows each expert has.

A layer has three timelines. The CPU stages what is copied and computes the other misses. The link copies one expert
after another. The GPU takes all its experts in one launch, once the last has arrived.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Loads = NDArray[np.int64]  # [E]: how many of a step's rows chose each expert
Mask = NDArray[np.bool_]

_FORESEEN = (0.9, 0.85, 0.8)  # about the share of the experts that is foreseen 1, 2 and 3 layers before
PREFETCH_DEPTH = len(_FORESEEN)


@dataclass(frozen=True)
class Costs:
    """Of one expert's base."""

    cpu_s: float
    cpu_row_s: float
    gpu_s: float
    gpu_row_s: float
    stage_s: float  # the CPU's time to put it where the link can take it
    copy_s: float


class Split(NamedTuple):
    copied: NDArray[np.intp]  # misses that go to the GPU, in that order
    lent: NDArray[np.intp]  # resident experts that the CPU computes all the same
    seconds: float


def split_misses(loads: Loads, resident: Mask, costs: Costs, free_slots: int, queued_s: float = 0) -> Split:
    """Copies the heaviest misses and lends the CPU the lightest residents: as many of each as end it soonest."""
    heaviest = np.argsort(-loads, kind="stable")[: np.count_nonzero(loads)]
    misses, hits = heaviest[~resident[heaviest]], heaviest[resident[heaviest]][::-1]

    def first(experts: NDArray[np.intp], fixed_s: float, row_s: float) -> NDArray[np.float64]:
        """The time for the first 0, 1, 2... of them."""
        return np.concatenate([[0], np.cumsum(fixed_s + row_s * loads[experts])])

    on_cpu, on_gpu = (costs.cpu_s, costs.cpu_row_s), (costs.gpu_s, costs.gpu_row_s)
    saved, hits_gpu, copies = first(misses, *on_cpu), first(hits, *on_gpu), np.arange(min(len(misses), free_slots) + 1)
    cpu = (saved[-1] - saved[copies] + costs.stage_s * copies)[:, None] + first(hits, *on_cpu)
    link = np.where(copies > 0, queued_s + costs.copy_s * copies, 0)
    gpu = (link + first(misses, *on_gpu)[copies])[:, None] + hits_gpu[-1] - hits_gpu
    finish = np.maximum(cpu, gpu)
    copied, lent = np.unravel_index(finish.argmin(), finish.shape)
    return Split(misses[:copied], hits[:lent], float(finish.min()))


class Prediction(NamedTuple):
    """A layer that is still to come."""

    loads: Loads  # as foreseen
    resident: Mask
    costs: Costs
    free_slots: int
    due_s: float


def prefetches(ahead: Sequence[Prediction], queued_s: float) -> Iterator[tuple[int, int]]:
    """Places in `ahead`, nearest first, and experts: those that save most, while they can still arrive in time."""

    def offers(place: int, layer: Prediction) -> Iterator[tuple[float, int, int]]:
        resident = layer.resident.copy()
        before = split_misses(layer.loads, resident, layer.costs, layer.free_slots).seconds
        for taken in range(1, layer.free_slots + 1):
            if not (missing := layer.loads * ~resident).any():
                return
            resident[expert := int(missing.argmax())] = True
            after = split_misses(layer.loads, resident, layer.costs, layer.free_slots - taken).seconds
            yield layer.costs.stage_s - (before - after) * _FORESEEN[place], place, expert
            before = after

    for loss_s, place, expert in heapq.merge(*(offers(place, layer) for place, layer in enumerate(ahead))):
        if loss_s >= 0 or queued_s + min(layer.costs.copy_s for layer in ahead) > ahead[-1].due_s:
            return
        if queued_s + ahead[place].costs.copy_s <= ahead[place].due_s:
            queued_s += ahead[place].costs.copy_s
            yield place, expert
