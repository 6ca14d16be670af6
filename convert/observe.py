"""Runs the source model over some text, a layer at a time, and notes what the recipes need."""

from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import silu

from rapidmoe import models
from rapidmoe.kernels.device import Batch, Routing
from rapidmoe.kernels.reference import ReferenceDevice, by_expert
from rapidmoe.models.common import Weights, head_logits, read_embedding, read_head
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import pages_for
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.config import ModelConfig


def whole_sequences(lengths: list[int], layers: int) -> tuple[Batch, int]:
    """One batch of sequences from their first token, and the number of KV pages that it needs."""
    pages = torch.tensor([pages_for(length) for length in lengths])
    batch = Batch(
        positions=torch.cat([torch.arange(length) for length in lengths]).int(),
        sequences=torch.repeat_interleave(torch.tensor(lengths)).int(),
        page_tables=((pages.cumsum(0) - pages)[:, None] + torch.arange(int(pages.max()))).int(),
        thresholds=torch.zeros(layers, sum(lengths)),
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
        self.power = torch.zeros(config.experts, config.expert_width)  # the sum of (routing weight x activation)^2
        self.energy = torch.zeros(config.experts, config.expert_width)  # of each neuron's output

    def __call__(self, x: Tensor, routing: Routing, batch: Batch) -> Tensor:
        self.inputs, self.routing = x, routing
        out = torch.zeros_like(x)
        for expert, rows, slots in by_expert(routing):
            (gate, up, down), chosen = self.read(expert).unbind(1), x[rows]
            activations = silu(chosen @ gate.T).mul_(chosen @ up.T).mul_(routing.weights[rows, slots, None])
            self.power[expert] = activations.square().sum(0)
            self.energy[expert] = self.power[expert] * down.square().sum(1)
            out.index_add_(0, rows, activations @ down)
        return out


class SourcePass:
    """The source model in float32. `hidden` holds every sequence's rows, before the next layer."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, sequences: list[list[int]]) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._twins = ReferenceDevice()
        self._batch, pages = whole_sequences([len(sequence) for sequence in sequences], config.layers)
        self._cache = self._twins.new_cache(pages, config.kv_heads, config.head_dim)
        self.hidden = read_embedding(checkpoint, config)[list(chain(*sequences))] * config.embedding_scale

    def run(self, layer: int) -> tuple[Weights, ObservedExperts]:
        config, architecture = self._config, models.architecture(self._config.architecture)
        weights = architecture.read_layer(self._checkpoint, config, layer)
        observed = ObservedExperts(config, partial(architecture.read_expert, self._checkpoint, config, layer))
        forward = architecture.build_layer(self._twins, config, weights, observed)
        self.hidden = forward(self.hidden, self._batch, self._cache)
        if not self.hidden.sum().isfinite():
            raise RapidMoEError(f"The source model's layer {layer} overflows on this text.")
        return weights, observed

    def head(self) -> Callable[[Tensor], Tensor]:
        """From hidden states to logits."""
        head = read_head(self._checkpoint, self._config)
        if self._config.tied_head:
            head = Weights({"output": read_embedding(self._checkpoint, self._config)}, head.tensors)
        return partial(head_logits, self._twins, self._config, head)
