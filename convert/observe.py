"""Runs the source model over some text, a layer at a time, and records what the recipes need to know."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapidmoe.convert.narrow import InputCovariance
from rapidmoe.convert.products import Multiplier, in_floats, product
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Gating, OverlapCallback, Routing
from rapidmoe.kernels.reference.activation import activate
from rapidmoe.kernels.reference.dense import ReferenceDense
from rapidmoe.kernels.reference.device import HOST, ReferenceDevice
from rapidmoe.layers.common.decoder import Layer, StateCapacity, load_layer
from rapidmoe.layers.common.head import LmHead
from rapidmoe.layers.common.lookup import TableLookup, TokenRun
from rapidmoe.layers.common.spec import LazyTensors, TensorSpecs, is_matrix
from rapidmoe.models.common.source import SourceModel
from rapidmoe.moe.shape import DOWN_BIASES, GATE_UP_BIASES
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.plan import pages_for
from rapidmoe.protocols.steps import NO_SLOT
from rapidmoe.weights.lazy_tensor import LazyTensor
from rapidmoe.weights.tensors import Floats

# Sequences are run in groups of at most this many tokens, as one token can have a megabyte of temporaries.
_GROUP_ROWS = 2048


def whole_sequences(lengths: list[int], moe_layers: int) -> Batch:
    """Returns one batch of whole sequences. They take KV pages in turn from page 0, and keep no recurrent state.

    `lengths` gives each sequence's tokens. The batch has thresholds of 0 for `moe_layers` layers, which may be none if
    nothing is refined.
    """
    rows = sum(lengths)
    page_counts = torch.tensor([pages_for(length) for length in lengths])
    first_pages = page_counts.cumsum(0) - page_counts
    return Batch(
        positions=torch.cat([torch.arange(length) for length in lengths]).int(),
        sequences=torch.repeat_interleave(torch.tensor(lengths)).int(),
        row_starts=torch.tensor([0, *lengths]).cumsum(0).int(),
        page_tables=(first_pages[:, None] + torch.arange(int(page_counts.max()))).int(),
        read_slots=torch.full((len(lengths),), NO_SLOT, dtype=torch.int32),
        write_slots=torch.full((len(lengths),), NO_SLOT, dtype=torch.int32),
        thresholds=torch.zeros(moe_layers, rows),
        refined=torch.zeros(rows, dtype=torch.int32),
        urgent=False,
    )


class _LazyDense(ReferenceDense):
    """Takes matrices that stay in the source's files, and reads them a chunk at a time for each product.

    Attributes:
        covariances: The inputs of these matrices are added to them.
    """

    covariances: Mapping[LazyTensor, InputCovariance] = MappingProxyType({})

    def load_matrix(self, matrix: Any) -> Any:
        return matrix

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        if matrix in self.covariances:
            self.covariances[matrix].add(x)
        if x.ndim == 3:  # A product by heads needs the whole matrix.
            whole = torch.from_numpy(matrix.read()).to(self.torch_device)
            return super().linear(x, whole.view(-1, x.shape[-1]))
        outputs = [product(x, torch.from_numpy(read()).to(self.torch_device)) for read in matrix.chunks]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]


class SourceDevice(ReferenceDevice):
    """Runs the reference kernels on a source's own weights. The routed experts' products go through `multiplier`."""

    def __init__(self, torch_device: torch.device = HOST, multiplier: Multiplier = in_floats) -> None:
        super().__init__(torch_device)
        self.multiplier = multiplier
        self.dense: _LazyDense = _LazyDense(torch_device)


class SourceWeights(NamedTuple):
    """Holds a layer's or the head's weights for a `SourceDevice`. The matrices are read only as they are used."""

    matrices: Mapping[str, LazyTensor]
    arrays: Mapping[str, Floats]

    @classmethod
    def of(cls, model: SourceModel, layer: int) -> "SourceWeights":
        """Reads a layer's norms, biases and router, and leaves its matrices in the source's files."""
        return cls.declared(model.layers[layer], model.config.layer_tensors(layer))

    @classmethod
    def declared(cls, tensors: LazyTensors, specs: TensorSpecs) -> "SourceWeights":
        """Reads those of the declared tensors that are not matrices."""
        matrices = {name: tensors[name] for name, spec in specs.items() if is_matrix(spec)}
        arrays = {name: tensors[name].read().reshape(spec.shape) for name, spec in specs.items() if not is_matrix(spec)}
        return cls(matrices, arrays)


def read_expert(model: SourceModel, layer: int, expert: int) -> list[Tensor]:
    """Returns an expert's gate, up and down."""
    return [torch.from_numpy(matrix) for matrix in model.read_expert(layer, expert)]


class ObservedExpert(NamedTuple):
    """Holds one of the source's experts, and what it did on the text."""

    number: int
    gate: Tensor  # [I, H]
    up: Tensor  # [I, H]
    down: Tensor  # [H, I]
    rows: Tensor  # These tokens were routed to it.
    power: Tensor  # [I]: the sum over those of (routing weight x activation)^2, for each neuron


class ObservedExperts:
    """Stands in for one layer's routed experts, and only records their inputs.

    Once it has those of all the tokens, iterating over it reads each expert, computes it and yields it. So a conversion
    reads each expert only once.

    Attributes:
        inputs: [tokens, H], what the router and the experts were given.
        gate_up_biases: [E, 2, I], or None if the experts have no biases.
        routing: Each token's experts and their weights.
    """

    def __init__(self, model: SourceModel, layer: int, device: SourceDevice, hidden: Tensor) -> None:
        """`hidden` holds the hidden states of all the tokens, to which the experts' outputs will be added."""
        config = model.config
        routing_shape = (len(hidden), config.top_k)
        self.device = device
        self.inputs = hidden.new_empty(len(hidden), config.hidden_size)
        self.routing = Routing(hidden.new_empty(routing_shape, dtype=torch.int32), hidden.new_empty(routing_shape))
        biases = {name: device.load_array(array) for name, array in model.read_expert_biases(layer).items()}
        self.gate_up_biases = biases.get(GATE_UP_BIASES)
        self._down_biases = biases.get(DOWN_BIASES)
        self._config = config
        self._read = partial(read_expert, model, layer)
        self._hidden = hidden
        self._write_weights: Tensor | None = None
        self._recorded_rows = 0
        self._computed_experts = 0

    def __call__(self, x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback) -> Tensor:
        """Records the next rows' inputs and routing, and returns only down's biases and what `overlap` adds."""
        rows = slice(self._recorded_rows, self._recorded_rows + len(x))
        routing = self.device.experts.route(x, gating)
        self.inputs[rows] = x
        self.routing.experts[rows] = routing.experts
        self.routing.weights[rows] = routing.weights
        self._recorded_rows = rows.stop
        out = torch.zeros_like(x)
        if self._down_biases is not None:
            out = self.device.experts.add_down_biases(out, routing, self._down_biases)
        return overlap(out)

    def end_recording(self, write_weights: Tensor | None) -> None:
        """Takes the factors [tokens, streams] with which each of several residual streams gets the experts' outputs."""
        self._write_weights = write_weights

    def __iter__(self) -> Iterator[ObservedExpert]:
        """Yields each expert that has not been computed yet, once its outputs are in the hidden states."""
        while (expert := self._computed_experts) < self._config.num_experts:
            self._computed_experts += 1
            yield self._compute(expert)

    def finish(self) -> None:
        """Computes the remaining experts. One that no token chose is not read."""
        for expert in torch.unique(self.routing.experts).tolist():
            if expert >= self._computed_experts:
                self._compute(expert)
        self._computed_experts = self._config.num_experts

    def _compute(self, expert: int) -> ObservedExpert:
        """Reads an expert, and adds its outputs to the hidden states of the tokens that chose it."""
        gate, up, down = (matrix.to(self._hidden.device) for matrix in self._read(expert))
        all_rows, all_ranks = torch.where((self.routing.experts == expert) & (self.routing.weights != 0))
        times_gate, times_up, times_down = map(self.device.multiplier, (gate, up, down))
        power = gate.new_zeros(len(gate))
        for first in range(0, len(all_rows), _GROUP_ROWS):
            rows = all_rows[first : first + _GROUP_ROWS]
            inputs = self.inputs.index_select(0, rows)
            gates = times_gate(inputs)
            ups = times_up(inputs)
            if self.gate_up_biases is not None:
                gates += self.gate_up_biases[expert, 0]
                ups += self.gate_up_biases[expert, 1]
            activations = activate(gates, ups, self._config.activation)
            activations *= self.routing.weights[rows, all_ranks[first : first + _GROUP_ROWS], None]
            power += activations.square().sum(0)
            outputs = times_down(activations)
            if self._write_weights is not None:
                outputs = (self._write_weights[rows, :, None] * outputs[:, None]).flatten(1)
            self._hidden.index_add_(0, rows, outputs, alpha=self._config.branch_scale)
        return ObservedExpert(number=expert, gate=gate, up=up, down=down, rows=all_rows, power=power)


class SourcePass:
    """Takes some sequences through the source model. The caller runs each layer in turn.

    Attributes:
        values: The input of the next layer, for every token of every sequence.
    """

    def __init__(
        self,
        model: SourceModel,
        sequences: list[list[int]],
        torch_device: torch.device = HOST,
        multiplier: Multiplier = in_floats,
    ) -> None:
        self._model = model
        self._device = SourceDevice(torch_device, multiplier)
        self._groups = _group_lengths(sequences)
        hidden = _embed(model, torch.tensor(list(chain(*sequences)))).to(torch_device)
        looked_up = TableLookup(model.config, model.tables)([TokenRun(sequence) for sequence in sequences])
        carried = {name: torch.from_numpy(rows).to(torch_device) for name, rows in looked_up.items()}
        self.values = Intermediates(hidden, carried)

    def saved(self) -> Intermediates[Floats]:
        """Returns `values` in host memory, from which `restore` can go on."""
        return self.values.map(lambda tensor: tensor.cpu().numpy())

    def restore(self, saved: Intermediates[Floats]) -> None:
        self.values = saved.map(lambda array: torch.from_numpy(array).to(self._device.torch_device))

    def run(self, number: int) -> ObservedExperts | None:
        """Runs a layer. Returns what its routed experts saw, or None if it has none."""
        with self.running(number) as observed:
            return observed

    @contextmanager
    def running(
        self, number: int, covariances: Mapping[str, InputCovariance] = MappingProxyType({})
    ) -> Iterator[ObservedExperts | None]:
        """Runs a layer up to its routed experts, and yields those if it has any. The layer is complete on leaving.

        Before it yields, it adds the inputs of the matrices that `covariances` names to those.
        """
        config = self._model.config
        self._device.dense.covariances = {self._model.layers[number][name]: each for name, each in covariances.items()}
        capacity = StateCapacity(pages=max(sum(map(pages_for, lengths)) for lengths in self._groups))
        layer = load_layer(
            self._device, config, layer=number, weights=SourceWeights.of(self._model, number), capacity=capacity
        )
        observed = None
        if number in config.moe_layers:
            observed = ObservedExperts(self._model, number, self._device, self.values.hidden)
            observed.end_recording(self._run_groups(layer.with_experts(observed)))
            _require_finite(observed.inputs, number)
        else:
            self._run_groups(layer)
        yield observed
        if observed:
            observed.finish()
        _require_finite(self.values.hidden, number)

    def head(self) -> LmHead:
        """Returns the source's head. It is called many times, so it keeps its matrices in memory once they are read."""
        config = self._model.config
        tensors = {name: LazyTensor(tuple(map(cache, tensor.chunks))) for name, tensor in self._model.head.items()}
        weights = SourceWeights.declared(tensors, config.head_tensors())
        return LmHead(self._device, config, output=tensors["output"], weights=weights)

    def observe_head(self, covariance: InputCovariance) -> None:
        """Adds the inputs of the head's output matrix to a covariance, once all the layers have run."""
        head = self.head()
        for hidden in torch.split(self.values.hidden, _GROUP_ROWS):
            covariance.add(head.read(hidden))

    def _run_groups(self, layer: Layer) -> Tensor | None:
        """Replaces `values` by the layer's outputs, in place. Returns `LayerOutput.write_weights` for all tokens."""
        write_weights = []
        first = 0
        for lengths in self._groups:
            inputs = self.values.map(itemgetter(slice(first, first + sum(lengths))))
            batch = whole_sequences(lengths, moe_layers=0).map(lambda tensor: tensor.to(self._device.torch_device))
            output = layer.run(inputs, batch)
            for target, values in zip(inputs, output.values, strict=True):
                target.copy_(values)
            if output.write_weights is not None:
                write_weights.append(output.write_weights)
            first += sum(lengths)
        return torch.cat(write_weights) if write_weights else None


def _require_finite(values: Tensor, layer: int) -> None:
    if not values.sum().isfinite():
        raise RapidMoEError(f"The source model's layer {layer} overflows on this text.")


def _group_lengths(sequences: list[list[int]]) -> list[list[int]]:
    """Divides the sequences, in their order, into groups that fit `_GROUP_ROWS`, and returns their lengths."""
    groups: list[list[int]] = []
    for sequence in sequences:
        if not groups or sum(groups[-1]) + len(sequence) > _GROUP_ROWS:
            groups.append([])
        groups[-1].append(len(sequence))
    return groups


def _embed(model: SourceModel, tokens: Tensor) -> Tensor:
    """Returns the tokens' embeddings, once for each residual stream. The table is never whole in memory."""
    streams = torch.empty(len(tokens), model.config.residual.streams, model.config.hidden_size)
    first_token = 0
    for read in model.embedding.chunks:
        table = torch.from_numpy(read())
        rows = (first_token <= tokens) & (tokens < first_token + len(table))
        streams[rows] = table[tokens[rows] - first_token, None] * model.config.embedding_scale
        first_token += len(table)
    return streams.flatten(1)
