"""Makes the plan from a model's sizes and a host's topology. Plain functions over integers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal

from rapidmoe.coordinator.footprint import Footprint
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import PAGE_TOKENS, SPARE_PAGES, STEP_ROWS, CpuShare, GpuShare, Plan, Seat, pages_for
from rapidmoe.protocols.topology import Device, Topology

NumaMode = Literal["auto", "local", "off"]

DEFAULT_CONTEXT = 32768
_CUDA_BYTES = 640 << 20  # allowed for a CUDA context, its kernels and the graphs
_WORKER_BYTES, _CUDA_WORKER_BYTES = 256 << 20, 1 << 30  # of the host's memory, for a GPU worker's Python and torch


def partition(costs: Sequence[int], capacities: Sequence[int]) -> list[range]:
    """Consecutive, non-empty runs of layers, one a device, that leave the fullest device as empty as can be."""
    totals = [0, *accumulate(costs)]

    @cache
    def best(device: int, first: int) -> tuple[list[float], list[int]]:
        """How full the devices from here on are, fullest first, and where each one's run ends."""
        later = len(capacities) - 1 - device
        options = []
        for end in range(first + 1, len(costs) - later + 1) if later else [len(costs)]:
            loads, ends = best(device + 1, end) if later else ([], [])
            load = (totals[end] - totals[first]) / max(capacities[device], 1)
            options.append((sorted([load, *loads], reverse=True), [end, *ends]))
        return min(options)

    return [range(first, end) for first, end in pairwise([0, *best(0, 0)[1]])]


def make_plan(
    model: Footprint,
    topology: Topology,
    devices: Sequence[Device],
    *,
    numa: NumaMode = "auto",
    threads: int | None = None,
    context: int | None = None,
    cpu_workers: bool = True,
) -> Plan:
    """Without `cpu_workers`, each GPU worker refines for itself. What does not fit is planned too, with `shortages`."""
    if len(devices) > len(model.other_bytes):
        raise RapidMoEError(f"The model's {len(model.other_bytes)} layers cannot occupy {len(devices)} devices.")
    if context is not None and context > model.max_positions:
        raise RapidMoEError(f"--context is {context}, but the model was made for at most {model.max_positions} tokens.")
    on_gpu = [device.name != "cpu" for device in devices]
    workers = (model.mailbox_bytes + (_CUDA_WORKER_BYTES if cuda else _WORKER_BYTES) for cuda in on_gpu)
    host_bytes = sum(model.residual_bytes) + model.embedding_bytes + sum(workers)
    on_host = sum(device.free_bytes is None for device in devices)
    free = [device.free_bytes or max(topology.free_bytes - host_bytes, 0) // on_host for device in devices]
    buffers = [model.step_bytes + _CUDA_BYTES * cuda for cuda in on_gpu]
    runs, context, longest = _fit(model, [room - taken for room, taken in zip(free, buffers, strict=True)], context)

    def total(by_layer: Sequence[int], layers: Sequence[int]) -> int:
        return sum(by_layer[layer] for layer in layers)

    needs: Counter[int] = Counter()
    for device, run, buffer in zip(devices, runs, buffers, strict=True):
        own = 0 if device.free_bytes else total(_costs(model, pages_for(context)), run) + buffer
        needs[device.node] += own + total(model.residual_bytes, run)
        host_bytes += own
    lack = None if numa == "off" else _node_lacking(topology, needs)
    nodes = [None if lack or numa == "off" else device.node for device in devices]
    served = list(dict.fromkeys(nodes)) if cpu_workers else []
    seats = _seats(topology, nodes + served, on_gpu + [False] * len(served), threads)

    gpus = [
        GpuShare(
            device.name,
            tuple(run),
            seat,
            served.index(seat.node) if cpu_workers else None,
            base_bytes=total(model.base_bytes, run),
            other_bytes=total(model.other_bytes, run),
            residual_bytes=0 if cpu_workers else total(model.residual_bytes, run),
            kv_bytes=len(run) * (pages_for(context) + SPARE_PAGES) * model.page_bytes,
            buffer_bytes=buffer,
            free_bytes=room,
        )
        for device, run, seat, buffer, room in zip(devices, runs, seats, buffers, free, strict=False)
    ]
    cpus = []
    for seat in seats[len(devices) :]:
        layers = [n for share in gpus if share.seat.node == seat.node for n in share.layers if model.residual_bytes[n]]
        cpus.append(CpuShare(tuple(layers), total(model.residual_bytes, layers), seat))

    shortages = _memory_shortages(gpus, devices, host_bytes, topology.free_bytes)
    shortages += [f"--numa local cannot work, as {lack}"] if lack and numa == "local" else []
    bound = f"off, because {lack}" if lack else "local: each device's residuals are on its own node"
    reason = "off, as asked" if numa == "off" else bound
    return Plan(
        tuple(gpus), tuple(cpus), context, min(STEP_ROWS, context), reason, longest, host_bytes, tuple(shortages)
    )


def _costs(model: Footprint, pages: int) -> list[int]:
    """Of each layer, to its device."""
    return [
        other + base + (pages + SPARE_PAGES) * model.page_bytes
        for other, base in zip(model.other_bytes, model.base_bytes, strict=True)
    ]


def _fit(model: Footprint, capacities: list[int], asked: int | None) -> tuple[list[range], int, int]:
    """The partition; its context, which is as asked or else the default or the most that fits; and that most."""

    def overflows(pages: int) -> bool:
        costs = _costs(model, pages)
        runs = partition(costs, capacities)
        return any(sum(costs[run.start : run.stop]) > room for run, room in zip(runs, capacities, strict=True))

    most_pages = bisect_left(range(1, pages_for(model.max_positions) + 1), True, key=overflows)
    longest = min(most_pages * PAGE_TOKENS, model.max_positions)
    context = asked or min(DEFAULT_CONTEXT, longest or model.max_positions)
    return partition(_costs(model, pages_for(context)), capacities), context, longest


def _memory_shortages(shares: list[GpuShare], devices: Sequence[Device], host_bytes: int, free_bytes: int) -> list[str]:
    """A device that shares the host's memory is not named beside the host."""
    of_host = [f"the host needs {gib(host_bytes)} and has {gib(free_bytes)} free"] if host_bytes > free_bytes else []
    return [
        f"device {index} ({share.device}) needs {gib(share.needed_bytes)} and has {gib(share.free_bytes)}"
        for index, (share, device) in enumerate(zip(shares, devices, strict=True))
        if share.needed_bytes > share.free_bytes and (device.free_bytes or not of_host)
    ] + of_host


def _node_lacking(topology: Topology, needs: Counter[int]) -> str | None:
    for node in (node for node in topology.nodes if node.id in needs):
        if not node.cpus:
            return f"node {node.id} has no CPUs"
        if needs[node.id] > node.memory_bytes:
            return f"node {node.id} has {gib(node.memory_bytes)} for a share of {gib(needs[node.id])}"
    return None


def _seats(topology: Topology, nodes: list[int | None], on_gpu: list[bool], threads: int | None) -> list[Seat]:
    """A worker that drives a GPU takes one core, for itself if its node has twice as many as all those take.

    The others on a node all get the same cores: a `cpu` device and its refiner work in turn, never at once.
    """
    seats = []
    for index, wanted in enumerate(nodes):
        cores = [cpu for node in topology.nodes if wanted in (None, node.id) for cpu in node.cpus]
        drivers = [n for n, node in enumerate(nodes) if node == wanted and on_gpu[n]]
        if on_gpu[index]:
            seats.append([cores[-1 - drivers.index(index) % len(cores)]])
            continue
        cores = cores[: len(cores) - len(drivers)] if len(cores) >= 2 * len(drivers) else cores
        seats.append([cores[thread % len(cores)] for thread in range(threads or len(cores))])
    users = Counter(cpu for cpus in seats for cpu in cpus)
    return [
        Seat(node, tuple(cpus), all(users[cpu] == 1 for cpu in cpus)) for node, cpus in zip(nodes, seats, strict=True)
    ]


def gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"
