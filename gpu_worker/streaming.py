"""Implements streamed prefill, in which the device refines every neuron itself and the CPU only stages weights.

A layer first runs on the chunk's pieces without its routed experts, whose inputs are only saved. The experts' residuals
then come in groups through two small buffers, with every stage that the host holds, and any bases that the device
lacks. Each group is computed while the next is on its way. A *pair* is one routed expert of one row.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.gpu_worker.cache.copy_thread import CopyPath, CopyThread
from rapidmoe.gpu_worker.cache.experts import PartialLayer
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Base, Device, Gating, OverlapCallback, Routing
from rapidmoe.moe.experts import RoutedExperts
from rapidmoe.store.model_store import ModelStore
from rapidmoe.weights.planes import ExpertFormat

_Indices = NDArray[np.int32]
_BUFFERS = 2
_WARM_UP_ROWS = (1, 9)  # A device may have other kernels for a few rows than for many.


class _Slots(NamedTuple):
    """Says where each expert of a layer is, or will be once its group has arrived. Both arrays are by expert."""

    bases: _Indices  # An expert whose base is not on the device has -1 until its group is sent.
    residuals: _Indices


class _Pairs(NamedTuple):
    """Lists some pairs, in order of expert."""

    rows: _Indices
    experts: _Indices
    base_slots: _Indices
    residual_slots: _Indices
    weights: NDArray[np.float32]


class Streamer:
    """Computes the routed experts of streamed steps, for some layers of one device."""

    def __init__(
        self,
        device: Device,
        copy_thread: CopyThread,
        model: ModelStore,
        layers: Sequence[int],
        group_experts: int,
        step_rows: int,
    ) -> None:
        """Each buffer holds `group_experts` residuals, and a kernel gets at most `step_rows` pairs at once."""
        self._device = device
        self._copy_thread = copy_thread
        self._config = model.config
        self._group_experts = group_experts
        self._step_rows = step_rows
        self._residual_paths = self._allocate_buffers(model, layers)
        self._saved_inputs: list[Tensor] = []
        self._saved_routings: list[Routing] = []

    def deferring(self, experts: RoutedExperts) -> Callable[[Tensor, Gating, Batch, OverlapCallback], Tensor]:
        """Returns a stand-in for a layer's experts, which saves their inputs for `finish`."""

        def save(x: Tensor, gating: Gating, batch: Batch, overlap: OverlapCallback) -> Tensor:
            rows = experts.begin(x, gating)
            self._saved_inputs.append(rows.inputs)
            self._saved_routings.append(rows.routing)
            return overlap(rows.output)

        return save

    def finish(self, experts: RoutedExperts) -> tuple[Tensor, _Indices]:
        """Computes the routed experts of every row that `deferring` has saved, as their weights reach the device.

        It returns the output [rows, H], which still needs `experts.restore`, and each row's number of experts whose
        base was not on the device.
        """
        inputs, routed, weights = self._take_saved()
        base_slots = self._settle_cache(experts, routed, weights)
        misses = (base_slots[routed] < 0).sum(1, np.int32)
        slots = _Slots(bases=base_slots, residuals=np.zeros_like(base_slots))
        groups, pairs_by_group = self._make_groups(routed)

        total = torch.zeros_like(inputs)
        arrivals = self._send_group(experts, groups[0], slots, buffer=0)
        for index, group_pairs in enumerate(pairs_by_group):
            self._wait_for(total)  # The previous group is then done, so its buffer is free for the next.
            awaited = arrivals
            if index + 1 < len(groups):
                arrivals = self._send_group(experts, groups[index + 1], slots, buffer=(index + 1) % _BUFFERS)
            for arrival in awaited:
                arrival.result()
            for first in range(0, len(group_pairs), self._step_rows):
                rows, ranks = np.divmod(group_pairs[first : first + self._step_rows], routed.shape[1])
                chosen = routed[rows, ranks]
                pairs = _Pairs(
                    rows=rows,
                    experts=chosen,
                    base_slots=slots.bases[chosen],
                    residual_slots=slots.residuals[chosen],
                    weights=weights[rows, ranks],
                )
                self._add_outputs(experts, inputs, pairs, total)
        self._wait_for(total)
        return total, misses

    def warm_up(self, experts: RoutedExperts) -> None:
        """Has the device compile the kernels of `finish` and `restore`, by running them on pairs of weight 0."""

        def step(count: int) -> Tensor:
            inputs = self._device.upload(torch.zeros(1, self._config.hidden_size))
            total = torch.zeros_like(inputs)
            zeros = np.zeros(count, np.int32)
            pairs = _Pairs(
                rows=zeros, experts=zeros, base_slots=zeros, residual_slots=zeros, weights=np.zeros(count, np.float32)
            )
            self._add_outputs(experts, inputs, pairs, total)
            return experts.restore(total)

        for count in _WARM_UP_ROWS:
            self._device.warm_up(partial(step, count))

    def _allocate_buffers(self, model: ModelStore, layers: Sequence[int]) -> dict[int, list[CopyPath]]:
        """Allocates the device's buffers for residuals. Stages of one format share them, whatever their layer.

        It returns the path into them for each stage of each of `layers`, by the layer's index among the MoE layers.
        """
        buffers: dict[ExpertFormat, Base] = {}
        paths: dict[int, list[CopyPath]] = {}
        for moe_layer, layer in enumerate(model.config.moe_layers):
            if layer not in layers:
                continue
            paths[moe_layer] = []
            for stage, format in enumerate(model.residual_formats(layer), start=1):
                if format not in buffers:
                    buffers[format] = self._device.experts.new_base(format, _BUFFERS * self._group_experts)
                paths[moe_layer].append(CopyPath(layer=moe_layer, stage=stage, format=format, slots=buffers[format]))
        return paths

    def _take_saved(self) -> tuple[Tensor, _Indices, NDArray[np.float32]]:
        """Returns the saved inputs on the device, and their experts and routing weights on the host."""
        inputs = torch.cat(self._saved_inputs)
        routed = self._device.download(torch.cat([routing.experts for routing in self._saved_routings]))
        weights = self._device.download(torch.cat([routing.weights for routing in self._saved_routings]))
        self._saved_inputs = []
        self._saved_routings = []
        return inputs, routed.numpy(), weights.numpy()

    def _settle_cache(self, experts: RoutedExperts, routed: _Indices, weights: NDArray[np.float32]) -> _Indices:
        """Lets the expert cache finish its copies and count this routing. Returns each base's slot, or -1."""
        layer = experts.residency
        if not isinstance(layer, PartialLayer):
            return np.arange(self._config.num_experts, dtype=np.int32)
        allocator = layer.cache.allocator
        allocator.drain()
        allocator.observe(layer.index, routed[None], weights[None])
        slots: _Indices = allocator.table()[layer.index]
        return slots

    def _make_groups(self, routed: _Indices) -> tuple[list[_Indices], list[_Indices]]:
        """Divides the experts that any row chose into groups. Returns each group's experts, and each group's pairs.

        `routed` is [rows, top-k], and a pair is given as an index into its flattened form.
        """
        size = self._group_experts
        pairs = np.argsort(routed, axis=None, kind="stable").astype(np.int32)
        distinct_experts, first_pairs = np.unique(routed.ravel()[pairs], return_index=True)
        groups = [distinct_experts[first : first + size] for first in range(0, len(distinct_experts), size)]
        return groups, np.split(pairs, first_pairs[size::size])

    def _send_group(self, experts: RoutedExperts, group: _Indices, slots: _Slots, buffer: int) -> list["Future[None]"]:
        """Starts to copy a group's residuals into buffer 0 or 1, along with any of its bases that the device lacks.

        It writes into `slots` where they will arrive, and returns a future for each copy.
        """
        slots.residuals[group] = buffer * self._group_experts + np.arange(len(group))
        arrivals = []
        layer = experts.residency
        if isinstance(layer, PartialLayer):  # The cache's spare slots serve as the buffers of the missing bases.
            spare_slots = layer.cache.allocator.free_slots(layer.index)
            base_path = layer.cache.paths[layer.index]
            for expert in group[slots.bases[group] < 0].tolist():
                slots.bases[expert] = spare_slots[slots.residuals[expert]]
                arrivals.append(self._copy_thread.send(base_path, expert, int(slots.bases[expert])))
        for residual_path in self._residual_paths[experts.layer]:
            for expert in group.tolist():
                arrivals.append(self._copy_thread.send(residual_path, expert, int(slots.residuals[expert])))
        return arrivals

    def _add_outputs(self, experts: RoutedExperts, inputs: Tensor, pairs: _Pairs, total: Tensor) -> None:
        """Computes some pairs, and adds each one's output to its row of `total`."""
        uploaded = (self._device.upload(torch.from_numpy(each)) for each in pairs)
        rows, numbers, base_slots, residual_slots, weights = uploaded
        out = experts.refine_fully(
            inputs.index_select(0, rows),
            routing=Routing(numbers[:, None], weights[:, None]),
            base_slots=Routing(base_slots[:, None], weights[:, None]),
            residual_slots=Routing(residual_slots[:, None], weights[:, None]),
            residuals=[path.slots for path in self._residual_paths[experts.layer]],
        )
        # No row comes twice among one expert's pairs, so adding one expert at a time has a fixed order even on a GPU.
        expert_starts = (np.flatnonzero(np.diff(pairs.residual_slots)) + 1).tolist()
        for first, end in pairwise([0, *expert_starts, len(rows)]):
            total.index_add_(0, rows[first:end], out[first:end])

    def _wait_for(self, total: Tensor) -> None:
        """Waits until the device has run every queued kernel, by downloading one element of `total`."""
        self._device.download(total[0, :1])
