"""Measures how near each of a decode layer's large kernels comes to the GPU's bandwidth."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cuda import bandwidth
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.packing import PackedExperts, PackedMatrix
from rapidmoe.kernels.device import Routing
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.spec import KernelUse, Paged
from rapidmoe.protocols.plan import pages_for
from sizes import Sizes

_MAX_COPIES = 128


class Timer:
    """Times device operations, and makes random inputs for them."""

    def __init__(self, gpu: Gpu, device: CudaDevice, sizes: Sizes) -> None:
        self.device = device
        self.sizes = sizes
        self._gpu = gpu

    def normal(self, *shape: int) -> Tensor:
        """Returns standard normal values on the device."""
        return self.device.upload(torch.randn(shape))

    def copies_of(self, size_bytes: int) -> int:
        """Returns how many copies of some weights to cycle through, so that the GPU's cache cannot hold them."""
        return min(math.ceil(self.sizes.uncached_bytes / size_bytes), _MAX_COPIES)

    def microseconds(self, calls: list[Callable[[], Tensor]]) -> float:
        """Returns the mean time of these calls, when all are replayed from one graph."""

        def run_all() -> Tensor:
            results = [call() for call in calls]
            return results[-1]

        replay = self.device.capture(run_all)
        seconds = bandwidth.seconds(self._gpu, replay, self.sizes.repeats)
        self.device.download(replay())  # This ends the step, and raises if a hand-off failed.
        return 1e6 * seconds / len(calls)


class KernelTiming(NamedTuple):
    """Holds the bytes that a kernel reads, and its time.

    The time includes the small kernels that quantize its inputs and add up its partial sums.
    """

    name: str
    size_bytes: int
    microseconds: float

    def share_of(self, bytes_per_s: float) -> str:
        """Formats the kernel's rate of reading as a percentage of the GPU's bandwidth."""
        return f"{1e6 * self.size_bytes / self.microseconds / bytes_per_s:.0%}"

    def cells(self, bytes_per_s: float) -> list[str]:
        """Returns a table's cells for the name, the megabytes, the microseconds and the share of the bandwidth."""
        return [self.name, f"{self.size_bytes / 1e6:.1f}", f"{self.microseconds:.1f}", self.share_of(bytes_per_s)]


def time_matrix(timer: Timer, name: str, matrix: PackedMatrix, heads: int | None = None, rows: int = 1) -> KernelTiming:
    """Times the product of `rows` tokens with a matrix. With `heads`, that is a stack with a matrix for each head."""
    columns = matrix[0].columns
    size_bytes = sum(part.matrix_bytes for part in matrix)
    x = timer.normal(rows, heads, columns) if heads else timer.normal(rows, columns)
    copies = [tuple(part.map(torch.clone) for part in matrix) for _ in range(timer.copies_of(size_bytes))]
    microseconds = timer.microseconds([partial(timer.device.dense.linear, x, copy) for copy in copies])
    return KernelTiming(name, size_bytes, microseconds)


def time_bases(timer: Timer, config: ModelConfig, base: PackedExperts, rows: int = 1) -> Iterator[KernelTiming]:
    """Times the two kernels of the routed experts' bases, in steps whose `rows` tokens all choose the same experts."""
    device = timer.device
    slots = len(base.down.words)
    routed_count = timer.sizes.tokens * config.top_k
    # No expert is chosen twice unless the steps need more than there are, so its weights are not in the GPU's cache.
    experts = torch.randperm(slots, dtype=torch.int32)[torch.arange(routed_count) % slots]
    by_step = experts.view(-1, 1, config.top_k).repeat(1, rows, 1)
    routings = [Routing(device.upload(chosen), timer.normal(rows, config.top_k)) for chosen in by_step]
    x = timer.normal(rows, config.hidden_size)
    activations = timer.normal(rows, config.top_k, config.expert_width)

    def gate_and_up(routing: Routing) -> Tensor:
        gate, _ = device.experts.base_gate_up(x, routing, base)
        return gate

    def down(routing: Routing) -> Tensor:
        return device.experts.base_down(activations, routing, base)

    for name, stacks, kernel in (("base gate and up", base.inward, gate_and_up), ("base down", [base.down], down)):
        size_bytes = config.top_k * sum(stack.matrix_bytes for stack in stacks)
        yield KernelTiming(name, size_bytes, timer.microseconds([partial(kernel, routing) for routing in routings]))


def time_attention(timer: Timer, use: KernelUse, state: Paged) -> KernelTiming:
    """Times one decode row's attention at the end of a long context.

    `use` describes the layer's call of the attention kernel, and `state` describes its KV pages.
    """
    device = timer.device
    context = timer.sizes.decode_context
    pages = pages_for(context)
    batch = empty_batch(rows=1, sequences=1, pages=pages, layers=1, urgent=True)
    batch.positions[0] = context - 1
    batch.page_tables[0] = torch.arange(pages)
    batch = batch.map(device.upload)

    inputs = [timer.normal(1, *shape) for shape in use.row_shapes]
    size_bytes = pages * state.page_bytes(kv_bits=16)
    caches = [device.dense.new_cache(pages, state.width) for _ in range(timer.copies_of(size_bytes))]
    for cache in caches:
        cache.values.normal_()
    microseconds = timer.microseconds([partial(use.call, device, batch, cache, *inputs) for cache in caches])
    return KernelTiming(f"attention at {context} tokens", size_bytes, microseconds)
