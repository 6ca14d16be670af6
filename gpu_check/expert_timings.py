"""Times one token through a layer's experts: its kernels, its phases, and the same with the experts on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kernel_timings import KernelTiming, Timer, time_attention, time_bases, time_matrix
from rapidmoe.cpu_worker.thread import serving
from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.cuda import bandwidth
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.handoff import Handoff, Port
from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.layers.common.decoder import StateCapacity, load_layer
from rapidmoe.layers.common.spec import Paged
from rapidmoe.moe.experts import RoutedExperts
from rapidmoe.protocols.printing import table
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.layout import layer_file
from rapidmoe.store.model_store import ModelSpec, ModelStore
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K
from sizes import HAND_OFF_TIMEOUT_S, Sizes, refiner_cores

from support.refining import threshold_for
from support.synthetic import SyntheticBundle

# The CPU's refiner holds the layer under two layer numbers: once as residuals, and once as whole experts in Q4_K.
_RESIDUALS = 0
_WHOLE_EXPERTS = 1


class Moment(IntEnum):
    """Names the points in a layer at which the GPU reads its clock."""

    START = 0
    REQUEST = 1  # The GPU is about to post its request to the CPU.
    WAIT = 2  # It has run out of other work, and begins to wait for the CPU.
    ANSWER = 3  # The CPU's answer has arrived.
    END = 4


@triton.jit
def _stamp(nanoseconds: tl.tensor) -> None:
    # This kernel stores the GPU's global clock, in nanoseconds, in one int64.
    tl.store(nanoseconds, tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1))


class StampingHandoff(Handoff):
    """Hands work to the CPU as usual, and also has the GPU record when it reaches each `Moment`."""

    stamps: Tensor | None = None  # It has an int64 of nanoseconds for each `Moment`. With None, nothing is recorded.

    def stamp(self, moment: Moment) -> None:
        if self.stamps is not None:
            _stamp[(1,)](self.stamps[moment], num_warps=1)

    def post(self, port: Port, rows: int) -> None:
        self.stamp(Moment.REQUEST)
        super().post(port, rows)

    def await_answer(self, port: Port, rows: int) -> None:
        self.stamp(Moment.WAIT)
        super().await_answer(port, rows)
        self.stamp(Moment.ANSWER)


class Timeline(NamedTuple):
    """Says where a layer's time goes at one value of R, the amount of refinement."""

    refine: int
    counted: float  # This many experts' worth were in fact refined.
    spans_us: list[float]  # Each runs from one `Moment` to the next.
    total_us: float  # It is timed without the stamps, which take time themselves.


class ExpertBenchmark:
    """Runs one layer's feed-forward half on single tokens."""

    def __init__(self, timer: Timer, handoff: StampingHandoff, model: ModelStore) -> None:
        self._timer = timer
        self._handoff = handoff
        device = timer.device
        self._device = device
        self._config = model.config
        self._stages = model.spec.stages(0)
        part = model.part(layer_file(0))
        self._dense = load_layer(device, model.config, layer=0, weights=part, capacity=StateCapacity(pages=1))
        self._experts = model.spec.recipe.load_experts(
            device, part, shape=model.config.expert_shape, layer=_RESIDUALS, stages=self._stages
        )
        assert self._dense.gating is not None
        self._gating = self._dense.gating
        self._inputs = [timer.normal(1, model.config.hidden_size) for _ in range(timer.sizes.tokens)]
        self._batch = empty_batch(rows=1, sequences=1, pages=1, layers=1, urgent=True).map(device.upload)

    def kernels(self) -> Iterator[KernelTiming]:
        """Times each large kernel of a decode step: the dense matrices, the bases, and attention over the KV cache."""
        attention = self._dense.blocks.attention
        for name, matrix in self._dense.matrices.items():
            yield time_matrix(self._timer, name, matrix, attention.matrix_heads().get(name))
        yield from time_bases(self._timer, self._config, self._experts.base)
        for use in attention.kernel_uses():
            if isinstance(use.state, Paged):
                yield time_attention(self._timer, use, use.state)

    def timelines(self) -> Iterator[Timeline]:
        """Yields a timeline for each integer R from 0 to top-k."""
        top_k = self._config.top_k
        scores = self._sample_scores()
        for refine in range(top_k + 1):
            self._batch.thresholds.fill_(threshold_for(scores, refine, top_k, self._stages))
            total_us = self._time(partial(self._layer, self._experts))
            counted, spans_us = self._stamped_run()
            yield Timeline(refine=refine, counted=counted, spans_us=spans_us, total_us=total_us)

    def empty_hand_off_us(self) -> float:
        """Times a round trip to the CPU in which no neuron is selected."""
        routing = self._device.experts.route(self._inputs[0], self._gating)
        zeros = self._zero_activations()
        self._batch.thresholds.fill_(np.inf)

        def hand_off(x: Tensor) -> Tensor:
            refinement = self._device.cpu.submit_refinement(
                layer=_RESIDUALS,
                x=x,
                routing=routing,
                gate=zeros,
                up=zeros,
                scores=routing.weights,
                thresholds=self._batch.thresholds[0],
                batch=self._batch,
            )
            return refinement.join(zeros)

        return self._time(hand_off)

    def experts_on_cpu_us(self) -> float:
        """Times the layer with its routed experts on the CPU. The GPU only routes and computes the shared expert."""
        device = self._device
        zeros = self._zero_activations()
        activations = torch.empty_like(zeros)
        # Every expert passes a threshold of 0. The CPU adds its Q4_K weights to a base of zeros, so it computes it all.
        self._batch.thresholds.fill_(0)

        def layer(x: Tensor) -> Tensor:
            routing = device.experts.route(x, self._gating)
            refinement = device.cpu.submit_refinement(
                layer=_WHOLE_EXPERTS,
                x=x,
                routing=routing,
                gate=zeros,
                up=zeros,
                scores=routing.weights,
                thresholds=self._batch.thresholds[0],
                batch=self._batch,
            )
            shared_expert = self._config.moe.shared_expert
            if shared_expert is None:
                return refinement.join(activations)
            return device.dense.add(
                shared_expert.forward(self._dense, x, self._batch, carried={}), refinement.join(activations)
            )

        return self._time(layer)

    def _time(self, work: Callable[[Tensor], Tensor]) -> float:
        """Returns the mean microseconds that `work` takes for one of the benchmark's tokens, [1, hidden]."""
        return self._timer.microseconds([partial(work, x) for x in self._inputs])

    def _zero_activations(self) -> Tensor:
        return self._device.upload(torch.zeros(1, self._config.top_k, self._config.expert_width))

    def _layer(self, experts: RoutedExperts, x: Tensor) -> Tensor:
        """Runs the layer's MoE block on `x`, with these as its routed experts."""
        return self._config.moe.forward(self._dense.with_experts(experts), x, self._batch, carried={})

    def _sample_scores(self) -> Tensor:
        """Returns the arbiter's scores for the benchmark's inputs, by standing in for the rule that sets thresholds."""
        seen = []

        def note_scores(scores: Tensor, thresholds: Tensor) -> Tensor:
            seen.append(scores)
            return thresholds

        watched = replace(self._experts, rule=note_scores)  # type: ignore[type-var]
        for x in self._inputs:
            self._device.warm_up(partial(self._layer, watched, x))
        return torch.cat([self._device.download(scores) for scores in seen])

    def _stamped_run(self) -> tuple[float, list[float]]:
        """Runs every input through the layer while the GPU records its clock.

        Returns the measured R, which is how many experts' worth were refined for a token, and the mean
        microseconds from each `Moment` to the next.
        """
        stamps = self._device.upload(torch.zeros(len(self._inputs), len(Moment), dtype=torch.int64))

        def every_token() -> Tensor:
            for token, x in enumerate(self._inputs):
                self._handoff.stamps = stamps[token]
                self._handoff.stamp(Moment.START)
                self._layer(self._experts, x)
                self._handoff.stamp(Moment.END)
            self._handoff.stamps = None
            return stamps

        replay = self._device.capture(every_token)
        self._batch.refined.zero_()
        spans_ns = torch.cat([self._device.download(replay()).diff() for _ in range(self._timer.sizes.repeats)])
        cost = int(self._device.download(self._batch.refined))
        return cost / (len(spans_ns) * NEURON_COST * self._config.expert_width), (spans_ns / 1e3).mean(0).tolist()


def tables(gpu: Gpu, spec: ModelSpec, sizes: Sizes, eager: bool) -> Iterator[str]:
    """Yields the text of each result as soon as it is measured, so that a later fault loses none.

    With `eager`, the hand-offs to the CPU are made without CUDA graphs.
    """
    config = spec.config
    cores = refiner_cores()
    host = Host(cores)
    refiner = Refiner(host.stream)
    shape = (config.num_experts, config.expert_width, config.hidden_size)
    whole_experts = synthetic.block_experts(np.random.default_rng(1), shape, (Q4_K, Q4_K, Q4_K))
    refiner.add_layer(_WHOLE_EXPERTS, (host.hold_experts(whole_experts),))
    del whole_experts  # They are 6 GB at the largest shapes, and the refiner has its own copy.
    model = SyntheticBundle(config, spec.recipe_name)
    refiner.add_layer(_RESIDUALS, tuple(map(host.hold_experts, model.residuals(0))))
    mailbox = private_mailbox(config.mailbox_shape(1))
    with (
        serving(refiner, mailbox, host.pin),
        closing(StampingHandoff(gpu, mailbox, eager, timeout_s=HAND_OFF_TIMEOUT_S)) as handoff,
    ):
        benchmark = ExpertBenchmark(Timer(gpu, CudaDevice(gpu, handoff), sizes), handoff, model)
        bytes_per_s = bandwidth.memory_bytes_per_s(gpu)
        yield f"{torch.cuda.get_device_name(gpu.device)} copies {bytes_per_s / 1e9:.0f} GB/s."
        kernel_rows = [timing.cells(bytes_per_s) for timing in benchmark.kernels()]
        yield table(["Operation", "MB", "us", "Share of bandwidth"], kernel_rows)
        yield f"An empty hand-off, with its select and join kernels, takes {benchmark.empty_hand_off_us():.1f} us."
        on_cpu_us = benchmark.experts_on_cpu_us()
        yield f"With its routed experts at Q4_K on {len(cores.cpus)} CPU threads, the layer takes {on_cpu_us:.0f} us."
        yield _timeline_table(list(benchmark.timelines()), on_cpu_us)


def _timeline_table(timelines: list[Timeline], on_cpu_us: float) -> str:
    """Formats the timelines, each with its speed-up over `on_cpu_us`, the time with all routed experts on the CPU."""

    def row(timeline: Timeline) -> list[str]:
        times = [f"{microseconds:.0f}" for microseconds in (*timeline.spans_us, timeline.total_us)]
        return [str(timeline.refine), f"{timeline.counted:.2f}", *times, f"{on_cpu_us / timeline.total_us:.2f} x"]

    spans = ["GPU before, us", "GPU meanwhile", "GPU waits", "GPU after"]
    return table(["r", "Counted", *spans, "Layer", "Against the CPU alone"], map(row, timelines))
