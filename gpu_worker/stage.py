"""Runs one stage of the pipeline: consecutive layers on one device, with their sequence state."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import CountColumn, RowCounts, batch_of, only_decodes, split_segment, zero_counts
from rapidmoe.gpu_worker.cache.experts import ExpertCache
from rapidmoe.gpu_worker.graphs import DecodeGraph, StepOutputs
from rapidmoe.gpu_worker.host_copies import DeviceState
from rapidmoe.gpu_worker.logits import Logits
from rapidmoe.gpu_worker.streaming import Streamer
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Device
from rapidmoe.kernels.stages import full_neuron_cost
from rapidmoe.layers.common.decoder import Layer, LayerOutput, StateCapacity, load_layer
from rapidmoe.layers.common.head import LmHead
from rapidmoe.moe.experts import RoutedExperts, named_rule, per_token
from rapidmoe.protocols.intermediates import Intermediates, concatenate
from rapidmoe.protocols.plan import SPARE_PAGES, pages_for
from rapidmoe.protocols.steps import Segment
from rapidmoe.store.layout import layer_file
from rapidmoe.store.model_store import ModelStore
from rapidmoe.weights.tensors import Floats

# With an expert cache, padding rows would have misses. So each size has a graph of its own, but only up to this one.
_MAX_UNPADDED_ROWS = 8
_SHORT_PROMPT_ROWS = 16  # Such a step takes some kernels of decode, and some of prefill.


class StageOutput(NamedTuple):
    """Holds what a step gives after the stage's last layer. It is valid until the next step.

    `StepOutputs` explains the last two fields.
    """

    intermediates: Intermediates[Floats]
    counts: RowCounts
    head_inputs: Floats | None = None
    logits: Logits | None = None


class Stage:
    """Runs steps through its layers. A small decode step is replayed from a graph, and any other is run eagerly.

    Args:
        capacity: The KV pages and state slots that the scheduler hands out.
        step_rows: The most tokens in a step that is not streamed.
        context: The longest sequence. By default, one sequence may fill all the pages.
        head: The head, if these are the last layers.
        cache: The expert cache, if some of the layers keep only some of their bases.
        streamer: What brings residuals to the device, if long prompts are streamed.
    """

    def __init__(
        self,
        device: Device,
        model: ModelStore,
        layers: Sequence[int],
        *,
        capacity: StateCapacity,
        step_rows: int,
        context: int | None = None,
        head: LmHead | None = None,
        cache: ExpertCache | None = None,
        streamer: Streamer | None = None,
    ) -> None:
        self.layers_run = 0  # The watchdog takes a change in this as a sign of life.
        self._device = device
        self._config = model.config
        self._head = head
        self._cache = cache
        self._streamer = streamer
        self._step_rows = step_rows
        self._spare_page = capacity.pages
        self._table_pages = pages_for(context) if context else capacity.pages
        self._spec = model.spec
        self._arbiter = model.arbiter()
        self._rule = named_rule(device, self._arbiter.profile.rule)

        with_spare = replace(capacity, pages=capacity.pages + SPARE_PAGES)
        self._routed_experts: dict[int, RoutedExperts] = {}
        loaded = model.each_layer(layers, lambda layer: self._load(model, layer, with_spare))
        self._layers = dict(zip(layers, loaded, strict=True))
        states = [(spec, layer.state[name]) for layer in loaded for name, spec in layer.blocks.state().items()]
        self.state = DeviceState(states, with_spare)
        graph_rows = range(1, _MAX_UNPADDED_ROWS + 1) if cache else device.graph_rows
        # The largest comes first, so that the others can reuse its memory.
        self._graphs = [self._capture(rows) for rows in reversed(graph_rows) if rows <= step_rows][::-1]
        self._warm_up()

    def run(self, segments: list[Segment], inputs: Intermediates[Floats]) -> StageOutput:
        """Runs a step. `inputs` has a row for each token of each segment."""
        rows = len(inputs.hidden)
        self._copy_pages(segments)
        graph = self._graph_for(segments, rows)
        if self._cache:
            self._cache.begin_step(inputs)
        outputs = graph.run(segments, inputs) if graph else self._run_eagerly(segments, inputs)
        counts = zero_counts(rows)
        counts[:, CountColumn.REFINED] = outputs.refined
        if self._cache:
            counts[:, CountColumn.MISSED :] = self._cache.end_step(rows)
        return StageOutput(outputs.values, counts, outputs.head_inputs, outputs.logits)

    def stream(self, segment: Segment, inputs: Intermediates[Floats]) -> StageOutput:
        """Runs a large chunk of one prompt, with every neuron refined on the device.

        Each layer takes the chunk in pieces of an ordinary step's size. Only its routed experts take all of it at
        once, so that their residuals cross to the device only once.
        """
        assert self._streamer
        self._copy_pages([segment])
        values = []
        batches = []
        for piece in split_segment(segment, self._step_rows):
            rows = slice(piece.start - segment.start, piece.end - segment.start)
            values.append(self._upload(inputs.map(itemgetter(rows))))
            batches.append(self._upload_batch([piece]))

        counts = zero_counts(len(segment.tokens))
        for number, layer in self._layers.items():
            experts = self._routed_experts.get(number)
            deferring = layer.with_experts(self._streamer.deferring(experts)) if experts else layer
            outputs = []
            for batch in batches:
                outputs.append(deferring.run(values.pop(0), batch))  # A piece's inputs are freed as soon as it has run.
                self.layers_run += 1
            if experts:
                values = self._add_streamed_experts(layer, experts, outputs, counts)
                routed_neurons = self._config.top_k * self._config.expert_width
                counts[:, CountColumn.REFINED] += routed_neurons * full_neuron_cost(self._spec.stages(number))
            else:
                values = [output.values for output in outputs]
        outputs_on_host = concatenate([self._download(piece) for piece in values], np.concatenate)
        head_inputs = [self._head_inputs(piece) for piece in values if self._head]
        return StageOutput(outputs_on_host, counts, np.concatenate(head_inputs) if head_inputs else None)

    def _add_streamed_experts(
        self, layer: Layer, experts: RoutedExperts, outputs: list[LayerOutput], counts: RowCounts
    ) -> list[Intermediates[Tensor]]:
        """Computes the routed experts that a layer left for later, and returns each piece with them added.

        It empties `outputs` as it goes, so that the chunk is never held twice. It also adds the misses to
        `counts`, each of which was copied to the device.
        """
        assert self._streamer
        total, missed = self._streamer.finish(experts)
        counts[:, CountColumn.MISSED] += missed
        counts[:, CountColumn.COPIED] += missed
        pieces = torch.split(total, self._step_rows)
        return [layer.add_expert_output(outputs.pop(0), experts.restore(piece)) for piece in pieces]

    def _forward(self, values: Intermediates[Tensor], batch: Batch) -> Intermediates[Tensor]:
        for layer in self._layers.values():
            values = layer(values, batch)
            self.layers_run += 1
        return values

    def _run_eagerly(self, segments: list[Segment], inputs: Intermediates[Floats]) -> StepOutputs:
        batch = self._upload_batch(segments)
        outputs = self._forward(self._upload(inputs), batch)
        head_inputs = self._head_inputs(outputs) if self._head else None
        return StepOutputs(self._download(outputs), self._device.download(batch.refined).numpy(), head_inputs)

    def _head_inputs(self, values: Intermediates[Tensor]) -> Floats:
        assert self._head
        head_inputs: Floats = self._device.download(self._head.read(values.hidden)).numpy()
        return head_inputs

    def _graph_for(self, segments: list[Segment], rows: int) -> DecodeGraph | None:
        """Returns the smallest graph that can run this step, if there is one."""
        if not only_decodes(segments):
            return None
        may_pad = self._rule is per_token  # Padding rows would count in the averaged rule's mean.
        for graph in self._graphs:
            if graph.rows == rows or (may_pad and graph.rows > rows):
                return graph
        return None

    def _copy_pages(self, segments: list[Segment]) -> None:
        """Makes the copies of KV pages that let sequences go on from the middle of a shared page."""
        for segment in segments:
            if segment.page_copy:
                for layer in self._layers.values():
                    layer.copy_page(segment.page_copy.source, segment.page_copy.target)

    def _load(self, model: ModelStore, number: int, capacity: StateCapacity) -> Layer:
        """Loads the layer of this number in the model, with its routed experts if it has any."""
        part = model.part(layer_file(number))
        layer = load_layer(self._device, self._config, layer=number, weights=part, capacity=capacity)
        if layer.gating is None:
            return layer
        self._routed_experts[number] = model.spec.recipe.load_experts(
            self._device,
            part,
            shape=self._config.expert_shape,
            layer=self._config.moe_index(number),
            stages=model.spec.stages(number),
            rule=self._rule,
            cached=self._cache.layer(number, layer.gating) if self._cache else None,
        )
        return layer.with_experts(self._routed_experts[number])

    def _capture(self, rows: int) -> DecodeGraph:
        return DecodeGraph(
            self._device,
            self._config,
            self._forward,
            self._head,
            self._arbiter,
            rows=rows,
            table_pages=self._table_pages,
            padding=self._padding(1),
        )

    def _warm_up(self) -> None:
        """Has the device compile the kernels of prefill, so that no request waits for that."""
        for rows in {self._step_rows, min(self._step_rows, _SHORT_PROMPT_ROWS)}:
            inputs = self._upload(self._zeros(rows))
            batch = self._upload_batch([self._padding(rows)])
            self._device.warm_up(partial(self._forward_to_head, inputs, batch))
        if self._streamer:
            for experts in self._routed_experts.values():
                self._streamer.warm_up(experts)

    def _forward_to_head(self, inputs: Intermediates[Tensor], batch: Batch) -> Tensor:
        hidden = self._forward(inputs, batch).hidden
        return self._head.read(hidden) if self._head else hidden

    def _padding(self, rows: int) -> Segment:
        """Returns rows that refine nothing, keep no recurrent state, and write their keys to the spare page.

        The spare page is one KV page beyond those that the scheduler hands out, so no sequence reads it.
        """
        return Segment(
            tokens=[0] * rows,
            start=0,
            pages=[self._spare_page] * pages_for(rows),
            refine=0,
            decode_from=0,
            output=None,
            phase="decode" if rows == 1 else "prefill",
        )

    def _zeros(self, rows: int) -> Intermediates[Floats]:
        return self._config.intermediate_widths.map(lambda width: np.zeros((rows, width), np.float32))

    def _upload(self, values: Intermediates[Floats]) -> Intermediates[Tensor]:
        return values.map(lambda array: self._device.upload(torch.from_numpy(array)))

    def _download(self, values: Intermediates[Tensor]) -> Intermediates[Floats]:
        return values.map(lambda tensor: self._device.download(tensor).numpy())

    def _upload_batch(self, segments: list[Segment]) -> Batch:
        return batch_of(segments, self._arbiter, layers=len(self._config.moe_layers)).map(self._device.upload)
