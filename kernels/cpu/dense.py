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
from rapidmoe.kernels.cpu.results import Results
from rapidmoe.kernels.delta_weights import DeltaWeights
from rapidmoe.kernels.rope_style import LEADING_HALVES, RopeStyle
from rapidmoe.kernels.sparse import ChosenGroups, EntryCache, entries_per_page
from rapidmoe.kernels.streams import BlockInput, HyperWeights
from rapidmoe.kernels.unfused import UnfusedDense
from rapidmoe.kernels.views import as_matrices, page_of
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.weights.blocks import DenseMatrix

_SQUARE_COLUMNS = 32
_TOKEN_BYTES_PER_SQUARE = {16: 64, 8: 34}  # These are 32 bf16 values, or 32 int8 values and a bf16 scale.


class CpuDense(UnfusedDense):
    """Implements `DenseOps`."""

    def __init__(self, host: Host, results: Results) -> None:
        self._results = results
        self._host = host
        self._stream = host.stream

    def load_matrix(self, matrix: DenseMatrix) -> panels.PanelMatrix:
        return panels.load_matrix(self._host.allocate, matrix)

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> NDArray[np.uint8]:
        """Returns [pages, squares, bytes]. A square holds 32 columns of all of a page's tokens (csrc/kernels.hpp).

        Sparse attention fills a page's bytes with one whole token after another instead (csrc/sparse_caches.hpp).
        """
        squares = width // _SQUARE_COLUMNS
        square_bytes = PAGE_TOKENS * _TOKEN_BYTES_PER_SQUARE[bits]
        return self._host.allocate(pages * squares * square_bytes).reshape(pages, squares, square_bytes)

    def copy_page(self, cache: NDArray[np.uint8], source: int, target: int) -> None:
        pages = torch.from_numpy(cache)
        page_of(pages, target, rows_per_page=1).copy_(page_of(pages, source, rows_per_page=1))

    def new_entries(self, pages: int, width: int, group_tokens: int) -> EntryCache:
        shape = (pages, entries_per_page(group_tokens), width)
        memory = self._host.allocate(math.prod(shape) * torch.bfloat16.itemsize)
        return EntryCache(torch.from_numpy(memory.view(np.int16).reshape(shape)).view(torch.bfloat16), group_tokens)

    def new_state(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        memory = self._host.allocate(slots * math.prod(shape) * np.dtype(np.float32).itemsize)
        return torch.from_numpy(memory.view(np.float32).reshape(slots, *shape))

    def linear(self, x: Tensor, matrix: panels.PanelMatrix) -> Tensor:
        """Returns x @ matrix.T. If x is [T, heads, inputs], the matrix's rows are divided equally among the heads."""
        out = self._results.empty(len(x), sum(part.rows for part in matrix))
        _native.linear(self._stream, _by_head(x), matrix, out.numpy())
        return out.view(*x.shape[:-1], -1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self._results.empty(*x.shape)
        # The weight has the shape of one row of x, so it is viewed in the same way, as [heads, n].
        _native.rms_norm(self._stream, _by_head(x), _by_head(weight[None])[0], eps, _by_head(out))
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self._results.empty(*x.shape)
        _native.layer_norm(self._stream, x.numpy(), weight.numpy(), bias.numpy(), eps, out.numpy())
        return out

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        out = self._results.empty(*x.shape)
        _native.add(self._stream, x.numpy(), y.numpy(), scale, out.numpy())
        return out

    def hyper_connect(self, streams: Tensor, weights: HyperWeights) -> BlockInput:
        rows, count, size = streams.shape
        writes = len(weights.projection) > count
        read = BlockInput(
            x=self._results.empty(rows, size),
            write_weights=self._results.empty(rows, count) if writes else None,
            mix=self._results.empty(rows, count, count) if writes else None,
        )
        _native.hyper_connect(
            self._stream,
            streams=streams.numpy(),
            projection=weights.projection.numpy(),
            scales=weights.scales.numpy(),
            bias=weights.bias.numpy(),
            norm=weights.norm.numpy(),
            norm_eps=weights.norm_eps,
            eps=weights.eps,
            sinkhorn_rounds=weights.sinkhorn_rounds,
            x=read.x.numpy(),
            write_weights=_optional(read.write_weights),
            mix=_optional(read.mix),
        )
        return read

    def stream_gates(self, x: Tensor, rank: int, scale: float) -> tuple[Tensor, Tensor]:
        low_rank = self._results.empty(len(x), rank)
        write_weights = self._results.empty(len(x), x.shape[1] - rank)
        _native.stream_gates(self._stream, x.numpy(), scale, low_rank.numpy(), write_weights.numpy())
        return low_rank, write_weights

    def average_streams(self, streams: Tensor, gates: Tensor | None = None) -> Tensor:
        out = self._results.empty(len(streams), streams.shape[2])
        _native.average_streams(self._stream, streams.numpy(), _optional(gates), out.numpy())
        return out

    def write_streams(self, streams: Tensor, y: Tensor, weights: Tensor, mix: Tensor | None, scale: float) -> Tensor:
        out = self._results.empty(*streams.shape)
        _native.write_streams(
            self._stream, streams.numpy(), y.numpy(), weights.numpy(), _optional(mix), scale, out.numpy()
        )
        return out

    def gate(self, y: Tensor, x: Tensor, vector: Tensor) -> Tensor:
        out = self._results.empty(*y.shape)
        _native.gate(self._stream, y.numpy(), x.numpy(), vector.numpy(), out.numpy())
        return out

    def similarity_gate(self, y: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        out = self._results.empty(*keys.shape)
        _native.similarity_gate(self._stream, y.numpy(), queries.numpy(), keys.numpy(), out.numpy())
        return out

    def rope(
        self, x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, style: RopeStyle = LEADING_HALVES
    ) -> Tensor:
        out = self._results.empty(*x.shape)
        _native.rope(
            self._stream,
            x.numpy(),
            positions.numpy(),
            frequencies.numpy(),
            gain,
            style.trailing_neighbours,
            style.lag,
            out.numpy(),
        )
        return out

    def sigmoid_gate(self, y: Tensor, gate: Tensor) -> Tensor:
        out = self._results.empty(*y.shape)
        _native.sigmoid_gate(self._stream, y.numpy(), gate.numpy(), out.numpy())
        return out

    def activate(self, gate: Tensor, up: Tensor, gain: float, activation: Activation = SWIGLU) -> Tensor:
        out = self._results.empty(*gate.shape)
        gates, ups, results = as_matrices(gate, up, out)
        _native.activate(self._stream, gates.numpy(), ups.numpy(), gain, activation, results.numpy())
        return out

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: NDArray[np.uint8],
        batch: Batch,
        scale: float,
        sinks: Tensor | None = None,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        """Appends k and v [T, KV heads, D] to the cache, and then attends causally from q [T, heads, D]."""
        out = self._results.empty(*q.shape)
        operands = (q.numpy(), k.numpy(), v.numpy(), cache, *_paging(batch), scale, _optional(sinks))
        if chosen is None:
            _native.attention(self._stream, *operands, out.numpy())
        else:
            _native.sparse_attention(self._stream, *operands, chosen.indices.numpy(), chosen.group_tokens, out.numpy())
        return out

    def latent_attention(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        latent: Tensor,
        k_rope: Tensor | None,
        cache: NDArray[np.uint8],
        batch: Batch,
        scale: float,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        """Appends `latent` [T, rank] and any `k_rope` [T, n] to the cache, and returns MLA's output [T, heads, rank].

        A query is `q` [T, heads, rank] followed by any `q_rope` [T, heads, n].
        """
        out = self._results.empty(*q.shape)
        operands = (q.numpy(), _optional(q_rope), latent.numpy(), _optional(k_rope), cache, *_paging(batch), scale)
        if chosen is None:
            _native.latent_attention(self._stream, *operands, out.numpy())
        else:
            _native.sparse_latent_attention(
                self._stream, *operands, chosen.indices.numpy(), chosen.group_tokens, out.numpy()
            )
        return out

    def window_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        state: Tensor,
        batch: Batch,
        scale: float,
        sinks: Tensor | None = None,
        entries: EntryCache | None = None,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        """Attends over a sliding window and any entries. A slot of `state` is a ring (csrc/token_ring.hpp)."""
        if entries and chosen and entries.group_tokens != chosen.group_tokens:
            raise ValueError("the chosen groups must be as long as those of the entries")
        out = self._results.empty(*q.shape)
        _native.window_attention(
            self._stream,
            q=q.numpy(),
            k=k.numpy(),
            v=_optional(v),
            state=state.numpy(),
            positions=batch.positions.numpy(),
            sequences=batch.sequences.numpy(),
            tables=batch.page_tables.numpy(),
            row_starts=batch.row_starts.numpy(),
            read_slots=batch.read_slots.numpy(),
            write_slots=batch.write_slots.numpy(),
            scale=scale,
            sinks=_optional(sinks),
            entries=_entry_bits(entries) if entries else None,
            group_tokens=entries.group_tokens if entries else 0,
            chosen=chosen.indices.numpy() if chosen else None,
            out=out.numpy(),
        )
        return out

    def pool(
        self, values: Tensor, gates: Tensor | None, bias: Tensor | None, state: Tensor, batch: Batch, group_tokens: int
    ) -> Tensor:
        """Pools `values` [T, C] by groups of tokens. A slot of `state` is a ring (csrc/token_ring.hpp)."""
        rows, columns = values.shape
        spans_two_groups = state.shape[1] > group_tokens
        out = self._results.empty(rows, columns // 2 if spans_two_groups else columns)
        _native.pool(
            self._stream,
            values=values.numpy(),
            gates=_optional(gates),
            bias=_optional(bias),
            state=state.numpy(),
            positions=batch.positions.numpy(),
            row_starts=batch.row_starts.numpy(),
            read_slots=batch.read_slots.numpy(),
            write_slots=batch.write_slots.numpy(),
            group_tokens=group_tokens,
            out=out.numpy(),
        )
        return out

    def append_entries(self, x: Tensor, entries: EntryCache, batch: Batch) -> None:
        _native.append_entries(self._stream, x.numpy(), _entry_bits(entries), entries.group_tokens, *_paging(batch))

    def select_entries(
        self, q: Tensor, weights: Tensor | None, entries: EntryCache, batch: Batch, count: int
    ) -> Tensor:
        out = self._results.empty(len(q), count, dtype=torch.int32)
        _native.select_entries(
            self._stream,
            q.numpy(),
            _optional(weights),
            _entry_bits(entries),
            entries.group_tokens,
            *_paging(batch),
            out.numpy(),
        )
        return out

    def causal_conv(self, x: Tensor, weight: Tensor, state: Tensor, batch: Batch, dilation: int = 1) -> Tensor:
        """Returns silu of the depthwise causal convolution of x [T, C] with `weight` [taps, C].

        `state` [slots, (taps - 1) x dilation, C] holds each sequence's earlier inputs, and is updated.
        """
        out = self._results.empty(*x.shape)
        _native.causal_conv(
            self._stream,
            x=x.numpy(),
            weight=weight.numpy(),
            dilation=dilation,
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

        q and k are [T, Hk, Dk], and v is [T, Hv, Dv]. a, [T, Hv] or [T, Hv, Dk], sets how fast the state decays,
        and b [T, Hv] how strongly a row is written to it.
        """
        out = self._results.empty(*v.shape)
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
            lower_bound=weights.lower_bound,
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


def _optional(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else tensor.numpy()


def _paging(batch: Batch) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Returns the arrays by which a launch finds a row's pages: the positions, the sequences and the page tables."""
    return batch.positions.numpy(), batch.sequences.numpy(), batch.page_tables.numpy()


def _entry_bits(entries: EntryCache) -> NDArray[np.uint16]:
    """Views the entries as integers, because numpy has no bf16."""
    return entries.values.view(torch.int16).numpy().view(np.uint16)
