"""Times whole steps through one layer, as a GPU worker runs them: decode, prefill and a streamed chunk."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.cpu_worker.loader import load_refiner
from rapidmoe.cpu_worker.thread import serving
from rapidmoe.gpu_worker.batches import CountColumn, RowCounts
from rapidmoe.gpu_worker.cache.copy_thread import CopyThread
from rapidmoe.gpu_worker.stage import Stage, StageOutput
from rapidmoe.gpu_worker.streaming import Streamer
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.cuda.dense import CudaDense
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.kernels.cuda.kv_cache import Pages
from rapidmoe.kernels.cuda.packing import Packer
from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.moe.profile import Profile, first_refine
from rapidmoe.protocols.api import Phase
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.plan import KvBits, pages_for
from rapidmoe.protocols.printing import table
from rapidmoe.protocols.steps import Segment
from rapidmoe.shm.mailbox import Mailbox, private_mailbox
from rapidmoe.store.model_store import ModelSpec, ModelStore
from rapidmoe.weights.tensors import Floats
from sizes import HAND_OFF_TIMEOUT_S, Sizes, refiner_cores

from support.synthetic import SyntheticBundle

_BISECTIONS = 14
_REFINE_TOLERANCE = 0.03  # The bisection ends once the measured R is within this fraction of the wanted one.


class _RandomContextDense(CudaDense):
    """Fills new KV pages with random keys and values, so a step can start anywhere in a context."""

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> Pages:
        cache = super().new_cache(pages, width, bits)
        cache.values.normal_()
        return cache


class _RandomContextDevice(CudaDevice):
    """Acts as a `cuda` device whose KV pages begin full."""

    def __init__(self, gpu: Gpu, handoff: Handoff) -> None:
        super().__init__(gpu, handoff)
        self.dense = _RandomContextDense(gpu, Packer(gpu.device))


class UncalibratedBundle(SyntheticBundle):  # type: ignore[misc]
    """Stands for a bundle of random weights, whose scores are not known in advance.

    Its profile maps `refine`, from 0 to top-k, to thresholds that fall from 1e3 to 1e-9, which covers every likely
    score. So `refine` is not R here, and `LayerBenchmark.find_setting` searches for the value that gives a wanted R.
    """

    def profile(self) -> Profile:
        grid = np.linspace(0, self.config.top_k, 65)
        return Profile(0, grid.tolist(), [np.geomspace(1e3, 1e-9, len(grid)).tolist()], layer_factors=[1.0])


class StepTiming(NamedTuple):
    """Holds the median times of one kind of step."""

    name: str
    rows: int
    context: int
    refined: float  # This many experts' worth were refined for a row.
    step_s: float
    cpu_busy_s: float


class LayerBenchmark:
    """Runs a `Stage` of one layer on random inputs."""

    def __init__(self, device: CudaDevice, mailbox: Mailbox, model: ModelStore, sizes: Sizes) -> None:
        self._mailbox = mailbox
        self._config = model.config
        self._sizes = sizes
        self._random = np.random.default_rng(0)
        decode_pages = max(sizes.decode_rows) * pages_for(sizes.decode_context + 1)
        longest_context = max(max(sizes.prefill_contexts) + sizes.prefill_rows, sizes.chunk_rows)
        group = Footprint.of(model.spec).group_experts
        streamer = Streamer(
            device,
            CopyThread(device, mailbox.staging),
            model,
            layers=[0],
            group_experts=group,
            step_rows=sizes.prefill_rows,
        )
        kv_pages = max(decode_pages, pages_for(longest_context))
        self._stage = Stage(
            device, model, [0], capacity=StateCapacity(pages=kv_pages), step_rows=sizes.prefill_rows, streamer=streamer
        )

    def find_setting(self, refine: float) -> float:
        """Bisects for the value of `Segment.refine` at which `refine` experts' worth are refined a row.

        The two differ because the model is an `UncalibratedBundle`.
        """
        rows = self._sizes.prefill_rows
        x = self._inputs(rows)
        low = 0.0
        high = float(self._config.top_k)
        for _ in range(_BISECTIONS):
            setting = (low + high) / 2
            counts = self._stage.run([_segment(rows, context=0, setting=setting)], x).counts
            refined = self._mean_refined(counts)
            if abs(refined - refine) <= _REFINE_TOLERANCE * refine:
                break
            if refined < refine:
                low = setting
            else:
                high = setting
        return setting

    def steps(self, setting: float) -> Iterator[StepTiming]:
        """Times decode, prefill and streamed prefill. `setting` is the result of `find_setting`."""
        sizes = self._sizes
        for rows in sizes.decode_rows:
            segments = [
                _segment(1, context=sizes.decode_context, setting=setting, sequence=sequence, phase="decode")
                for sequence in range(rows)
            ]
            decode = partial(self._stage.run, segments)
            yield self._time("decode", decode, rows=rows, context=sizes.decode_context, repeats=sizes.tokens)
        for context in sizes.prefill_contexts:
            prefill = partial(self._stage.run, [_segment(sizes.prefill_rows, context, setting)])
            yield self._time("prefill", prefill, rows=sizes.prefill_rows, context=context, repeats=sizes.repeats)
        stream = partial(self._stage.stream, _segment(sizes.chunk_rows, context=0, setting=setting))
        yield self._time("streamed chunk", stream, rows=sizes.chunk_rows, context=0, repeats=min(sizes.repeats, 3))

    def _time(
        self, name: str, step: Callable[[Intermediates[Floats]], StageOutput], *, rows: int, context: int, repeats: int
    ) -> StepTiming:
        """Times a step several times and takes the medians, after one step that is not counted."""
        step(self._inputs(rows))
        steps_s = []
        busy_s = []
        refined = []
        for _ in range(repeats):
            x = self._inputs(rows)
            busy_before_s = self._cpu_busy_s()
            began = time.perf_counter()
            out, counts, *_ = step(x)
            steps_s.append(time.perf_counter() - began)
            busy_s.append(self._cpu_busy_s() - busy_before_s)
            refined.append(self._mean_refined(counts))
            if not np.isfinite(out.hidden).all():
                raise ArithmeticError(f"A {name} step's output is not finite.")
        return StepTiming(
            name=name,
            rows=rows,
            context=context,
            refined=statistics.mean(refined),
            step_s=statistics.median(steps_s),
            cpu_busy_s=statistics.median(busy_s),
        )

    def _inputs(self, rows: int) -> Intermediates[Floats]:
        widths = self._config.intermediate_widths
        return widths.map(lambda width: self._random.standard_normal((rows, width), np.float32))

    def _mean_refined(self, counts: RowCounts) -> float:
        """Returns the measured R: how many experts' worth were refined for the average row."""
        return float(counts[:, CountColumn.REFINED].mean()) / (NEURON_COST * self._config.expert_width)

    def _cpu_busy_s(self) -> float:
        """Returns how long the CPU has spent so far on refining, and on staging weights for the GPU to copy."""
        return sum(tray.busy_ns for tray in (self._mailbox.refining, *self._mailbox.staging)) / 1e9


def _segment(rows: int, context: int, setting: float, sequence: int = 0, phase: Phase = "prefill") -> Segment:
    """Returns a segment of `rows` dummy tokens that starts after `context` tokens, with `setting` as its `refine`.

    Segments of the same length get separate KV pages if their `sequence` numbers differ.
    """
    page_count = pages_for(context + rows)
    pages = list(range(sequence * page_count, (sequence + 1) * page_count))
    return Segment([0] * rows, start=context, pages=pages, refine=setting, decode_from=0, output=None, phase=phase)


def tables(gpu: Gpu, spec: ModelSpec, sizes: Sizes, eager: bool) -> Iterator[str]:
    """Yields a table of the steps' times at the default R. With `eager`, the steps run without CUDA graphs."""
    config = spec.config
    cores = refiner_cores()
    host = Host(cores)
    model = UncalibratedBundle(config, spec.recipe_name)
    staging_bytes = Footprint.of(spec).staging_bytes
    mailbox = private_mailbox(config.mailbox_shape(sizes.prefill_rows, staging_bytes=staging_bytes))
    with (
        serving(load_refiner(host, model, [0]), mailbox, host.pin),
        closing(Handoff(gpu, mailbox, eager, timeout_s=HAND_OFF_TIMEOUT_S)) as handoff,
    ):
        benchmark = LayerBenchmark(_RandomContextDevice(gpu, handoff), mailbox, model, sizes)
        timings = list(benchmark.steps(benchmark.find_setting(first_refine(config.top_k))))
    yield f"One layer, with its step's upload and download, and {len(cores.cpus)} CPU threads:"
    yield table(["Step", "Rows", "Context", "Refined", "ms", "CPU busy, ms", "Rows/s"], map(_row, timings))


def _row(timing: StepTiming) -> list[str]:
    return [
        timing.name,
        str(timing.rows),
        str(timing.context),
        f"{timing.refined:.2f}",
        f"{1e3 * timing.step_s:.3f}",
        f"{1e3 * timing.cpu_busy_s:.3f}",
        f"{timing.rows / timing.step_s:.0f}",
    ]
