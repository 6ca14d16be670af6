import random
import re
from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from rapidmoe.coordinator.footprint import Footprint
from rapidmoe.coordinator.placement import make_plan, partition
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.topology import Device, Node, Topology

GIB = 2**30
MODEL = Footprint([GIB // 2] * 3 + [0] * 57 + [GIB], [0] * 3 + [2 * GIB] * 58, [0] * 3 + [3 * GIB] * 58, 36864, 163840)


def host(node_gib=(256, 256), card_gib=(24,) * 7):
    nodes = tuple(Node(n, tuple(range(32 * n, 32 * n + 32)), size * GIB) for n, size in enumerate(node_gib))
    devices = tuple(Device("cpu", index // 4, int(size * GIB)) for index, size in enumerate(card_gib))
    return Topology(nodes, sum(node_gib) * GIB, devices)


def plan_for(topology, **options):
    return make_plan(MODEL, topology, topology.devices, **options)


@pytest.mark.parametrize("seed", range(20))
def test_the_partition_is_as_even_as_brute_force_can_make_it(seed):
    rng = random.Random(seed)
    costs, capacities = [rng.randint(1, 30) for _ in range(9)], [rng.randint(20, 90) for _ in range(rng.randint(1, 5))]

    def fullest(runs):
        return max(sum(costs[layer] for layer in run) / size for run, size in zip(runs, capacities, strict=True))

    runs = partition(costs, capacities)
    assert [layer for run in runs for layer in run] == list(range(9))
    cuts = combinations(range(1, 9), len(capacities) - 1)
    assert fullest(runs) == min(fullest([range(*ends) for ends in pairwise([0, *cut, 9])]) for cut in cuts)


def test_layers_follow_free_bytes_and_residuals_follow_their_device():
    topology = host(card_gib=(24, 24, 9, 24, 24, 24, 24))
    plan = plan_for(topology)
    assert [layer for share in plan.gpu_workers for layer in share.layers] == list(range(61))
    assert len(plan.gpu_workers[2].layers) <= 4
    for share, device in zip(plan.gpu_workers, topology.devices, strict=True):
        refiner = plan.cpu_workers[share.cpu_worker]
        assert share.weight_bytes + len(share.layers) * plan.kv_pages * MODEL.page_bytes <= device.free_bytes
        assert set(share.layers) - {0, 1, 2} <= set(refiner.layers)
        assert (refiner.seat.node, refiner.seat.cpus) == (device.node, topology.nodes[device.node].cpus)
    assert sum(share.weight_bytes for share in plan.cpu_workers) == sum(MODEL.residual_bytes)


def test_the_context_is_32k_or_the_most_that_fits():
    assert plan_for(host()).context == 32768
    tight = host(card_gib=(18.1,) * 7)
    most = plan_for(tight).context
    assert 0 < most < 32768
    assert not plan_for(tight, context=most).shortages
    over = plan_for(tight, context=most + 1)
    assert (bool(over.shortages), over.longest_context) == (True, most)
    with pytest.raises(RapidMoEError, match="at most 163840"):
        plan_for(host(), context=200_000)


def test_buffers_count_against_a_device():
    roomy, cramped = (
        make_plan(replace(MODEL, step_bytes=size), host(), host().devices) for size in (0, 5 * GIB + GIB // 2)
    )
    assert 0 < cramped.longest_context < roomy.longest_context


def test_a_share_too_large_for_its_node_is_left_unbound_and_the_plan_says_why():
    plan = plan_for(host(node_gib=(64, 256)))
    assert [share.seat.node for share in plan.cpu_workers] == [None]
    assert plan.numa.startswith("off, because node 0 has 64.00 GiB")


def test_only_a_thread_with_a_core_to_itself_may_spin():
    def owns(**options):
        return make_plan(MODEL, host(), [Device("cpu", 0)], numa="off", **options).gpu_workers[0].seat.own_cores

    assert owns(cpu_workers=False)
    assert not owns(cpu_workers=False, threads=65)
    assert not owns(cpu_workers=True)


@pytest.mark.parametrize(
    ("topology", "options", "complaint"),
    [
        (host(card_gib=(24, 24)), {}, r"device \d \(cpu\) needs .* and has 24.00 GiB"),
        (host(node_gib=(64, 64)), {}, r"the host needs 17\d.* and has 128.00 GiB free"),
        (host(node_gib=(64, 256)), {"numa": "local"}, "node 0 has 64.00 GiB for a share of"),
    ],
)
def test_what_cannot_work_is_a_shortage_with_its_numbers(topology, options, complaint):
    assert re.search(complaint, plan_for(topology, **options).shortages[0])


@pytest.mark.parametrize(("cores", "refining", "own_cores"), [(32, 28, True), (8, 4, True), (6, 6, False)])
def test_a_gpus_worker_takes_one_core_and_the_cpu_worker_the_rest(cores, refining, own_cores):
    cards = tuple(Device(f"cuda:{n}", 0, 48 * GIB) for n in range(4))
    plan = plan_for(Topology((Node(0, tuple(range(cores)), 512 * GIB),), 512 * GIB, cards))
    assert [share.seat.cpus for share in plan.gpu_workers] == [(cores - 1 - n,) for n in range(4)]
    assert plan.cpu_workers[0].seat.cpus == tuple(range(refining))
    assert {share.seat.own_cores for share in (*plan.gpu_workers, *plan.cpu_workers)} == {own_cores}
