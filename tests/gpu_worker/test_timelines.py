import itertools
from dataclasses import replace

import numpy as np
import pytest

from rapidmoe.gpu_worker.cache.timelines import Costs, Prediction, prefetches, split_misses

COSTS = Costs(cpu_s=88, cpu_row_s=25, gpu_s=14, gpu_row_s=1, stage_s=100, copy_s=385)


def finish(loads, resident, on_gpu, costs, queued_s):
    """Of one assignment, event by event."""
    cpu = link = 0.0
    for expert in np.flatnonzero(loads):
        if not on_gpu[expert]:
            cpu += costs.cpu_s + costs.cpu_row_s * loads[expert]
        elif not resident[expert]:
            cpu, link = cpu + costs.stage_s, max(link, queued_s) + costs.copy_s
    return max(cpu, link + sum(costs.gpu_s + costs.gpu_row_s * load for load in loads[on_gpu] if load))


def random_case(random):
    loads = (random.pareto(1.5, 8) * random.choice([2, 10, 60])).astype(np.int64)
    costs = Costs(*np.array(list(vars(COSTS).values())) * np.exp(random.normal(0, 1, 6)))
    return loads, random.random(8) < random.random(), costs, int(random.integers(9)), random.choice([0, 300.0])


def test_the_split_is_within_a_few_percent_of_the_best_of_all_assignments():
    random, ratios = np.random.default_rng(0), []
    every = np.array(list(itertools.product([False, True], repeat=8)))
    while len(ratios) < 200:
        loads, resident, costs, free, queued_s = case = random_case(random)
        if not loads.any():
            continue
        split, on_gpu = split_misses(*case), resident.copy()
        on_gpu[split.copied], on_gpu[split.lent] = True, False
        assert len(split.copied) <= free
        assert split.seconds == pytest.approx(finish(loads, resident, on_gpu, costs, queued_s))
        allowed = every[(every & ~resident & (loads > 0)).sum(1) <= free]
        ratios.append(split.seconds / min(finish(loads, resident, each, costs, queued_s) for each in allowed))
    print(f"\nover the optimum: {np.mean(ratios) - 1:.2%} on average, {max(ratios) - 1:.1%} at worst")
    assert min(ratios) > 1 - 1e-9
    assert np.mean(ratios) < 1.1


def test_one_rows_misses_stay_on_the_cpu_and_a_heavy_one_is_copied():
    absent = np.zeros(4, bool)
    assert not len(split_misses(np.array([1, 1, 1, 0]), absent, COSTS, 4).copied)
    assert split_misses(np.array([1, 90, 1, 0]), absent, COSTS, 4).copied.tolist() == [1]


def test_an_idle_cpu_takes_the_lightest_residents():
    assert split_misses(np.array([50, 1, 70]), np.ones(3, bool), replace(COSTS, gpu_row_s=2), 0).lent.tolist() == [1]


def outlook(loads, due_s=1e9, costs=COSTS):
    return Prediction(np.array(loads), np.zeros(len(loads), bool), costs, 4, due_s)


def test_prefetch_takes_what_saves_most_whatever_its_layer_and_nothing_that_saves_less_than_it_costs():
    assert list(prefetches([outlook([0, 4, 0]), outlook([0, 0, 9]), outlook([1, 0, 0])], 0)) == [(1, 2), (0, 1)]


def test_prefetch_counts_what_is_queued_and_how_soon_the_layer_comes():
    ahead = [outlook(loads, due_s, replace(COSTS, stage_s=1)) for loads, due_s in (([99, 99, 99], 800), ([5], 1600))]
    assert [place for place, _ in prefetches(ahead, 0)] == [0, 0, 1]
    assert [place for place, _ in prefetches(ahead, 400)] == [0, 1]
    assert not list(prefetches(ahead, 1300))
