"""A run of consecutive layers on one device, with their KV pages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rapidmoe.gpu_worker.batches import empty_batch, fill_batch, only_decodes
from rapidmoe.kernels.device import Batch, Device
from rapidmoe.models.decoder import Layer, build_layer
from rapidmoe.models.stored import load_weights
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.moe.split import load_split, named_rule
from rapidmoe.protocols.steps import Segment
from rapidmoe.weights.bundle import Bundle, layer_file

MAX_GRAPH_ROWS = 8


class _Graph(NamedTuple):
    x: Tensor
    batch: Batch
    replay: Callable[[], Tensor]


class Stage:
    def __init__(self, device: Device, bundle: Bundle, layers: Sequence[int], kv_pages: int) -> None:
        self._device = device
        self._config = config = bundle.config
        self._kv_pages = kv_pages
        profile = bundle.profile()
        self._arbiter, self._rule = Arbiter(profile), named_rule(device, profile.rule)
        self._layers = [self._load(bundle, layer) for layer in layers]
        self._caches = [device.new_cache(kv_pages, config.attention.cache_width) for _ in layers]
        self._graphs: dict[int, _Graph] = {}

    def run(self, segments: list[Segment], x: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states after the last layer, and each row's count of refined neurons. Valid until the next run."""
        decodes = only_decodes(segments)
        if decodes and len(x) <= MAX_GRAPH_ROWS:
            graph = self._graphs.get(len(x)) or self._capture(len(x))
            fill_batch(graph.batch, segments, self._arbiter)
            graph.x.copy_(x)
            return graph.replay(), graph.batch.refined
        pages = max(len(segment.pages) for segment in segments)
        batch = empty_batch(len(x), len(segments), pages, len(self._config.moe_layers), urgent=decodes)
        fill_batch(batch, segments, self._arbiter)
        return self._forward(x, batch), batch.refined

    def _forward(self, x: Tensor, batch: Batch) -> Tensor:
        for layer, cache in zip(self._layers, self._caches, strict=True):
            x = layer(x, batch, cache)
        return x

    def _capture(self, rows: int) -> _Graph:
        x = torch.zeros(rows, self._config.hidden)
        batch = empty_batch(rows, rows, self._kv_pages, len(self._config.moe_layers), urgent=True)
        self._graphs[rows] = _Graph(x, batch, self._device.capture(lambda: self._forward(x, batch)))
        return self._graphs[rows]

    def _load(self, bundle: Bundle, layer: int) -> Layer:
        device, config, part = self._device, self._config, bundle.part(layer_file(layer))
        experts = load_split(device, layer - config.dense_layers, part, self._rule) if part.experts else None
        return build_layer(device, config, load_weights(device, part), experts)
