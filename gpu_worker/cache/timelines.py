"""Implements HybriMoE's scheduling and prefetch, as plain functions of how many rows each expert has.

A layer has three timelines. The CPU stages the experts that are copied, and computes the other misses. The link, which
here means PCIe, copies one expert after another. The GPU computes all its experts together, once the last has arrived.
An expert's *load* is the number of rows that chose it, and a *heavy* expert is one with a high load.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Loads = NDArray[np.int64]  # For each expert of a layer, it counts the step's rows that chose it.
Mask = NDArray[np.bool_]

# A layer's router predicts about this fraction of its experts from the input of 1, 2 and 3 layers before.
_PREDICTION_ACCURACY = (0.9, 0.85, 0.8)
PREFETCH_DEPTH = len(_PREDICTION_ACCURACY)


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Holds the times that one expert's base takes.

    Attributes:
        cpu_s: The CPU's fixed time to compute it.
        cpu_row_s: The CPU's further time for each row.
        gpu_s: The GPU's fixed time to compute it.
        gpu_row_s: The GPU's further time for each row.
        stage_s: The CPU's time to put it into a staging tray, from which the link can take it.
        copy_s: The link's time to copy it.
    """

    cpu_s: float
    cpu_row_s: float
    gpu_s: float
    gpu_row_s: float
    stage_s: float
    copy_s: float


class MissSchedule(NamedTuple):
    """Says which of a layer's experts are computed elsewhere than where their bases lie."""

    copied: NDArray[np.intp]  # These misses are copied to the GPU, in this order.
    offloaded: NDArray[np.intp]  # These experts are on the GPU, but the CPU computes them.
    seconds: float  # The layer is expected to take this long.


def schedule_misses(
    loads: Loads, resident: Mask, costs: Costs, *, free_slots: int, queued_s: float = 0
) -> MissSchedule:
    """Chooses which misses to copy to the GPU and which hits to leave to the CPU, so that the layer ends soonest.

    It copies the misses that have the most rows, at most `free_slots` of them, and offloads the hits that have the
    fewest. `resident` marks the experts that are on the GPU. `queued_s` is the time that PCIe still needs for earlier
    copies.
    """
    heaviest_first = np.argsort(-loads, kind="stable")[: np.count_nonzero(loads)]
    misses = heaviest_first[~resident[heaviest_first]]
    hits = heaviest_first[resident[heaviest_first]][::-1]

    # Entry n of each of these is the time for the first n experts.
    misses_cpu_s = _cumulative_seconds(loads[misses], costs.cpu_s, costs.cpu_row_s)
    misses_gpu_s = _cumulative_seconds(loads[misses], costs.gpu_s, costs.gpu_row_s)
    hits_cpu_s = _cumulative_seconds(loads[hits], costs.cpu_s, costs.cpu_row_s)
    hits_gpu_s = _cumulative_seconds(loads[hits], costs.gpu_s, costs.gpu_row_s)

    # These have an entry for each number of misses that could be copied.
    copies = np.arange(min(len(misses), free_slots) + 1)
    cpu_for_misses_s = misses_cpu_s[-1] - misses_cpu_s[copies] + costs.stage_s * copies
    link_s = np.where(copies > 0, queued_s + costs.copy_s * copies, 0)
    gpu_for_misses_s = link_s + misses_gpu_s[copies]

    # These have such a row too, and a column for each number of hits that could be offloaded.
    cpu_end_s = cpu_for_misses_s[:, None] + hits_cpu_s
    gpu_end_s = gpu_for_misses_s[:, None] + hits_gpu_s[-1] - hits_gpu_s
    end_s = np.maximum(cpu_end_s, gpu_end_s)
    copy_count, offload_count = np.unravel_index(end_s.argmin(), end_s.shape)
    return MissSchedule(copied=misses[:copy_count], offloaded=hits[:offload_count], seconds=float(end_s.min()))


def _cumulative_seconds(loads: Loads, fixed_s: float, row_s: float) -> NDArray[np.float64]:
    """Returns the time for none of these experts, for the first, for the first two, and so on."""
    return np.concatenate([[0], np.cumsum(fixed_s + row_s * loads)])


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Describes a layer that is still to come: the loads that are predicted for it, and in how long it is due."""

    loads: Loads
    resident: Mask
    costs: Costs
    free_slots: int
    due_s: float


class Prefetch(NamedTuple):
    """Names an expert to copy ahead of its layer. `depth` is that layer's index among the predictions."""

    depth: int
    expert: int


def choose_prefetches(predictions: Sequence[Prediction], queued_s: float) -> Iterator[Prefetch]:
    """Yields the prefetches that save most, as long as they can arrive in time.

    The nearest layer comes first in `predictions`. `queued_s` is the time that the link needs for earlier copies.
    """
    by_layer = [_prefetch_candidates(depth, prediction) for depth, prediction in enumerate(predictions)]
    for net_cost_s, prefetch in heapq.merge(*by_layer):
        soonest_arrival_s = queued_s + min(prediction.costs.copy_s for prediction in predictions)
        if net_cost_s >= 0 or soonest_arrival_s > predictions[-1].due_s:
            return
        layer = predictions[prefetch.depth]
        if queued_s + layer.costs.copy_s <= layer.due_s:
            queued_s += layer.costs.copy_s
            yield prefetch


def _prefetch_candidates(depth: int, layer: Prediction) -> Iterator[tuple[float, Prefetch]]:
    """Yields (net cost in seconds, prefetch) for a layer's predicted misses, those with the most rows first.

    The net cost is the CPU's time to stage the expert, less the time that the layer is expected to save if the earlier
    candidates are prefetched too. A prefetch is worth making if that is negative.
    """
    resident = layer.resident.copy()
    before_s = schedule_misses(layer.loads, resident, layer.costs, free_slots=layer.free_slots).seconds
    for free_slots in reversed(range(layer.free_slots)):
        missed_loads = np.where(resident, 0, layer.loads)
        if not missed_loads.any():
            return
        expert = int(missed_loads.argmax())
        resident[expert] = True
        after_s = schedule_misses(layer.loads, resident, layer.costs, free_slots=free_slots).seconds
        expected_saving_s = (before_s - after_s) * _PREDICTION_ACCURACY[depth]
        yield layer.costs.stage_s - expected_saving_s, Prefetch(depth=depth, expert=expert)
        before_s = after_s
