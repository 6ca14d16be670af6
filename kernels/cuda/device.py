"""The `cuda` device. Every operation only queues work on the GPU's stream; `download` alone waits for it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.cuda import arbiter, attention, down, formats, products, router, rows
from rapidmoe.kernels.cuda.formats import Packed, PackedExperts
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.kernels.device import Batch, Routing
from rapidmoe.protocols.plan import PAGE_TOKENS
from rapidmoe.weights.files import StoredExperts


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

    def __init__(self, gpu: Gpu, handoff: Handoff) -> None:
        self._gpu = gpu
        self._handoff = handoff
        self._selection: down.Selection

    def load_matrix(self, blocks: NDArray[np.uint8]) -> Packed:
        return formats.pack_matrix(blocks, self._gpu.device)

    def load_base(self, base: StoredExperts) -> PackedExperts:
        return formats.pack_experts(base, self._gpu.device)

    def load_array(self, array: NDArray[Any]) -> Tensor:
        return self.upload(torch.from_numpy(array.copy()))

    def new_cache(self, pages: int, width: int) -> Tensor:
        return torch.empty(pages * PAGE_TOKENS, width, dtype=torch.bfloat16, device=self._gpu.device)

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

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        attention.append(k.flatten(1), v.flatten(1), cache, batch)
        return attention.attend(q, None, cache, batch, scale)

    def latent_attention(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        attention.append(latent, k_rope, cache, batch)
        return attention.attend(q, q_rope, cache, batch, scale)

    def base_gate_up(self, x: Tensor, routing: Routing, base: PackedExperts) -> tuple[Tensor, Tensor]:
        gate, up = products.routed(x[:, None], routing, base.gate_up, weighted=False).chunk(2, 2)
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
        box = self._handoff.mailbox.shape
        if len(x) > box.rows or (*gate.shape[1:], x.shape[1]) != (box.top_k, box.width, box.hidden):
            raise ValueError("the step does not fit the mailbox")
        self._selection = arbiter.select(self._handoff.parts, layer, x, routing, gate, up, scores, thresholds, batch)
        self._handoff.post()

    def begin_down(self, activations: Tensor, routing: Routing, base: PackedExperts) -> Tensor | None:
        """With many rows, nearly every neuron is refined for one of them, and a second pass would cost the whole."""
        if len(activations) > products.FEW_ROWS:
            return None
        return rows.total(down.stream_down(activations, routing, base.down, (self._selection, "rough")))

    def join(self, activations: Tensor) -> Tensor:
        self._handoff.await_answer()
        return arbiter.join(self._handoff.parts, self._selection, activations, self._handoff.mailbox.shape.hidden)

    def base_down(
        self, activations: Tensor, routing: Routing, base: PackedExperts, begun: Tensor | None = None
    ) -> Tensor:
        if base.down.format != formats.CODES:
            return rows.total(products.routed(activations, routing, base.down, weighted=True))
        if len(activations) > products.FEW_ROWS:
            return rows.total(down.grouped_down(activations, routing, base.down))
        parts = down.stream_down(
            activations, routing, base.down, None if begun is None else (self._selection, "refined")
        )
        return rows.total(parts, begun)
