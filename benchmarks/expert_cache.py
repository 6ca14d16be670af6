"""Replays record_routing.py's traces through the cache's own bookkeeping. Times are SIMULATED, from assumed costs.

    python benchmarks/expert_cache.py --traces traces.npz --bundle BUNDLE

Each window is a prompt of 128 tokens in one step, and then a decode step for each later token.
"""

import argparse
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args
from unittest import mock

import numpy as np

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.inputs import PlanOptions
from rapidmoe.gpu_worker.cache import slot_allocator as keeping
from rapidmoe.gpu_worker.cache.timelines import PREFETCH_DEPTH, Costs, split_misses
from rapidmoe.protocols.plan import Eviction
from rapidmoe.protocols.printing import table
from rapidmoe.store.bundle import Bundle

KINDS, FRACTIONS, PROMPT = ("prose", "code", "chat"), (0.25, 0.5, 0.75), 128
# A DeepSeek-V3 base, an RTX 4090 and a 32-core node, at the rates that the plan assumes.
COSTS = Costs(cpu_s=88e-6, cpu_row_s=25e-6, gpu_s=14e-6, gpu_row_s=1.5e-6, stage_s=176e-6, copy_s=385e-6)
ATTENTION_S, ATTENTION_ROW_S = 350e-6, 8e-6


@dataclass(frozen=True)
class Setup:
    eviction: str
    schedules: bool = True
    prefetches: bool = True
    rationed: bool = True  # or else every miss may be copied, at once


class Link:
    def __init__(self, copy_s):
        self.now, self.sent, self.arrival = 0.0, 0, {}
        self._copy_s, self._queue = copy_s, deque()

    def send(self, *_):
        ahead = [self.arrival[copy] for copy in self._queue if not copy.cancelled()]
        self._queue.append(copy := Future())
        self.arrival[copy], self.sent = max([self.now, *ahead[-1:]]) + self._copy_s, self.sent + 1
        return copy

    def wait(self, seconds):
        self.now += seconds
        while self._queue and self.arrival[copy := self._queue[0]] - self._copy_s <= self.now:
            if copy.running() or copy.set_running_or_notify_cancel():
                if self.arrival[copy] > self.now:
                    return
                copy.set_result(None)
            del self.arrival[self._queue.popleft()]


def layer_seconds(loads, on_gpu, rows, copies=0, arrival_s=0.0):
    """Over the last axis."""
    cpu = ((COSTS.cpu_s + COSTS.cpu_row_s * loads) * ((loads > 0) & ~on_gpu)).sum(-1) + copies * COSTS.stage_s
    gpu = ((COSTS.gpu_s + COSTS.gpu_row_s * loads) * ((loads > 0) & on_gpu)).sum(-1) + arrival_s
    return np.maximum(cpu, gpu) + ATTENTION_S + ATTENTION_ROW_S * rows


def graphed_step(allocator, link, experts, weights):
    """Returns its misses."""
    allocator.settle()
    loads, sent = keeping.tally(experts, allocator.slots.shape[1]), link.sent
    link.wait(layer_seconds(loads, allocator.cached, experts.shape[1]).sum())
    allocator.observe(0, experts, weights)
    allocator.admit(misses := int(loads[~allocator.cached].sum()))
    link.wait((link.sent - sent) * COSTS.stage_s)
    return misses


def scheduled_step(allocator, link, experts, weights, foreseen, setup):
    def no_split(loads, resident, costs, *_):
        return split_misses(loads, resident, replace(costs, gpu_s=0, gpu_row_s=0), 0)

    allocator.settle()
    (layers, count), period_s = allocator.slots.shape, 0.0
    for layer in range(layers):
        allocator.observe(layer, experts[layer][None], weights[layer][None])
        depths = range(min(PREFETCH_DEPTH * setup.prefetches, layers - 1 - layer))
        routed = experts[layer], *(foreseen[depth, layer + 1 + depth] for depth in depths)
        (loads, *ahead), sent = (np.bincount(each.ravel(), minlength=count) for each in routed), link.sent
        with mock.patch.object(keeping, "split_misses", split_misses if setup.schedules else no_split):
            arranged = allocator.arrange(layer, loads, ahead, [COSTS] * layers, period_s)
        arrival_s = max([0, *(link.arrival[copy] - link.now for copy in arranged.awaited if not copy.done())])
        link.wait(period_s := layer_seconds(loads, arranged.table >= 0, PROMPT, link.sent - sent, arrival_s))


def replay(trace, visits, spare, fraction, setup):
    """Decode's hit rate and copies a token, and the seconds of prefill and of decode."""
    (experts, weights, foreseen), (layers, count) = trace, visits.shape
    link, spare = (Link(COSTS.copy_s), spare) if setup.rationed else (Link(0), layers * count)
    allocator = keeping.SlotAllocator(
        visits, [int(fraction * count)] * layers, [0] * layers, spare, setup.eviction, link.send
    )
    allocator.misses_a_copy = allocator.misses_a_copy if setup.rationed else 1
    misses, copies, seconds = 0, 0, np.zeros(2)
    for window in range(experts.shape[1]):
        prompt, began = (experts[:, window, :PROMPT], weights[:, window, :PROMPT]), link.now
        if setup.schedules or setup.prefetches:
            scheduled_step(allocator, link, *prompt, foreseen[:, :, window, :PROMPT], setup)
        else:
            graphed_step(allocator, link, *prompt)
        middle, sent = link.now, link.sent
        for token in range(PROMPT, experts.shape[2]):
            misses += graphed_step(allocator, link, experts[:, window, token, None], weights[:, window, token, None])
        seconds, copies = seconds + np.diff([began, middle, link.now]), copies + link.sent - sent
    decoded = experts[:, :, PROMPT:]
    return 1 - misses / decoded.size, copies / decoded[0, ..., 0].size, seconds


def optimum(experts, count, fraction):
    """Belady's: of what is cached or was just used, keep what is needed soonest. A prompt may leave anything."""
    hits, size = 0, int(fraction * count) * len(experts)
    for window in range(experts.shape[1]):
        steps = [keeping.tally(each, count).ravel() > 0 for each in experts[:, window, PROMPT:].swapaxes(0, 1)]
        next_use = np.where(steps, np.arange(len(steps))[:, None], len(steps))
        candidates = np.ones_like(steps[0])
        for used, soonest in zip(steps, np.minimum.accumulate(next_use[::-1])[::-1], strict=True):
            cached = np.zeros_like(used)
            cached[np.argsort(np.where(candidates, soonest, len(steps) + 1))[:size]] = True
            hits, candidates = hits + (cached & used).sum(), cached | used
    return hits / experts[:, :, PROMPT:].size


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("traces", "bundle"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    args = parser.parse_args()
    stored, bundle = np.load(args.traces), Bundle(args.bundle)
    config, spare, top_k = bundle.config, Footprint.of(bundle.spec).spare_slots, bundle.config.top_k
    visits = np.array([bundle.bases(layer).arrays["experts.visits"] for layer in config.moe_layers], np.float64)

    def traces():
        for kind in KINDS:
            yield (
                stored[f"{kind}.experts"][..., :top_k],
                stored[f"{kind}.scores"][..., :top_k],
                stored[f"{kind}.foreseen"],
            )

    def runs(setup):
        """By fraction and kind."""
        return [[replay(trace, visits, spare, fraction, setup) for trace in traces()] for fraction in FRACTIONS]

    def percents(shares):
        return " / ".join(f"{100 * share:.1f}" for share in shares)

    sizes, rows = [f"{fraction:.0%} cached" for fraction in FRACTIONS], []
    for rationed in (True, False):
        for name in get_args(Eviction)[: None if rationed else -1]:
            found = runs(Setup(name, rationed=rationed))
            rates = (percents(run[0] for run in by_kind) for by_kind in found)
            rows.append(
                [name + ", unrationed" * (not rationed), *rates, f"{np.mean([run[1] for run in found[0]]):.1f}"]
            )
    best = (percents(optimum(trace[0], config.experts, fraction) for trace in traces()) for fraction in FRACTIONS)
    print(f"Decode's hit rates, {' / '.join(KINDS)}:\n")
    print(table(["Policy", *sizes, "Copies a token, at the first"], [*rows, ["offline optimum", *best, ""]]))

    def foreseen(trace, depth):
        return (trace[2][depth, depth + 1 :, ..., None] == trace[0][depth + 1 :, ..., None, :]).any(-1).mean()

    print("\nThe share of a token's experts that is foreseen:\n")
    depths = range(PREFETCH_DEPTH)
    print(table(["Layers before", "Share"], ([str(d + 1), percents(foreseen(t, d) for t in traces())] for d in depths)))

    def seconds(setup):
        return np.array([sum(run[2] for run in by_kind) for by_kind in runs(setup)])

    static, rows = seconds(Setup("static", schedules=False, prefetches=False)), []
    for name, setup in {
        "scheduling": Setup("static", prefetches=False),
        "prefetch": Setup("static", schedules=False),
        "eviction": Setup(PlanOptions.eviction, schedules=False, prefetches=False),
        "all three": Setup(PlanOptions.eviction),
    }.items():
        rows.append([name, *(f"{prefill:.2f} / {decode:.2f}" for prefill, decode in static / seconds(setup))])
    print("\nSIMULATED gain over a static split, prefill / decode:\n")
    print(table(["Part", *sizes], rows))


if __name__ == "__main__":
    main()
