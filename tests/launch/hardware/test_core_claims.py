"""The cores here do not exist, so that no real launch on this host has claims on them."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from rapidmoe.coordinator.planner.cores import pinned_cores
from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.inputs import PlanInputs, PlanOptions
from rapidmoe.coordinator.planner.make_plan import make_plan
from rapidmoe.launch.hardware.core_claims import claiming_cores
from rapidmoe.protocols.topology import DeviceInfo, Node, Topology
from rapidmoe.store.bundle import Bundle

CORES = tuple(range(8 * os.getpid() + 4096, 8 * os.getpid() + 4100))
NODES = (Node(0, CORES, 2**36),)


@pytest.fixture
def claim(bundle):
    def claiming(threads, device=None):
        inputs = PlanInputs(
            model=Footprint.of(Bundle(bundle).spec),
            topology=Topology(NODES, 2**36),
            devices=[device or DeviceInfo("cpu", 0)],
            options=PlanOptions(threads=threads),
        )
        return claiming_cores(make_plan(inputs), NODES)

    return claiming


def test_simultaneous_launches_share_no_core_while_one_is_free_and_then_share_evenly(claim):
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            plans = pool.map(stack.enter_context, [claim(1) for _ in CORES])
            assert sorted(cpu for plan in plans for cpu in pinned_cores(plan)) == list(CORES)


def test_the_core_that_drives_a_gpu_is_claimed_too(claim):
    gpu = DeviceInfo("cuda:0", 0, 2**34)
    with claim(1, gpu) as first, claim(1, gpu) as second:
        assert pinned_cores(first) | pinned_cores(second) == set(CORES)


def test_a_launch_that_has_ended_leaves_the_others_claims_counted(claim):
    with ExitStack() as staying:
        with claim(4):
            first = staying.enter_context(claim(2))
        with claim(2) as second:
            assert pinned_cores(first).isdisjoint(pinned_cores(second))


def test_a_killed_launch_frees_its_cores(claim):
    def hold():
        with claim(1):
            claimed.set()
            signal.pause()

    context = multiprocessing.get_context("fork")
    claimed = context.Event()
    holder = context.Process(target=hold)
    holder.start()
    try:
        assert claimed.wait(60)
        with claim(1) as plan:
            assert pinned_cores(plan) == {CORES[1]}
    finally:
        holder.kill()
        holder.join()
    with claim(1) as plan:
        assert pinned_cores(plan) == {CORES[0]}
