"""Holds one device's expert cache, and plays its part in each step."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.gpu_worker.cache.copy_thread import CopyPath, CopyThread
from rapidmoe.gpu_worker.cache.costs import CostMeter
from rapidmoe.gpu_worker.cache.slot_allocator import ABSENT, SlotAllocator
from rapidmoe.gpu_worker.cache.timelines import PREFETCH_DEPTH, Costs, Loads
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Base, Device, Gating, PendingMisses, Routing
from rapidmoe.layers.common.spec import table_name
from rapidmoe.layers.ffn import PRESET_EXPERTS
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.plan import Transfers
from rapidmoe.protocols.steps import MAX_GRAPH_ROWS
from rapidmoe.store.model_store import ModelStore
from rapidmoe.weights.expert_reader import read_experts
from rapidmoe.weights.planes import ExpertFormat

# A step of at most this many rows is not scheduled. Its misses are too few to repay a millisecond of Python a layer.
MAX_UNSCHEDULED_ROWS = MAX_GRAPH_ROWS


class _LayerBases(NamedTuple):
    """Describes a layer's bases. `visits` counts how often calibration routed to each expert."""

    format: ExpertFormat
    visits: NDArray[np.float64]


class _MissCounts:
    """Counts each row's experts that were missed in a step, and those of them that were copied or prefetched."""

    def __init__(self, rows: int) -> None:
        self.missed = np.zeros(rows, np.int32)
        self.copied = np.zeros(rows, np.int32)
        self.prefetched = np.zeros(rows, np.int32)


class ExpertCache:
    """Owns the pools of slots for a device's partly resident layers. An `index` is a layer's position among those.

    A step runs in one of two ways. A scheduled step reads each layer's routing on the host, divides the misses between
    the CPU and copies, and prefetches. A small step, which may be a replayed graph, does not stop for that. It sends
    every miss to the CPU and records its routing on the device, and the cache learns from the record afterwards. Until
    `measure` has run, no step is scheduled.

    Attributes:
        paths: The path by which each layer's bases reach its pool.
        costs: The measured costs of each layer, or None before they are measured.
        layer_s: How long the last scheduled layer took.
    """

    def __init__(
        self,
        *,
        device: Device,
        copy_thread: CopyThread,
        model: ModelStore,
        partial_layers: Mapping[int, int],
        transfers: Transfers,
        step_rows: int,
    ) -> None:
        """Allocates the slots, and loads each layer's most used bases into them.

        `partial_layers` maps each layer's number in the model to the number of bases that it starts with.
        """
        self.device = device
        self._copy_thread = copy_thread
        self._config = model.config
        self._step_rows = step_rows
        self._layers = list(partial_layers)
        self._gatings: dict[int, Gating] = {}

        bases = model.each_layer(self._layers, lambda layer: self._describe_bases(model, layer))
        formats = [layer_bases.format for layer_bases in bases]
        cached_counts = list(partial_layers.values())
        self.paths = self._allocate_pools(formats, cached_counts, transfers.spare_slots)
        pool_formats = list(dict.fromkeys(formats))
        self.allocator = SlotAllocator(
            visits=np.array([layer_bases.visits for layer_bases in bases]),
            cached_counts=cached_counts,
            pools=[pool_formats.index(format) for format in formats],
            spare_slots=transfers.spare_slots,
            eviction=transfers.eviction,
            start_copy=self._start_copy,
        )
        model.each_layer(self._layers, lambda layer: self._load_cached_bases(model, layer))

        self._host_tables = self.allocator.table()  # This mirrors what the device has.
        self._device_tables = device.load_array(self._host_tables)
        routing_shape = (len(self._layers), step_rows, self._config.top_k)
        self._recorded = Routing(
            experts=device.upload(torch.zeros(routing_shape, dtype=torch.int32)),
            weights=device.upload(torch.zeros(routing_shape, dtype=torch.float32)),
        )

        self.costs: list[Costs] | None = None
        self.layer_s = 0.0
        self._layer_began_s = 0.0
        self._scheduled_counts: _MissCounts | None = None  # It is set only during a scheduled step.
        self._carried: Mapping[str, NDArray[np.float32]] = {}  # These came with the latest scheduled step.

    def layer(self, layer: int, gating: Gating) -> tuple[Base, "PartialLayer"] | None:
        """Returns a layer's pool of slots and its `Residency`, or None if all of its bases are on the device.

        `layer` is its number in the model. The cache keeps `gating`, to predict which of its experts to prefetch.
        """
        if layer not in self._layers:
            return None
        index = self._layers.index(layer)
        self._gatings[index] = gating
        return self.paths[index].slots, PartialLayer(cache=self, index=index)

    def measure(self) -> None:
        """Measures the costs, once for each format. No other worker may be running."""
        self.allocator.drain()
        by_format: dict[ExpertFormat, Costs] = {}
        for index, path in enumerate(self.paths):
            if path.format not in by_format:
                meter = CostMeter(
                    device=self.device,
                    copy_thread=self._copy_thread,
                    config=self._config,
                    path=path,
                    spare_slots=self.allocator.free_slots(index),
                    step_rows=self._step_rows,
                )
                by_format[path.format] = meter.measure()
        self.costs = [by_format[path.format] for path in self.paths]

    def begin_step(self, inputs: Intermediates[NDArray[np.float32]]) -> None:
        """Prepares for a step of these `inputs`, and decides whether it is scheduled."""
        self.allocator.promote_arrivals()
        if len(inputs.hidden) > MAX_UNSCHEDULED_ROWS and self.costs is not None:
            self._scheduled_counts = _MissCounts(len(inputs.hidden))
            self._carried = inputs.carried
            return
        self._scheduled_counts = None
        tables = self.allocator.table()
        if not np.array_equal(tables, self._host_tables):
            self._upload_tables(slice(None), tables)

    def end_step(self, rows: int) -> NDArray[np.int32]:
        """Returns [rows, 3]: each row's experts that were missed, and those of them that were copied and prefetched."""
        counts = self._scheduled_counts or self._learn_from_record(rows)
        self._scheduled_counts = None
        return np.stack([counts.missed, counts.copied, counts.prefetched], axis=1)

    def submit_misses(
        self, index: int, *, x: Tensor, inputs: Tensor, routing: Routing, limits: Tensor, batch: Batch
    ) -> PendingMisses:
        """Hands a layer's misses to the CPU workers, and waits for the copies that the device needs.

        The arguments after `index` are those of `Residency.submit_misses`. In a scheduled step, this first decides
        which misses are copied to the device instead.
        """
        awaited = self._schedule_layer(index, x, routing) if self._scheduled_counts else []
        # The CPU workers must stage the awaited copies first, and they interrupt only a request that is not urgent.
        urgent = batch.urgent and all(copy.done() for copy in awaited)
        rows = len(x)
        misses = self.device.cpu.submit_misses(
            layer=self.paths[index].layer,
            x=inputs,
            routing=routing,
            table=self._device_tables[index],
            limits=limits,
            noted=Routing(experts=self._recorded.experts[index, :rows], weights=self._recorded.weights[index, :rows]),
            batch=replace(batch, urgent=urgent),
        )
        for copy in awaited:
            copy.result()
        return misses

    def look_up(self, index: int, routing: Routing) -> Routing:
        """Replaces each expert by its slot. One that the CPU computes gets the weight 0."""
        return self.device.experts.look_up(routing, self._device_tables[index])

    def _learn_from_record(self, rows: int) -> _MissCounts:
        """Reads the routing that an unscheduled step left on the device, and counts each row's misses.

        It also updates the eviction policy, and starts to copy in better experts, as many as the misses allow.
        """
        experts, weights = self._download([recorded[:, :rows] for recorded in self._recorded])
        is_absent = self._host_tables[:, None] == ABSENT
        counts = _MissCounts(rows)
        counts.missed = np.take_along_axis(is_absent, experts, axis=2).sum(axis=(0, 2), dtype=np.int32)
        self.allocator.observe(0, experts, weights)
        self.allocator.admit(int(counts.missed.sum()))
        return counts

    def _schedule_layer(self, index: int, x: Tensor, routing: Routing) -> list[Future[None]]:
        """Decides where a layer's experts run, and prefetches. Returns the copies that this layer must wait for."""
        assert self.costs is not None
        assert self._scheduled_counts is not None
        # The next layers' routers run on this layer's input.
        next_layers = range(index + 1, len(self._layers))[:PREFETCH_DEPTH]
        experts, weights, *predictions = self._download([*routing, *(self._predict(later, x) for later in next_layers)])
        predicted_loads = [self._loads(predicted) for predicted in predictions]

        self.allocator.observe(index, experts[None], weights[None])
        self._time_layer(index)
        schedule = self.allocator.schedule_layer(
            index, self._loads(experts), predicted=predicted_loads, costs=self.costs, layer_s=self.layer_s
        )
        self._upload_tables(index, schedule.table)

        counts = self._scheduled_counts
        counts.missed += (~self.allocator.cached[index])[experts].sum(axis=1, dtype=np.int32)
        counts.copied += schedule.copied[experts].sum(axis=1, dtype=np.int32)
        counts.prefetched += schedule.prefetched[experts].sum(axis=1, dtype=np.int32)
        return schedule.awaited

    def _download(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """Brings tensors of one shape and of 32-bit values to the host in one copy."""
        words = self.device.download(torch.stack([tensor.view(torch.int32) for tensor in tensors]))
        return [part.view(tensor.dtype).numpy() for part, tensor in zip(words, tensors, strict=True)]

    def _predict(self, index: int, x: Tensor) -> Tensor:
        """Returns the experts [rows, top-k] that a later layer is likely to use. Preset ones are certain."""
        gating = self._gatings[index]
        if gating.router.preset:
            preset = self._carried[table_name(PRESET_EXPERTS, self._layers[index])].view(np.int32)
            gating = gating._replace(preset_experts=self.device.upload(torch.from_numpy(preset)))
        return self.device.experts.route(x, gating).experts

    def _time_layer(self, index: int) -> None:
        """Notes that a layer begins. The time before a step's first layer includes idling, so it does not count."""
        now_s = time.perf_counter()
        if index > 0:
            self.layer_s = now_s - self._layer_began_s
        self._layer_began_s = now_s

    def _loads(self, experts: NDArray[np.int32]) -> Loads:
        """Counts, for each expert, the rows that chose it in `experts` [rows, top-k]."""
        return np.bincount(experts.ravel(), minlength=self._config.num_experts)

    def _upload_tables(self, indices: int | slice, tables: NDArray[np.int32]) -> None:
        """Sets some layers' tables from expert to slot, on the device and in the host's mirror of them."""
        self._host_tables[indices] = tables
        self._device_tables[indices].copy_(torch.from_numpy(tables), non_blocking=True)

    def _start_copy(self, index: int, expert: int, slot: int) -> Future[None]:
        return self._copy_thread.send(self.paths[index], expert, slot)

    def _describe_bases(self, model: ModelStore, layer: int) -> _LayerBases:
        """Reads a layer's format and routing counts. A GGUF that is served as it is has none, so they are zeros."""
        part = model.bases(layer)
        visits = part.arrays.get("experts.visits", np.zeros(self._config.num_experts))
        return _LayerBases(format=part.experts["base"].format, visits=visits.astype(np.float64))

    def _allocate_pools(
        self, formats: list[ExpertFormat], cached_counts: list[int], spare_slots: int
    ) -> list[CopyPath]:
        """Allocates a pool on the device for each format, and returns each layer's path into its pool."""
        pool_sizes = dict.fromkeys(formats, spare_slots)
        for format, count in zip(formats, cached_counts, strict=True):
            pool_sizes[format] += count
        pools = {format: self.device.experts.new_base(format, size) for format, size in pool_sizes.items()}
        return [
            CopyPath(layer=self._config.moe_index(layer), stage=0, format=format, slots=pools[format])
            for layer, format in zip(self._layers, formats, strict=True)
        ]

    def _load_cached_bases(self, model: ModelStore, layer: int) -> None:
        """Fills the slots of the experts that a layer starts with, straight from the model's files."""
        index = self._layers.index(layer)
        source = model.bases(layer).experts["base"]
        experts = np.flatnonzero(self.allocator.cached[index]).tolist()
        for expert, planes in zip(experts, read_experts(source, experts), strict=True):
            slot = int(self.allocator.slots[index, expert])
            self.device.experts.fill_base(self.paths[index].slots, slot, planes)


@dataclass(frozen=True, kw_only=True)
class PartialLayer:
    """Implements the `Residency` of a layer that keeps only some of its bases, in the expert cache."""

    cache: ExpertCache
    index: int

    def submit_misses(self, x: Tensor, inputs: Tensor, routing: Routing, limits: Tensor, batch: Batch) -> PendingMisses:
        return self.cache.submit_misses(self.index, x=x, inputs=inputs, routing=routing, limits=limits, batch=batch)

    def look_up(self, routing: Routing) -> Routing:
        return self.cache.look_up(self.index, routing)
