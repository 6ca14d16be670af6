"""Runs the source model over some text, a layer at a time, and notes what the recipes need."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from rapidmoe.convert.products import product
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Gating, OverlapCallback, Routing, Weights
from rapidmoe.kernels.reference.dense import ReferenceDense
from rapidmoe.kernels.reference.device import HOST, ReferenceDevice
from rapidmoe.kernels.reference.experts import by_expert
from rapidmoe.models.decoder import build_layer, head_logits
from rapidmoe.models.source import LazyTensor, SourceModel, read_whole
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import pages_for
from rapidmoe.protocols.steps import NO_SLOT
from rapidmoe.store.layout import layer_slots
from rapidmoe.weights.blocks import Q8_0
from rapidmoe.weights.tensor_spec import TensorSpec

_GROUP_ROWS = 2048  # a row of DeepSeek-V3's attention has a megabyte of temporaries


def whole_sequences(lengths: list[int], moe_layers: int) -> tuple[Batch, int]:
    """One batch of sequences from their first token, and the number of KV pages that it needs."""
    pages = torch.tensor([pages_for(length) for length in lengths])
    batch = Batch(
        positions=torch.cat([torch.arange(length) for length in lengths]).int(),
        sequences=torch.repeat_interleave(torch.tensor(lengths)).int(),
        row_starts=torch.tensor([0, *lengths]).cumsum(0).int(),
        read_slots=torch.full((len(lengths),), NO_SLOT, dtype=torch.int32),
        write_slots=torch.full((len(lengths),), NO_SLOT, dtype=torch.int32),
        page_tables=((pages.cumsum(0) - pages)[:, None] + torch.arange(int(pages.max()))).int(),
        thresholds=torch.zeros(moe_layers, sum(lengths)),
        refined=torch.zeros(sum(lengths), dtype=torch.int32),
        urgent=False,
    )
    return batch, int(pages.sum())


class _StreamingDense(ReferenceDense):
    """Its matrices stay in the source's files, and pass through memory a piece at a time."""

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        multiply = product if x.ndim == 2 else super().linear
        products = [multiply(x, torch.from_numpy(read()).to(self.torch_device)) for read in matrix]
        return torch.cat(products, -1) if len(products) > 1 else products[0]


class StreamingDevice(ReferenceDevice):
    def __init__(self, torch_device: torch.device = HOST) -> None:
        super().__init__(torch_device)
        self.dense = _StreamingDense(torch_device)


def streamed_weights(
    tensors: Mapping[str, LazyTensor], slots: Mapping[str, TensorSpec], place: torch.device = HOST
) -> Weights:
    matrices = {name: pieces for name, pieces in tensors.items() if slots[name].kind == Q8_0}
    rest = tensors.keys() - matrices
    return Weights(
        matrices, {name: torch.from_numpy(read_whole(tensors[name])).view(slots[name].shape).to(place) for name in rest}
    )


def read_expert(model: SourceModel, layer: int, expert: int) -> list[Tensor]:
    return [torch.from_numpy(matrix) for matrix in model.read_expert(layer, expert)]


class ObservedExperts:
    """One layer's routed experts. The layer only notes their inputs, so that `add_outputs` reads each expert once."""

    def __init__(self, model: SourceModel, layer: int, device: ReferenceDevice, hidden: Tensor) -> None:
        config, self.device, routed = model.config, device, (len(hidden), model.config.top_k)
        self.read = partial(read_expert, model, layer)
        self.inputs = torch.empty_like(hidden)
        self.routing = Routing(hidden.new_empty(routed, dtype=torch.int32), hidden.new_empty(routed))
        self.power = hidden.new_zeros(config.experts, config.expert_width)  # the sum of (routing weight x activation)^2
        self.energy = hidden.new_zeros(config.experts, config.expert_width)  # of each neuron's output
        self._noted = 0

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback) -> Tensor:
        for whole, part in zip((self.inputs, *self.routing), (x, *self.device.experts.route(x, gating)), strict=True):
            whole[self._noted : self._noted + len(x)] = part
        self._noted += len(x)
        return overlap(torch.zeros_like(x))

    def add_outputs(self, hidden: Tensor, scale: float) -> None:
        for expert, all_rows, all_slots in by_expert(self.routing):
            gate, up, down = (matrix.to(hidden.device) for matrix in self.read(expert))
            for rows, slots in zip(*(torch.split(each, _GROUP_ROWS) for each in (all_rows, all_slots)), strict=True):
                chosen = self.inputs.index_select(0, rows)
                activations = silu(product(chosen, gate), inplace=True).mul_(product(chosen, up))
                activations *= self.routing.weights[rows, slots, None]
                self.power[expert] += activations.square().sum(0)
                hidden.index_add_(0, rows, product(activations, down), alpha=scale)
            self.energy[expert] = self.power[expert] * down.square().sum(0)


class SourcePass:
    """The source model in float32. `hidden` holds every sequence's rows, before the next layer."""

    def __init__(self, model: SourceModel, sequences: list[list[int]], place: torch.device = HOST) -> None:
        self._model = model
        self._device = StreamingDevice(place)
        self._groups: list[list[int]] = []  # of sequences' lengths
        for sequence in sequences:
            if not self._groups or sum(self._groups[-1]) + len(sequence) > _GROUP_ROWS:
                self._groups.append([])
            self._groups[-1].append(len(sequence))
        self.hidden = _embed(model, torch.tensor(list(chain(*sequences)))).to(place)

    def run(self, layer: int) -> ObservedExperts | None:
        """None for a dense layer."""
        model, config, place = self._model, self._model.config, self._device.torch_device
        observed = ObservedExperts(model, layer, self._device, self.hidden) if layer in config.moe_layers else None
        weights = streamed_weights(model.layers[layer], layer_slots(config, layer), place)
        forward = build_layer(self._device, config, weights, observed)
        for lengths, x in zip(self._groups, torch.split(self.hidden, list(map(sum, self._groups))), strict=True):
            batch, pages = whole_sequences(lengths, 0)
            x.copy_(
                forward(
                    x,
                    batch.map(lambda tensor: tensor.to(place)),
                    self._device.dense.new_cache(pages, config.attention.cache_width),
                )
            )
        if observed:
            observed.add_outputs(self.hidden, config.branch_scale)
        if not self.hidden.sum().isfinite():
            raise RapidMoEError(f"The source model's layer {layer} overflows on this text.")
        return observed

    def head(self) -> Callable[[Tensor], Tensor]:
        """From hidden states to logits. It is called too often to stream its matrix."""
        held = [cache(read) for read in self._model.head["output"]]
        head = Weights({"output": held}, {"norm": torch.from_numpy(read_whole(self._model.head["norm"]))})
        return partial(head_logits, self._device, self._model.config, head)


def _embed(model: SourceModel, tokens: Tensor) -> Tensor:
    hidden, first = torch.empty(len(tokens), model.config.hidden), 0
    for read in model.embedding:
        table = torch.from_numpy(read())
        rows = (first <= tokens) & (tokens < first + len(table))
        hidden[rows] = table[tokens[rows] - first] * model.config.embedding_scale
        first += len(table)
    return hidden
