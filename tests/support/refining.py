"""Random requests to a refiner, for the benchmarks."""

import time
from functools import cache, partial

import numpy as np
import torch

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.device import Routing
from rapidmoe.moe.arbiter import Arbiter, first_profile, score_table
from rapidmoe.shm.mailbox import private_mailbox


def vector_scores(rows, top_k, width):
    """Their logarithms spread, among neurons and within one, about as those of Granite do."""
    return (1.1 * torch.randn(rows, top_k, 1, width) + 0.6 * torch.randn(rows, top_k, 3, width)).exp()


def threshold_for(scores, refine, top_k, stages):
    """Returns the threshold at which scores like these cost `refine` experts' worth."""
    profile = first_profile([score_table(np.asarray(scores))], top_k, equal_shares=False)
    return Arbiter(profile, [stages > 1]).thresholds(refine).item(0)


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class RandomRequests:
    """Each has experts and neurons of its own, so that the cache holds few of them. It is timed from post to answer."""

    def __init__(self, host, refiner, shape, experts, whole_experts=False, stages=1):
        self._device = CpuDevice(host, private_mailbox(shape), refiner)
        self._shape = shape
        self._experts = experts
        self._whole_experts = whole_experts
        self._stages = stages
        self._threshold = cache(partial(threshold_for, vector_scores(1, 1, 1 << 18), top_k=shape.top_k, stages=stages))

    def refine_s(self, layer, rows, refine):
        x, routing, batch = self._step(rows)
        top_k = self._shape.top_k
        gate, up = torch.randn(2, rows, top_k, self._shape.width)
        if self._whole_experts:  # Evenly spaced scores pass exactly `refine` of them.
            scores = ((torch.arange(top_k) + 0.5) / top_k).repeat(rows, 1)
            threshold = 1 - refine / top_k
        else:
            scores = vector_scores(rows, top_k, self._shape.width)
            threshold = self._threshold(refine)
        thresholds = torch.full((rows,), threshold)
        refinement = self._device.cpu.submit_refinement(
            layer, x, routing, gate, up, scores, thresholds, batch, self._stages
        )
        return timed(lambda: refinement.join(gate))

    def misses_s(self, layer, rows):
        """Times rows of which every expert is missing from the device."""
        x, routing, batch = self._step(rows)
        nowhere = torch.full((self._experts,), -1, dtype=torch.int32)
        noted = Routing(*map(torch.empty_like, routing))
        misses = self._device.cpu.submit_misses(layer, x, routing, nowhere, torch.zeros(rows), noted, batch)
        return timed(misses.join)

    def _step(self, rows):
        logits, experts = torch.randn(rows, self._experts).topk(self._shape.top_k)
        batch = empty_batch(rows, 1, 1, 1, urgent=rows == 1)
        return torch.randn(rows, self._shape.hidden), Routing(experts.int(), logits.softmax(-1)), batch
