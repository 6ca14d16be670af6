import itertools
from dataclasses import replace

import numpy as np
import pytest

from rapidmoe.gpu_worker.cache.timelines import Costs, Prediction, choose_prefetches, schedule_misses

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
    factors = np.exp(random.normal(0, 1, 6))
    costs = Costs(
        **{name: seconds * factor for (name, seconds), factor in zip(vars(COSTS).items(), factors, strict=True)}
    )
    return loads, random.random(8) < random.random(), costs, int(random.integers(9)), random.choice([0, 300.0])


def test_the_schedule_is_within_a_few_percent_of_the_best_of_all_assignments():
    random, ratios = np.random.default_rng(0), []
    every = np.array(list(itertools.product([False, True], repeat=8)))
    while len(ratios) < 200:
        loads, resident, costs, free, queued_s = random_case(random)
        if not loads.any():
            continue
        schedule, on_gpu = schedule_misses(loads, resident, costs, free_slots=free, queued_s=queued_s), resident.copy()
        on_gpu[schedule.copied], on_gpu[schedule.offloaded] = True, False
        assert len(schedule.copied) <= free
        assert schedule.seconds == pytest.approx(finish(loads, resident, on_gpu, costs, queued_s))
        allowed = every[(every & ~resident & (loads > 0)).sum(1) <= free]
        ratios.append(schedule.seconds / min(finish(loads, resident, each, costs, queued_s) for each in allowed))
    print(f"\nover the optimum: {np.mean(ratios) - 1:.2%} on average, {max(ratios) - 1:.1%} at worst")
    assert min(ratios) > 1 - 1e-9
    assert np.mean(ratios) < 1.1


def test_one_rows_misses_stay_on_the_cpu_and_a_heavy_one_is_copied():
    absent = np.zeros(4, bool)
    assert not len(schedule_misses(np.array([1, 1, 1, 0]), absent, COSTS, free_slots=4).copied)
    assert schedule_misses(np.array([1, 90, 1, 0]), absent, COSTS, free_slots=4).copied.tolist() == [1]


def test_an_idle_cpu_takes_the_lightest_residents():
    assert schedule_misses(
        np.array([50, 1, 70]), np.ones(3, bool), replace(COSTS, gpu_row_s=2), free_slots=0
    ).offloaded.tolist() == [1]


def prediction(loads, due_s=1e9, costs=COSTS):
    return Prediction(
        loads=np.array(loads), resident=np.zeros(len(loads), bool), costs=costs, free_slots=4, due_s=due_s
    )


def test_prefetch_takes_what_saves_most_whatever_its_layer_and_nothing_that_saves_less_than_it_costs():
    assert list(choose_prefetches([prediction([0, 4, 0]), prediction([0, 0, 9]), prediction([1, 0, 0])], 0)) == [
        (1, 2),
        (0, 1),
    ]


def test_prefetch_counts_what_is_queued_and_how_soon_the_layer_comes():
    ahead = [prediction(loads, due_s, replace(COSTS, stage_s=1)) for loads, due_s in (([99, 99, 99], 800), ([5], 1600))]
    assert [depth for depth, _ in choose_prefetches(ahead, 0)] == [0, 0, 1]
    assert [depth for depth, _ in choose_prefetches(ahead, 400)] == [0, 1]
    assert not list(choose_prefetches(ahead, 1300))
