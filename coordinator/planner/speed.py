"""Estimates a plan's speed from the bytes that a step reads, the products that it computes, and its fixed costs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from msgspec import Struct

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.protocols.plan import CpuAffinity, GpuWorkerPlan, Plan
from rapidmoe.protocols.steps import MAX_GRAPH_ROWS
from rapidmoe.protocols.topology import DeviceInfo, Topology
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.kinds import Kind

# These are the rates of one core, fitted to measurements on AVX2 (docs/internals/planner.md).
_CORE_BYTES_PER_S = 12.5e9
_CORE_UNPACKED_WEIGHTS_PER_S = 30e9
_CORE_PRODUCTS_PER_S = 54e9
# A type that looks its weights up in a grid takes this many times as long to unpack.
_GRID_UNPACKING_COSTS = {
    Kind.IQ1_S: 1.5,
    Kind.IQ1_M: 2.2,
    Kind.IQ2_XXS: 2.0,
    Kind.IQ2_XS: 2.3,
    Kind.IQ2_S: 2.3,
    Kind.IQ3_XXS: 2.7,
    Kind.IQ3_S: 3.0,
}

# These are assumed. The peak bandwidths apply where the topology gives none.
_FRACTION_OF_PEAK = 0.7
_NODE_PEAK_BYTES_PER_S = 100e9
_GPU_PEAK_BYTES_PER_S = 900e9
_GPU_PRODUCTS_PER_S = 30e12
# This is the fixed cost of one request to the CPU workers and its reply.
_HAND_OFF_S = 30e-6
_PCIE_BYTES_PER_S = 20e9
_PYTHON_LAUNCH_S = 20e-6  # A step that is not a graph launches each kernel from Python.

# These are fitted to a small model on an H100: a kernel in a graph, and the host's work on a step and for each stage.
_GRAPH_LAUNCH_S = 3e-6
_STEP_S = 0.8e-3
_STAGE_S = 0.3e-3

_KERNELS_PER_LAYER = 25
_FLOAT_BYTES = 4
_SENT_NEURON_BYTES = 17  # A refined neuron sends its number, depths, gate and up, and gets its activation back.
_NEURONS_PER_REFINED = 2  # A neuron seldom has all its vectors refined, so R experts' worth touch about twice as many.


class Speed(Struct, frozen=True, kw_only=True):
    """Holds an estimate.

    Attributes:
        limit: The resource that is busy for longest.
        seconds: How long each resource is busy in a step. Some of those times overlap.
    """

    tokens_per_s: float
    limit: str
    seconds: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class _Processor:
    """Holds the rates of a GPU, or of a set of cores."""

    name: str
    bytes_per_s: float
    products_per_s: float
    # This is the rate of decoding quantized weights. On a GPU, that is taken to cost nothing.
    unpacked_weights_per_s: float = float("inf")


@dataclass(frozen=True, kw_only=True)
class _Expert:
    """Describes one expert's base or residual."""

    size_bytes: int
    unpacking_cost: float = 1.0


def estimate_speed(
    spec: ModelSpec,
    plan: Plan,
    *,
    host: Topology,
    devices: Sequence[DeviceInfo],
    refine: float,
    rows: int,
    context: int = 0,
) -> Speed:
    """Estimates one step of `rows` tokens that follow `context` others.

    All experts are taken to be equally likely, and the CPU to compute every miss.
    """
    step = _StepTimer(spec._replace(second_stage_layers=plan.second_stage_layers), refine, rows)
    total_s = step.charge("the host's work", _STEP_S + _STAGE_S * len(devices))
    for worker, device in zip(plan.gpu_workers, devices, strict=True):
        processor = _gpu(device) if device.is_gpu else _cores(host, [worker.affinity])
        refiner_affinities = [plan.cpu_workers[index].affinity for index in worker.cpu_workers]
        refiner = _cores(host, refiner_affinities or [worker.affinity])
        for layer in worker.layers:
            total_s += step.dense_seconds(layer, processor)
            total_s += step.context_seconds(layer, processor, context, plan.kv_bits)
            if device.is_gpu:
                total_s += step.launch_seconds(layer, worker)
            if layer in spec.config.moe_layers:
                total_s += step.moe_seconds(layer, worker, processor=processor, refiner=refiner, overlaps=device.is_gpu)
    busiest = max(step.busy_s, key=step.busy_s.__getitem__)
    return Speed(tokens_per_s=rows / total_s, limit=busiest, seconds=dict(step.busy_s))


class _StepTimer:
    """Estimates the parts of one step, and adds up in `busy_s` how long each resource works on them."""

    def __init__(self, spec: ModelSpec, refine: float, rows: int) -> None:
        self._config = spec.config
        self._expert_kinds = spec.kinds
        self._dense_formats = spec.dense_formats()
        self._model = Footprint.of(spec)
        self._rows = rows
        self._has_residuals = self._model.residual_bytes > 0
        self._refine = min(refine, spec.full_refine) if self._has_residuals else 0
        self.busy_s: defaultdict[str, float] = defaultdict(float)
        self._independent_fraction = spec.recipe.overlapping_fraction(min(self._refine / self._config.top_k, 1))

    def dense_seconds(self, layer: int, processor: _Processor) -> float:
        """Returns the time for all of a layer but its routed experts. Only the last row goes through the head."""
        config = self._config
        matrices = list(self._dense_formats.layers[layer].values())
        products = self._rows * config.layer_multiply_adds(layer)
        if layer == config.num_layers - 1:
            matrices += self._dense_formats.head.values()
            products += config.vocab_size * config.hidden_size
        unpacking = sum(part.rows * part.columns * _unpacking_cost(part.kind) for parts in matrices for part in parts)
        # One sequence's recurrent state is read and written once in a step.
        size_bytes = self._model.other_bytes[layer] + 2 * self._model.state_bytes[layer]
        return self._run(processor, size_bytes=size_bytes, products=products, unpacked_weights=unpacking)

    def context_seconds(self, layer: int, processor: _Processor, tokens: int, kv_bits: int) -> float:
        """Returns the time for attention to the cache."""
        work = self._config.decoder_layers[layer].attention.context_work(tokens)
        size_bytes = work.values_read * kv_bits / 8
        return self._run(processor, size_bytes=size_bytes, products=self._rows * work.multiply_adds, unpacked_weights=0)

    def launch_seconds(self, layer: int, worker: GpuWorkerPlan) -> float:
        """Returns the time that a GPU loses to launching a layer's kernels, and to sending its rows to the CPU."""
        launch_s = _GRAPH_LAUNCH_S if self._rows <= MAX_GRAPH_ROWS else _PYTHON_LAUNCH_S
        seconds = self.charge("kernel launches", _KERNELS_PER_LAYER * launch_s)
        config = self._config
        if layer not in config.moe_layers:
            return seconds
        requests = self._has_residuals + (layer in worker.partial_layers)
        row_bytes = requests * (1 + len(worker.cpu_workers)) * config.hidden_size * _FLOAT_BYTES
        row_bytes += int(
            min(_NEURONS_PER_REFINED * self._refine, config.top_k) * config.expert_width * _SENT_NEURON_BYTES
        )
        return seconds + self.charge("PCIe", self._rows * row_bytes / _PCIE_BYTES_PER_S)

    def charge(self, resource: str, seconds: float) -> float:
        """Adds to a resource's time in `busy_s`, and returns what it added."""
        self.busy_s[resource] += seconds
        return seconds

    def moe_seconds(
        self, layer: int, worker: GpuWorkerPlan, *, processor: _Processor, refiner: _Processor, overlaps: bool
    ) -> float:
        """Returns the time for a layer's routed experts.

        `processor` is the device, which computes the cached bases. `refiner` is the cores that compute the misses and
        the residuals. With `overlaps`, the two can work at once.
        """
        experts = self._config.num_experts
        top_k = self._config.top_k
        base = _Expert(size_bytes=self._model.base_bytes[layer], unpacking_cost=self._base_unpacking_cost(layer))
        residual = _Expert(size_bytes=self._model.residual_bytes)
        depth = max(self._refine / top_k, 1)  # Beyond top-k, a row reads more of each expert, and not more experts.
        cached = worker.partial_layers.get(layer, experts)
        hits_s = self._experts_seconds(processor, base, per_row=top_k, held=cached)
        misses_s = self._experts_seconds(refiner, base, per_row=top_k, held=experts - cached)
        residuals_s = depth * self._experts_seconds(refiner, residual, per_row=self._refine / depth, held=experts)

        seconds = hits_s + misses_s + residuals_s
        if overlaps:
            # Misses overlap all the work on hits, but residuals overlap only the part that does not wait for them.
            seconds -= min(hits_s, misses_s + min(self._independent_fraction * hits_s, residuals_s))
        if worker.cpu_workers and self._has_residuals:
            seconds += _HAND_OFF_S
        if layer in worker.partial_layers:
            seconds += _HAND_OFF_S
        return seconds

    def _base_unpacking_cost(self, layer: int) -> float:
        """Returns the mean cost of a GGUF's gate, up and down. A bundle's is 1, since the rates were fitted to one."""
        if not self._expert_kinds:
            return 1.0
        return fmean(map(_unpacking_cost, self._expert_kinds[self._config.moe_index(layer)]))

    def _experts_seconds(self, processor: _Processor, expert: _Expert, *, per_row: float, held: int) -> float:
        """Returns the time that a processor takes if it holds `held` of the experts and each row chooses `per_row`.

        Rows that choose the same expert read and unpack it only once.
        """
        config = self._config
        # An expert has three matrices: gate, up and down.
        expert_weights = 3 * config.expert_width * config.hidden_size
        # An expert is read unless every row passes it over.
        distinct_experts = held * (1 - (1 - per_row / config.num_experts) ** self._rows)
        choices = self._rows * per_row * held / config.num_experts
        return self._run(
            processor,
            size_bytes=distinct_experts * expert.size_bytes,
            products=choices * expert_weights,
            unpacked_weights=distinct_experts * expert_weights * expert.unpacking_cost,
        )

    def _run(self, processor: _Processor, *, size_bytes: float, products: float, unpacked_weights: float) -> float:
        """Returns the longer of the times to read and to compute, and charges it to that resource in `busy_s`.

        The work reads `size_bytes`, decodes `unpacked_weights` quantized weights, and does `products` multiply-adds.
        A weight that is slower to decode counts as several.
        """
        reading_s = size_bytes / processor.bytes_per_s
        computing_s = products / processor.products_per_s + unpacked_weights / processor.unpacked_weights_per_s
        resource = "memory bandwidth" if reading_s > computing_s else "arithmetic"
        return self.charge(f"{processor.name} {resource}", max(reading_s, computing_s))


def _unpacking_cost(kind: Kind) -> float:
    """Returns the time that a CPU takes to unpack a weight of this type, as a multiple of the time for a bundle's."""
    return _GRID_UNPACKING_COSTS.get(kind, 1.0)


def _gpu(device: DeviceInfo) -> _Processor:
    peak_bytes_per_s = device.read_bytes_per_s or _GPU_PEAK_BYTES_PER_S
    return _Processor(name="GPU", bytes_per_s=_FRACTION_OF_PEAK * peak_bytes_per_s, products_per_s=_GPU_PRODUCTS_PER_S)


def _cores(host: Topology, affinities: Sequence[CpuAffinity]) -> _Processor:
    """Returns the rates of these workers' cores together, which cannot read faster than their nodes' memory allows."""
    cpus = {cpu for affinity in affinities for cpu in affinity.cpus}
    nodes = [node for node in host.nodes if cpus.intersection(node.cpus)]
    peak_bytes_per_s = sum(node.read_bytes_per_s or _NODE_PEAK_BYTES_PER_S for node in nodes)
    return _Processor(
        name="CPU",
        bytes_per_s=min(len(cpus) * _CORE_BYTES_PER_S, _FRACTION_OF_PEAK * peak_bytes_per_s),
        products_per_s=len(cpus) * _CORE_PRODUCTS_PER_S,
        unpacked_weights_per_s=len(cpus) * _CORE_UNPACKED_WEIGHTS_PER_S,
    )
