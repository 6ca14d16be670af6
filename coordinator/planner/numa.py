"""Decides which nodes hold what the host holds, and which cores each worker gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from msgspec import structs

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.protocols.plan import CpuAffinity, Plan, gib
from rapidmoe.protocols.topology import DeviceInfo, Node, Topology

NumaMode = Literal["auto", "local", "spread", "off"]


class Shard(NamedTuple):
    """What one CPU worker holds."""

    node: int | None
    devices: list[int]  # of whose layers
    neurons: range


class Division(NamedTuple):
    nodes: list[int | None]  # of the GPU workers
    holdings: list[Shard]
    lack: str | None  # why it cannot work


def divide(
    mode: NumaMode, model: Footprint, topology: Topology, devices: Sequence[DeviceInfo], own: list[int], held: list[int]
) -> Division:
    """For each device, `own` is the host memory that it takes itself, and `held` what CPU workers hold for it."""
    everything, whole = list(range(len(devices))), range(model.width)
    if mode == "off":
        return Division([None] * len(devices), [Shard(None, everything, whole)], None)
    usable = [node for node in topology.nodes if node.cpus and node.memory_bytes]
    nodes: list[int | None] = [device.node for device in devices]
    if mode == "local":
        options = [[Shard(node, [n for n in everything if nodes[n] == node], whole) for node in dict.fromkeys(nodes)]]
    elif not usable:
        return Division([None] * len(devices), [Shard(None, everything, whole)], "no node has both CPUs and memory")
    else:
        nodes = [node if any(each.id == node for each in usable) else usable[0].id for node in nodes]
        left = [node.memory_bytes - sum(own[n] for n in everything if nodes[n] == node.id) for node in usable]
        by_cores, by_memory = [len(node.cpus) for node in usable], [max(size, 1) for size in left]
        options = [_slices(model, usable, weights, everything) for weights in (by_cores, by_memory)]

    def lack(holdings: list[Shard]) -> str | None:
        needs: Counter[int | None] = Counter()
        for node, size in zip(nodes, own, strict=True):
            needs[node] += size
        for node, served, neurons in holdings:
            needs[node] += sum(held[n] for n in served) * len(neurons) // model.width
        for each in (each for each in topology.nodes if each.id in needs):
            if not each.cpus:
                return f"node {each.id} has no CPUs"
            if needs[each.id] > each.memory_bytes:
                return f"node {each.id} has {gib(each.memory_bytes)} for a share of {gib(needs[each.id])}"
        return None

    holdings = next((each for each in options if not lack(each)), options[-1])
    return Division(nodes, holdings, lack(holdings))


def _slices(model: Footprint, nodes: list[Node], weights: list[int], devices: list[int]) -> list[Shard]:
    """A node whose share comes to no neurons gets no worker."""
    step = model.slice_neurons
    inner = [
        min(round(model.width * part / sum(weights) / step) * step, model.width) for part in accumulate(weights[:-1])
    ]
    edges = pairwise([0, *inner, model.width])
    return [Shard(node.id, devices, range(*ends)) for node, ends in zip(nodes, edges, strict=True) if range(*ends)]


def seats(topology: Topology, nodes: list[int | None], on_gpu: list[bool], threads: int | None) -> list[CpuAffinity]:
    """A worker that drives a GPU takes one core, for itself if its node has twice as many as all those take.

    The others on a node all get the same cores: a `cpu` device and its refiner work in turn, never at once.
    """
    taken = []
    for index, wanted in enumerate(nodes):
        cores = [cpu for node in topology.nodes if wanted in (None, node.id) for cpu in node.cpus]
        drivers = [n for n, node in enumerate(nodes) if node == wanted and on_gpu[n]]
        if on_gpu[index]:
            taken.append([cores[-1 - drivers.index(index) % len(cores)]])
            continue
        cores = cores[: len(cores) - len(drivers)] if len(cores) >= 2 * len(drivers) else cores
        taken.append([cores[thread % len(cores)] for thread in range(threads or len(cores))])
    users = Counter(cpu for cpus in taken for cpu in cpus)
    return [
        CpuAffinity(node, tuple(cpus), all(users[cpu] == 1 for cpu in cpus))
        for node, cpus in zip(nodes, taken, strict=True)
    ]


def pinned_cores(plan: Plan) -> set[int]:
    """Returns the cores that the plan's workers pin threads to."""
    all_seats = [share.affinity for share in plan.gpu_workers] + [share.affinity for share in plan.cpu_workers]
    return {cpu for affinity in all_seats if affinity.node is not None for cpu in affinity.cpus}


def move_to_idle_cores(plan: Plan, nodes: Sequence[Node], launches: Mapping[int, int]) -> Plan:
    """Swaps the plan's cores for others of the same node that fewer launches use. `launches` counts them by core."""
    planned = pinned_cores(plan)
    moves: dict[int, int] = {}
    for node in nodes:
        ours = planned.intersection(node.cpus)
        idlest_first = sorted(node.cpus, key=lambda cpu: (launches[cpu], cpu not in planned))
        chosen = set(idlest_first[: len(ours)])
        moves.update(zip(sorted(ours - chosen), sorted(chosen - ours), strict=True))

    def moved(affinity: CpuAffinity) -> CpuAffinity:
        return structs.replace(affinity, cpus=tuple(moves.get(cpu, cpu) for cpu in affinity.cpus))

    return structs.replace(
        plan,
        gpu_workers=tuple(structs.replace(share, affinity=moved(share.affinity)) for share in plan.gpu_workers),
        cpu_workers=tuple(structs.replace(share, affinity=moved(share.affinity)) for share in plan.cpu_workers),
    )
