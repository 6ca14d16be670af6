"""Decides which cores each worker's threads run on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import structs

from rapidmoe.protocols.plan import CpuAffinity, Plan
from rapidmoe.protocols.topology import Node, Topology


@dataclass(frozen=True, kw_only=True)
class CoreRequest:
    """Describes a worker that needs cores. With a node of None, it may run on any."""

    node: int | None
    drives_gpu: bool
    is_independent: bool = False  # It is a `cpu` device that needs no CPU worker.


def assign_cores(topology: Topology, workers: Sequence[CoreRequest], threads: int | None) -> list[CpuAffinity]:
    """Returns each worker's affinity. Without `threads`, a worker that computes has one thread for each of its cores.

    A worker that drives a GPU takes one of its node's last cores. It has that core to itself if the node has at least
    twice as many cores as such workers. The other workers of a node all get the same cores, because a `cpu` device and
    the CPU worker that refines for it work in turn and never at once. But devices that refine for themselves do work
    at once, so each starts where the threads of the one before it end.
    """
    cpus_by_worker = []
    for index, worker in enumerate(workers):
        cores = [cpu for node in topology.nodes if worker.node in (None, node.id) for cpu in node.cpus]
        drivers = [n for n, other in enumerate(workers) if other.drives_gpu and other.node == worker.node]
        if worker.drives_gpu:
            from_the_end = drivers.index(index) % len(cores)
            cpus_by_worker.append([cores[-1 - from_the_end]])
            continue
        if len(cores) >= 2 * len(drivers):
            cores = cores[: len(cores) - len(drivers)]
        count = threads or len(cores)
        first = count * sum(other.is_independent and other.node == worker.node for other in workers[:index])
        cpus_by_worker.append([cores[(first + thread) % len(cores)] for thread in range(count)])

    threads_by_cpu = Counter(cpu for cpus in cpus_by_worker for cpu in cpus)
    return [
        CpuAffinity(node=worker.node, cpus=tuple(cpus), own_cores=all(threads_by_cpu[cpu] == 1 for cpu in cpus))
        for worker, cpus in zip(workers, cpus_by_worker, strict=True)
    ]


def pinned_cores(plan: Plan) -> set[int]:
    """Returns the cores that the plan's workers pin threads to."""
    affinities = [worker.affinity for worker in plan.gpu_workers] + [worker.affinity for worker in plan.cpu_workers]
    return {cpu for affinity in affinities if affinity.node is not None for cpu in affinity.cpus}


def move_to_idle_cores(plan: Plan, nodes: Sequence[Node], launches: Mapping[int, int]) -> Plan:
    """Swaps the plan's cores for others of the same node that fewer RapidMoE servers on this host have claimed.

    `launches` gives the number of those servers for each core. Among equally busy cores, the planned ones stay.
    """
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
        gpu_workers=tuple(structs.replace(worker, affinity=moved(worker.affinity)) for worker in plan.gpu_workers),
        cpu_workers=tuple(structs.replace(worker, affinity=moved(worker.affinity)) for worker in plan.cpu_workers),
    )
