"""Estimates a plan's speed from the bytes that a step reads and the products that it computes (docs/planning.md)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.protocols.plan import CpuAffinity, Plan
from rapidmoe.protocols.topology import DeviceInfo, Topology
from rapidmoe.store.model_store import ModelSpec

# One core's, fitted to Granite on AVX2.
_CORE_BYTES_PER_S, _CORE_UNPACKED_PER_S, _CORE_PRODUCTS_PER_S = 12.5e9, 30e9, 54e9
# Assumed.
_SHARE_OF_PEAK = 0.7
_NODE_BYTES_PER_S, _GPU_BYTES_PER_S, _GPU_PRODUCTS_PER_S = 100e9, 900e9, 30e12
_HAND_OFF_S = 30e-6
_Q8_BYTES = 34 / 32


class Speed(Struct, frozen=True):
    tokens_per_s: float
    limit: str  # the resource that takes the most time
    seconds: dict[str, float]  # that each resource is busy in a step; some overlap


@dataclass(frozen=True)
class _Engine:
    name: str
    bytes_per_s: float
    products_per_s: float
    unpacked_per_s: float = float("inf")

    def run(self, busy: dict[str, float], size_bytes: float, products: float, unpacked: float = 0) -> float:
        reading, computing = (
            size_bytes / self.bytes_per_s,
            products / self.products_per_s + unpacked / self.unpacked_per_s,
        )
        seconds = max(reading, computing)
        busy[f"{self.name} {'memory bandwidth' if reading > computing else 'arithmetic'}"] += seconds
        return seconds


def estimate(
    spec: ModelSpec, plan: Plan, host: Topology, devices: Sequence[DeviceInfo], refine: float, rows: int
) -> Speed:
    """One step of `rows` tokens at a short context, if all experts are equally likely and the CPU takes every miss."""
    (config, recipe, _), model = spec, Footprint.of(spec)
    expert_weights, refine = 3 * config.expert_width * config.hidden, refine * (recipe != "exact")
    busy: defaultdict[str, float] = defaultdict(float)

    def experts(engine: _Engine, expert_bytes: int, count: float, among: int) -> float:
        """For `count` experts' worth a row, on those `among` all. Rows that choose the same weights read them once."""
        touched, chosen = among * (1 - (1 - count / config.experts) ** rows), rows * count * among / config.experts
        return engine.run(busy, touched * expert_bytes, chosen * expert_weights, touched * expert_weights)

    # Of the bases' work, the share that does not wait for the CPU and that the CPU does not wait for.
    refined = refine / config.top_k
    overlapping = 1 - 2 / 3 * refined if recipe == "paper" else (1 - refined) / 3
    seconds = 0.0
    for share, device in zip(plan.gpu_workers, devices, strict=True):
        refiner = _cores(host, [plan.cpu_workers[n].affinity for n in share.cpu_workers] or [share.affinity])
        own = _cores(host, [share.affinity])
        if device.name != "cpu":
            own = _Engine("GPU", _SHARE_OF_PEAK * (device.read_bytes_per_s or _GPU_BYTES_PER_S), _GPU_PRODUCTS_PER_S)
        for layer in share.layers:
            last = layer == config.layers - 1
            head_weights = config.vocab_size * config.hidden * last  # only a prompt's last row goes through it
            other_bytes = model.other_bytes[layer]
            seconds += own.run(busy, other_bytes, rows * (other_bytes / _Q8_BYTES - head_weights) + head_weights)
            if layer in config.moe_layers:
                cached = share.partial.get(layer, config.experts)
                bases = experts(own, model.base_bytes[layer], config.top_k, cached)
                misses = experts(refiner, model.base_bytes[layer], config.top_k, config.experts - cached)
                residuals = experts(refiner, model.residual_bytes, refine, config.experts)
                hidden = min(bases, misses + min(overlapping * bases, residuals)) * (device.name != "cpu")
                hand_offs = bool(share.cpu_workers) * (recipe != "exact") + (layer in share.partial)
                seconds += bases + misses + residuals - hidden + _HAND_OFF_S * hand_offs
    return Speed(rows / seconds, max(busy, key=busy.__getitem__), dict(busy))


def _cores(host: Topology, seats: list[CpuAffinity]) -> _Engine:
    cpus = {cpu for affinity in seats for cpu in affinity.cpus}
    cores = len(cpus)
    peak = sum(node.read_bytes_per_s or _NODE_BYTES_PER_S for node in host.nodes if cpus & set(node.cpus))
    bytes_per_s = min(cores * _CORE_BYTES_PER_S, _SHARE_OF_PEAK * peak)
    return _Engine("CPU", bytes_per_s, cores * _CORE_PRODUCTS_PER_S, cores * _CORE_UNPACKED_PER_S)
