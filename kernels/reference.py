"""The twins: every kernel as slow, obvious torch on float weights.

The tests hold the devices to them, and the converter runs the source model on them.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Gating, InHostMemory, Routing, Verdict
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.weights.blocks import BlockExperts, Blocks
from rapidmoe.weights.codes import ROTATION_BLOCK, CodedExperts, decode
from rapidmoe.weights.files import StoredExperts, dequantize_matrix
from rapidmoe.weights.planes import BlockFormat, ExpertFormat, ExpertSource, Planes, as_gguf_bytes

HOST = torch.device("cpu")
_QUERY_ROWS = 256  # their scores are all in memory at once


def by_expert(routing: Routing) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each routed expert, with the rows that chose it and the slot that it has in each."""
    for expert in torch.unique(routing.experts).tolist():
        rows, slots = torch.where((routing.experts == expert) & (routing.weights != 0))
        yield expert, rows, slots


def shares(weights: Tensor) -> Tensor:
    return weights / (weights.sum(-1, keepdim=True) + 1e-20)


def _by_sequence(new: Tensor, cache: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Appends `new` to the cache. Yields some rows of one sequence, all that it has cached, and what each row sees."""
    for sequence in torch.unique(batch.sequences).tolist():
        rows = torch.where(batch.sequences == sequence)[0]
        seen = torch.arange(int(batch.positions[rows].max()) + 1, device=new.device)
        slots = batch.page_tables[sequence, seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
        cache[slots[batch.positions[rows]]] = new[rows]
        for some in torch.split(rows, _QUERY_ROWS):
            yield some, cache[slots], seen <= batch.positions[some, None]


class FloatExperts(NamedTuple):
    vectors: Tensor  # [E, I, 3, H]: each neuron's gate, up and down
    scales: Tensor  # [E, I, 3]: of the codes that they came from, if any
    format: ExpertFormat | None = None


def _decoded(stored: StoredExperts) -> FloatExperts:
    if isinstance(stored, BlockExperts):
        gate, up = stored.gate.dequantize(stored.hidden), stored.up.dequantize(stored.hidden)
        vectors = np.stack([gate, up, stored.down.dequantize(stored.width).mT], axis=2)
        return FloatExperts(torch.from_numpy(vectors), torch.ones(vectors.shape[:3]))
    codes = np.concatenate([stored.gate_up, stored.down[:, :, None]], axis=2)
    scales = torch.from_numpy(np.concatenate([stored.gate_up_scales, stored.down_scales[:, :, None]], axis=2))
    return FloatExperts(torch.from_numpy(decode(stored.codebook, codes)) * scales[..., None], scales)


class ReferenceDevice(InHostMemory):
    """A matrix is [outputs, inputs]. The converter runs the dense operations on a GPU, if that is its `place`."""

    def __init__(self, place: torch.device = HOST) -> None:
        self.place = place
        # What the CPU workers' twin holds, by layer. Beside bases go their `noise` and `gain`.
        self.residuals: dict[int, FloatExperts] = {}
        self.bases: dict[int, tuple[FloatExperts, float, float]] = {}
        self._hadamard = torch.ones(1, 1)
        while len(self._hadamard) < ROTATION_BLOCK:
            self._hadamard = torch.kron(self._hadamard, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
        self._hadamard = self._hadamard.to(place) / ROTATION_BLOCK**0.5

    def load_matrix(self, blocks: NDArray[np.uint8]) -> Tensor:
        return torch.tensor(dequantize_matrix(blocks))

    def load_base(self, source: ExpertSource) -> FloatExperts:
        if isinstance(source, StoredExperts):
            return _decoded(source)
        base = self.new_base(source.format, source.count)
        for expert in range(source.count):
            self.fill_base(base, expert, source.planes(expert))
        return base

    def new_base(self, format: ExpertFormat, slots: int) -> FloatExperts:
        return FloatExperts(
            torch.zeros(slots, format.width, 3, format.hidden), torch.zeros(slots, format.width, 3), format
        )

    def fill_base(self, base: FloatExperts, slot: int, planes: Planes) -> None:
        one: StoredExperts
        if isinstance(base.format, BlockFormat):
            pairs = zip(base.format.kinds, planes, strict=True)
            one = BlockExperts(*(Blocks(kind, as_gguf_bytes(kind, words)[None]) for kind, words in pairs))
        else:
            assert base.format
            one = CodedExperts(base.format.codebook, *(plane[None] for plane in planes))
        (base.vectors[slot],), (base.scales[slot],), _ = _decoded(one)

    def load_array(self, array: NDArray[Any]) -> Tensor:
        return torch.tensor(array).to(self.place)

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> Tensor:
        return torch.zeros(pages * PAGE_TOKENS, width, device=self.place)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return step

    def linear(self, x: Tensor, matrix: Tensor) -> Tensor:
        if x.ndim == 3:
            return torch.einsum("thi,hoi->tho", x, matrix.reshape(x.shape[1], -1, x.shape[2]))
        return x @ matrix.T

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return x.add(y, alpha=scale)

    def gate(self, y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
        return (x @ vector).sigmoid()[:, None] * y

    def rope(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        angles = positions[:, None, None] * frequencies
        (first, second), cos, sin = x.chunk(2, -1), gain * angles.cos(), gain * angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        out = q.new_empty(q.shape)
        for rows, cached, visible in _by_sequence(torch.cat([k, v], 1).flatten(1), cache, batch):
            keys, values = cached.view(-1, 2, *k.shape[1:]).permute(1, 2, 0, 3)[:, None]
            queries = q[rows].transpose(0, 1)[None]
            mixed = scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
            out[rows] = mixed[0].transpose(0, 1)
        return out

    def latent_attention(
        self, q: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, cache: Tensor, batch: Batch, scale: float
    ) -> Tensor:
        out = q.new_empty(q.shape)
        for rows, keys, visible in _by_sequence(torch.cat([latent, k_rope], 1), cache, batch):
            scores = torch.cat([q[rows], q_rope[rows]], 2) @ keys.T * scale
            out[rows] = scores.masked_fill_(~visible[:, None], -torch.inf).softmax(-1) @ keys[:, : q.shape[2]]
        return out

    def route(self, x: Tensor, gating: Gating) -> Routing:
        matrix, bias, router = gating
        scores = (x @ matrix.T).sigmoid() if router.sigmoid else (x @ matrix.T).softmax(-1)
        ranks = (scores + bias).view(len(x), router.groups, -1)
        group_ranks = ranks.sort(descending=True).values[..., : 2 if router.sigmoid else 1].sum(-1)
        worst = group_ranks.topk(router.groups - router.kept_groups, largest=False).indices
        ranks.scatter_(1, worst[..., None].expand(-1, -1, ranks.shape[2]), -torch.inf)
        experts = ranks.flatten(1).topk(router.top_k).indices
        weights = scores.gather(1, experts)
        return Routing(experts.int(), router.scale * (shares(weights) if router.normalize else weights))

    def arbitrate(self, x: Tensor, gating: Gating, thresholds: Tensor) -> Verdict:
        experts, weights = routing = self.route(x, gating)
        critical = weights * (shares(weights) >= thresholds[:, None])
        return Verdict(routing, shares(weights), Routing(experts, critical), Routing(experts, weights - critical))

    def rotate(self, x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
        mixed = ((x if inverse else x * signs).reshape(-1, ROTATION_BLOCK) @ self._hadamard).view(x.shape)
        return mixed * signs if inverse else mixed

    def kept_neurons(self, x: Tensor, routing: Routing, owners: Tensor, vectors: Tensor) -> Tensor:
        gate, up, down = vectors.unbind(1)
        weights = ((routing.experts[..., None] == owners) * routing.weights[..., None]).sum(1)
        return (silu(x @ gate.T) * (x @ up.T) * weights) @ down

    def base_gate_up(self, x: Tensor, routing: Routing, base: FloatExperts) -> tuple[Tensor, Tensor]:
        gate, up = torch.zeros(2, *routing.experts.shape, base.vectors.shape[1])
        for expert, rows, slots in by_expert(routing):
            gate[rows, slots] = x[rows] @ base.vectors[expert, :, 0].T
            up[rows, slots] = x[rows] @ base.vectors[expert, :, 1].T
        return gate, up

    def activate(self, gate: Tensor, up: Tensor, gain: float) -> Tensor:
        return gain * silu(gate) * up

    def score_neurons(
        self, gate: Tensor, up: Tensor, routing: Routing, base: FloatExperts, noise: float, gain: float
    ) -> tuple[Tensor, Tensor]:
        sg, su, sd = base.scales[routing.experts].unbind(-1)
        error = gate.sigmoid() * ((gate * up) ** 2 + noise * ((sg * up) ** 2 + (su * gate) ** 2)).sqrt()
        return self.activate(gate, up, gain), routing.weights[..., None] * sd * error

    def averaged_thresholds(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        ranked = scores.sort(descending=True).values
        counts = (ranked.mean(0) >= thresholds[:, None]).sum(1)
        return torch.where(counts > 0, ranked[torch.arange(len(ranked)), counts - 1], torch.inf)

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
        selected = ((scores >= thresholds[:, None, None]) & (routing.weights[..., None] != 0)).expand_as(gate)
        batch.refined.add_(selected.sum((1, 2)))
        self._answer = selected, *self._refine(layer, x, routing, gate, up, selected)

    def _refine(
        self, layer: int, x: Tensor, routing: Routing, gate: Tensor, up: Tensor, selected: Tensor
    ) -> tuple[Tensor, Tensor]:
        more_gate, more_up = self.base_gate_up(x, routing, self.residuals[layer])
        fine = silu(gate + more_gate) * (up + more_up)
        return fine, self.base_down(fine * selected, routing, self.residuals[layer])

    def join(self, activations: Tensor) -> Tensor:
        selected, fine, output = self._answer
        activations[selected] = fine[selected]
        return output

    def base_down(
        self, activations: Tensor, routing: Routing, base: FloatExperts, begun: Tensor | None = None
    ) -> Tensor:
        out = torch.zeros(len(activations), base.vectors.shape[-1])
        for expert, rows, slots in by_expert(routing):
            out[rows] += activations[rows, slots] @ base.vectors[expert, :, 2] * routing.weights[rows, slots, None]
        return out

    def look_up(self, routing: Routing, table: Tensor) -> Routing:
        slots = table[routing.experts]
        return Routing(slots.clamp_min(0), routing.weights * (slots >= 0))

    def send_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, urgent: bool
    ) -> None:
        noted.experts[:], noted.weights[:] = routing
        (base, noise, gain), by_neuron = self.bases[layer], limits.ndim == 1
        missed = Routing(routing.experts, routing.weights * (table[routing.experts] < 0))
        gate, up = self.base_gate_up(x, missed, base)
        rough, scores = self.score_neurons(gate, up, missed, base, noise, gain)
        if layer not in self.residuals:
            self._misses = self.base_down(rough, missed, base), torch.zeros(len(x), dtype=torch.int32)
            return
        selected = scores >= limits[:, None, None] if by_neuron else (limits[..., None] != 0).expand_as(gate)
        selected = selected & (missed.weights[..., None] != 0)
        fine, out = self._refine(layer, x, missed, gate, up, selected)
        self._misses = (
            out + self.base_down(rough.where(~selected, fine * by_neuron), missed, base),
            selected.sum((1, 2)),
        )

    def join_misses(self, batch: Batch) -> Tensor:
        out, refined = self._misses
        batch.refined.add_(refined)
        return out
