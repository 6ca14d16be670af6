"""Decides which expert is in which slot. Layers are numbered by their place among those that are partly resident.

Layers of one format share a pool of slots. Beyond its cached experts a pool has spare slots, and every copy goes into
one of those. So no slot that a step may read is ever written, and an eviction is only a change of names:

    absent --send--> flying --lands--> visiting --outranks the weakest, which becomes absent--> cached
                       |                  |
                       +--recalled        +--does not-->  absent

Every method must be called while the device is idle.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rapidmoe.gpu_worker.cache.eviction import Scores, named_policy
from rapidmoe.gpu_worker.cache.timelines import Costs, Loads, Mask, Prediction, prefetches, split_misses
from rapidmoe.protocols.plan import Eviction

Send = Callable[[int, int, int], "Future[None]"]  # a layer's expert, to a slot

# Staging a base takes the CPU about twice as long as computing it for one row, so copies between steps are rationed.
MISSES_A_COPY = 64


class Arrangement(NamedTuple):
    """Of one layer in one step. The masks are by expert."""

    table: NDArray[np.int32]
    awaited: list["Future[None]"]  # before the device may use the table
    copied: Mask
    prefetched: Mask
    seconds: float


def tally(experts: NDArray[np.int32], count: int, weights: NDArray[np.float32] | None = None) -> NDArray[np.float64]:
    """From [layers, ...] to [layers, count]: how often each expert occurs, or the sum of its weights."""
    keys = experts.reshape(len(experts), -1) + count * np.arange(len(experts))[:, None]
    sums = np.bincount(keys.ravel(), None if weights is None else weights.ravel(), len(experts) * count)
    return sums.reshape(len(experts), count).astype(np.float64)


class SlotAllocator:
    def __init__(
        self, visits: Scores, counts: Sequence[int], pools: Sequence[int], spare: int, eviction: Eviction, send: Send
    ) -> None:
        """Each layer starts with its `counts` most visited experts, which the caller puts where `slots` says."""
        ranks = np.argsort(np.argsort(-visits, kind="stable"))
        self.cached: Mask = ranks < np.array(counts)[:, None]
        self.slots = np.full(visits.shape, -1, np.int32)
        self.policy = named_policy(eviction, (visits + 1) / (visits + 1).sum(1, keepdims=True), self.cached)
        self.misses_a_copy: float = MISSES_A_COPY
        self.learns = True
        self._pools, self._send = np.array(pools), send
        self._free: list[list[int]] = []
        for pool in range(max(pools) + 1):
            held = np.count_nonzero(mine := self.cached & (self._pools == pool)[:, None])
            self.slots[mine] = np.arange(held)
            self._free.append(list(range(held, held + spare)))
        self._guests: dict[tuple[int, int], Future[None]] = {}  # flying or visiting
        self._credit = 0.0

    def free_slots(self, layer: int) -> list[int]:
        return self._free[self._pools[layer]]

    def table(self) -> NDArray[np.int32]:
        """Of the cached experts, which stay until the next call of any other method."""
        return np.where(self.cached, self.slots, -1)

    def observe(self, first: int, experts: NDArray[np.int32], weights: NDArray[np.float32]) -> None:
        """A step's routing [layers, T, K], from layer `first` on."""
        if not self.learns:
            return
        sums = (tally(experts, len(self.slots[0]), each) for each in (None, np.nan_to_num(weights)))
        uses, scores = (each / (each.sum(1, keepdims=True) + 1e-30) for each in sums)
        self.policy.observe(slice(first, first + len(experts)), uses, scores, experts.shape[1])

    def admit(self, misses: int) -> None:
        """Between steps: sends for the absent experts that most outrank a cached one."""
        self._credit = min(self._credit + misses / self.misses_a_copy, sum(map(len, self._free)) + 1)
        for pool, free in enumerate(self._free):
            if count := min(int(self._credit), len(free)):
                absent = self._ranked(pool, self.slots < 0, count, best=True)
                for key, weakest in zip(absent, self._ranked(pool, self.cached, count, best=False), strict=False):
                    if self.policy.priorities[key] > self.policy.priorities[weakest]:
                        self._fetch(*key)
                        self._credit -= 1

    def arrange(
        self, layer: int, loads: Loads, foreseen: Sequence[Loads], costs: Sequence[Costs], period_s: float
    ) -> Arrangement:
        """Splits a layer's misses, and prefetches for the next, whose loads are `foreseen`. `costs` are by layer."""
        self.recall()
        needed = np.zeros_like(self.cached)
        needed[layer], needed[layer + 1 : layer + 1 + len(foreseen)] = loads > 0, True
        self.settle(needed, passed=layer)
        present = self.slots[layer] >= 0
        split = split_misses(loads, present, costs[layer], len(self.free_slots(layer)), self._queued_s(costs))
        for expert in split.copied.tolist():
            self._fetch(layer, expert)
        table = np.where(loads > 0, self.slots[layer], -1)
        table[split.lent] = -1
        awaited = [copy for (at, expert), copy in self._guests.items() if at == layer and table[expert] >= 0]

        later, period_s = range(layer + 1, layer + 1 + len(foreseen)), max(period_s, split.seconds)
        ahead = [
            Prediction(expected, self.slots[at] >= 0, costs[at], len(self.free_slots(at)), (at - layer) * period_s)
            for at, expected in zip(later, foreseen, strict=True)
        ]
        for place, expert in prefetches(ahead, self._queued_s(costs)):
            if self.free_slots(later[place]):
                self._fetch(later[place], expert)
        used = table >= 0
        return Arrangement(table, awaited, used & ~present, used & present & ~self.cached[layer], split.seconds)

    def recall(self) -> None:
        """Calls off the copies that have not begun."""
        for key in [key for key, copy in self._guests.items() if copy.cancel()]:
            del self._guests[key]
            self._vacate(key)

    def drain(self) -> None:
        """Frees every spare slot."""
        self.recall()
        for copy in self._guests.values():
            copy.result()
        self.settle()

    def settle(self, needed: Mask | None = None, passed: int | None = None) -> None:
        """Each visitor that is not `needed` takes a cached expert's place, or leaves.

        Within a step it may displace only those of the layers `passed`. The others have yet to show what they use.
        """
        leaving = np.zeros_like(self.cached)
        for key in [key for key, copy in self._guests.items() if copy.done() and (needed is None or not needed[key])]:
            self._guests.pop(key).result()
            leaving[key] = True
        for pool in np.unique(self._pools[leaving.any(1)]):
            visitors = self._ranked(pool, leaving, int(leaving.sum()), best=True)
            weakest = self._ranked(pool, self.cached[:passed], len(visitors), best=False)
            for key, other in zip(visitors, weakest, strict=False):
                if self.policy.priorities[key] > self.policy.priorities[other]:
                    self.cached[key], self.cached[other] = True, False
                    self._vacate(other)
            for key in (key for key in visitors if not self.cached[key]):
                self._vacate(key)

    def _ranked(self, pool: int, among: Mask, count: int, best: bool) -> list[tuple[int, int]]:
        """Up to `count` of a pool's experts, from the best down or from the worst up."""
        keys = np.flatnonzero(among & (self._pools[: len(among)] == pool)[:, None])
        ranks = self.policy.priorities.ravel()[keys] * (-1 if best else 1)
        first = np.argpartition(ranks, count)[:count] if count < len(keys) else np.arange(len(keys))
        return [divmod(key, among.shape[1]) for key in keys[first[np.argsort(ranks[first])]].tolist()]

    def _queued_s(self, costs: Sequence[Costs]) -> float:
        return sum(costs[layer].copy_s for (layer, _), copy in self._guests.items() if not copy.done())

    def _fetch(self, layer: int, expert: int) -> None:
        self.slots[layer, expert] = slot = self.free_slots(layer).pop()
        self._guests[layer, expert] = self._send(layer, expert, slot)

    def _vacate(self, key: tuple[int, int]) -> None:
        self.free_slots(key[0]).append(int(self.slots[key]))
        self.slots[key] = -1
