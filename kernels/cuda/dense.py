"""Implements the `cuda` device's `DenseOps`."""

import torch
from torch import Tensor

from rapidmoe.kernels.batch import Batch, Chunk
from rapidmoe.kernels.cuda import (
    attention,
    convolution,
    entries,
    gated_delta,
    indexer,
    kv_cache,
    mla,
    products,
    rope,
    rows,
    streams,
    window,
)
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.kv_cache import Pages
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.cuda.packing import PackedMatrix, Packer
from rapidmoe.kernels.cuda.prefill_attention import Softmax, attend_chunk, by_chunks
from rapidmoe.kernels.sparse import ChosenGroups, EntryCache, entries_per_page
from rapidmoe.kernels.views import page_of
from rapidmoe.protocols.plan import PAGE_TOKENS, KvBits
from rapidmoe.weights.blocks import DenseMatrix


class CudaDense:
    """Implements `DenseOps`."""

    linear = staticmethod(products.linear)
    add_linear = staticmethod(products.add_linear)
    rms_norm = staticmethod(rows.rms_norm)
    add_rms_norm = staticmethod(rows.add_rms_norm)
    add = staticmethod(rows.add)
    gate = staticmethod(rows.gate)
    similarity_gate = staticmethod(rows.similarity_gate)
    rope = staticmethod(rope.rope)
    activate = staticmethod(rows.activate)
    sigmoid_gate = staticmethod(rows.sigmoid_gate)
    layer_norm = staticmethod(rows.layer_norm)
    mla = staticmethod(mla.mla)
    window_attention = staticmethod(window.window_attention)
    pool = staticmethod(entries.pool)
    append_entries = staticmethod(entries.append_entries)
    select_entries = staticmethod(indexer.select_entries)
    causal_conv = staticmethod(convolution.causal_conv)
    gated_delta = staticmethod(gated_delta.gated_delta)
    hyper_connect = staticmethod(streams.hyper_connect)
    stream_gates = staticmethod(streams.stream_gates)
    average_streams = staticmethod(streams.average_streams)
    write_streams = staticmethod(streams.write_streams)

    def __init__(self, gpu: Gpu, packer: Packer) -> None:
        self._gpu = gpu
        self._packer = packer

    def load_matrix(self, matrix: DenseMatrix) -> PackedMatrix:
        return tuple(self._packer.pack_matrix(part) for part in matrix.parts)

    def new_cache(self, pages: int, width: int, bits: KvBits = 16) -> Pages:
        """Allocates uncleared pages of bf16 or, with 8 `bits`, of int8 with a bf16 scale for every 32 values."""

        def empty(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(pages * PAGE_TOKENS, columns, dtype=dtype, device=self._gpu.device)

        if bits == 16:
            return Pages(empty(width, torch.bfloat16), None)
        return Pages(empty(width, torch.int8), empty(width // 32, torch.bfloat16))

    def copy_page(self, cache: Pages, source: int, target: int) -> None:
        for plane in cache:
            if plane is not None:
                page_of(plane, target, PAGE_TOKENS).copy_(page_of(plane, source, PAGE_TOKENS))

    def new_entries(self, pages: int, width: int, group_tokens: int) -> EntryCache:
        """Allocates uncleared pages of bf16."""
        shape = (pages, entries_per_page(group_tokens), width)
        return EntryCache(torch.empty(shape, dtype=torch.bfloat16, device=self._gpu.device), group_tokens)

    def new_state(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(slots, *shape, device=self._gpu.device)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Pages,
        batch: Batch,
        scale: float,
        sinks: Tensor | None = None,
        chosen: ChosenGroups | None = None,
    ) -> Tensor:
        def attend_rows(rows: slice, batch: Batch) -> Tensor:
            return attention.attend(q[rows], cache, batch, scale, latent=False, sinks=sinks, chosen=chosen)

        def fill_chunk(chunk: Chunk, out: Tensor) -> None:
            attend_chunk(q[chunk.rows], cache, batch, chunk, scale, Softmax.into(out), sinks=sinks)

        if sinks is not None:
            check_shape("sinks", sinks, (q.shape[1],))
        kv_cache.append(k.flatten(1), v.flatten(1), cache, batch)
        if chosen is not None or not batch.chunks:
            return attend_rows(slice(None), batch)
        return by_chunks(q.new_empty(q.shape), batch, fill_chunk, attend_rows)
