"""Makes the plan from a model's sizes and a host's topology. Plain functions over integers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import PAGE_TOKENS, CpuShare, GpuShare, Plan, Seat, pages_for
from rapidmoe.protocols.topology import Device, Topology
from rapidmoe.weights.bundle import EMBEDDING, HEAD, Bundle, layer_file, residual_file

NumaMode = Literal["auto", "local", "off"]

DEFAULT_CONTEXT = 32768
STEP_ROWS = 512


@dataclass(frozen=True)
class Footprint:
    layer_bytes: Sequence[int]  # on the device
    residual_bytes: Sequence[int]
    head_bytes: int
    page_bytes: int  # in one layer
    max_positions: int

    @classmethod
    def of(cls, bundle: Bundle) -> "Footprint":
        config, size = bundle.config, bundle.size_bytes
        return cls(
            [size(layer_file(layer)) for layer in range(config.layers)],
            [size(residual_file(layer)) for layer in range(config.layers)],
            size(HEAD) + (size(EMBEDDING) if config.tied_head else 0),
            config.page_bytes,
            config.max_positions,
        )

    def device_bytes(self, layers: range, kv_pages: int = 0) -> int:
        head = self.head_bytes if layers.stop == len(self.layer_bytes) else 0
        return head + sum(self.layer_bytes[layer] + kv_pages * self.page_bytes for layer in layers)

    def host_bytes(self, layers: Sequence[int]) -> int:
        return sum(self.residual_bytes[layer] for layer in layers)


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
    """Without `cpu_workers`, each GPU worker refines for itself."""
    if len(devices) > len(model.layer_bytes):
        raise RapidMoEError(f"The model's {len(model.layer_bytes)} layers cannot occupy {len(devices)} devices.")
    if context is not None and context > model.max_positions:
        raise RapidMoEError(f"--context is {context}, but the model was made for at most {model.max_positions} tokens.")
    capacities = _capacities(model, topology, devices)
    runs, context = _fit(model, devices, capacities, context)
    bound, reason = _decide_numa(model, topology, devices, runs, pages_for(context), numa)

    nodes = [device.node if bound else None for device in devices]
    served = list(dict.fromkeys(nodes)) if cpu_workers else []
    seats = _seats(topology, nodes + served, threads)
    gpu_shares = [
        GpuShare(
            device.name,
            tuple(run),
            model.device_bytes(run) + (0 if cpu_workers else model.host_bytes(run)),
            seat,
            served.index(seat.node) if cpu_workers else None,
        )
        for device, run, seat in zip(devices, runs, seats, strict=False)
    ]
    cpu_shares = []
    for seat in seats[len(devices) :]:
        layers = tuple(layer for share in gpu_shares if share.seat.node == seat.node for layer in share.layers)
        cpu_shares.append(CpuShare(layers, model.host_bytes(layers), seat))
    return Plan(tuple(gpu_shares), tuple(cpu_shares), context, min(STEP_ROWS, context), reason)


def _capacities(model: Footprint, topology: Topology, devices: Sequence[Device]) -> list[int]:
    """Devices without memory of their own divide what the residuals leave of the host's."""
    residuals = sum(model.residual_bytes)
    if residuals > topology.free_bytes:
        raise RapidMoEError(
            f"The residuals need {gib(residuals)} of host memory, and {gib(topology.free_bytes)} are free."
        )
    on_host = sum(device.free_bytes is None for device in devices)
    return [device.free_bytes or (topology.free_bytes - residuals) // on_host for device in devices]


def _fit(
    model: Footprint, devices: Sequence[Device], capacities: list[int], context: int | None
) -> tuple[list[range], int]:
    """The partition for the context asked for, or else for the default or the most that fits."""

    def attempt(pages: int) -> tuple[list[range], str | None]:
        costs = [model.device_bytes(range(n, n + 1), pages) for n in range(len(model.layer_bytes))]
        runs = partition(costs, capacities)
        for index, (device, run, capacity) in enumerate(zip(devices, runs, capacities, strict=True)):
            if (needed := sum(costs[layer] for layer in run)) > capacity:
                return runs, f"device {index} ({device.name}) needs {gib(needed)} and has {gib(capacity)}"
        return runs, None

    wanted = context or min(DEFAULT_CONTEXT, model.max_positions)
    runs, shortage = attempt(pages_for(wanted))
    if shortage is None:
        return runs, wanted
    most = bisect_left(range(1, pages_for(wanted)), True, key=lambda pages: attempt(pages)[1] is not None)
    if most == 0:
        raise RapidMoEError(f"The model does not fit: {attempt(1)[1]}. Free some memory, or use more devices.")
    if context is not None:
        raise RapidMoEError(f"--context {context} does not fit: {shortage}. At most {most * PAGE_TOKENS} does.")
    return attempt(most)[0], most * PAGE_TOKENS


def _decide_numa(
    model: Footprint, topology: Topology, devices: Sequence[Device], runs: list[range], pages: int, mode: NumaMode
) -> tuple[bool, str]:
    """Whether to bind each device's share to its node, and the plan's words for it."""
    if mode == "off":
        return False, "off, as asked"
    needs: Counter[int] = Counter()
    for device, run in zip(devices, runs, strict=True):
        needs[device.node] += model.host_bytes(run) + (0 if device.free_bytes else model.device_bytes(run, pages))
    for node in (node for node in topology.nodes if node.id in needs):
        if not node.cpus or needs[node.id] > node.memory_bytes:
            lack = f"has {gib(node.memory_bytes)} for a share of {gib(needs[node.id])}" if node.cpus else "has no CPUs"
            if mode == "local":
                raise RapidMoEError(f"--numa local cannot work: node {node.id} {lack}. Try --numa off.")
            return False, f"off, because node {node.id} {lack}"
    return True, "local: each device's residuals are on its own node"


def _seats(topology: Topology, nodes: list[int | None], threads: int | None) -> list[Seat]:
    """Workers on one node all get the same cores: a `cpu` device and its refiner work in turn, never at once."""
    seats = []
    for wanted in nodes:
        cores = [cpu for node in topology.nodes if wanted in (None, node.id) for cpu in node.cpus]
        seats.append([cores[thread % len(cores)] for thread in range(threads or len(cores))])
    users = Counter(cpu for cpus in seats for cpu in cpus)
    return [
        Seat(node, tuple(cpus), all(users[cpu] == 1 for cpu in cpus)) for node, cpus in zip(nodes, seats, strict=True)
    ]


def gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"
