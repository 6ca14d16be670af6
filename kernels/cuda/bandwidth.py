"""Measures how fast a GPU moves bytes."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from rapidmoe.kernels.cuda import driver
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.shm.region import map_private

COPY_BYTES = 256 << 20  # This is well beyond any L2 cache.


def seconds(gpu: Gpu, work: Callable[[], object], repeats: int) -> float:
    """Returns the time of one call of `work`, in the best of three rounds of `repeats` calls."""
    rounds = []
    for _ in range(3):
        gpu.stream.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        gpu.stream.synchronize()
        rounds.append(time.perf_counter() - began)
    return min(rounds) / repeats


def memory_bytes_per_s(gpu: Gpu) -> float:
    """Returns the bandwidth of the GPU's own memory, counting both what a copy reads and what it writes."""
    source, target = torch.ones(2, COPY_BYTES, dtype=torch.uint8, device=gpu.device)
    return 2 * _copy_bytes_per_s(gpu, target, source, repeats=20)


def link_bytes_per_s(gpu: Gpu) -> tuple[float, float]:
    """Returns the bandwidth of PCIe to the GPU, and from it."""
    host = torch.from_numpy(map_private(COPY_BYTES))
    on_gpu = torch.empty_like(host, device=gpu.device)
    driver.register(host.data_ptr(), COPY_BYTES)
    try:
        return _copy_bytes_per_s(gpu, on_gpu, host, repeats=2), _copy_bytes_per_s(gpu, host, on_gpu, repeats=2)
    finally:
        driver.unregister(host.data_ptr())


def _copy_bytes_per_s(gpu: Gpu, target: Tensor, source: Tensor, repeats: int) -> float:
    return COPY_BYTES / seconds(gpu, lambda: target.copy_(source, non_blocking=True), repeats)
