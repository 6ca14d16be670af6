"""A run of consecutive layers on one device, with their KV pages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import make_batch, only_decodes
from rapidmoe.kernels.device import Batch, Device
from rapidmoe.models.decoder import Layer, build_layer
from rapidmoe.models.stored import load_weights
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.moe.split import load_split, named_rule, per_token
from rapidmoe.protocols.plan import SPARE_PAGES, pages_for
from rapidmoe.protocols.steps import Segment
from rapidmoe.weights.bundle import Bundle, layer_file


class _Graph(NamedTuple):
    x: Tensor
    batch: Batch
    replay: Callable[[], Tensor]


class Stage:
    def __init__(self, device: Device, bundle: Bundle, layers: Sequence[int], kv_pages: int, step_rows: int) -> None:
        self._device = device
        self._config = config = bundle.config
        self._kv_pages = kv_pages
        profile = bundle.profile()
        self._arbiter, self._rule = Arbiter(profile), named_rule(device, profile.rule)
        self._layers = [self._load(bundle, layer) for layer in layers]
        self._caches = [device.new_cache(kv_pages + SPARE_PAGES, config.attention.cache_width) for _ in layers]
        self._graphs = {rows: self._capture(rows) for rows in device.graph_rows}
        x, batch = self._upload([self._filler(step_rows)], torch.zeros(step_rows, config.hidden))
        device.warm_up(lambda: self._forward(x, batch))

    def run(self, segments: list[Segment], x: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states after the last layer, and each row's count of refined neurons. Valid until the next run."""
        rows = len(x)
        if graph := self._graph_for(segments):
            fresh = self._batch(segments + [self._filler(1)] * (len(graph.x) - rows), self._kv_pages)
            for held, new in zip((graph.x[:rows], *graph.batch.tensors), (x, *fresh.tensors), strict=True):
                held.copy_(new, non_blocking=True)
            out, batch = graph.replay(), graph.batch
        else:
            x, batch = self._upload(segments, x)
            out = self._forward(x, batch)
        return self._device.download(out[:rows]), self._device.download(batch.refined[:rows])

    def _forward(self, x: Tensor, batch: Batch) -> Tensor:
        for layer, cache in zip(self._layers, self._caches, strict=True):
            x = layer(x, batch, cache)
        return x

    def _graph_for(self, segments: list[Segment]) -> _Graph | None:
        if not only_decodes(segments):
            return None
        if self._rule is not per_token:  # filler would count in the average
            return self._graphs.get(len(segments))
        return next((graph for rows, graph in self._graphs.items() if rows >= len(segments)), None)

    def _capture(self, rows: int) -> _Graph:
        x = self._device.upload(torch.zeros(rows, self._config.hidden))
        batch = self._batch([self._filler(1)] * rows, self._kv_pages).map(self._device.upload)
        return _Graph(x, batch, self._device.capture(lambda: self._forward(x, batch)))

    def _filler(self, rows: int) -> Segment:
        """Rows that refine nothing, and whose keys go to the spare page."""
        return Segment([0] * rows, 0, [self._kv_pages] * pages_for(rows), refine=0, decode_from=0, wants=None)

    def _upload(self, segments: list[Segment], x: Tensor) -> tuple[Tensor, Batch]:
        batch = self._batch(segments, max(len(segment.pages) for segment in segments))
        return self._device.upload(x), batch.map(self._device.upload)

    def _batch(self, segments: list[Segment], pages: int) -> Batch:
        return make_batch(segments, self._arbiter, pages, len(self._config.moe_layers))

    def _load(self, bundle: Bundle, layer: int) -> Layer:
        device, config, part = self._device, self._config, bundle.part(layer_file(layer))
        experts = load_split(device, layer - config.dense_layers, part, self._rule) if part.experts else None
        return build_layer(device, config, load_weights(device, part), experts)
