"""Records a decode step once, as a CUDA graph or its `cpu` counterpart, and runs it again on new inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.gpu_worker.batches import HostBatch, empty_batch
from rapidmoe.gpu_worker.logits import Logits
from rapidmoe.gpu_worker.sampler import temperature_of
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Device
from rapidmoe.kernels.views import cut_like, packed_bytes
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.head import LmHead
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.steps import SampleRequest, Segment
from rapidmoe.weights.tensors import Floats

Forward = Callable[[Intermediates[Tensor], Batch], Intermediates[Tensor]]


class StepOutputs(NamedTuple):
    """Holds what the device gives for a step, until the next step. Only a stage with the head has the last two."""

    values: Intermediates[Floats]
    refined: NDArray[np.int32]  # [rows]: the cost of what each row refined
    head_inputs: Floats | None = None  # [rows, hidden]: what the head's matrix multiplies
    logits: Logits | None = None  # A graph has already computed those of every row.

    def first_rows(self, rows: int) -> "StepOutputs":
        """Leaves out the rows that padded a step."""
        head_inputs = None if self.head_inputs is None else self.head_inputs[:rows]
        return StepOutputs(self.values.map(lambda array: array[:rows]), self.refined[:rows], head_inputs, self.logits)


class DecodeGraph:
    """Runs steps of up to `rows` tokens, of any number of sequences, through `forward` and any `head`.

    All inputs lie in one pinned buffer, and their upload is part of the graph, as is the download of the outputs. The
    host reads and writes them with numpy, since each different call into torch costs some 50 us once a step has left
    the CPU's caches cold.

    Args:
        table_pages: The width of the page tables.
        padding: A segment of one token that changes no sequence's state. It fills the rows that a step leaves.
    """

    def __init__(
        self,
        device: Device,
        config: ModelConfig,
        forward: Forward,
        head: LmHead | None,
        arbiter: Arbiter,
        *,
        rows: int,
        table_pages: int,
        padding: Segment,
    ) -> None:
        self.rows = rows
        self._device = device
        self._forward = forward
        self._head = head
        self._padding = padding
        self._widths = config.intermediate_widths
        self._logit_scale = config.logit_scale
        self._empty_batch = empty_batch(rows, rows, pages=table_pages, layers=len(config.moe_layers), urgent=True)
        self._shapes = [
            torch.empty(rows),
            *(torch.empty(rows, width) for width in self._widths),
            *self._empty_batch.tensors,
        ]
        self._buffer = device.pinned(packed_bytes(self._shapes))
        temperatures, values, batch = self._cut(self._buffer)
        self._temperatures = temperatures.numpy()
        self._temperatures[:] = 1
        self._inputs = [tensor.numpy() for tensor in values]
        self._batch = HostBatch(batch, arbiter)
        self._batch.fill([padding] * rows)
        self._replay = device.capture(self._step)

    def run(self, segments: list[Segment], inputs: Intermediates[Floats]) -> StepOutputs:
        rows = len(inputs.hidden)
        for target, values in zip(self._inputs, inputs, strict=True):
            target[:rows] = values
        self._batch.fill(segments + [self._padding] * (self.rows - rows))
        first = 0
        for segment in segments:
            if isinstance(segment.output, SampleRequest):
                self._temperatures[first : first + len(segment.tokens)] = (
                    temperature_of(segment.output.sampling) / self._logit_scale
                )
            first += len(segment.tokens)

        outputs = self._replay()
        self._device.synchronize()
        return outputs if rows == self.rows else outputs.first_rows(rows)

    def _step(self) -> StepOutputs:
        """Queues the step, and returns where its outputs will be."""
        device = self._device
        temperatures, values, batch = self._cut(device.upload(self._buffer))
        values = self._forward(values, batch)
        if self._head is None:
            refined, *arrays = device.download_later([batch.refined, *values])
            return StepOutputs(self._widths.with_values(arrays), refined)

        head_inputs = self._head.read(values.hidden)
        unscaled = self._head.unscaled_logits(head_inputs)
        candidates = device.candidates(unscaled, temperatures)
        for_sampling = candidates or [unscaled]
        downloads = device.download_later([*for_sampling, batch.refined, head_inputs, *values])
        refined, head_array, *arrays = downloads[len(for_sampling) :]
        if candidates:
            logits = Logits.on_device(device, unscaled, self._logit_scale, downloads[: len(candidates)])
        else:
            logits = Logits(downloads[0].__getitem__, self._logit_scale)
        return StepOutputs(self._widths.with_values(arrays), refined, head_array, logits)

    def _cut(self, buffer: Tensor) -> tuple[Tensor, Intermediates[Tensor], Batch]:
        """Views the inputs in their buffer, or in its copy on the device."""
        temperatures, *tensors = cut_like(buffer, self._shapes)
        value_count = len(list(self._widths))
        return (
            temperatures,
            self._widths.with_values(tensors[:value_count]),
            self._empty_batch.with_tensors(tensors[value_count:]),
        )
