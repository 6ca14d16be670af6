"""The `cuda` device. Every operation only queues work on the GPU's stream; `download` alone waits for it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda import arbiter, attention, down, packing, products, requests, router, rows
from rapidmoe.kernels.cuda.attention import Pages
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.kernels.cuda.packing import Packed, PackedExperts
from rapidmoe.kernels.device import Routing
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.weights.planes import ExpertFormat, ExpertSource, Planes


class CudaDevice:
    graph_rows = (1, 2, 4, 8)

    add = staticmethod(rows.add)
    gate = staticmethod(rows.gate)
    rope = staticmethod(rows.rope)
    rotate = staticmethod(rows.rotate)
    activate = staticmethod(rows.activate)
    route = staticmethod(router.route)
    arbitrate = staticmethod(router.arbitrate)
    kept_neurons = staticmethod(router.kept_neurons)
    score_neurons = staticmethod(arbiter.score_neurons)
    averaged_thresholds = staticmethod(arbiter.averaged_thresholds)
    look_up = staticmethod(requests.look_up)

    def __init__(self, gpu: Gpu, handoff: Handoff) -> None:
        self._gpu = gpu
        self._handoff = handoff
        self._selection: down.Selection

    def load_matrix(self, blocks: NDArray[np.uint8]) -> Packed:
        return packing.pack_matrix(blocks, self._gpu.device)

    def load_base(self, source: ExpertSource) -> PackedExperts:
        base = self.new_base(source.format, source.count)
        for expert in range(source.count):
            self.fill_base(base, expert, source.planes(expert))
        return base

    def new_base(self, format: ExpertFormat, slots: int) -> PackedExperts:
        return packing.empty_experts(format, slots, self._gpu.device)

    def fill_base(self, base: PackedExperts, slot: int, planes: Planes) -> None:
        """Another thread has the default stream, which neither waits for ours nor holds it up."""
        torch.cuda.set_device(self._gpu.device)  # A new thread starts on GPU 0, and could open a context there.
        for target, plane in zip(base.planes, planes, strict=True):
            writable = np.require(plane, requirements="W")  # or else torch warns
            target[slot].copy_(torch.from_numpy(writable).view(target.dtype), non_blocking=True)
        torch.cuda.current_stream(self._gpu.device).synchronize()

    def load_array(self, array: NDArray[Any]) -> Tensor:
        return self.upload(torch.from_numpy(array.copy()))

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> Pages:
        def empty(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(pages * PAGE_TOKENS, columns, dtype=dtype, device=self._gpu.device)

        if bits == 16:
            return Pages(empty(width, torch.bfloat16), None)
        return Pages(empty(width, torch.int8), empty(width // 32, torch.bfloat16))

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous().to(self._gpu.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        self._handoff.end_step()
        return tensor.cpu()

    def warm_up(self, step: Callable[[], Tensor]) -> None:
        with self._handoff.muted():
            step()
        self._handoff.end_step()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self.warm_up(step)  # loading a kernel is not allowed in a capture
        if self._handoff.eager:
            return step
        with self._handoff.recording():
            graph = self._gpu.capture(step)

        def replay() -> Tensor:
            self._handoff.begin_step()
            return graph()

        return replay

    def linear(self, x: Tensor, matrix: Packed) -> Tensor:
        return products.linear(x, matrix) if x.ndim == 3 else products.linear(x[:, None], matrix)[:, 0]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.rms_norm(x if x.ndim == 3 else x[:, None], weight, eps).view(x.shape)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: Pages, batch: Batch, scale: float) -> Tensor:
        attention.append(k.flatten(1), v.flatten(1), cache, batch)
        return attention.attend(q, None, cache, batch, scale)

    def latent_attention(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, cache: Pages, batch: Batch, scale: float
    ) -> Tensor:
        attention.append(latent, k_rope, cache, batch)
        return attention.attend(q, q_rope, cache, batch, scale)

    def base_gate_up(self, x: Tensor, routing: Routing, base: PackedExperts) -> tuple[Tensor, Tensor]:
        both = [products.routed(x[:, None], routing, stack, weighted=False) for stack in base.inward]
        gate, up = both if len(both) == 2 else both[0].chunk(2, 2)
        return gate, up

    def select(
        self,
        layer: int,
        x: Tensor,
        routing: Routing,
        gate: Tensor,
        up: Tensor,
        scores: Tensor,
        thresholds: Tensor,
        batch: Batch,
    ) -> None:
        port = self._handoff.refining
        self._check_room(x, routing, gate.shape[2])
        self._selection = requests.select(port.parts, layer, x, routing, gate, up, scores, thresholds, batch)
        self._handoff.post(port, len(x))

    def begin_down(self, activations: Tensor, routing: Routing, base: PackedExperts) -> Tensor | None:
        """With many rows, nearly every neuron is refined for one of them, and a second pass would cost the whole."""
        if len(activations) > products.FEW_ROWS:
            return None
        return rows.total(down.stream_down(activations, routing, base.down, (self._selection, "rough")))

    def join(self, activations: Tensor) -> Tensor:
        self._handoff.await_answer(self._handoff.refining, len(activations))
        return requests.join(self._handoff.refining.parts, self._selection, activations)

    def base_down(
        self, activations: Tensor, routing: Routing, base: PackedExperts, begun: Tensor | None = None
    ) -> Tensor:
        if not base.coded:
            return rows.total(products.routed(activations, routing, base.down, weighted=True))
        if len(activations) > products.FEW_ROWS:
            return rows.total(down.grouped_down(activations, routing, base.down))
        parts = down.stream_down(
            activations, routing, base.down, None if begun is None else (self._selection, "refined")
        )
        return rows.total(parts, begun)

    def send_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, urgent: bool
    ) -> None:
        self._check_room(x, routing)
        requests.send_misses(self._handoff.missing.parts, layer, x, routing, table, limits, noted, urgent)
        self._handoff.post(self._handoff.missing, len(x))

    def join_misses(self, batch: Batch) -> Tensor:
        self._handoff.await_answer(self._handoff.missing, len(batch.refined))
        return requests.join_misses(self._handoff.missing.parts, batch.refined)

    def _check_room(self, x: Tensor, routing: Routing, width: int | None = None) -> None:
        box = self._handoff.mailbox.shape
        sizes = routing.experts.shape[1], width or box.width, x.shape[1]
        if len(x) > box.rows or sizes != (box.top_k, box.width, box.hidden):
            raise ValueError("the step does not fit the mailbox")
