"""Computes attention over a sliding window and any entries, for decode and prefill alike.

A row's tiles are those of its window, from its own token backwards, and then those of its entries. `softmax.py` says
how they are shared among programs, and `ring.py` how a window is kept between steps.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda import ring
from rapidmoe.kernels.cuda.groups import chosen_arguments, count_listed, load_chosen, load_entries, most_entries
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.cuda.ptx import to_bf16_here
from rapidmoe.kernels.cuda.recurrent import find_slot, row_range
from rapidmoe.kernels.cuda.ring import load_recent
from rapidmoe.kernels.cuda.softmax import (
    TILE_KEYS,
    add_tile,
    find_heads,
    find_part,
    find_split,
    load_queries,
    merge,
    plan_splits,
    start_softmax,
    store_split,
    warps_for,
)
from rapidmoe.kernels.sparse import ChosenGroups, EntryCache


def window_attention(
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
    """Implements `DenseOps.window_attention`."""
    rows, heads, dim = q.shape
    kv_heads = k.shape[1]
    keys = k.flatten(1)
    values = None if v is None else v.flatten(1)
    if k.shape != (rows, kv_heads, dim) or heads % kv_heads:
        raise ValueError(f"keys of shape {tuple(k.shape)} do not suit queries of shape {tuple(q.shape)}")
    if v is None and kv_heads != 1:
        raise ValueError("without values, there must be one KV head")
    if entries is not None and (v is not None or entries.values.shape[2] != dim):
        raise ValueError("entries need a head of their own width, whose key is also its value")
    if chosen is not None and (entries is None or entries.group_tokens != chosen.group_tokens):
        raise ValueError("chosen groups need entries for groups of the same size")
    if sinks is not None:
        check_shape("sinks", sinks, (heads,))
    ring.check_ring(keys, values, state)

    slots, window, width = state.shape
    most_keys = window
    if entries is not None:
        most_keys += most_entries(entries, batch) if chosen is None else chosen.indices.shape[-1]
    splits = plan_splits(q, kv_heads, most_keys)
    block = triton.next_power_of_2(dim)
    _attend_window[splits.grid](
        q=q,
        k=keys,
        v=values,
        state=state,
        sinks=sinks,
        entries=None if entries is None else entries.values,
        positions=batch.positions,
        sequences=batch.sequences,
        row_starts=batch.row_starts,
        read_slots=batch.read_slots,
        tables=batch.page_tables,
        parts=splits.parts,
        log_sums=splits.log_sums,
        scale=float(scale),
        slots=slots,
        table_stride=batch.page_tables.stride(0),
        row_stride=q.stride(0),
        head_stride=q.stride(1),
        k_stride=keys.stride(0),
        v_stride=0 if values is None else values.stride(0),
        **chosen_arguments(chosen, rows),
        GROUP_TOKENS=1 if entries is None else entries.group_tokens,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        WINDOW=window,
        WIDTH=width,
        BLOCK=block,
        num_warps=warps_for(block),
        num_stages=2,
    )
    ring.save(keys, values, state, batch)
    return merge(splits)


@triton.jit(do_not_specialize=["slots", "table_stride", "chosen_stride"])
def _attend_window(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    state: tl.tensor,
    sinks: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    row_starts: tl.tensor,
    read_slots: tl.tensor,
    tables: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    slots: tl.tensor,
    table_stride: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    chosen: tl.tensor,
    chosen_stride: tl.tensor,
    CHOSEN: tl.constexpr,
    GROUP_TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one split's results for a tile of heads. Each of `v`, `sinks`, `entries` and `chosen` may be None."""
    row = tl.program_id(2)
    kv_head, head, real_head = find_heads(HEADS, KV_HEADS)
    part = find_part(head, HEADS)
    sequence = tl.load(sequences + row)
    length = tl.load(positions + row) + 1

    window_tokens = tl.minimum(length, WINDOW)
    window_tiles = tl.cdiv(window_tokens, TILE_KEYS)
    ended = length // GROUP_TOKENS
    if entries is None:
        listed = 0
    elif chosen is None:
        listed = ended
    else:
        chosen += row * chosen_stride
        listed = count_listed(chosen, ended, CHOSEN)
    first_tile, end_tile, idle = find_split(window_tiles + (listed + TILE_KEYS - 1) // TILE_KEYS)
    if idle:
        tl.store(log_sums + part, float("-inf"), real_head)
        return

    queries = load_queries(q + row * row_stride + head * head_stride, DIM, BLOCK)
    max_score, weight_sum, value_sum = start_softmax(sinks, head, BLOCK)

    first_row, _ = row_range(row_starts, sequence, tl.num_programs(2))
    key_ring, has_ring = find_slot(state, read_slots + sequence, slots, WINDOW * WIDTH)
    i = tl.arange(0, BLOCK)[None, :]
    column = kv_head * DIM + i
    # The window is float32, so prefetching a tile of it would take too much shared memory.
    for tile in tl.range(first_tile, tl.minimum(end_tile, window_tiles), num_stages=1):
        age = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        visible = age < window_tokens
        key_row = row - age[:, None]
        position = length - 1 - age[:, None]
        mask = visible[:, None] & (i < DIM)
        keys = load_recent(k, k_stride, key_ring, has_ring, key_row, first_row, position, column, mask, WINDOW, WIDTH)
        keys = to_bf16_here(keys)
        if v is None:
            values = keys
        else:
            value_ring = key_ring + KV_HEADS * DIM
            values = load_recent(
                v, v_stride, value_ring, has_ring, key_row, first_row, position, column, mask, WINDOW, WIDTH
            )
            values = to_bf16_here(values)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        max_score, weight_sum, value_sum = add_tile(scores, visible, values, max_score, weight_sum, value_sum)

    if entries is not None:
        table = tables + sequence * table_stride
        for tile in range(tl.maximum(first_tile, window_tiles), end_tile):
            place = (tile - window_tiles) * TILE_KEYS + tl.arange(0, TILE_KEYS)
            if chosen is None:
                group = place
                visible = place < ended
            else:
                group, visible = load_chosen(chosen, place, listed, ended)
            keys = load_entries(entries, table, group, visible, GROUP_TOKENS, DIM, BLOCK)
            scores = tl.dot(queries, tl.trans(keys)) * scale
            max_score, weight_sum, value_sum = add_tile(scores, visible, keys, max_score, weight_sum, value_sum)

    store_split(parts, log_sums, part, real_head, max_score, weight_sum, value_sum, DIM)
