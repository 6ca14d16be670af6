"""Runs the source model over the calibration text, a layer at a time, and notes what the recipe needs."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import silu

from rapidmoe.kernels.device import Batch, Routing
from rapidmoe.kernels.reference import by_expert
from rapidmoe.protocols.plan import pages_for
from rapidmoe.weights.config import ModelConfig


def whole_sequences(lengths: list[int]) -> tuple[Batch, int]:
    """One batch of sequences from their first token, and the number of KV pages that it needs."""
    pages = torch.tensor([pages_for(length) for length in lengths])
    batch = Batch(
        positions=torch.cat([torch.arange(length) for length in lengths]).int(),
        sequences=torch.repeat_interleave(torch.tensor(lengths)).int(),
        page_tables=((pages.cumsum(0) - pages)[:, None] + torch.arange(int(pages.max()))).int(),
        thresholds=torch.empty(0, sum(lengths)),
        refined=torch.zeros(sum(lengths), dtype=torch.int32),
        urgent=False,
    )
    return batch, int(pages.sum())


class ObservedExperts:
    """The source's own experts, of which only one is in memory at a time."""

    inputs: Tensor
    routing: Routing

    def __init__(self, config: ModelConfig, read: Callable[[int], Tensor]) -> None:
        self.read = read
        self.energy = torch.zeros(config.experts, config.expert_width)  # of each neuron's output

    def __call__(self, x: Tensor, routing: Routing, batch: Batch) -> Tensor:
        self.inputs, self.routing = x, routing
        out = torch.zeros_like(x)
        for expert, rows, slots in by_expert(routing):
            (gate, up, down), chosen = self.read(expert).unbind(1), x[rows]
            activations = silu(chosen @ gate.T).mul_(chosen @ up.T).mul_(routing.weights[rows, slots, None])
            self.energy[expert] = activations.square().sum(0) * down.square().sum(1)
            out.index_add_(0, rows, activations @ down)
        return out
