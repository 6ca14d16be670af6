"""Random requests to a refiner, for the benchmarks."""

import time

import torch

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.device import Routing
from rapidmoe.shm.mailbox import private_mailbox


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class RandomRequests:
    """Each has experts and neurons of its own, so that the cache holds few of them. It is timed from post to answer."""

    def __init__(self, host, refiner, shape, experts, whole_experts=False):
        self._device = CpuDevice(host, private_mailbox(shape), refiner)
        self._shape = shape
        self._experts = experts
        self._whole_experts = whole_experts

    def refine_s(self, layer, rows, refine):
        x, routing, batch = self._step(rows)
        top_k = self._shape.top_k
        gate, up = torch.randn(2, rows, top_k, self._shape.width)
        scores = torch.rand_like(gate)
        if self._whole_experts:  # Evenly spaced scores pass exactly `refine` of them.
            scores = ((torch.arange(top_k) + 0.5) / top_k).repeat(rows, 1)[..., None]
        refinement = self._device.cpu.submit_refinement(
            layer, x, routing, gate, up, scores, torch.full((rows,), 1 - refine / top_k), batch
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
