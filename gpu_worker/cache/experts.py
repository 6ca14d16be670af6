"""One device's expert cache: its pools of slots, and its part in a step."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.gpu_worker.cache.copy_thread import CopyThread, Route
from rapidmoe.gpu_worker.cache.costs import measure_costs
from rapidmoe.gpu_worker.cache.slot_allocator import SlotAllocator
from rapidmoe.gpu_worker.cache.timelines import PREFETCH_DEPTH, Costs
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Base, Device, Gating, PendingMisses, Routing
from rapidmoe.protocols.plan import Transfers
from rapidmoe.store.model_store import ModelStore
from rapidmoe.weights.planes import ExpertFormat


class ExpertCache:
    """A "place" is a layer's number among the partly resident. Until it has `costs`, it schedules nothing."""

    def __init__(
        self,
        device: Device,
        copy_thread: CopyThread,
        model: ModelStore,
        partial: Mapping[int, int],
        transfers: Transfers,
        step_rows: int,
    ) -> None:
        self.device, self._copy_thread, self._config, self._step_rows = device, copy_thread, model.config, step_rows
        self._layers, counts = list(partial), list(partial.values())
        formats, visits = zip(*model.each_layer(partial, lambda layer: self._describe(model, layer)), strict=True)
        kinds = list(dict.fromkeys(formats))
        pools = [kinds.index(format) for format in formats]
        self.allocator = SlotAllocator(
            np.array(visits), counts, pools, transfers.spare_slots, transfers.eviction, self._send
        )
        sizes = np.bincount(pools, counts).astype(int) + transfers.spare_slots
        slots = [device.experts.new_base(format, size) for format, size in zip(kinds, sizes.tolist(), strict=True)]
        self.routes = [
            Route(self._config.moe_index(layer), False, format, slots[pool])
            for layer, format, pool in zip(partial, formats, pools, strict=True)
        ]
        model.each_layer(partial, lambda layer: self._fill(model, layer))

        self._table = self.allocator.table()  # as the device has it
        self.tables = device.load_array(self._table)
        noted = (len(partial), step_rows, self._config.top_k)
        self._noted = Routing(*(device.upload(torch.zeros(noted, dtype=kind)) for kind in (torch.int32, torch.float32)))
        self._gatings: dict[int, Gating] = {}
        self.costs: list[Costs] = []
        self._counts: NDArray[np.int32] | None = None  # while a step is scheduled
        self.period_s = self._last_layer_at = 0.0  # how long the last scheduled layer took, and when it began

    def layer(self, layer: int, gating: Gating) -> tuple[Base, "PartialLayer"] | None:
        """Its slots and its residency, unless it is wholly resident."""
        if layer not in self._layers:
            return None
        place = self._layers.index(layer)
        self._gatings[place] = gating
        return self.routes[place].slots, PartialLayer(self, place)

    def measure(self) -> None:
        self.allocator.drain()
        by_format: dict[ExpertFormat, Costs] = {}
        for place, route in enumerate(self.routes):
            if route.format not in by_format:
                arguments = self._config, route, self.allocator.free_slots(place), self._step_rows
                by_format[route.format] = measure_costs(self.device, self._copy_thread, *arguments)
        self.costs = [by_format[route.format] for route in self.routes]

    def begin_step(self, rows: int, eager: bool) -> None:
        self.allocator.settle()
        self._counts = np.zeros((rows, 3), np.int32) if eager and self.costs else None
        if self._counts is None and not np.array_equal(table := self.allocator.table(), self._table):
            self._show(slice(None), table)

    def end_step(self, rows: int) -> NDArray[np.int32]:
        """For each row, how many of its experts were missed, and of those how many were copied and prefetched."""
        if (counts := self._counts) is not None:
            self._counts = None
            return counts
        experts, weights = (self.device.download(each[:, :rows]).numpy() for each in self._noted)
        missed = np.take_along_axis(self._table[:, None] < 0, experts, 2).sum((0, 2), np.int32)
        self.allocator.observe(0, experts, weights)
        self.allocator.admit(int(missed.sum()))
        return np.pad(missed[:, None], ((0, 0), (0, 2)))

    def submit_misses(
        self, place: int, x: Tensor, inputs: Tensor, routing: Routing, limits: Tensor, batch: Batch
    ) -> PendingMisses:
        awaited = [] if self._counts is None else self._arrange(place, x, routing, self._counts)
        noted = Routing(*(each[place, : len(x)] for each in self._noted))
        urgent = batch.urgent and all(copy.done() for copy in awaited)  # staging can interrupt only what is not urgent
        misses = self.device.cpu.submit_misses(
            self.routes[place].layer, inputs, routing, self.tables[place], limits, noted, replace(batch, urgent=urgent)
        )
        for copy in awaited:
            copy.result()
        return misses

    def _arrange(self, place: int, x: Tensor, routing: Routing, counts: NDArray[np.int32]) -> list["Future[None]"]:
        device, allocator, later = self.device, self.allocator, range(place + 1, len(self.routes))[:PREFETCH_DEPTH]
        foreseen = [device.experts.route(x, self._gatings[at]).experts for at in later]
        experts, weights, *expected = (device.download(each).numpy() for each in (*routing, *foreseen))
        allocator.observe(place, experts[None], weights[None])
        loads, *ahead = (np.bincount(each.ravel(), minlength=self._config.experts) for each in (experts, *expected))
        now = time.perf_counter()
        self.period_s, self._last_layer_at = now - self._last_layer_at if place else self.period_s, now
        arranged = allocator.arrange(place, loads, ahead, self.costs, self.period_s)
        self._show(place, arranged.table)
        counts += np.stack([~allocator.cached[place], arranged.copied, arranged.prefetched], 1)[experts].sum(
            1, np.int32
        )
        return arranged.awaited

    def _show(self, places: int | slice, table: NDArray[np.int32]) -> None:
        self._table[places] = table
        self.tables[places].copy_(torch.from_numpy(table), non_blocking=True)

    def _send(self, place: int, expert: int, slot: int) -> "Future[None]":
        return self._copy_thread.send(self.routes[place], expert, slot)

    def _describe(self, model: ModelStore, layer: int) -> tuple[ExpertFormat, NDArray[np.float64]]:
        part = model.bases(layer)
        visits = part.arrays.get("experts.visits", np.zeros(self._config.experts))
        return part.experts["base"].format, visits.astype(np.float64)

    def _fill(self, model: ModelStore, layer: int) -> None:
        place, source = self._layers.index(layer), model.bases(layer).experts["base"]
        for expert in np.flatnonzero(self.allocator.cached[place]).tolist():
            self.device.experts.fill_base(
                self.routes[place].slots, int(self.allocator.slots[place, expert]), source.planes(expert)
            )


@dataclass(frozen=True)
class PartialLayer:
    """A `Residency`."""

    cache: ExpertCache
    place: int

    def submit_misses(self, x: Tensor, inputs: Tensor, routing: Routing, limits: Tensor, batch: Batch) -> PendingMisses:
        return self.cache.submit_misses(self.place, x, inputs, routing, limits, batch)

    def look_up(self, routing: Routing) -> Routing:
        return self.cache.device.experts.look_up(routing, self.cache.tables[self.place])
