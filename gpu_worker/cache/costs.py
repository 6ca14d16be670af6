"""Measures the `Costs` that the timelines rest on, with a layer's real weights."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import numpy as np
import torch
from numpy.typing import ArrayLike

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.gpu_worker.cache.copy_thread import CopyPath, CopyThread
from rapidmoe.gpu_worker.cache.slot_allocator import ABSENT
from rapidmoe.gpu_worker.cache.timelines import Costs
from rapidmoe.kernels.device import Device, Routing
from rapidmoe.layers.common.config import ModelConfig

_REPEATS = 3
_MANY_ROWS = 32
_COPIES = 8
_MIN_COST_S = 1e-9  # Noise must not make anything seem free.

_Work = Callable[[int, int, int], None]  # It takes the rows, the experts that each row uses, and the repeat's number.


class CostMeter:
    """Times the bases of one format. Nothing else may be running, and the spare slots are overwritten.

    Each repeat takes other experts, so that a processor's cache holds none of them.
    """

    def __init__(
        self,
        *,
        device: Device,
        copy_thread: CopyThread,
        config: ModelConfig,
        path: CopyPath,
        spare_slots: Sequence[int],
        step_rows: int,
    ) -> None:
        self._device = device
        self._copy_thread = copy_thread
        self._experts = config.num_experts
        self._top_k = config.top_k
        self._path = path
        self._slots = spare_slots[: max(_COPIES, config.top_k)]
        self._many_rows = min(_MANY_ROWS, step_rows)
        self._inputs = device.upload(torch.randn(self._many_rows, config.hidden_size))
        self._refine_nothing = device.upload(torch.full((self._many_rows,), torch.inf))
        self._all_absent = device.upload(torch.full((config.num_experts,), ABSENT, dtype=torch.int32))

    def measure(self) -> Costs:
        """Times how long one expert takes to stage, to copy, and to compute on the CPU and on the device."""
        # The copies come first, because they put the weights that the device computes into the slots.
        copy_s = _median_seconds(self._copy_into_slots) / len(self._slots)
        last_experts = [(-1 - repeat) % self._experts for repeat in range(_REPEATS)]
        stage_s = median(self._copy_thread.time_staging(self._path, expert) for expert in last_experts)
        cpu_s, cpu_row_s = self._fit_line(self._compute_on_cpu, experts=self._top_k)
        gpu_s, gpu_row_s = self._fit_line(self._compute_on_device, experts=min(self._top_k, len(self._slots)))
        return Costs(cpu_s=cpu_s, cpu_row_s=cpu_row_s, gpu_s=gpu_s, gpu_row_s=gpu_row_s, stage_s=stage_s, copy_s=copy_s)

    def _fit_line(self, work: _Work, experts: int) -> tuple[float, float]:
        """Returns one expert's fixed time and its time for each row, from timings of `work` at two numbers of rows.

        Each row uses `experts` experts. The time of the same call with none in use is subtracted as overhead.
        """

        def expert_seconds(rows: int) -> float:
            with_experts_s = _median_seconds(partial(work, rows, experts))
            without_experts_s = _median_seconds(partial(work, rows, 0))
            return (with_experts_s - without_experts_s) / experts

        one_row_s = expert_seconds(1)
        many_rows_s = expert_seconds(self._many_rows)
        row_s = max((many_rows_s - one_row_s) / max(self._many_rows - 1, 1), _MIN_COST_S)
        return max(one_row_s - row_s, _MIN_COST_S), row_s

    def _copy_into_slots(self, repeat: int) -> None:
        """Copies an expert into each of the spare slots, and waits for all of them."""
        first_expert = repeat * len(self._slots)
        arrivals = [
            self._copy_thread.send(self._path, (first_expert + index) % self._experts, slot)
            for index, slot in enumerate(self._slots)
        ]
        for arrival in arrivals:
            arrival.result()

    def _compute_on_cpu(self, rows: int, used: int, repeat: int) -> None:
        """Has the CPU compute `used` experts for each of `rows` rows as unrefined misses, and waits for the result."""
        device = self._device
        experts = (repeat * self._top_k + np.arange(self._top_k)) % self._experts
        misses = device.cpu.submit_misses(
            layer=self._path.layer,
            x=self._inputs[:rows],
            routing=self._routing(experts, rows=rows, used=used),
            table=self._all_absent,
            limits=self._refine_nothing[:rows],
            noted=self._routing([0], rows=rows, used=0),
            batch=empty_batch(rows=rows, sequences=1, pages=1, layers=1, urgent=True).map(device.upload),
        )
        device.download(misses.join()[:1])  # A download waits for the device.

    def _compute_on_device(self, rows: int, used: int, repeat: int) -> None:
        """Has the device compute `used` of the spare slots' experts for each of `rows` rows, and waits for it."""
        device = self._device
        routing = self._routing(np.roll(self._slots, repeat * self._top_k), rows=rows, used=used)
        gate, up = device.experts.base_gate_up(self._inputs[:rows], routing, self._path.slots)
        activations = device.dense.activate(gate, up, 1.0)
        device.download(device.experts.base_down(activations, routing, self._path.slots)[:1])

    def _routing(self, experts: ArrayLike, *, rows: int, used: int) -> Routing:
        """Returns a routing in which every row chooses these experts. Only the first `used` have any weight.

        The list of experts is repeated or cut to a length of top-k.
        """
        row_experts = np.resize(experts, self._top_k).astype(np.int32)
        row_weights = (np.arange(self._top_k) < used).astype(np.float32)
        return Routing(
            experts=self._device.upload(torch.from_numpy(np.tile(row_experts, (rows, 1)))),
            weights=self._device.upload(torch.from_numpy(np.tile(row_weights, (rows, 1)))),
        )


def _median_seconds(work: Callable[[int], None]) -> float:
    """Times `work` several times, and gives it the number of each repeat."""
    times_s = []
    for repeat in range(_REPEATS):
        began = time.perf_counter()
        work(repeat)
        times_s.append(time.perf_counter() - began)
    return median(times_s)
