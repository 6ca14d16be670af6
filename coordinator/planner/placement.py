"""Makes the plan from a model's sizes and a host's topology. Plain functions over integers."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from msgspec import structs

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.numa import Division, NumaMode, divide, seats
from rapidmoe.coordinator.planner.residency import cached_bytes, share_out, spare_bytes
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import (
    PAGE_TOKENS,
    SPARE_PAGES,
    STEP_ROWS,
    CpuAffinity,
    CpuShare,
    Eviction,
    GpuShare,
    KvBits,
    Plan,
    Transfers,
    gib,
    pages_for,
)
from rapidmoe.protocols.topology import DeviceInfo, Topology

DEFAULT_CONTEXT = 32768
CHUNK_ROWS = 8192
_LEAST_SHARE = 0.75  # of its bases, that a partly resident layer keeps while others are whole
_CUDA_BYTES = 640 << 20  # allowed for a CUDA context, its kernels and the graphs
_GAPS_SHARE, _MOST_GAPS_BYTES = 0.03, 768 << 20  # of a GPU's free memory, left for its allocator's rounding and gaps
_WORKER_BYTES, _CUDA_WORKER_BYTES = 256 << 20, 1 << 30  # of the host's memory, for a GPU worker's Python and torch
MIN_STATE_SLOTS = 3
_UNSEATED = CpuAffinity(None, (), False)


@dataclass(frozen=True)
class PlanOptions:
    numa: NumaMode = "auto"
    threads: int | None = None
    context: int | None = None
    expert_cache: float | None = None
    eviction: Eviction = "frequency"
    stream_prefill: int | Literal["auto", "off"] | None = None
    kv_bits: KvBits = 16


class MemoryStrategy(NamedTuple):
    """Of spending memory."""

    streams: bool
    least_share: float


@lru_cache(maxsize=256)
def partition(costs: tuple[int, ...], capacities: tuple[int, ...]) -> list[range]:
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
    model: Footprint, topology: Topology, devices: Sequence[DeviceInfo], wishes: PlanOptions, cpu_workers: bool = True
) -> Plan:
    """Without `cpu_workers`, each GPU worker refines for itself if it can. What does not fit has `shortages`."""
    if len(devices) > len(model.other_bytes):
        raise RapidMoEError(f"The model's {len(model.other_bytes)} layers cannot occupy {len(devices)} devices.")
    if wishes.context is not None and wishes.context > model.max_positions:
        raise RapidMoEError(
            f"--context is {wishes.context}, but the model was made for at most {model.max_positions} tokens."
        )
    planner, asked = _Planner(model, topology, devices, wishes, cpu_workers), wishes.stream_prefill
    streaming = [asked != "off"] if asked is not None else [True, False] if all(planner.on_gpu) else [False]
    ways = [MemoryStrategy(streams, least_share) for streams in streaming for least_share in (_LEAST_SHARE, 0)]

    def overflows(pages: int) -> bool:
        return bool(planner.plan(min(pages * PAGE_TOKENS, model.max_positions), ways[-1]).shortages)

    most_pages = bisect_left(range(1, pages_for(model.max_positions) + 1), True, key=overflows)
    longest = min(most_pages * PAGE_TOKENS, model.max_positions)
    context = wishes.context or min(DEFAULT_CONTEXT, longest or model.max_positions)
    plans = [planner.plan(context, way) for way in ways]
    fitting = [plan for plan in plans if not plan.shortages] or plans[-1:]
    # Streaming is not worth a miss in a plan that would have none.
    plan = min(fitting, key=lambda plan: any(gpu.partial for gpu in plan.gpu_workers))
    return structs.replace(plan, longest_context=longest)


class _Planner:
    def __init__(
        self,
        model: Footprint,
        topology: Topology,
        devices: Sequence[DeviceInfo],
        wishes: PlanOptions,
        cpu_workers: bool,
    ) -> None:
        self._model, self._topology, self._devices, self._wishes = model, topology, devices, wishes
        self._cpu_workers = cpu_workers
        self.on_gpu = [device.name != "cpu" for device in devices]
        self._state_slots = MIN_STATE_SLOTS if any(model.state_bytes) else 0
        self._layers = range(len(model.other_bytes))
        workers = (model.mailbox_bytes + (_CUDA_WORKER_BYTES if cuda else _WORKER_BYTES) for cuda in self.on_gpu)
        self._host_bytes = model.all_residuals(self._layers) + model.embedding_bytes + sum(workers)
        sharing = sum(device.free_bytes is None for device in devices)
        left = max(topology.free_bytes - self._host_bytes, 0)
        self._free = [device.free_bytes or left // sharing for device in devices]

    def plan(self, context: int, way: MemoryStrategy) -> Plan:
        """In the first NUMA mode that can work."""
        nodes = [node.id for node in self._topology.nodes if node.cpus and node.memory_bytes]
        idle = [node for node in nodes if len(nodes) > 1 and all(device.node != node for device in self._devices)]
        modes: list[NumaMode] = ["spread", "local", "off"] if idle else ["local", "spread", "off"]
        reasons = [f"node {idle[0]} has no GPU"] if idle else []
        for mode in modes if self._wishes.numa == "auto" else [self._wishes.numa]:
            plan, lack = self._in_mode(context, way, mode)
            if self._wishes.numa != "auto":
                shortage = (f"--numa {mode} cannot work, as {lack}",) if lack else ()
                return structs.replace(plan, numa=f"{mode}, as asked", shortages=plan.shortages + shortage)
            if mode == "spread" and not lack and plan.slices == 1 and idle:
                lack = "its experts are too narrow to divide"
            if not lack:
                break
            reasons = list(dict.fromkeys([*(reasons if mode != modes[0] else []), lack]))
        why = f", because {' and '.join(reasons)}" if reasons else ": each device's residuals are on its own node"
        return structs.replace(plan, numa=mode + why)

    def _in_mode(self, context: int, way: MemoryStrategy, mode: NumaMode) -> tuple[Plan, str | None]:
        model, devices, topology = self._model, self._devices, self._topology
        # Under `spread` even a device without memory of its own leaves its bases to the nodes, so all work on them.
        shared = float(mode != "spread" or sum(bool(node.cpus) for node in topology.nodes) == 1)
        gpus = self._gpu_shares(context, way._replace(streams=False), shared)
        streams = way.streams and (model.residual_bytes > 0 or any(gpu.partial for gpu in gpus))
        if streams := streams and (context > STEP_ROWS or self._wishes.stream_prefill is not None):
            gpus = self._gpu_shares(context, way, shared)
        stages = streams or any(gpu.partial for gpu in gpus)
        own = [0 if device.free_bytes else gpu.needed_bytes for device, gpu in zip(devices, gpus, strict=True)]
        held = [model.all_residuals(gpu.layers) + model.all_bases(list(gpu.partial)) for gpu in gpus]
        division = divide(mode, model, topology, devices, own, held)
        lack = division.lack
        if lack:
            division = divide("off", model, topology, devices, own, held)
        gpus, cpus = self._seated(gpus, division, self._cpu_workers or stages or mode == "spread")

        asked = self._wishes.stream_prefill
        # Decode graphs are recorded for up to 8 rows however short the context is, and a page of rows holds them.
        rows = min(STEP_ROWS, max(context, PAGE_TOKENS))
        transfers = Transfers(
            self._wishes.eviction,
            model.spare_slots,
            staging_bytes=model.staging_bytes if stages else 0,
            group=model.group,
            chunk_rows=min(CHUNK_ROWS, context) if streams else 0,
            stream_from=asked if isinstance(asked, int) else None,
        )
        links = len(gpus) * (len(gpus) - 1) * max(rows, transfers.chunk_rows) * model.row_bytes
        trays = 2 * transfers.staging_bytes + 2 * max(len(gpus[0].cpu_workers) - 1, 0) * rows * model.row_bytes
        host_bytes = self._host_bytes + sum(own) + sum(cpu.base_bytes for cpu in cpus) + links + len(gpus) * trays
        files = sum(model.other_bytes) + model.all_bases(self._layers) + model.all_residuals(self._layers)
        return Plan(
            *(tuple(gpus), tuple(cpus), context, pages_for(context), self._state_slots),
            *(self._wishes.kv_bits, rows, transfers, mode, 0, host_bytes),
            releases_files=host_bytes + files > topology.free_bytes,
            shortages=self._shortages(gpus, host_bytes),
        ), lack

    def _gpu_shares(self, context: int, way: MemoryStrategy, shared_fraction: float) -> list[GpuShare]:
        """Layers are divided by all that they take or, if that leaves a device short, by all but their bases."""
        model = self._model
        kv_bytes = [(pages_for(context) + SPARE_PAGES) * size for size in model.page_bytes]
        state_bytes = [self._state_slots * size for size in model.state_bytes]
        streamed = 2 * model.group * model.residual_bytes * way.streams
        chunk = 3 * min(CHUNK_ROWS, context) * model.row_bytes * way.streams
        buffers = [
            model.step_bytes + chunk + (_CUDA_BYTES + min(int(_GAPS_SHARE * free), _MOST_GAPS_BYTES)) * cuda
            for free, cuda in zip(self._free, self.on_gpu, strict=True)
        ]
        capacities = tuple(free - taken - streamed for free, taken in zip(self._free, buffers, strict=True))

        def share(index: int, run: range) -> GpuShare:
            device, other = self._devices[index], sum(model.other_bytes[layer] for layer in run)
            kv, state = sum(kv_bytes[layer] for layer in run), sum(state_bytes[layer] for layer in run)
            bases, room = model.all_bases(run), capacities[index] - other - kv - state
            if (fraction := self._wishes.expert_cache) is not None or not device.free_bytes:
                room = int(bases * (shared_fraction if fraction is None else fraction))
            elif room < bases:
                room -= spare_bytes(model, model.routed(run))
            partial = share_out(model, run, room, way.least_share)
            return GpuShare(
                *(device.name, tuple(run), partial, _UNSEATED, (), bases, cached_bytes(model, run, partial), other, 0),
                *(kv, state, streamed + spare_bytes(model, list(partial)), buffers[index], self._free[index]),
            )

        options = []
        for counted in (model.experts, 0):
            costs = tuple(
                other + counted * base + kv + state
                for other, base, kv, state in zip(
                    model.other_bytes, model.base_bytes, kv_bytes, state_bytes, strict=True
                )
            )
            options.append([share(index, run) for index, run in enumerate(partition(costs, capacities))])
            if all(each.needed_bytes <= each.free_bytes for each in options[-1]):
                break
        return min(options, key=lambda shares: max(0, *(each.needed_bytes - each.free_bytes for each in shares)))

    def _seated(
        self, gpus: list[GpuShare], division: Division, cpu_workers: bool
    ) -> tuple[list[GpuShare], list[CpuShare]]:
        model, holdings = self._model, division.holdings if cpu_workers else []
        nodes = division.nodes + [holding.node for holding in holdings]
        places = seats(self._topology, nodes, self.on_gpu + [False] * len(holdings), self._wishes.threads)
        gpus = [
            structs.replace(
                gpu,
                affinity=places[index],
                cpu_workers=tuple(n for n, holding in enumerate(holdings) if index in holding.devices),
                residual_bytes=0 if cpu_workers else model.all_residuals(gpu.layers),
            )
            for index, gpu in enumerate(gpus)
        ]
        cpus = []
        for index, (_, served, neurons) in enumerate(holdings):
            layers = model.routed([layer for n in served for layer in gpus[n].layers])
            partial = [layer for n in served for layer in gpus[n].partial]
            sizes = (
                size * len(neurons) // model.width for size in (model.all_residuals(layers), model.all_bases(partial))
            )
            slice = gpus[served[0]].cpu_workers.index(index)
            residuals, bases = sizes
            span, affinity = (neurons.start, neurons.stop), places[len(gpus) + index]
            cpus.append(CpuShare(tuple(layers), tuple(partial), slice, span, residuals, bases, affinity))
        return gpus, cpus

    def _shortages(self, gpus: list[GpuShare], host_bytes: int) -> tuple[str, ...]:
        """A device that shares the host's memory is not named beside the host."""
        free = self._topology.free_bytes
        of_host = [f"the host needs {gib(host_bytes)} and has {gib(free)} free"] if host_bytes > free else []
        of_devices = [
            f"device {index} ({gpu.device}) needs {gib(gpu.needed_bytes)}"
            + " with no base cached" * (gpu.cached_bytes == 0 < gpu.base_bytes)
            + f" and has {gib(gpu.free_bytes)}"
            for index, (gpu, device) in enumerate(zip(gpus, self._devices, strict=True))
            if gpu.needed_bytes > gpu.free_bytes and (device.free_bytes or not (of_host or gpu.partial))
        ]
        return (*of_devices, *of_host)
