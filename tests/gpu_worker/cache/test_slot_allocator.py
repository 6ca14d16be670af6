from collections import deque
from concurrent.futures import Future
from typing import get_args

import numpy as np
import pytest

from rapidmoe.gpu_worker.cache.slot_allocator import SlotAllocator
from rapidmoe.protocols.plan import Eviction

from support.caching import COSTS

LAYERS, EXPERTS, SPARE, POOLS = 5, 9, 3, [0, 1, 0, 0, 1]


class Link:
    """It holds what each slot of each pool really contains, and moves only when it is told to."""

    def __init__(self):
        self.contents, self.queue, self.in_use = {}, deque(), set()

    def send(self, layer, expert, slot):
        self.queue.append((copy := Future(), (POOLS[layer], slot), (layer, expert)))
        return copy

    def advance(self):
        """Begins a copy, or ends it."""
        if not self.queue:
            return
        copy, slot, key = self.queue[0]
        if copy.running():
            self.contents[slot] = key
            self.queue.popleft()[0].set_result(None)
        elif copy.set_running_or_notify_cancel():
            assert slot not in self.in_use
            self.contents[slot] = "half-written"
        else:
            self.queue.popleft()

    def read(self, layer, table, turns):
        """As a device does, while the link goes on."""
        self.in_use = {(POOLS[layer], slot) for slot in table if slot >= 0}
        for _ in range(turns + 1):
            assert all(self.contents[POOLS[layer], slot] == (layer, e) for e, slot in enumerate(table) if slot >= 0)
            self.advance() if turns else None
        self.in_use = set()


@pytest.mark.parametrize("eviction", get_args(Eviction))
@pytest.mark.parametrize("seed", range(6))
def test_no_slot_is_read_half_written_or_written_in_use_and_none_is_lost(eviction, seed):
    random, link = np.random.default_rng(seed), Link()
    counts = random.integers(0, 6, LAYERS).tolist()
    allocator = SlotAllocator(
        visits=random.random((LAYERS, EXPERTS)),
        cached_counts=counts,
        pools=POOLS,
        spare_slots=SPARE,
        eviction=eviction,
        start_copy=link.send,
    )
    allocator.misses_per_copy = 2
    link.contents = {(POOLS[at], allocator.slots[at, e]): (at, e) for at, e in np.argwhere(allocator.cached).tolist()}
    for _ in range(60):
        allocator.promote_arrivals()
        experts = np.argsort(random.random((LAYERS, random.integers(1, 9), EXPERTS)) * np.arange(1, 10))[..., :3]
        weights, loads = random.random(experts.shape), [np.bincount(e.ravel(), minlength=EXPERTS) for e in experts]
        if random.random() < 0.5:
            for layer, table in enumerate(allocator.table()):
                link.read(layer, table, random.integers(3))
            allocator.observe(0, experts, weights)
            allocator.admit(10)
            continue
        for layer in range(LAYERS):
            allocator.observe(layer, experts[layer][None], weights[layer][None])
            schedule = allocator.schedule_layer(
                layer, loads[layer], predicted=loads[layer + 1 : layer + 4], costs=[COSTS] * LAYERS, layer_s=1e-4
            )
            while not all(copy.done() for copy in schedule.awaited):
                link.advance()
            link.read(layer, schedule.table, random.integers(4))
    while link.queue:
        link.advance()
    allocator.drain()
    for pool in (0, 1):
        mine, size = np.array(POOLS) == pool, sum(n for n, each in zip(counts, POOLS, strict=True) if each == pool)
        assert allocator.cached[mine].sum() == size
        assert sorted([*allocator.slots[mine][allocator.cached[mine]], *allocator.free_slots(pool)]) == list(
            range(size + SPARE)
        )


def cached_after(eviction, steps, visits=(3, 2, 1, 0)):
    """One layer, two slots, and copies that land at once. A step is an expert and its weight, beside expert 0."""
    (landed := Future()).set_result(None)
    allocator = SlotAllocator(
        visits=np.array([visits], float),
        cached_counts=[2],
        pools=[0],
        spare_slots=2,
        eviction=eviction,
        start_copy=lambda *_: landed,
    )
    allocator.misses_per_copy = 1
    for expert, weight in steps:
        allocator.observe(0, np.array([[[0, expert]]]), np.array([[[1 - weight, weight]]]))
        allocator.admit(1)
        allocator.promote_arrivals()
    return np.flatnonzero(allocator.cached[0]).tolist()


def test_a_cache_starts_with_the_experts_that_calibration_visited_most():
    assert cached_after("static", [], visits=(0, 7, 1, 5)) == [1, 3]


@pytest.mark.parametrize(
    ("steps", "kept"),
    [
        ([(1, 0.4)] * 40 + [(3, 0.01)], {"lru": 3, "score": 1, "recent": 1, "frequency": 1}),
        ([(1, 0.4)] * 40 + [(3, 0.45)], {"lru": 3, "score": 3, "recent": 1, "frequency": 1}),
        ([(2, 0.01), (2, 0.01), (3, 0.4)] * 50, {"lru": 3, "score": 3, "recent": 3, "frequency": 2}),
    ],
    ids=["one weak hit", "one strong hit", "often weak against seldom strong"],
)
def test_each_policy_keeps_what_it_values(steps, kept):
    assert {name: cached_after(name, steps)[1] for name in get_args(Eviction)} == kept | {"static": 1}


def test_the_newest_step_does_not_count_under_recent():
    steps = [(3, 0.45)] * 60
    delays = {
        name: next(n for n in range(60) if 3 in cached_after(name, steps[:n], (0, 0, 0, 0)))
        for name in ("recent", "frequency")
    }
    assert delays == {"frequency": 1, "recent": 2}


def test_copies_between_steps_are_rationed_by_the_misses():
    sent = []
    allocator = SlotAllocator(
        visits=np.zeros((1, 9)),
        cached_counts=[4],
        pools=[0],
        spare_slots=4,
        eviction="lru",
        start_copy=lambda *what: sent.append(what) or Future(),
    )
    allocator.observe(0, np.array([[[5, 6, 7, 8]]]), np.ones((1, 1, 4)))
    assert [allocator.admit(misses) or len(sent) for misses in (63, 1, 32, 96, 1000)] == [0, 1, 1, 3, 4]
