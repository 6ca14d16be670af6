"""Measures how near each of a decode layer's large kernels comes to the GPU's bandwidth."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cuda import bandwidth
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.packing import Packed, PackedExperts
from rapidmoe.kernels.device import Routing
from rapidmoe.layers.config import ModelConfig
from rapidmoe.layers.spec import KernelUse, Paged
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


def time_matrix(timer: Timer, name: str, matrix: Packed, heads: int | None) -> KernelTiming:
    """Times one token's product with a matrix. Unless `heads` is None, that is a stack with a matrix for each head."""
    columns = 32 * matrix.groups  # A packed matrix counts its columns in groups of 32.
    x = timer.normal(1, heads, columns) if heads else timer.normal(1, columns)
    copies = [_copy_of(matrix) for _ in range(timer.copies_of(matrix.matrix_bytes))]
    microseconds = timer.microseconds([partial(timer.device.dense.linear, x, copy) for copy in copies])
    return KernelTiming(name, matrix.matrix_bytes, microseconds)


def _copy_of(matrix: Packed) -> Packed:
    block_scales = None if matrix.block_scales is None else matrix.block_scales.clone()
    return replace(matrix, words=matrix.words.clone(), block_scales=block_scales)


def time_bases(timer: Timer, config: ModelConfig, base: PackedExperts) -> Iterator[KernelTiming]:
    """Times the two kernels of the routed experts' bases, with other experts for each token."""
    device = timer.device
    routed_count = timer.sizes.tokens * config.top_k
    # No expert is chosen twice unless the tokens need more than there are, so its weights are not in the GPU's cache.
    experts = (
        torch.randperm(max(routed_count, config.num_experts), dtype=torch.int32)[:routed_count] % config.num_experts
    )
    by_token = experts.view(-1, 1, config.top_k)
    routings = [Routing(device.upload(chosen), timer.normal(1, config.top_k)) for chosen in by_token]
    x = timer.normal(1, config.hidden_size)
    activations = timer.normal(1, config.top_k, config.expert_width)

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
