"""Makes the random operands of the kernel checks."""

import numpy as np
import torch
from torch import Tensor

from rapidmoe.kernels.device import Routing

# The number of experts chooses no kernel, so the checks route among a few.
EXPERTS = 5
TOP_K = 3


class RandomOperands:
    """Generates operands from a fixed seed, so that a GPU is given the same ones at every launch."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.generator.standard_normal(shape, np.float32))

    def indices(self, count: int, below: int) -> Tensor:
        return torch.from_numpy(self.generator.integers(below, size=count, dtype=np.int32))

    def routing(self, rows: int) -> Routing:
        """Routes each row to `TOP_K` different experts out of `EXPERTS`."""
        logits, experts = self.normal(rows, EXPERTS).topk(TOP_K)
        return Routing(experts=experts.int(), weights=logits.softmax(-1))
