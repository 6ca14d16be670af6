"""A run of consecutive layers on one device, with their KV pages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import HostBatch, RowCounts, in_pieces, only_decodes
from rapidmoe.gpu_worker.cache.experts import ExpertCache
from rapidmoe.gpu_worker.replay import Floats, Replay
from rapidmoe.gpu_worker.streaming import Streamer
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Cache, Device
from rapidmoe.models.decoder import Layer, build_layer, gating_of
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.moe.experts import RoutedExperts, named_rule, per_token
from rapidmoe.protocols.api import Phase
from rapidmoe.protocols.plan import SPARE_PAGES, KvBits, pages_for
from rapidmoe.protocols.steps import COUNTS, Segment
from rapidmoe.store.bundle import layer_file
from rapidmoe.store.loading import load_weights
from rapidmoe.store.model_store import ModelStore


class _Loaded(NamedTuple):
    forward: Layer
    deferring: Layer  # for a streamed step
    split: RoutedExperts | None
    pages: Cache


class _Graph(NamedTuple):
    x: Floats
    batch: HostBatch
    replay: Replay
    refined: Tensor  # the batch's, on the device


class Stage:
    """Its steps return the hidden states after the last layer, and each row's `Counts`. Valid until the next step."""

    def __init__(
        self,
        device: Device,
        model: ModelStore,
        layers: Sequence[int],
        kv_pages: int,
        step_rows: int,
        kv_bits: KvBits = 16,
        cache: ExpertCache | None = None,
        streamer: Streamer | None = None,
        context: int | None = None,
    ) -> None:
        self.layers_run = 0  # a sign of life
        self._device, self._cache, self._streamer = device, cache, streamer
        self._config = config = model.config
        self._kv_pages, self._step_rows = kv_pages, step_rows
        # A graph uploads its page tables in every step, so they are only as wide as one sequence needs.
        self._table_pages = kv_pages if context is None else pages_for(context)
        profile = model.profile()
        self._arbiter, self._rule = Arbiter(profile), named_rule(device, profile.rule)
        self._layers = model.each_layer(layers, lambda layer: self._load(model, layer, kv_bits))
        sizes = range(1, max(device.graph_rows) + 1) if cache else device.graph_rows  # filler would have misses
        self._graphs = {rows: self._capture(rows) for rows in sizes}
        x, batch = self._upload([self._filler(step_rows)], np.zeros((step_rows, config.hidden), np.float32))
        device.warm_up(lambda: self._forward(x, batch))
        for layer in self._layers:
            if streamer and layer.split:
                streamer.warm_up(layer.split)

    def run(self, segments: list[Segment], x: Floats) -> tuple[Floats, RowCounts]:
        rows, graph = len(x), self._graph_for(segments)
        if self._cache:
            self._cache.begin_step(rows, eager=not graph)
        if graph:
            graph.x[:rows] = x
            graph.batch.lay_out(segments + [self._filler(1) for _ in range(rows, len(graph.x))])
            out, refined = graph.replay()[:rows], graph.refined
        else:
            states, batch = self._upload(segments, x)
            out, refined = self._device.download(self._forward(states, batch)).numpy(), batch.refined
        counts = np.zeros((rows, COUNTS), np.int32)
        counts[:, 0] = self._device.download(refined).numpy()[:rows]
        if self._cache:
            counts[:, 1:] = self._cache.end_step(rows)
        return out, counts

    def stream(self, segment: Segment, x: Floats) -> tuple[Floats, RowCounts]:
        """A large chunk of one prompt, with every neuron refined. Only the routed experts take it all at once."""
        assert self._streamer
        device, config, counts = self._device, self._config, np.zeros((len(x), COUNTS), np.int32)
        cuts = range(self._step_rows, len(x), self._step_rows)
        pieces = zip(in_pieces(segment, self._step_rows), np.split(x, cuts), strict=True)
        states, batches = map(list, zip(*(self._upload([piece], rows) for piece, rows in pieces), strict=True))
        for _, deferring, split, pages in self._layers:
            for n, batch in enumerate(batches):
                states[n] = deferring(states[n], batch, pages)
                self.layers_run += 1
            if split:
                total, missed = self._streamer.finish(split)
                for n, part in enumerate(torch.split(total, self._step_rows)):
                    states[n] = device.dense.add(states[n], split.restore(part), config.branch_scale)
                del total, part
                counts[:, 0] += config.top_k * config.expert_width
                counts[:, 1:3] += missed[:, None]
        return torch.cat([device.download(state) for state in states]).numpy(), counts

    def _forward(self, x: Tensor, batch: Batch) -> Tensor:
        for layer in self._layers:
            x = layer.forward(x, batch, layer.pages)
            self.layers_run += 1
        return x

    def _graph_for(self, segments: list[Segment]) -> _Graph | None:
        if not only_decodes(segments):
            return None
        if self._rule is not per_token:  # filler would count in the average
            return self._graphs.get(len(segments))
        return next((graph for rows, graph in self._graphs.items() if rows >= len(segments)), None)

    def _capture(self, rows: int) -> _Graph:
        def forward(x: Tensor, *tensors: Tensor) -> Tensor:
            return self._forward(x, host.batch.with_tensors(tensors))

        x, host = torch.zeros(rows, self._config.hidden), self._batch([self._filler(1)] * rows, self._table_pages)
        replay = Replay(self._device, [x, *host.batch.tensors], forward)
        return _Graph(x.numpy(), host, replay, host.batch.with_tensors(replay.on_device[1:]).refined)

    def _filler(self, rows: int) -> Segment:
        """Rows that refine nothing, and whose keys go to the spare page."""
        pages = [self._kv_pages] * pages_for(rows)
        phase: Phase = "decode" if rows == 1 else "prefill"
        return Segment([0] * rows, 0, pages, refine=0, decode_from=0, output=None, phase=phase)

    def _upload(self, segments: list[Segment], x: Floats) -> tuple[Tensor, Batch]:
        batch = self._batch(segments, max(len(segment.pages) for segment in segments)).batch
        return self._device.upload(torch.from_numpy(x)), batch.map(self._device.upload)

    def _batch(self, segments: list[Segment], pages: int) -> HostBatch:
        return HostBatch(segments, self._arbiter, pages, len(self._config.moe_layers))

    def _load(self, model: ModelStore, layer: int, kv_bits: KvBits) -> _Loaded:
        device, config, part = self._device, self._config, model.part(layer_file(layer))
        weights, split = load_weights(device, part), None
        if part.experts:
            cached = self._cache.layer(layer, gating_of(config, weights)) if self._cache else None
            split = model.spec.recipe.load_experts(
                device,
                part,
                shape=config.expert_shape,
                layer=layer - config.dense_layers,
                rule=self._rule,
                cached=cached,
            )
        forward = deferring = build_layer(device, config, weights, split)
        if self._streamer and split:
            deferring = build_layer(device, config, weights, self._streamer.deferring(split))
        pages = device.dense.new_cache(self._kv_pages + SPARE_PAGES, config.attention.cache_width, kv_bits)
        return _Loaded(forward, deferring, split, pages)
