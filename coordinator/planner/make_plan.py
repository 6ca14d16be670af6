"""Makes the plan, one step after another. Every step is a plain function of sizes, and reads no file or hardware."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from rapidmoe.coordinator.planner.cores import CoreRequest, assign_cores
from rapidmoe.coordinator.planner.host_tier import default_tier_bytes, size_host_tier
from rapidmoe.coordinator.planner.inputs import PlanInputs
from rapidmoe.coordinator.planner.layout import MemoryLayout, find_shortages, host_bytes, lay_out
from rapidmoe.coordinator.planner.placement import MemoryStrategy
from rapidmoe.coordinator.planner.second_stage import add_second_stage
from rapidmoe.coordinator.planner.spare_memory import spend_spare_memory
from rapidmoe.protocols.plan import (
    PAGE_TOKENS,
    CpuAffinity,
    CpuWorkerPlan,
    GpuWorkerPlan,
    HostTier,
    Plan,
    Transfers,
    pages_for,
)

DEFAULT_CONTEXT = 32768
_MIN_CACHED_FRACTION = 0.75


def make_plan(inputs: PlanInputs) -> Plan:
    """Returns the plan for a launch. A plan that does not fit is returned too, and lists its `shortages`."""
    if _loads_mtp(inputs):
        inputs = replace(inputs, model=inputs.model.with_mtp())
    longest_context = _find_longest_context(inputs)
    context = _choose_context(inputs, longest_context)
    layout = _choose_layout(inputs, context)
    layout = add_second_stage(layout, partial(_choose_layout, context=context))
    layout = spend_spare_memory(layout)
    model = layout.inputs.model
    gpu_affinities, cpu_affinities = _choose_cores(layout)
    needed_host_bytes = host_bytes(layout)
    return Plan(
        gpu_workers=_describe_gpu_workers(layout, gpu_affinities),
        cpu_workers=_describe_cpu_workers(layout, cpu_affinities),
        context=context,
        kv_pages=layout.placement.pools.kv_pages,
        state_slots=layout.placement.pools.state_slots,
        kv_bits=inputs.options.kv_bits,
        host_tier=_choose_host_tier(inputs, inputs.topology.free_bytes - needed_host_bytes),
        step_rows=layout.step_rows,
        transfers=_describe_transfers(layout),
        numa=layout.numa_explanation,
        longest_context=longest_context,
        host_bytes=needed_host_bytes,
        releases_files=needed_host_bytes + model.file_bytes > inputs.topology.free_bytes,
        shortages=find_shortages(layout),
        second_stage_layers=model.second_stage_layers,
        yarn=inputs.options.yarn,
        drafts_by_lookup=inputs.options.draft in ("auto", "ngram"),
        drafts_by_mtp=model.has_mtp_loaded,
    )


def find_largest_kv_tokens(inputs: PlanInputs) -> int:
    """Returns the largest `--kv-tokens` that fits, up to the one that was asked for. It returns 0 if none does."""
    options = inputs.options
    least_tokens = options.context or 0

    def fit(kv_tokens: int) -> bool:
        if kv_tokens < least_tokens:  # The search goes on among larger pools.
            return True
        changed = replace(inputs, options=replace(options, kv_tokens=kv_tokens))
        return _can_fit(changed, _choose_context(changed, longest_context=0))

    largest = _most_tokens_that(fit, options.kv_tokens or 0)
    return largest if largest >= least_tokens else 0


def _loads_mtp(inputs: PlanInputs) -> bool:
    """Tells whether the MTP head is loaded. By default it is if that costs no context, no base and no streaming."""
    if inputs.options.draft != "auto" or not inputs.model.mtp:
        return inputs.options.draft == "mtp"
    context = _choose_context(inputs, _find_longest_context(inputs))
    without = _choose_layout(inputs, context)
    loaded = _choose_layout(replace(inputs, model=inputs.model.with_mtp()), context)
    return not find_shortages(loaded) and loaded.manner == without.manner


def _list_strategies(inputs: PlanInputs) -> list[MemoryStrategy]:
    """Returns the strategies that the options allow, from the fastest to the one that needs the least memory."""
    if inputs.options.stream_prefill is not None:
        streaming_choices = [inputs.options.stream_prefill != "off"]
    elif all(device.is_gpu for device in inputs.devices):
        streaming_choices = [True, False]
    else:
        streaming_choices = [False]
    return [
        MemoryStrategy(may_stream=may_stream, min_cached_fraction=fraction)
        for may_stream in streaming_choices
        for fraction in (_MIN_CACHED_FRACTION, 0)
    ]


def _can_fit(inputs: PlanInputs, context: int) -> bool:
    """Tells whether a context fits under the strategy that needs the least memory."""
    leanest = _list_strategies(inputs)[-1]
    return not find_shortages(lay_out(inputs, context, leanest))


def _most_tokens_that(fit: Callable[[int], bool], limit_tokens: int) -> int:
    """Returns the most tokens for which `fit` holds, or 0 if it holds for none.

    It bisects over whole pages and `limit_tokens` itself, so `fit` must also hold for every smaller count.
    """

    def overflows(pages: int) -> bool:
        return not fit(min(pages * PAGE_TOKENS, limit_tokens))

    most_pages = bisect_left(range(1, pages_for(limit_tokens) + 1), True, key=overflows)
    return min(most_pages * PAGE_TOKENS, limit_tokens)


def _find_longest_context(inputs: PlanInputs) -> int:
    """Returns the longest context that fits, or 0 if none does."""
    return _most_tokens_that(lambda context: _can_fit(inputs, context), inputs.context_limit)


def _choose_context(inputs: PlanInputs, longest_context: int) -> int:
    """Returns the context that was asked for, or else the default, which is shortened only if that makes it fit.

    A `longest_context` of 0 means that none fits. It is not read if `--context` or `--kv-tokens` is given.
    """
    if inputs.options.context is not None:
        return inputs.options.context
    # YaRN makes short texts worse, so whoever asks for it wants the length that it gives.
    default = inputs.model.max_positions if inputs.options.yarn > 1 else DEFAULT_CONTEXT
    if inputs.options.kv_tokens is not None:  # The pool is fixed, so a shorter context would save little.
        return min(default, inputs.context_limit)
    return min(default, longest_context or inputs.model.max_positions)


def _choose_layout(inputs: PlanInputs, context: int) -> MemoryLayout:
    """Returns the layout of the best strategy that fits. If none fits, it returns that of the leanest."""
    layouts = [lay_out(inputs, context, strategy) for strategy in _list_strategies(inputs)]
    fitting = [layout for layout in layouts if not find_shortages(layout)]
    if not fitting:
        return layouts[-1]
    # Streaming is not worth a miss in a plan that would otherwise have none.
    without_misses = [layout for layout in fitting if not layout.placement.has_misses]
    return (without_misses or fitting)[0]


def _choose_host_tier(inputs: PlanInputs, spare_bytes: int) -> HostTier:
    """Returns the tier that `--prefix-memory` asks for, or else one that takes a part of the host's spare memory."""
    required = inputs.required_host_tier
    if inputs.options.prefix_memory is not None:
        return required
    size_bytes = required.size_bytes + default_tier_bytes(spare_bytes)
    if inputs.safe_tier_bytes is not None:
        size_bytes = min(size_bytes, inputs.safe_tier_bytes)
    return size_host_tier(inputs.model, size_bytes, has_store=inputs.options.prefix_store is not None)


def _choose_cores(layout: MemoryLayout) -> tuple[list[CpuAffinity], list[CpuAffinity]]:
    """Returns the affinities of the GPU workers, and those of the CPU workers."""
    inputs = layout.inputs
    gpu_workers = [
        CoreRequest(node=node, drives_gpu=device.is_gpu, is_independent=not (device.is_gpu or layout.cpu_worker_shards))
        for node, device in zip(layout.nodes.gpu_worker_nodes, inputs.devices, strict=True)
    ]
    cpu_workers = [CoreRequest(node=shard.node, drives_gpu=False) for shard in layout.cpu_worker_shards]
    affinities = assign_cores(inputs.topology, gpu_workers + cpu_workers, inputs.options.threads)
    return affinities[: len(gpu_workers)], affinities[len(gpu_workers) :]


def _cpu_workers_serving(layout: MemoryLayout, gpu_worker: int) -> tuple[int, ...]:
    """Returns the indices of the CPU workers that refine for a GPU worker. There are none if it refines itself."""
    return tuple(index for index, shard in enumerate(layout.cpu_worker_shards) if gpu_worker in shard.gpu_workers)


def _describe_gpu_workers(layout: MemoryLayout, affinities: list[CpuAffinity]) -> tuple[GpuWorkerPlan, ...]:
    workers = []
    for index, placed in enumerate(layout.placement.devices):
        cpu_workers = _cpu_workers_serving(layout, index)
        worker = GpuWorkerPlan(
            device=placed.device.name,
            layers=tuple(placed.layers),
            partial_layers=placed.partial_layers,
            affinity=affinities[index],
            cpu_workers=cpu_workers,
            memory=placed.memory,
            residual_bytes=0 if cpu_workers else layout.inputs.model.total_residual_bytes(placed.layers),
        )
        workers.append(worker)
    return tuple(workers)


def _describe_cpu_workers(layout: MemoryLayout, affinities: list[CpuAffinity]) -> tuple[CpuWorkerPlan, ...]:
    model = layout.inputs.model
    workers = []
    for index, shard in enumerate(layout.cpu_worker_shards):
        served = [layout.placement.devices[gpu_worker] for gpu_worker in shard.gpu_workers]
        layers = model.moe_layers(layer for placed in served for layer in placed.layers)
        worker = CpuWorkerPlan(
            layers=tuple(layers),
            base_layers=tuple(layout.base_layers_of(shard)),
            slice_index=_cpu_workers_serving(layout, shard.gpu_workers[0]).index(index),
            neurons=(shard.neurons.start, shard.neurons.stop),
            residual_bytes=shard.part_of(model.total_residual_bytes(layers), model),
            base_bytes=layout.base_bytes_of(shard),
            affinity=affinities[index],
        )
        workers.append(worker)
    return tuple(workers)


def _describe_transfers(layout: MemoryLayout) -> Transfers:
    model = layout.inputs.model
    options = layout.inputs.options
    return Transfers(
        eviction=options.eviction,
        spare_slots=model.spare_slots,
        staging_bytes=layout.staging_bytes,
        group_experts=model.group_experts,
        chunk_rows=layout.placement.chunk_rows,
        stream_from=options.stream_prefill if isinstance(options.stream_prefill, int) else None,
    )
