"""Decides which expert is in which slot. Here a layer's number is its index among the partly resident layers.

Layers of one format share a pool of slots. Beyond its cached experts a pool has spare slots, and every copy goes into
one of those. So no slot that a step may read is ever written, and an eviction moves no data: the new expert's slot
becomes part of the cache, and the evicted expert's slot becomes a spare.

    absent --is sent--> in flight --lands--> arrived --outranks the weakest, which is evicted--> cached
                           |                    |
                           +--is cancelled      +--does not--> absent

Every method must be called while the device is idle.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rapidmoe.gpu_worker.cache.eviction import PerExpert, make_policy
from rapidmoe.gpu_worker.cache.timelines import Costs, Loads, Mask, Prediction, choose_prefetches, schedule_misses
from rapidmoe.protocols.plan import Eviction

StartCopy = Callable[[int, int, int], Future[None]]  # It takes a layer, an expert and a slot.
_Key = tuple[int, int]  # It holds a layer and an expert, and indexes the arrays of shape [layers, experts].

ABSENT = -1  # A table of slots holds this for an expert that is not on the device.

# Staging a base takes the CPU about twice as long as computing it for one row, so copies between steps are rationed.
MISSES_PER_COPY = 64


@dataclass(frozen=True, kw_only=True)
class LayerSchedule:
    """Says how one layer runs in one step. Each array has an entry for each expert.

    Attributes:
        table: The slot of each expert that the device computes, and `ABSENT` for the others.
        awaited: The copies that must land before the device may use the table.
        copied: The experts in the table whose copy was started for this layer just now.
        prefetched: The experts in the table that are not cached, and whose copy was started earlier.
        seconds: The time that the layer is expected to take.
    """

    table: NDArray[np.int32]
    awaited: list[Future[None]]
    copied: Mask
    prefetched: Mask
    seconds: float


def sum_by_expert(
    experts: NDArray[np.int32], expert_count: int, weights: NDArray[np.float32] | None = None
) -> PerExpert:
    """Counts how often each layer chose each expert in `experts` [layers, ...], or sums those choices' weights."""
    layer_count = len(experts)
    bins = experts.reshape(layer_count, -1) + expert_count * np.arange(layer_count)[:, None]
    flat_weights = None if weights is None else weights.ravel()
    sums = np.bincount(bins.ravel(), weights=flat_weights, minlength=layer_count * expert_count)
    return sums.reshape(layer_count, expert_count).astype(np.float64)


def _fractions_of_layer(values: PerExpert) -> PerExpert:
    """Divides each layer's values by their sum. A layer of zeros stays zeros."""
    fractions: PerExpert = values / (values.sum(axis=1, keepdims=True) + 1e-30)
    return fractions


class SlotAllocator:
    """Keeps the books of one device's expert cache, and starts the copies that change it.

    Each layer starts with its most visited experts. The caller must put those where `slots` says.

    Args:
        visits: [layers, experts], how often calibration routed to each expert.
        cached_counts: The number of experts that each layer starts with.
        pools: The pool of each layer. Pools are numbered from 0.
        spare_slots: The number of spare slots in each pool.

    Attributes:
        cached: [layers, experts], which experts are cached.
        slots: [layers, experts], the slot of each expert that is cached, has arrived or is in flight, or `ABSENT`.
        learns: While this is false, as in a warm-up, the eviction policy sees no routing.
    """

    def __init__(
        self,
        *,
        visits: PerExpert,
        cached_counts: Sequence[int],
        pools: Sequence[int],
        spare_slots: int,
        eviction: Eviction,
        start_copy: StartCopy,
        misses_per_copy: float = MISSES_PER_COPY,
    ) -> None:
        ranks = np.argsort(np.argsort(-visits, kind="stable"))
        self.cached: Mask = ranks < np.array(cached_counts)[:, None]
        self.slots = np.full(visits.shape, ABSENT, np.int32)
        self.policy = make_policy(eviction, prior=_fractions_of_layer(visits + 1), cached=self.cached)
        self.misses_per_copy = misses_per_copy
        self.learns = True
        self._pools = np.array(pools)
        self._start_copy = start_copy
        self._copies: dict[_Key, Future[None]] = {}  # These experts are in flight or have arrived.
        self._copy_credit = 0.0
        self._free_slots: list[list[int]] = []
        for pool in range(max(pools) + 1):
            cached_in_pool = self.cached & (self._pools == pool)[:, None]
            count = np.count_nonzero(cached_in_pool)
            self.slots[cached_in_pool] = np.arange(count)
            self._free_slots.append(list(range(count, count + spare_slots)))

    def free_slots(self, layer: int) -> list[int]:
        """Returns the spare slots of a layer's pool that no copy is using. It is the live list, and not a copy."""
        return self._free_slots[self._pools[layer]]

    def table(self) -> NDArray[np.int32]:
        """Returns the slots of the cached experts, and `ABSENT` for the rest. Any other call may change them."""
        return np.where(self.cached, self.slots, ABSENT)

    def observe(self, first_layer: int, experts: NDArray[np.int32], weights: NDArray[np.float32]) -> None:
        """Shows the eviction policy a step's routing, [layers, rows, top-k], in consecutive layers."""
        if not self.learns:
            return
        expert_count = len(self.slots[0])
        layer_count, rows = experts.shape[:2]
        self.policy.observe(
            slice(first_layer, first_layer + layer_count),
            uses=_fractions_of_layer(sum_by_expert(experts, expert_count)),
            scores=_fractions_of_layer(sum_by_expert(experts, expert_count, np.nan_to_num(weights))),
            rows=rows,
        )

    def admit(self, misses: int) -> None:
        """Starts, between steps, to copy the absent experts that most outrank a cached one.

        Copies are rationed: one is allowed for every `misses_per_copy` misses, and `misses` is the last step's number.
        Unused credit carries over to later steps, up to about the number of free slots.
        """
        max_credit = sum(len(free) for free in self._free_slots) + 1
        self._copy_credit = min(self._copy_credit + misses / self.misses_per_copy, max_credit)
        for pool, free in enumerate(self._free_slots):
            count = min(int(self._copy_credit), len(free))
            if count == 0:
                continue
            candidates = self._strongest(pool, self.slots == ABSENT, count)
            victims = self._weakest(pool, self.cached, count)
            for candidate, victim in zip(candidates, victims, strict=False):
                if self._outranks(candidate, victim):
                    self._fetch(candidate)
                    self._copy_credit -= 1

    def schedule_layer(
        self, layer: int, loads: Loads, *, predicted: Sequence[Loads], costs: Sequence[Costs], layer_s: float
    ) -> LayerSchedule:
        """Divides a layer's experts between the CPU and the device, and prefetches for the next layers.

        Args:
            loads: For each of this layer's experts, the number of rows that chose it.
            predicted: The loads that are predicted for the next layers.
            costs: The costs of every layer.
            layer_s: How long a layer has lately taken.
        """
        self._cancel_queued_copies()
        needed = np.zeros_like(self.cached)
        needed[layer] = loads > 0
        needed[layer + 1 : layer + 1 + len(predicted)] = True
        self._promote_arrivals(needed=needed, evictable=self.cached[:layer])

        present = self.slots[layer] != ABSENT
        misses = schedule_misses(
            loads, present, costs[layer], free_slots=len(self.free_slots(layer)), queued_s=self._queued_s(costs)
        )
        for expert in misses.copied.tolist():
            self._fetch((layer, expert))
        table = np.where(loads > 0, self.slots[layer], ABSENT)
        table[misses.offloaded] = ABSENT
        on_device = table != ABSENT
        awaited = [copy for (of_layer, expert), copy in self._copies.items() if of_layer == layer and on_device[expert]]

        self._prefetch(layer + 1, predicted, costs, layer_s=max(layer_s, misses.seconds))
        return LayerSchedule(
            table=table,
            awaited=awaited,
            copied=on_device & ~present,
            prefetched=on_device & present & ~self.cached[layer],
            seconds=misses.seconds,
        )

    def promote_arrivals(self) -> None:
        """Caches or drops, between steps, every expert whose copy has landed."""
        self._promote_arrivals(needed=None, evictable=self.cached)

    def drain(self) -> None:
        """Frees every spare slot, after waiting for the copies that have begun."""
        self._cancel_queued_copies()
        for copy in self._copies.values():
            copy.result()
        self.promote_arrivals()

    def _prefetch(self, first_layer: int, predicted: Sequence[Loads], costs: Sequence[Costs], layer_s: float) -> None:
        """Starts the copies that are expected to save time in the layers from `first_layer` on.

        `predicted` has those layers' loads. Each layer is taken to begin `layer_s` after the one before it.
        """
        predictions = []
        for depth, loads in enumerate(predicted):
            layer = first_layer + depth
            prediction = Prediction(
                loads=loads,
                resident=self.slots[layer] != ABSENT,
                costs=costs[layer],
                free_slots=len(self.free_slots(layer)),
                due_s=(depth + 1) * layer_s,
            )
            predictions.append(prediction)
        for prefetch in choose_prefetches(predictions, self._queued_s(costs)):
            layer = first_layer + prefetch.depth
            if self.free_slots(layer):  # Another layer of its pool may have taken the last.
                self._fetch((layer, prefetch.expert))

    def _cancel_queued_copies(self) -> None:
        """Cancels the copies that have not begun, and frees their slots."""
        for key, copy in list(self._copies.items()):
            if copy.cancel():
                del self._copies[key]
                self._free_slot_of(key)

    def _promote_arrivals(self, *, needed: Mask | None, evictable: Mask) -> None:
        """Lets each expert that has arrived and is not `needed` evict a weaker one, or else drops it.

        `needed` marks the experts that this step may still use, and is None between steps. `evictable` covers the first
        layers. Within a step those are the layers that have run, as the others have yet to show which experts they use.
        """
        arrived = np.zeros_like(self.cached)
        for key, copy in list(self._copies.items()):
            if copy.done() and (needed is None or not needed[key]):
                del self._copies[key]
                copy.result()  # This raises the error of a copy that failed.
                arrived[key] = True
        for pool in np.unique(self._pools[arrived.any(axis=1)]):
            candidates = self._strongest(pool, arrived, int(arrived.sum()))
            victims = self._weakest(pool, evictable, len(candidates))
            for candidate, victim in zip(candidates, victims, strict=False):
                if self._outranks(candidate, victim):
                    self.cached[candidate] = True
                    self.cached[victim] = False
                    self._free_slot_of(victim)
            for candidate in candidates:
                if not self.cached[candidate]:
                    self._free_slot_of(candidate)

    def _outranks(self, key: _Key, other: _Key) -> bool:
        return bool(self.policy.priorities[key] > self.policy.priorities[other])

    def _strongest(self, pool: int, among: Mask, count: int) -> list[_Key]:
        """Returns up to `count` of a pool's experts that are marked in `among`, from the highest priority down."""
        return self._lowest(-self.policy.priorities, pool, among, count)

    def _weakest(self, pool: int, among: Mask, count: int) -> list[_Key]:
        """Returns up to `count` of a pool's experts that are marked in `among`, from the lowest priority up."""
        return self._lowest(self.policy.priorities, pool, among, count)

    def _lowest(self, values: PerExpert, pool: int, among: Mask, count: int) -> list[_Key]:
        """Returns up to `count` of a pool's experts that are marked in `among`, from the lowest of `values` up.

        `among` may cover only the first layers.
        """
        layer_count, expert_count = among.shape
        in_pool = self._pools[:layer_count] == pool
        flat_keys = np.flatnonzero(among & in_pool[:, None])
        flat_values = values.ravel()[flat_keys]
        lowest = np.argpartition(flat_values, count)[:count] if count < len(flat_keys) else np.arange(len(flat_keys))
        in_order = lowest[np.argsort(flat_values[lowest])]
        return [divmod(flat_key, expert_count) for flat_key in flat_keys[in_order].tolist()]

    def _queued_s(self, costs: Sequence[Costs]) -> float:
        """Returns the time that PCIe needs for the copies in flight."""
        return sum(costs[layer].copy_s for (layer, _), copy in self._copies.items() if not copy.done())

    def _fetch(self, key: _Key) -> None:
        """Starts to copy an expert into a spare slot."""
        layer, expert = key
        slot = self.free_slots(layer).pop()
        self.slots[key] = slot
        self._copies[key] = self._start_copy(layer, expert, slot)

    def _free_slot_of(self, key: _Key) -> None:
        """Makes an expert absent, and returns its slot to the pool's spare ones."""
        layer, _ = key
        self.free_slots(layer).append(int(self.slots[key]))
        self.slots[key] = ABSENT
