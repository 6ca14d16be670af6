"""Builds the report of `rapidmoe plan`. The names of its fields are those of `--json` (docs/planning.md)."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct

from rapidmoe.convert import cost
from rapidmoe.coordinator.planner.inputs import NumaMode, PlanInputs
from rapidmoe.coordinator.planner.make_plan import make_plan
from rapidmoe.coordinator.planner.speed import Speed, estimate_speed
from rapidmoe.launch.model.hub_bundle import HubBundle
from rapidmoe.launch.model.resolve import PendingModel, resolve_model
from rapidmoe.launch.model.sources import RecipeChoice
from rapidmoe.launch.planning import Hardware, plan_inputs, remedies
from rapidmoe.launch.reports.conversion_gain import ConversionGain, find_conversion_gain
from rapidmoe.launch.reports.second_stage import SecondStage, describe_second_stage
from rapidmoe.moe.profile import first_refine
from rapidmoe.moe.recipes import ServedRecipe, SplitRecipe
from rapidmoe.protocols.plan import GpuWorkerPlan, Plan
from rapidmoe.protocols.printing import printable
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.model_store import ModelSpec

_ADVISED_SPEEDUP = 1.05


class GpuRow(Struct, frozen=True, kw_only=True):
    """Describes one GPU worker. `DeviceMemory` explains the sizes."""

    device: str
    node: int | None
    layers: Sequence[int]
    partial_layers: Sequence[int]
    base_bytes: int
    cached_bytes: int
    other_bytes: int
    kv_bytes: int
    state_bytes: int
    slot_bytes: int
    buffer_bytes: int
    free_bytes: int


class NodeRow(Struct, frozen=True, kw_only=True):
    """Describes what one CPU worker holds, or what a GPU worker that refines for itself holds on the host."""

    node: int | None
    layers: Sequence[int]
    # It holds the neurons of each expert from the first number up to, but not including, the second.
    neurons: tuple[int, int]
    residual_bytes: int
    base_bytes: int
    cores: int


class Rates(Struct, frozen=True, kw_only=True):
    """Holds the tokens a second of each phase."""

    decode: float
    prefill: float


class Estimates(Struct, frozen=True, kw_only=True):
    """Holds the estimated speeds, and the cost of the conversion if there is one to do."""

    refine: float
    decode: Speed
    decode_at_context: Speed  # The sequence is as long as the plan allows.
    prefill: Speed
    by_numa: dict[str, Rates]  # It has the speeds under `--numa local` and `spread`, on a host with several nodes.
    advised_numa: NumaMode | None  # This is `spread` if the plan is `local` and that would decode clearly faster.
    conversion_s: float | None
    conversion_bytes: int | None


class Report(Struct, frozen=True, kw_only=True):
    """Holds all that `rapidmoe plan` says."""

    model: str
    architecture: str
    recipe: ServedRecipe
    fits: bool
    shortages: Sequence[str]
    remedies: Sequence[str]
    context: int
    longest_context: int
    kv_tokens: int
    state_slots: int
    prefix_memory_bytes: int  # Host memory keeps evicted prefixes in this much, which holds the next two.
    prefix_memory_tokens: int
    prefix_memory_snapshots: int
    cached_share: float  # This fraction of the bytes of all bases is held on the devices.
    streams: bool  # The plan has room for streamed prefill.
    drafts: list[str]  # These are the sources of speculative decoding, by their names in `--draft`.
    gpus: list[GpuRow]
    nodes: list[NodeRow]
    second_stage: SecondStage | None  # Only the `neuron` recipe has this.
    numa: str
    host_bytes: int
    host_free_bytes: int
    table_bytes: int  # Tables such as that of n-grams take this much disk. They are read by rows, and take no memory.
    estimates: Estimates
    conversion_gain: ConversionGain | None  # Only a GGUF that would be clearly faster once converted has one.


def make_report(model: str, recipe: RecipeChoice, refine: float | None, hardware: Hardware) -> Report:
    """Plans a launch of the model from its bundle if there is one, and otherwise from its config or headers.

    A `refine` of None means the one that a launch would choose.
    """
    host = hardware.host()
    resolved = resolve_model(model, recipe)
    bundle = resolved if isinstance(resolved, Bundle) else None
    is_hub_bundle = isinstance(resolved, PendingModel) and isinstance(resolved.source, HubBundle)
    spec = resolved.spec
    if refine is None:
        refine = bundle.profile().default_refine if bundle else first_refine(spec.config.top_k)
    spec.checked_refine(refine)

    inputs = plan_inputs(spec, hardware, host)
    plan = make_plan(inputs)
    gpus = [_gpu_row(worker) for worker in plan.gpu_workers]
    return Report(
        model=printable(model),
        architecture=spec.config.architecture,
        recipe=spec.recipe.name,
        fits=not plan.shortages,
        shortages=plan.shortages,
        remedies=remedies(model, spec, hardware, host, plan) if plan.shortages else [],
        context=plan.context,
        longest_context=plan.longest_context,
        kv_tokens=plan.kv_tokens,
        state_slots=plan.state_slots,
        prefix_memory_bytes=plan.host_tier.size_bytes,
        prefix_memory_tokens=plan.host_tier.tokens,
        prefix_memory_snapshots=plan.host_tier.snapshots,
        cached_share=sum(gpu.cached_bytes for gpu in gpus) / sum(gpu.base_bytes for gpu in gpus),
        streams=plan.transfers.chunk_rows > 0,
        drafts=plan.draft_sources,
        gpus=gpus,
        nodes=_node_rows(inputs, plan),
        second_stage=describe_second_stage(spec, plan) if spec.recipe.max_stages > 1 else None,
        numa=plan.numa,
        host_bytes=plan.host_bytes,
        host_free_bytes=host.free_bytes,
        table_bytes=spec.table_bytes,
        estimates=_estimates(spec, inputs, plan, refine=refine, has_bundle=bundle is not None or is_hub_bundle),
        conversion_gain=find_conversion_gain(model, spec, plan, hardware=hardware, host=host, refine=refine),
    )


def _gpu_row(worker: GpuWorkerPlan) -> GpuRow:
    memory = worker.memory
    return GpuRow(
        device=worker.device,
        node=worker.affinity.node,
        layers=worker.layers,
        partial_layers=list(worker.partial_layers),
        base_bytes=memory.base_bytes,
        cached_bytes=memory.cached_bytes,
        other_bytes=memory.other_bytes,
        kv_bytes=memory.kv_bytes,
        state_bytes=memory.state_bytes,
        slot_bytes=memory.slot_bytes,
        buffer_bytes=memory.buffer_bytes,
        free_bytes=memory.free_bytes,
    )


def _node_rows(inputs: PlanInputs, plan: Plan) -> list[NodeRow]:
    """Returns a row for each CPU worker or, without those, for each GPU worker, which then holds its residuals."""
    if plan.cpu_workers:
        return [
            NodeRow(
                node=worker.affinity.node,
                layers=list(worker.layers),
                neurons=worker.neurons,
                residual_bytes=worker.residual_bytes,
                base_bytes=worker.base_bytes,
                cores=len(set(worker.affinity.cpus)),
            )
            for worker in plan.cpu_workers
        ]
    return [
        NodeRow(
            node=worker.affinity.node,
            layers=inputs.model.moe_layers(worker.layers),
            neurons=(0, inputs.model.expert_width),
            residual_bytes=worker.residual_bytes,
            base_bytes=0,
            cores=len(set(worker.affinity.cpus)),
        )
        for worker in plan.gpu_workers
    ]


def _estimates(spec: ModelSpec, inputs: PlanInputs, plan: Plan, *, refine: float, has_bundle: bool) -> Estimates:
    """Estimates the speeds of decode, as a step of one row, and of prefill, as a full step.

    It adds the cost of a conversion if the recipe needs a bundle and there is none yet.
    """

    def speed(of_plan: Plan, rows: int, context: int = 0) -> Speed:
        return estimate_speed(
            spec, of_plan, host=inputs.topology, devices=inputs.devices, refine=refine, rows=rows, context=context
        )

    by_numa: dict[str, Rates] = {}
    for mode, other in _plans_by_numa_mode(inputs, plan.context).items():
        by_numa[mode] = Rates(decode=speed(other, 1).tokens_per_s, prefill=speed(other, other.step_rows).tokens_per_s)
    decode = speed(plan, 1)
    spread = by_numa.get("spread")

    conversion_s = None
    conversion_bytes = None
    if not has_bundle and isinstance(spec.recipe, SplitRecipe):
        cores = sum(len(node.cpus) for node in inputs.topology.nodes)
        conversion_s = cost.conversion_seconds(spec.config, spec.recipe.name, cores)
        conversion_bytes = cost.conversion_bytes(spec.config, spec.recipe.name, spec.recipe.max_stages)

    return Estimates(
        refine=refine if spec.recipe.has_residuals else spec.config.top_k,
        decode=decode,
        decode_at_context=speed(plan, 1, plan.context),
        prefill=speed(plan, plan.step_rows),
        by_numa=by_numa,
        advised_numa="spread" if spread and spread.decode > _ADVISED_SPEEDUP * decode.tokens_per_s else None,
        conversion_s=conversion_s,
        conversion_bytes=conversion_bytes,
    )


def _plans_by_numa_mode(inputs: PlanInputs, context: int) -> dict[NumaMode, Plan]:
    """Returns those of the plans for `--numa local` and `spread` that fit. It is empty on a host with one node."""
    if len(inputs.topology.nodes_with_cpus) < 2:
        return {}
    plans: dict[NumaMode, Plan] = {}
    for mode in ("local", "spread"):
        options = replace(inputs.options, numa=mode, context=context)
        plan = make_plan(replace(inputs, options=options))
        if not plan.shortages:
            plans[mode] = plan
    return plans
