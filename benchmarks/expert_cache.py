"""Replays record_routing.py's traces through the cache's own bookkeeping. Times are SIMULATED, from assumed costs.

    python benchmarks/expert_cache.py --traces traces.npz --bundle BUNDLE

Each window is a prompt of 128 tokens in one step, and then a decode step for each later token.
"""

import argparse
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.inputs import PlanOptions
from rapidmoe.gpu_worker.cache import slot_allocator
from rapidmoe.gpu_worker.cache.eviction import PerExpert
from rapidmoe.gpu_worker.cache.slot_allocator import ABSENT, MISSES_PER_COPY, SlotAllocator, sum_by_expert
from rapidmoe.gpu_worker.cache.timelines import PREFETCH_DEPTH, Costs, Loads, Mask, MissSchedule, schedule_misses
from rapidmoe.protocols.plan import Eviction
from rapidmoe.protocols.printing import table
from rapidmoe.store.bundle import Bundle

TEXT_KINDS = ("prose", "code", "chat")
CACHED_FRACTIONS = (0.25, 0.5, 0.75)
FRACTION_HEADINGS = [f"{fraction:.0%} cached" for fraction in CACHED_FRACTIONS]
PROMPT_TOKENS = 128

# These are the costs of a DeepSeek-V3 base on an RTX 4090 and a 32-core node, at the rates that the plan assumes.
COSTS = Costs(cpu_s=88e-6, cpu_row_s=25e-6, gpu_s=14e-6, gpu_row_s=1.5e-6, stage_s=176e-6, copy_s=385e-6)
ATTENTION_S = 350e-6
ATTENTION_ROW_S = 8e-6


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Holds the routing of one kind of text, or of a part of it. record_routing.py gives the shapes."""

    experts: NDArray[np.int32]
    weights: NDArray[np.float32]
    predicted: NDArray[np.int32]

    def step(self, window: int, tokens: slice) -> "Trace":
        """Returns the routing of some tokens of one window, without the axis of the windows."""
        return Trace(
            experts=self.experts[:, window, tokens],
            weights=self.weights[:, window, tokens],
            predicted=self.predicted[:, :, window, tokens],
        )


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Holds a trace for each kind of text, and what the cache would know of the model."""

    traces: list[Trace]
    visits: PerExpert
    spare_slots: int


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Says which parts of the cache are switched on. Unless it is `rationed`, every miss may be copied at once."""

    eviction: Eviction
    schedules: bool = True
    prefetches: bool = True
    rationed: bool = True


@dataclass(frozen=True, kw_only=True)
class Result:
    """Holds what one replay found. The hit rate and the copies are those of decode."""

    hit_rate: float
    copies_per_token: float
    prefill_s: float
    decode_s: float


class SimulatedLink:
    """Stands in for the copy thread, and keeps the simulation's clock."""

    def __init__(self, copy_s: float) -> None:
        self.now_s = 0.0
        self.copies = 0
        self.arrival_s: dict[Future[None], float] = {}
        self._copy_s = copy_s
        self._queue: deque[Future[None]] = deque()

    def start_copy(self, layer: int, expert: int, slot: int) -> Future[None]:
        earlier_s = [self.arrival_s[copy] for copy in self._queue if not copy.cancelled()]
        copy: Future[None] = Future()
        self._queue.append(copy)
        self.arrival_s[copy] = max([self.now_s, *earlier_s[-1:]]) + self._copy_s
        self.copies += 1
        return copy

    def wait(self, seconds: float) -> None:
        """Advances the clock, and begins and completes the copies whose time has come."""
        self.now_s += seconds
        while self._queue:
            copy = self._queue[0]
            if self.arrival_s[copy] - self._copy_s > self.now_s:
                return
            if copy.running() or copy.set_running_or_notify_cancel():
                if self.arrival_s[copy] > self.now_s:
                    return
                copy.set_result(None)
            del self.arrival_s[self._queue.popleft()]


def layer_seconds(loads: Loads | PerExpert, on_gpu: Mask, *, rows: int, copies: int = 0, wait_s: float = 0.0) -> float:
    """Returns the time for one layer, or for several together. The GPU waits `wait_s` for its copies."""
    is_used = loads > 0
    cpu_s = np.where(is_used & ~on_gpu, COSTS.cpu_s + COSTS.cpu_row_s * loads, 0).sum(-1) + copies * COSTS.stage_s
    gpu_s = np.where(is_used & on_gpu, COSTS.gpu_s + COSTS.gpu_row_s * loads, 0).sum(-1) + wait_s
    return float(np.sum(np.maximum(cpu_s, gpu_s) + ATTENTION_S + ATTENTION_ROW_S * rows))


def run_graph_step(allocator: SlotAllocator, link: SimulatedLink, step: Trace) -> int:
    """Simulates a step in which every miss goes to the CPU, and returns the number of misses."""
    allocator.promote_arrivals()
    loads = sum_by_expert(step.experts, allocator.slots.shape[1])
    link.wait(layer_seconds(loads, allocator.cached, rows=step.experts.shape[1]))
    misses = int(loads[~allocator.cached].sum())
    copies_before = link.copies
    allocator.observe(0, step.experts, step.weights)
    allocator.admit(misses)
    link.wait((link.copies - copies_before) * COSTS.stage_s)
    return misses


def schedule_nothing(
    loads: Loads, resident: Mask, costs: Costs, *, free_slots: int, queued_s: float = 0
) -> MissSchedule:
    """Stands in for `schedule_misses`. With no free slot it copies nothing, and with a free GPU it offloads nothing."""
    return schedule_misses(loads, resident, replace(costs, gpu_s=0, gpu_row_s=0), free_slots=0)


def run_scheduled_step(allocator: SlotAllocator, link: SimulatedLink, step: Trace, setup: Setup) -> None:
    """Simulates a prompt's step, in which each layer schedules its misses and prefetches, as far as `setup` allows."""
    allocator.promote_arrivals()
    layer_count, expert_count = allocator.slots.shape
    max_depth = PREFETCH_DEPTH if setup.prefetches else 0

    def loads_of(experts: NDArray[np.int32]) -> Loads:
        return np.bincount(experts.ravel(), minlength=expert_count)

    layer_s = 0.0
    for layer in range(layer_count):
        allocator.observe(layer, step.experts[layer][None], step.weights[layer][None])
        loads = loads_of(step.experts[layer])
        depths = range(min(max_depth, layer_count - 1 - layer))
        predicted = [loads_of(step.predicted[depth, layer + 1 + depth]) for depth in depths]
        copies_before = link.copies
        scheduler = schedule_misses if setup.schedules else schedule_nothing
        with mock.patch.object(slot_allocator, "schedule_misses", scheduler):
            schedule = allocator.schedule_layer(
                layer, loads, predicted=predicted, costs=[COSTS] * layer_count, layer_s=layer_s
            )
        waits_s = [link.arrival_s[copy] - link.now_s for copy in schedule.awaited if not copy.done()]
        layer_s = layer_seconds(
            loads,
            schedule.table != ABSENT,
            rows=PROMPT_TOKENS,
            copies=link.copies - copies_before,
            wait_s=max([0, *waits_s]),
        )
        link.wait(layer_s)


def replay(workload: Workload, trace: Trace, cached_fraction: float, setup: Setup) -> Result:
    """Runs every window of a trace through one cache."""
    layer_count, windows, window_tokens, _ = trace.experts.shape
    expert_count = workload.visits.shape[1]
    link = SimulatedLink(COSTS.copy_s if setup.rationed else 0)
    allocator = SlotAllocator(
        visits=workload.visits,
        cached_counts=[int(cached_fraction * expert_count)] * layer_count,
        pools=[0] * layer_count,
        spare_slots=workload.spare_slots if setup.rationed else layer_count * expert_count,
        eviction=setup.eviction,
        start_copy=link.start_copy,
        misses_per_copy=MISSES_PER_COPY if setup.rationed else 1,
    )
    misses = 0
    copies = 0
    prefill_s = 0.0
    for window in range(windows):
        prompt = trace.step(window, slice(PROMPT_TOKENS))
        began_s = link.now_s
        if setup.schedules or setup.prefetches:
            run_scheduled_step(allocator, link, prompt, setup)
        else:
            run_graph_step(allocator, link, prompt)
        prefill_s += link.now_s - began_s
        copies_before = link.copies
        for token in range(PROMPT_TOKENS, window_tokens):
            misses += run_graph_step(allocator, link, trace.step(window, slice(token, token + 1)))
        copies += link.copies - copies_before
    return Result(
        hit_rate=1 - misses / trace.experts[:, :, PROMPT_TOKENS:].size,
        copies_per_token=copies / (windows * (window_tokens - PROMPT_TOKENS)),
        prefill_s=prefill_s,
        decode_s=link.now_s - prefill_s,
    )


def replay_all(workload: Workload, setup: Setup) -> list[list[Result]]:
    """Returns, for each cached fraction, the result of each kind of text."""
    return [[replay(workload, trace, fraction, setup) for trace in workload.traces] for fraction in CACHED_FRACTIONS]


def optimal_hit_rate(trace: Trace, expert_count: int, cached_fraction: float) -> float:
    """Returns decode's hit rate under Belady's rule.

    Of the experts that are cached or were just used, it keeps those that are needed soonest. A prompt may leave any.
    """
    decoded = trace.experts[:, :, PROMPT_TOKENS:]
    layer_count, windows, tokens, _ = decoded.shape
    capacity = int(cached_fraction * expert_count) * layer_count
    hits = 0
    for window in range(windows):
        uses = [sum_by_expert(decoded[:, window, token], expert_count).ravel() > 0 for token in range(tokens)]
        use_times = np.where(uses, np.arange(tokens)[:, None], tokens)
        next_uses = np.minimum.accumulate(use_times[::-1])[::-1]
        candidates = np.ones_like(uses[0])
        for used, next_use in zip(uses, next_uses, strict=True):
            soonest_first = np.argsort(np.where(candidates, next_use, tokens + 1))
            cached = np.zeros_like(used)
            cached[soonest_first[:capacity]] = True
            hits += int((cached & used).sum())
            candidates = cached | used
    return hits / decoded.size


def prediction_accuracy(trace: Trace, depth: int) -> float:
    """Returns the fraction of the experts predicted `depth + 1` layers ahead that were then chosen."""
    predicted = trace.predicted[depth, depth + 1 :]
    chosen = trace.experts[depth + 1 :]
    return float((predicted[..., None] == chosen[..., None, :]).any(-1).mean())


def percents(fractions: Iterable[float]) -> str:
    return " / ".join(f"{100 * fraction:.1f}" for fraction in fractions)


def print_hit_rates(workload: Workload) -> None:
    setups = {name: Setup(eviction=name) for name in get_args(Eviction)}
    for name in get_args(Eviction):
        if name != "static":  # It never copies between steps, so it has nothing to ration.
            setups[f"{name}, unrationed"] = Setup(eviction=name, rationed=False)
    rows = []
    for label, setup in setups.items():
        by_fraction = replay_all(workload, setup)
        hit_rates = [percents(result.hit_rate for result in results) for results in by_fraction]
        copies_per_token = np.mean([result.copies_per_token for result in by_fraction[0]])
        rows.append([label, *hit_rates, f"{copies_per_token:.1f}"])
    expert_count = workload.visits.shape[1]
    optimal = [
        percents(optimal_hit_rate(trace, expert_count, fraction) for trace in workload.traces)
        for fraction in CACHED_FRACTIONS
    ]
    rows.append(["offline optimum", *optimal, ""])
    print(f"Decode's hit rates, {' / '.join(TEXT_KINDS)}:\n")
    print(table(["Policy", *FRACTION_HEADINGS, "Copies a token, at the first"], rows))


def print_prediction_accuracy(workload: Workload) -> None:
    rows = [
        [str(depth + 1), percents(prediction_accuracy(trace, depth) for trace in workload.traces)]
        for depth in range(PREFETCH_DEPTH)
    ]
    print("\nThe share of a token's experts that is foreseen:\n")
    print(table(["Layers before", "Share"], rows))


def print_simulated_gains(workload: Workload) -> None:
    def gain(before: list[Result], after: list[Result]) -> str:
        prefill = sum(result.prefill_s for result in before) / sum(result.prefill_s for result in after)
        decode = sum(result.decode_s for result in before) / sum(result.decode_s for result in after)
        return f"{prefill:.2f} / {decode:.2f}"

    baseline = replay_all(workload, Setup(eviction="static", schedules=False, prefetches=False))
    setups = {
        "scheduling": Setup(eviction="static", prefetches=False),
        "prefetch": Setup(eviction="static", schedules=False),
        "eviction": Setup(eviction=PlanOptions.eviction, schedules=False, prefetches=False),
        "all three": Setup(eviction=PlanOptions.eviction),
    }
    rows = [[label, *map(gain, baseline, replay_all(workload, setup))] for label, setup in setups.items()]
    print("\nSIMULATED gain over a static split, prefill / decode:\n")
    print(table(["Part", *FRACTION_HEADINGS], rows))


def load_workload(traces_path: Path, bundle: Bundle) -> Workload:
    stored = np.load(traces_path)
    top_k = bundle.config.top_k
    traces = [
        Trace(
            experts=stored[f"{kind}.experts"][..., :top_k],
            weights=stored[f"{kind}.scores"][..., :top_k],
            predicted=stored[f"{kind}.foreseen"],
        )
        for kind in TEXT_KINDS
    ]
    visits = [bundle.bases(layer).arrays["experts.visits"] for layer in bundle.config.moe_layers]
    spare_slots = Footprint.of(bundle.spec).spare_slots
    return Workload(traces=traces, visits=np.array(visits, np.float64), spare_slots=spare_slots)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--traces", type=Path, required=True)
    parser.add_argument("--bundle", type=Path, required=True)
    args = parser.parse_args()
    workload = load_workload(args.traces, Bundle(args.bundle))
    print_hit_rates(workload)
    print_prediction_accuracy(workload)
    print_simulated_gains(workload)


if __name__ == "__main__":
    main()
