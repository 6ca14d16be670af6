"""Streamed prefill: the device refines every neuron itself, from residuals that pass through two small buffers.

A layer first runs on the chunk's pieces without its routed experts, whose inputs are only noted. The experts then come
in groups, with any bases that the device lacks, and each group is computed while the next is on its way.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.gpu_worker.cache.copy_thread import CopyThread, Route
from rapidmoe.gpu_worker.cache.experts import PartialLayer
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Device, Gating, OverlapCallback, Routing
from rapidmoe.moe.experts import RoutedExperts
from rapidmoe.store.model_store import ModelStore

_Numbers = NDArray[np.int32]
_WARM_ROWS = (1, 9)  # a device may have other kernels for a few rows


class Streamer:
    def __init__(
        self,
        device: Device,
        copy_thread: CopyThread,
        model: ModelStore,
        layers: Sequence[int],
        group: int,
        step_rows: int,
    ) -> None:
        self._device, self._copy_thread, self._config = device, copy_thread, model.config
        self._group, self._step_rows = group, step_rows
        self._routes: dict[int, Route] = {}
        buffers = cache(lambda format: device.experts.new_base(format, 2 * group))
        for index, layer in enumerate(model.config.moe_layers):
            if layer in layers and (format := model.residual_format(layer)):
                self._routes[index] = Route(index, True, format, buffers(format))
        self._inputs: list[Tensor] = []
        self._routings: list[Routing] = []

    def deferring(self, split: RoutedExperts) -> Callable[[Tensor, Gating, Batch, OverlapCallback], Tensor]:
        """Stands in for a layer's experts, until `finish`."""

        def note(x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback) -> Tensor:
            routing, inputs, out = split.begin(x, gating)
            self._inputs.append(inputs)
            self._routings.append(routing)
            return overlap(out)

        return note

    def finish(self, split: RoutedExperts) -> tuple[Tensor, _Numbers]:
        """The routed experts' output for all that was noted, before `split.restore`, and each row's misses."""
        inputs, self._inputs = torch.cat(self._inputs), []
        parts, self._routings = zip(*self._routings, strict=True), []
        experts, weights = (self._device.download(torch.cat(part)).numpy() for part in parts)
        slots = np.arange(self._config.experts, dtype=np.int32)
        if isinstance(layer := split.residency, PartialLayer):
            allocator = layer.cache.allocator
            allocator.drain()
            allocator.observe(layer.place, experts[None], weights[None])
            slots = allocator.table()[layer.place]
        missed = (slots[experts] < 0).sum(1, np.int32)

        items = np.argsort(experts, None, kind="stable").astype(np.int32)
        routed, starts = np.unique(experts.ravel()[items], return_index=True)
        groups = [routed[first : first + self._group] for first in range(0, len(routed), self._group)]
        buffered, total = np.zeros_like(slots), torch.zeros_like(inputs)
        send = partial(self._send, split, slots, buffered)
        arrivals = send(groups[0], 0)
        for turn, group_items in enumerate(np.split(items, starts[self._group :: self._group])):
            self._device.download(total[0, :1])  # the last group is done, so its buffer is free
            awaited, arrivals = arrivals, send(groups[turn + 1], (turn + 1) % 2) if turn + 1 < len(groups) else []
            for arrival in awaited:
                arrival.result()
            for some in np.split(group_items, range(self._step_rows, len(group_items), self._step_rows)):
                chosen, rows = experts.ravel()[some], some // experts.shape[1]
                self._add(split, inputs, rows, slots[chosen], buffered[chosen], weights.ravel()[some], total)
        self._device.download(total[0, :1])
        return total, missed

    def warm_up(self, split: RoutedExperts) -> None:
        def step(rows: int) -> Tensor:
            inputs, zeros = self._device.upload(torch.zeros(1, self._config.hidden)), np.zeros(rows, np.int32)
            self._add(split, inputs, zeros, zeros, zeros, zeros.astype(np.float32), total := torch.zeros_like(inputs))
            return total

        for rows in _WARM_ROWS:
            self._device.warm_up(partial(step, rows))

    def _send(
        self, split: RoutedExperts, slots: _Numbers, buffered: _Numbers, group: _Numbers, buffer: int
    ) -> list["Future[None]"]:
        """Notes in `slots` and `buffered` where the group's bases and residuals will be."""
        buffered[group], arrivals = buffer * self._group + np.arange(len(group)), []
        if isinstance(layer := split.residency, PartialLayer):
            spare, route = layer.cache.allocator.free_slots(layer.place), layer.cache.routes[layer.place]
            for expert in group[slots[group] < 0].tolist():
                slots[expert] = spare[buffered[expert]]
                arrivals.append(self._copy_thread.send(route, expert, int(slots[expert])))
        if residuals := self._routes.get(split.layer):
            arrivals += [self._copy_thread.send(residuals, expert, int(buffered[expert])) for expert in group.tolist()]
        return arrivals

    def _add(
        self,
        split: RoutedExperts,
        inputs: Tensor,
        rows: _Numbers,
        slots: _Numbers,
        buffered: _Numbers,
        weights: NDArray[np.float32],
        total: Tensor,
    ) -> None:
        """Of some pairs of a row and an expert, in order of expert."""
        index, *columns = (self._device.upload(torch.from_numpy(each)) for each in (rows, slots, buffered, weights))
        bases, residuals = (Routing(numbers[:, None], columns[2][:, None]) for numbers in columns[:2])
        route = self._routes.get(split.layer)
        out = split.refine_fully(inputs.index_select(0, index), bases, residuals, route and route.slots)
        # No row comes twice in one expert's run, so these sums have one order even on a GPU.
        for first, end in pairwise([0, *(np.flatnonzero(np.diff(buffered)) + 1).tolist(), len(rows)]):
            total.index_add_(0, index[first:end], out[first:end])
