"""Implements the `cpu` device's `DenseOps`. Each operation allocates its result and launches one C++ kernel."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cpu import _native, panels
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.delta_weights import DeltaWeights
from rapidmoe.kernels.views import as_matrices, page_of
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.weights.blocks import DenseMatrix

_SQUARE_COLUMNS = 32
_TOKEN_BYTES_PER_SQUARE = {16: 64, 8: 34}  # These are 32 bf16 values, or 32 int8 values and a bf16 scale.


class CpuDense:
    """Implements `DenseOps`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._stream = host.stream

    def load_matrix(self, matrix: DenseMatrix) -> panels.PanelMatrix:
        return panels.load_matrix(self._host.allocate, matrix)

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> NDArray[np.uint8]:
        """Returns [pages, squares, bytes]. A square holds 32 columns of all of a page's tokens (csrc/kernels.hpp)."""
        squares = width // _SQUARE_COLUMNS
        square_bytes = PAGE_TOKENS * _TOKEN_BYTES_PER_SQUARE[bits]
        return self._host.allocate(pages * squares * square_bytes).reshape(pages, squares, square_bytes)

    def copy_page(self, cache: NDArray[np.uint8], source: int, target: int) -> None:
        pages = torch.from_numpy(cache)
        page_of(pages, target, rows_per_page=1).copy_(page_of(pages, source, rows_per_page=1))

    def new_state(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        memory = self._host.allocate(slots * math.prod(shape) * np.dtype(np.float32).itemsize)
        return torch.from_numpy(memory.view(np.float32).reshape(slots, *shape))

    def linear(self, x: Tensor, matrix: panels.PanelMatrix) -> Tensor:
        """Returns x @ matrix.T. If x is [T, heads, inputs], the matrix's rows are divided equally among the heads."""
        out = torch.empty(len(x), sum(part.rows for part in matrix))
        _native.linear(self._stream, _by_head(x), matrix, out.numpy())
        return out.view(*x.shape[:-1], -1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty(x.shape)
        # The weight has the shape of one row of x, so it is viewed in the same way, as [heads, n].
        _native.rms_norm(self._stream, _by_head(x), _by_head(weight[None])[0], eps, _by_head(out))
        return out

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        out = torch.empty(x.shape)
        _native.add(self._stream, x.numpy(), y.numpy(), scale, out.numpy())
        return out

    def gate(self, y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
        out = torch.empty(y.shape)
        _native.gate(self._stream, y.numpy(), x.numpy(), vector.numpy(), out.numpy())
        return out

    def rope(self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
        out = torch.empty(x.shape)
        _native.rope(self._stream, x.numpy(), positions.numpy(), frequencies.numpy(), gain, out.numpy())
        return out

    def sigmoid_gate(self, y: Tensor, gate: Tensor) -> Tensor:
        out = torch.empty(y.shape)
        _native.sigmoid_gate(self._stream, y.numpy(), gate.numpy(), out.numpy())
        return out

    def activate(self, gate: Tensor, up: Tensor, gain: float, activation: Activation = SWIGLU) -> Tensor:
        out = torch.empty(gate.shape)
        gates, ups, results = as_matrices(gate, up, out)
        _native.activate(self._stream, gates.numpy(), ups.numpy(), gain, activation, results.numpy())
        return out

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: NDArray[np.uint8], batch: Batch, scale: float
    ) -> Tensor:
        """Appends k and v [T, KV heads, D] to the cache, and then attends causally from q [T, heads, D]."""
        out = torch.empty(q.shape)
        _native.attention(
            self._stream,
            q.numpy(),
            k.numpy(),
            v.numpy(),
            cache,
            batch.positions.numpy(),
            batch.sequences.numpy(),
            batch.page_tables.numpy(),
            scale,
            out.numpy(),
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
        """Appends `latent` [T, rank] and `k_rope` [T, n] to the cache, and returns MLA's output [T, heads, rank].

        A query is `q` [T, heads, rank] followed by `q_rope` [T, heads, n].
        """
        out = torch.empty(q.shape)
        _native.latent_attention(
            self._stream,
            q.numpy(),
            q_rope.numpy(),
            latent.numpy(),
            k_rope.numpy(),
            cache,
            batch.positions.numpy(),
            batch.sequences.numpy(),
            batch.page_tables.numpy(),
            scale,
            out.numpy(),
        )
        return out

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, batch: Batch) -> Tensor:
        """Returns silu of the depthwise causal convolution of x [T, C] with `weight` [taps, C].

        `state` [slots, taps - 1, C] holds each sequence's earlier inputs, and is updated.
        """
        out = torch.empty(x.shape)
        _native.causal_conv(
            self._stream,
            x=x.numpy(),
            weight=weight.numpy(),
            state=state.numpy(),
            row_starts=batch.row_starts.numpy(),
            read_slots=batch.read_slots.numpy(),
            write_slots=batch.write_slots.numpy(),
            out=out.numpy(),
        )
        return out

    def gated_delta(
        self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, state: Tensor, batch: Batch
    ) -> Tensor:
        """Runs the gated delta rule of `DenseOps.gated_delta`, updates `state`, and returns [T, Hv, Dv].

        q and k are [T, Hk, Dk], and v is [T, Hv, Dv]. Of a and b [T, Hv], the first sets how fast the state decays, and
        the second how strongly a row is written to it.
        """
        out = torch.empty(v.shape)
        _native.gated_delta(
            self._stream,
            q=q.numpy(),
            k=k.numpy(),
            v=v.numpy(),
            a=a.numpy(),
            b=b.numpy(),
            decay_rate=weights.decay_rate.numpy(),
            dt_bias=weights.dt_bias.numpy(),
            tiled_heads=weights.tiled_heads,
            state=state.numpy(),
            row_starts=batch.row_starts.numpy(),
            read_slots=batch.read_slots.numpy(),
            write_slots=batch.write_slots.numpy(),
            out=out.numpy(),
        )
        return out


def _by_head(x: Tensor) -> NDArray[Any]:
    """Views x [T, heads, n] as a numpy array. An x of [T, n] is viewed as [T, 1, n]."""
    return (x[:, None] if x.ndim == 2 else x).numpy()
