"""Loading runs on every core, within a bound on its temporaries."""

import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from rapidmoe.weights import synthetic
from rapidmoe.weights.expert_reader import read_experts
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.parallel import on_all_cores, prefetched

from support.kernels import make_host

CORES = 6
MIB = 1 << 20
EXPERTS = synthetic.block_experts(np.random.default_rng(0), (2 * CORES, 32, 256), (Kind.Q4_K, Kind.Q6_K, Kind.Q8_0))


@pytest.fixture(autouse=True)
def _six_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(CORES)))


def in_groups_of(count, work):
    """Wraps `work` so that it fails unless exactly `count` threads run it, and all at the same time."""
    barrier = threading.Barrier(count, timeout=30)
    threads = set()

    def together(item):
        threads.add(threading.get_ident())
        barrier.wait()
        assert len(threads) == count
        return work(item)

    return together


@pytest.mark.parametrize("run", [on_all_cores, prefetched])
@pytest.mark.parametrize(("item_bytes", "threads"), [(MIB, CORES), (200 * MIB, 2), (2000 * MIB, 1)])
def test_as_many_items_run_at_once_as_the_cores_and_the_memory_allow(run, item_bytes, threads):
    assert list(run(in_groups_of(threads, str), range(24), item_bytes)) == list(map(str, range(24)))


@pytest.mark.parametrize("run", [on_all_cores, prefetched])
def test_an_items_error_reaches_the_caller(run):
    with pytest.raises(ZeroDivisionError):
        list(run(lambda item: 1 / (item - 9), range(24), MIB))


def test_a_nested_call_starts_no_threads():
    def threads_used(_):
        return {threading.get_ident(), *on_all_cores(lambda _: threading.get_ident(), range(8))}

    assert [len(threads) for threads in on_all_cores(threads_used, range(3))] == [1, 1, 1]


def test_prefetching_does_not_run_away_from_a_slow_caller():
    taken = []
    items = (taken.append(item) or item for item in range(100))
    for item in prefetched(int, items, MIB):
        assert len(taken) <= item + 1 + CORES


def test_a_host_reads_experts_on_all_cores():
    source = SimpleNamespace(format=EXPERTS.format, count=EXPERTS.count, planes=in_groups_of(CORES, EXPERTS.planes))
    make_host(1).hold_experts(source)


def test_experts_for_a_gpu_are_read_on_all_cores_and_arrive_in_order():
    source = SimpleNamespace(format=EXPERTS.format, planes=in_groups_of(CORES, EXPERTS.planes))
    wanted = [7, 0, 11, 3, 4, 2]
    for expert, planes in zip(wanted, read_experts(source, wanted), strict=True):
        for found, stored in zip(planes, EXPERTS.planes(expert), strict=True):
            assert found.flags.c_contiguous
            np.testing.assert_array_equal(found, stored)
