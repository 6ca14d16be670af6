"""Computes attention for a chunk of a prompt, as FlashAttention does (Dao et al., 2022).

A program takes a tile of queries that share their keys: some rows, with all the heads of one KV head. So it reads each
key once for the whole tile.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch, Chunk
from rapidmoe.kernels.cuda.kv_cache import Pages, find_tokens, load_tokens
from rapidmoe.kernels.cuda.softmax import LOWEST_SCORE, add_tile, load_queries, store_split


class Expanded(NamedTuple):
    """Holds every head's keys and values for a run of positions, which MLA has computed from their latents."""

    positions: range
    keys: Tensor  # bf16 [tokens, heads, D]
    values: Tensor  # bf16 [tokens, heads, value size]


class Softmax(NamedTuple):
    """Holds a chunk's attention to the keys that it has seen so far."""

    out: Tensor  # [rows, heads, value size]
    log_sums: Tensor  # [rows, heads]: the logarithms of the denominators

    @classmethod
    def into(cls, out: Tensor) -> "Softmax":
        return cls(out, out.new_empty(out.shape[:2]))


def by_chunks(
    out: Tensor,
    batch: Batch,
    fill_chunk: Callable[[Chunk, Tensor], None],
    attend_rows: Callable[[slice, Batch], Tensor],
) -> Tensor:
    """Fills a step's `out` [T, heads, D], and returns it.

    `fill_chunk` gets each chunk and its part of `out`. `attend_rows` returns the result for a run of other rows, given
    a batch that has only their positions and sequences.
    """
    firsts = [0] + [chunk.rows.stop for chunk in batch.chunks]
    ends = [chunk.rows.start for chunk in batch.chunks] + [len(out)]
    for rows in map(slice, firsts, ends):
        if rows.start < rows.stop:
            others = replace(batch, positions=batch.positions[rows], sequences=batch.sequences[rows])
            out[rows] = attend_rows(rows, others).view(out[rows].shape)
    for chunk in batch.chunks:
        fill_chunk(chunk, out[chunk.rows])
    return out


def attend_chunk(
    q: Tensor,
    cache: Pages,
    batch: Batch,
    chunk: Chunk,
    scale: float,
    softmax: Softmax,
    *,
    sinks: Tensor | None = None,
    q_rope: Tensor | None = None,
    expanded: Expanded | None = None,
) -> None:
    """Attends causally from a chunk's q [rows, heads, D] to the cache, into `softmax`.

    With `expanded`, it attends to those positions only, and goes on from what `softmax` holds of the earlier ones. The
    cache then gives only the keys for `q_rope`.
    """
    rows, heads, dim = q.shape
    width = cache.values.shape[1]
    value_dim = softmax.out.shape[2]
    rope_dim = 0 if q_rope is None else q_rope.shape[2]
    kv_heads = heads if expanded else width // (2 * dim)
    keys = expanded.positions if expanded else range(chunk.start + rows)
    block = triton.next_power_of_2(dim)
    value_block = triton.next_power_of_2(value_dim)
    # Larger tiles of wide heads would not fit into every GPU's shared memory.
    is_wide = max(block + rope_dim, value_block) > 128
    queries = max(64 if is_wide else 128, triton.next_power_of_2(heads // kv_heads))
    _attend_tiles[triton.cdiv(rows, queries // (heads // kv_heads)), kv_heads](
        q=q,
        q_rope=q_rope,
        cache=cache.values,
        scales=cache.scales,
        expanded_keys=expanded.keys if expanded else None,
        expanded_values=expanded.values if expanded else None,
        sinks=sinks,
        table=batch.page_tables[chunk.sequence],
        out=softmax.out,
        log_sums=softmax.log_sums,
        scale=float(scale),
        rows=rows,
        start=chunk.start,
        first_key=keys.start,
        end_key=keys.stop,
        row_stride=q.stride(0),
        head_stride=q.stride(1),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        ROPE_DIM=rope_dim,
        VALUE_DIM=value_dim,
        WIDTH=width,
        BLOCK=block,
        ROPE_BLOCK=triton.next_power_of_2(max(rope_dim, 1)),
        VALUE_BLOCK=value_block,
        QUERIES=queries,
        KEYS=32,
        num_warps=4 if queries == 64 and value_block <= 128 else 8,
        num_stages=2,
    )


@triton.jit(do_not_specialize=["rows", "start", "first_key", "end_key"], do_not_specialize_on_alignment=["table"])
def _attend_tiles(
    q: tl.tensor,
    q_rope: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    expanded_keys: tl.tensor,
    expanded_values: tl.tensor,
    sinks: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Takes a tile of QUERIES queries past the keys that they see in [first_key, end_key), KEYS at a time."""
    GROUP_HEADS: tl.constexpr = HEADS // KV_HEADS
    TILE_ROWS: tl.constexpr = QUERIES // GROUP_HEADS
    kv_head = tl.program_id(1)
    end_row = tl.minimum((tl.program_id(0) + 1) * TILE_ROWS, rows)
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, QUERIES) // GROUP_HEADS
    real = row < end_row
    row = tl.minimum(row, end_row - 1)
    head = kv_head * GROUP_HEADS + tl.arange(0, QUERIES) % GROUP_HEADS
    query = row * HEADS + head
    queries = load_queries(q + row * row_stride + head * head_stride, DIM, BLOCK)
    if q_rope is not None:
        rope_queries = load_queries(q_rope + query * ROPE_DIM, ROPE_DIM, ROPE_BLOCK)

    # Whatever came before counts as one key: the earlier positions, or a sink, whose value is 0.
    resumes = real & (first_key > 0)
    earlier = tl.load(log_sums + query, resumes, float("-inf")) if sinks is None else tl.load(sinks + head)
    max_score = tl.maximum(earlier, LOWEST_SCORE)
    weight_sum = tl.exp(earlier - max_score)
    i = tl.arange(0, VALUE_BLOCK)[None, :]
    value_sum = tl.load(out + query[:, None] * VALUE_DIM + i, resumes[:, None] & (i < VALUE_DIM), 0.0)

    end_key = tl.minimum(end_key, start + end_row)
    for first in range(first_key, end_key, KEYS):
        key = first + tl.arange(0, KEYS)
        visible = key < end_key
        token = find_tokens(table, key, visible)
        if expanded_keys is None:
            keys = load_tokens(cache, scales, token, visible, kv_head * DIM, WIDTH, DIM, BLOCK)
            values = load_tokens(cache, scales, token, visible, (KV_HEADS + kv_head) * DIM, WIDTH, DIM, BLOCK)
        else:
            place = (key - first_key) * HEADS + kv_head
            keys = load_tokens(expanded_keys, None, place, visible, 0, DIM, DIM, BLOCK)
            values = load_tokens(expanded_values, None, place, visible, 0, VALUE_DIM, VALUE_DIM, VALUE_BLOCK)
        scores = tl.dot(queries, tl.trans(keys))
        if q_rope is not None:
            rope_keys = load_tokens(cache, scales, token, visible, WIDTH - ROPE_DIM, WIDTH, ROPE_DIM, ROPE_BLOCK)
            scores = tl.dot(rope_queries, tl.trans(rope_keys), scores)
        scores = tl.where(key[None, :] <= start + row[:, None], scores * scale, float("-inf"))
        max_score, weight_sum, value_sum = add_tile(scores, visible, values, max_score, weight_sum, value_sum)

    tl.debug_barrier()  # Other threads may have yet to read what this one overwrites.
    store_split(out, log_sums, query, real, max_score, weight_sum, value_sum, VALUE_DIM)
