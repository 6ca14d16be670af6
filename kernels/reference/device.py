"""Implements the reference `Device`."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.device import InHostMemory, Outputs
from rapidmoe.kernels.reference.channel import ReferenceChannel
from rapidmoe.kernels.reference.dense import ReferenceDense
from rapidmoe.kernels.reference.experts import ReferenceExperts

HOST = torch.device("cpu")


class ReferenceDevice(InHostMemory):
    """Implements `Device`. The converter runs its dense operations on a GPU, by giving that as `torch_device`."""

    def __init__(self, torch_device: torch.device = HOST) -> None:
        self.torch_device = torch_device
        self.dense = ReferenceDense(torch_device)
        self.experts = ReferenceExperts(torch_device)
        self.cpu = ReferenceChannel(self.experts)

    def load_array(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array).to(self.torch_device)

    def capture(self, step: Callable[[], Outputs]) -> Callable[[], Outputs]:
        return step
