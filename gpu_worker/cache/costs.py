"""Measures what the timelines need to know, on a layer's real weights."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import numpy as np
import torch
from numpy.typing import ArrayLike

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.gpu_worker.cache.copy_thread import CopyThread, Route
from rapidmoe.gpu_worker.cache.timelines import Costs
from rapidmoe.kernels.device import Device, Routing
from rapidmoe.layers.config import ModelConfig

_ROUNDS = 3
_MANY_ROWS = 32
_COPIES = 8
_LEAST_S = 1e-9  # noise must not make anything free


def measure_costs(
    device: Device, copy_thread: CopyThread, config: ModelConfig, route: Route, spare: Sequence[int], step_rows: int
) -> Costs:
    """Nothing else may be running, and the `spare` slots are overwritten."""
    slots = spare[: max(_COPIES, config.top_k)]

    def copy_all(turn: int) -> None:
        experts = (turn * len(slots) + np.arange(len(slots))) % config.experts
        for arrival in [copy_thread.send(route, *pair) for pair in zip(experts.tolist(), slots, strict=True)]:
            arrival.result()

    def routed(numbers: ArrayLike, rows: int, count: int) -> Routing:
        """Every row takes the first `count`."""
        experts = np.resize(numbers, config.top_k).astype(np.int32)
        weights = (np.arange(config.top_k) < count).astype(np.float32)
        return Routing(*(device.upload(torch.from_numpy(np.tile(each, (rows, 1)))) for each in (experts, weights)))

    def on_cpu(rows: int, count: int, turn: int) -> None:
        routing = routed((turn * config.top_k + np.arange(config.top_k)) % config.experts, rows, count)
        batch, noted = empty_batch(rows, 1, 1, 1, urgent=True).map(device.upload), routed([0], rows, 0)
        misses = device.cpu.submit_misses(route.layer, x[:rows], routing, nowhere, never[:rows], noted, batch)
        device.download(misses.join()[:1])

    def on_device(rows: int, count: int, turn: int) -> None:
        routing = routed(np.roll(slots, turn * config.top_k), rows, count)
        gate, up = device.experts.base_gate_up(x[:rows], routing, route.slots)
        device.download(device.experts.base_down(device.dense.activate(gate, up, 1.0), routing, route.slots)[:1])

    def line(work: Callable[[int, int, int], None], count: int) -> tuple[float, float]:
        """An expert's fixed time and its time for each row, beyond that of a launch that has no experts."""
        one_s, many_s = (
            (_seconds(partial(work, rows, count)) - _seconds(partial(work, rows, 0))) / count for rows in (1, many)
        )
        row_s = max((many_s - one_s) / max(many - 1, 1), _LEAST_S)
        return max(one_s - row_s, _LEAST_S), row_s

    many = min(_MANY_ROWS, step_rows)
    x, never = device.upload(torch.randn(many, config.hidden)), device.upload(torch.full((many,), torch.inf))
    nowhere = device.upload(torch.full((config.experts,), -1, dtype=torch.int32))
    copy_s = _seconds(copy_all) / len(slots)
    stage_s = median(copy_thread.staging_s(route, (-1 - turn) % config.experts) for turn in range(_ROUNDS))
    return Costs(*line(on_cpu, config.top_k), *line(on_device, min(config.top_k, len(slots))), stage_s, copy_s)


def _seconds(work: Callable[[int], None]) -> float:
    """Each turn takes other experts, so that a processor's cache holds none of them."""
    times = []
    for turn in range(_ROUNDS):
        began = time.perf_counter()
        work(turn)
        times.append(time.perf_counter() - began)
    return median(times)
