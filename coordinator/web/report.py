"""Describes a server to its web page: what each worker holds, and the counters from which the page works out rates.

The page is the only reader, and `static/types.d.ts` declares the same fields.
"""

import time

from msgspec import Struct

from rapidmoe.coordinator.service import Service, State
from rapidmoe.process.replica_id import replica_id
from rapidmoe.protocols.plan import PAGE_TOKENS, CpuWorkerPlan, DeviceMemory, GpuWorkerPlan, Plan, worker_kind
from rapidmoe.protocols.status import ServerStatus
from rapidmoe.store.model_store import ModelSpec


class Placement(Struct, frozen=True, kw_only=True):
    """Says what one worker holds. Each map's keys are the numbers of layers.

    Attributes:
        bases: The share of a layer's bases that the worker holds. A dense layer has None.
        residuals: The share of a layer's residuals that it holds.
        memory: The account of its device's memory. A CPU worker has none.
    """

    name: str
    bases: dict[int, float | None]
    residuals: dict[int, float]
    base_bytes: int
    residual_bytes: int
    memory: DeviceMemory | None


class ServerReport(Struct, frozen=True, kw_only=True):
    """Holds all that the page shows of one server.

    Attributes:
        replica: Ray's id of the replica, or the empty string outside a cluster.
        clock_s: When the report was made, on a clock that is good only for differences.
        placements: They are in the order of the status's workers.
        decode_parts_s: The time of all decode steps so far, split into parts that do not overlap.
    """

    replica: str
    clock_s: float
    state: State
    status: ServerStatus
    placements: list[Placement]
    decode_parts_s: dict[str, float]
    layers: int
    has_residuals: bool
    temperature: float
    page_tokens: int = PAGE_TOKENS


def report_on(service: Service) -> ServerReport:
    status = service.status()
    return ServerReport(
        replica=replica_id(),
        clock_s=time.perf_counter(),
        state=service.state,
        status=status,
        placements=placements(service.plan, service.spec),
        decode_parts_s=status.times["decode"].parts_s,
        layers=service.spec.config.num_layers,
        has_residuals=service.spec.recipe.has_residuals,
        temperature=service.default_temperature,
    )


def placements(plan: Plan, spec: ModelSpec) -> list[Placement]:
    """Describes the plan's GPU workers, and then its CPU workers."""
    gpu_workers = [_on_device(index, worker, spec) for index, worker in enumerate(plan.gpu_workers)]
    cpu_workers = [_on_node(index, worker, spec) for index, worker in enumerate(plan.cpu_workers)]
    return gpu_workers + cpu_workers


def _on_device(index: int, worker: GpuWorkerPlan, spec: ModelSpec) -> Placement:
    experts = spec.config.num_experts
    moe_layers = [layer for layer in worker.layers if layer in spec.config.moe_layers]
    bases: dict[int, float | None] = dict.fromkeys(worker.layers)
    for layer in moe_layers:
        bases[layer] = worker.partial_layers.get(layer, experts) / experts
    return Placement(
        name=f"{worker_kind(worker.device)} {index}",
        bases=bases,
        residuals=dict.fromkeys(moe_layers, 1.0) if worker.residual_bytes else {},
        base_bytes=worker.memory.cached_bytes,
        residual_bytes=worker.residual_bytes,
        memory=worker.memory,
    )


def _on_node(index: int, worker: CpuWorkerPlan, spec: ModelSpec) -> Placement:
    share = len(range(*worker.neurons)) / spec.config.expert_width
    return Placement(
        name=f"CPU worker {index}",
        bases=dict.fromkeys(worker.base_layers, share),
        residuals=dict.fromkeys(worker.layers, share) if worker.residual_bytes else {},
        base_bytes=worker.base_bytes,
        residual_bytes=worker.residual_bytes,
        memory=None,
    )
