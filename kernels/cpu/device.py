"""Implements the `cpu` device, which runs C++ kernels on a pool of threads."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.channel import MailboxChannel
from rapidmoe.kernels.cpu.dense import CpuDense
from rapidmoe.kernels.cpu.experts import CpuExperts
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.cpu.results import Results
from rapidmoe.kernels.device import InHostMemory, Outputs
from rapidmoe.shm.mailbox import Mailbox


class CpuDevice(InHostMemory):
    """Implements `Device`. With a `refiner`, it answers its own mailbox and needs no CPU worker."""

    def __init__(self, host: Host, mailbox: Mailbox, refiner: _native.Refiner | None = None) -> None:
        self._host = host
        self._results = Results(host.stream)
        self.dense = CpuDense(host, self._results)
        self.experts = CpuExperts(host, self._results)
        self.cpu = MailboxChannel(host.stream, self._results, mailbox, refiner)
        if refiner:
            refiner.add_mailbox(mailbox)

    def load_array(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(self._host.hold(array))

    def capture(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Returns a function that runs the C++ kernel calls of `step`, without Python.

        It records them when it is first called, which takes no longer than running the step in Python would.
        """
        record = cache(partial(self._results.record, step))

        def replay() -> Outputs:
            graph, outputs = record()
            graph.replay()
            return outputs

        return replay
