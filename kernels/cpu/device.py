"""The `cpu` device: each operation allocates its result and launches one C++ kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.host import HeldExperts, Host, fill_experts
from rapidmoe.kernels.device import Gating, InHostMemory, Routing, Verdict
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.shm.mailbox import Mailbox
from rapidmoe.weights.parallel import on_all_cores
from rapidmoe.weights.planes import ExpertFormat, ExpertSource, Planes

_Q8_BLOCK_BYTES = 34
_PANELS_AT_ONCE = 32


class Panels(NamedTuple):
    """A Q8_0 matrix with its bytes reordered into `Panel`s (kernels.hpp)."""

    data: NDArray[np.uint8]
    outputs: int


class CpuDevice(InHostMemory):
    def __init__(self, host: Host, mailbox: Mailbox, refiner: _native.Refiner | None = None) -> None:
        """With a `refiner`, this process answers its own mailbox."""
        self._host = host
        self._stream = host.stream
        self._mailbox = mailbox
        self._refiner = refiner
        if refiner:
            refiner.add_mailbox(mailbox)

    def load_matrix(self, blocks: NDArray[np.uint8]) -> Panels:
        rows, columns = _native.PANEL_ROWS, blocks.shape[1] // _Q8_BLOCK_BYTES
        groups = -(-len(blocks) // rows)
        panels = self._host.allocate(groups * rows * blocks.shape[1]).reshape(groups, columns, -1)

        def fill(first: int) -> None:
            some = blocks[first * rows : (first + _PANELS_AT_ONCE) * rows]
            padded = np.pad(some, ((0, missing), (0, 0))) if (missing := -len(some) % rows) else some
            source = padded.reshape(-1, rows, columns, _Q8_BLOCK_BYTES).transpose(0, 2, 1, 3)
            target = panels[first : first + _PANELS_AT_ONCE]
            quads, scales = target[..., : 32 * rows].view(np.uint32), target[..., 32 * rows :].view(np.uint16)
            quads.reshape(-1, columns, 8, rows)[:] = source[..., 2:].view(np.uint32).swapaxes(2, 3)
            scales[:] = source[..., :2].view(np.uint16)[..., 0]

        on_all_cores(fill, range(0, groups, _PANELS_AT_ONCE))
        return Panels(panels, len(blocks))

    def load_base(self, source: ExpertSource) -> HeldExperts:
        return self._host.hold_experts(source)

    def new_base(self, format: ExpertFormat, slots: int) -> HeldExperts:
        return self._host.new_experts(format, slots)

    def fill_base(self, base: HeldExperts, slot: int, planes: Planes) -> None:
        fill_experts(base, slot, planes)

    def load_array(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(self._host.hold(array))

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> NDArray[np.uint8]:
        """In squares of 32 elements of every token of a page (kernels.hpp)."""
        squares, token_bytes = width // 32, 64 if bits == 16 else _Q8_BLOCK_BYTES
        return self._host.allocate(pages * squares * PAGE_TOKENS * token_bytes).reshape(pages, squares, -1)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._stream.start_recording()
        try:
            out = step()
        finally:
            graph = self._stream.stop_recording()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay

    def linear(self, x: Tensor, matrix: Panels) -> Tensor:
        out = torch.empty(len(x), len(matrix.data) * _native.PANEL_ROWS)
        _native.linear(self._stream, _by_head(x), matrix.data, out.numpy())
        return out[:, : matrix.outputs].view(*x.shape[:-1], -1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty(x.shape)
        _native.rms_norm(self._stream, _by_head(x), _by_head(weight[None])[0], eps, _by_head(out))
        return out

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        out = torch.empty(x.shape)
        _native.add(self._stream, x.numpy(), y.numpy(), scale, out.numpy())
        return out

    def gate(self, y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
        out = torch.empty(y.shape)
        _native.gate(self._stream, *_arrays(y, x, vector, out))
        return out

    def rope(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        out = torch.empty(x.shape)
        _native.rope(self._stream, x.numpy(), positions.numpy(), frequencies.numpy(), gain, out.numpy())
        return out

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: NDArray[np.uint8], batch: Batch, scale: float
    ) -> Tensor:
        out = torch.empty(q.shape)
        positions, sequences, tables = _arrays(batch.positions, batch.sequences, batch.page_tables)
        _native.attention(
            self._stream, q.numpy(), k.numpy(), v.numpy(), cache, positions, sequences, tables, scale, out.numpy()
        )
        return out

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        cache: NDArray[np.uint8],
        batch: Batch,
        scale: float,
    ) -> Tensor:
        out = torch.empty(q.shape)
        positions, sequences, tables = _arrays(batch.positions, batch.sequences, batch.page_tables)
        inputs = q.numpy(), q_rope.numpy(), latent.numpy(), k_rope.numpy()
        _native.latent_attention(self._stream, *inputs, cache, positions, sequences, tables, scale, out.numpy())
        return out

    def route(self, x: Tensor, gating: Gating) -> Routing:
        matrix, bias, router = gating
        routing = Routing(torch.empty(len(x), router.top_k, dtype=torch.int32), torch.empty(len(x), router.top_k))
        rule = router.sigmoid, router.normalize, router.scale, router.groups, router.kept_groups
        _native.route(self._stream, x.numpy(), matrix.numpy(), bias.numpy(), *rule, *_arrays(*routing))
        return routing

    def arbitrate(self, x: Tensor, gating: Gating, thresholds: Tensor) -> Verdict:
        experts, weights = routing = self.route(x, gating)
        shares, critical, rest = (torch.empty(weights.shape) for _ in range(3))
        _native.judge_experts(self._stream, *_arrays(weights, thresholds, shares, critical, rest))
        return Verdict(routing, shares, Routing(experts, critical), Routing(experts, rest))

    def rotate(self, x: Tensor, signs: Tensor, inverse: bool = False) -> Tensor:
        out = torch.empty(x.shape)
        _native.rotate(self._stream, x.numpy(), signs.numpy(), inverse, out.numpy())
        return out

    def kept_neurons(self, x: Tensor, routing: Routing, owners: Tensor, vectors: Tensor) -> Tensor:
        out = torch.empty(x.shape)
        _native.kept_neurons(self._stream, *_arrays(x, *routing, owners, vectors, out))
        return out

    def base_gate_up(self, x: Tensor, routing: Routing, base: HeldExperts) -> tuple[Tensor, Tensor]:
        gate, up = (torch.empty(*routing.experts.shape, base.width) for _ in range(2))
        experts, weights = _arrays(*routing)
        _native.base_gate_up(self._stream, x.numpy(), experts, weights, base, gate.numpy(), up.numpy())
        return gate, up

    def activate(self, gate: Tensor, up: Tensor, gain: float) -> Tensor:
        out = torch.empty(gate.shape)
        gates, ups, results = _arrays(*(tensor.view(-1, gate.shape[-1]) for tensor in (gate, up, out)))
        _native.activate(self._stream, gates, ups, gain, results)
        return out

    def score_neurons(
        self, gate: Tensor, up: Tensor, routing: Routing, base: _native.CodedExperts, noise: float, gain: float
    ) -> tuple[Tensor, Tensor]:
        out, scores = torch.empty(gate.shape), torch.empty(gate.shape)
        experts, weights = _arrays(*routing)
        inputs = (gate.numpy(), up.numpy(), experts, weights)
        _native.score_neurons(self._stream, *inputs, base, noise, gain, out.numpy(), scores.numpy())
        return out, scores

    def averaged_thresholds(self, scores: Tensor, thresholds: Tensor) -> Tensor:
        out = torch.empty(len(scores))
        _native.averaged_thresholds(self._stream, *_arrays(scores, thresholds, out))
        return out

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
        arrays = _arrays(x, *routing, gate, up, scores, thresholds, batch.refined)
        _native.select(self._stream, self._mailbox.refining, layer, batch.urgent, *arrays)

    def join(self, activations: Tensor) -> Tensor:
        out = torch.empty(len(activations), self._mailbox.shape.hidden)
        _native.join(self._stream, self._mailbox.refining, self._refiner, activations.numpy(), out.numpy())
        return out

    def base_down(
        self, activations: Tensor, routing: Routing, base: HeldExperts, begun: Tensor | None = None
    ) -> Tensor:
        out = torch.empty(len(activations), base.hidden)
        experts, weights = _arrays(*routing)
        _native.base_down(self._stream, activations.numpy(), experts, weights, base, out.numpy())
        return out

    def look_up(self, routing: Routing, table: Tensor) -> Routing:
        held = Routing(*map(torch.empty_like, routing))
        _native.look_up(self._stream, *_arrays(*routing, table, *held))
        return held

    def send_misses(
        self, layer: int, x: Tensor, routing: Routing, table: Tensor, limits: Tensor, noted: Routing, urgent: bool
    ) -> None:
        arrays = _arrays(x, *routing, table, limits, *noted)
        _native.send_misses(self._stream, self._mailbox.missing, layer, urgent, *arrays)

    def join_misses(self, batch: Batch) -> Tensor:
        out = torch.empty(len(batch.refined), self._mailbox.shape.hidden)
        _native.join_misses(self._stream, self._mailbox.missing, self._refiner, batch.refined.numpy(), out.numpy())
        return out


def _by_head(x: Tensor) -> NDArray[Any]:
    """Rows without heads are one head."""
    return (x[:, None] if x.ndim == 2 else x).numpy()


def _arrays(*tensors: Tensor) -> list[NDArray[Any]]:
    return [tensor.numpy() for tensor in tensors]
