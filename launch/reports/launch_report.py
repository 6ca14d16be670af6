"""Logs the plan that a launch is about to start."""

import logging
from collections.abc import Sequence

from rapidmoe.protocols.plan import CpuAffinity, CpuWorkerPlan, GpuWorkerPlan, Plan, gib, worker_kind
from rapidmoe.protocols.printing import counted

log = logging.getLogger(__name__)

_DRAFT_SOURCES = {"ngram": "prompt lookup", "mtp": "the MTP head"}


def log_plan(plan: Plan, *, refine: float | None, instruction_set: str) -> None:
    """Logs a line for each worker, and then the settings that they share. `refine` is None without residuals."""
    for index, gpu_worker in enumerate(plan.gpu_workers):
        device = gpu_worker.device
        log.info("%s %d (%s): %s", worker_kind(device), index, device, _describe_gpu_worker(gpu_worker))
    for index, cpu_worker in enumerate(plan.cpu_workers):
        log.info("CPU worker %d: %s", index, _describe_cpu_worker(cpu_worker, is_sliced=plan.slices > 1))
    quality = "the GGUF served as it is" if refine is None else f"refine {refine:g}"
    log.info("Context %d, %s, %s kernels, NUMA %s.", plan.context, quality, instruction_set, plan.numa)
    state_slots = f" and {plan.state_slots} slots of recurrent state" if plan.state_slots else ""
    log.info("All sequences share a KV pool of %d tokens%s.", plan.kv_tokens, state_slots)
    log.info("%s", describe_drafts(plan.draft_sources))
    tier = plan.host_tier
    if tier.pages:
        log.info("Up to %s of host memory keeps %d tokens of evicted prefixes.", gib(tier.size_bytes), tier.tokens)
    if plan.transfers.chunk_rows and not plan.transfers.stream_from:
        log.info("Once loaded, it times some long prompts, streamed and not. --stream-prefill off or N skips that.")
    elif (plan.transfers.stream_from or 0) >= plan.context:
        log.warning("No prompt will be streamed: --stream-prefill is longer than the context allows.")


def describe_drafts(sources: Sequence[str]) -> str:
    """Says in a sentence where speculative decoding gets its drafts."""
    used = " and ".join(_DRAFT_SOURCES[source] for source in sources)
    return f"Speculative decoding drafts by {used}." if used else "Speculative decoding is off."


def _describe_gpu_worker(worker: GpuWorkerPlan) -> str:
    weights = f"layers {worker.layers[0]}-{worker.layers[-1]}"
    if worker.residual_bytes:
        weights += " and their residuals"
    if worker.partial_layers:
        weights += f" with {100 * worker.memory.cached_bytes // worker.memory.base_bytes}% of their bases"
    return f"{weights}, {gib(worker.weight_bytes)}, {_describe_threads(worker.affinity)}"


def _describe_cpu_worker(worker: CpuWorkerPlan, *, is_sliced: bool) -> str:
    """Says what the worker holds. `is_sliced` means that each expert's neurons are divided among CPU workers."""
    kinds = []
    if worker.residual_bytes:
        kinds.append(f"residuals of {len(worker.layers)} layers")
    if worker.base_layers:
        kinds.append(f"bases of {len(worker.base_layers)} layers")
    weights = " and ".join(kinds) or "nothing"
    if is_sliced:
        first_neuron, end_neuron = worker.neurons
        weights += f", neurons {first_neuron}-{end_neuron - 1}"
    return f"{weights}, {gib(worker.weight_bytes)}, {_describe_threads(worker.affinity)}"


def _describe_threads(affinity: CpuAffinity) -> str:
    threads = counted(len(affinity.cpus), "thread")
    return threads if affinity.node is None else f"{threads} on node {affinity.node}"
