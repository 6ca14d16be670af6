"""Computes paged attention a row at a time, grouped-query (GQA) or latent (MLA), as decode needs it.

In dense attention, a row's tiles are its pages. In sparse attention they are gathered, token by token, from its chosen
groups and then its unfinished one, and no other token is read. `softmax.py` says how tiles are shared among programs.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.groups import chosen_arguments, count_listed, load_chosen
from rapidmoe.kernels.cuda.kv_cache import Pages, find_tokens, load_tokens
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
from rapidmoe.kernels.sparse import ChosenGroups
from rapidmoe.protocols.plan import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)


def attend(
    q: Tensor,
    cache: Pages,
    batch: Batch,
    scale: float,
    *,
    latent: bool,
    q_rope: Tensor | None = None,
    sinks: Tensor | None = None,
    chosen: ChosenGroups | None = None,
) -> Tensor:
    """Attends causally from q [T, heads, D] to the cache, and returns [T, heads, D].

    A `latent` cache has one KV head, whose first D values are also its value. `q_rope` is the query for the rest.
    """
    rows, heads, dim = q.shape
    width = cache.values.shape[1]
    kv_heads = 1 if latent else width // (2 * dim)
    rope_dim = width - dim if latent else 0

    most_keys = batch.page_tables.shape[1] * PAGE_TOKENS
    if chosen is not None:
        unfinished = chosen.group_tokens - 1
        most_keys = min(most_keys, max(chosen.indices.shape[-1] * chosen.group_tokens + unfinished, 1))
    splits = plan_splits(q, kv_heads, most_keys)
    block = triton.next_power_of_2(dim)
    _attend[splits.grid](
        q=q,
        q_rope=q_rope,
        cache=cache.values,
        scales=cache.scales,
        sinks=sinks,
        positions=batch.positions,
        sequences=batch.sequences,
        tables=batch.page_tables,
        parts=splits.parts,
        log_sums=splits.log_sums,
        scale=float(scale),
        table_stride=batch.page_tables.stride(0),
        row_stride=q.stride(0),
        head_stride=q.stride(1),
        rope_row_stride=0 if q_rope is None else q_rope.stride(0),
        rope_head_stride=0 if q_rope is None else q_rope.stride(1),
        **chosen_arguments(chosen, rows),
        GROUP_TOKENS=1 if chosen is None else chosen.group_tokens,
        LATENT=latent,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        ROPE_DIM=rope_dim,
        WIDTH=width,
        BLOCK=block,
        ROPE_BLOCK=triton.next_power_of_2(max(rope_dim, 1)),
        num_warps=warps_for(block),
        num_stages=2,
    )
    return merge(splits)


@triton.jit(
    do_not_specialize=["table_stride", "chosen_stride"], do_not_specialize_on_alignment=["positions", "sequences"]
)
def _attend(
    q: tl.tensor,
    q_rope: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    table_stride: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    rope_row_stride: tl.tensor,
    rope_head_stride: tl.tensor,
    chosen: tl.tensor,
    chosen_stride: tl.tensor,
    CHOSEN: tl.constexpr,
    GROUP_TOKENS: tl.constexpr,
    LATENT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
) -> None:
    """Writes one split's results for a tile of heads. Each of `q_rope`, `scales`, `sinks` and `chosen` may be None."""
    row = tl.program_id(2)
    kv_head, head, real_head = find_heads(HEADS, KV_HEADS)
    part = find_part(head, HEADS)
    length = tl.load(positions + row) + 1
    table = tables + tl.load(sequences + row) * table_stride

    if chosen is None:
        key_count = length
    else:
        chosen += row * chosen_stride
        listed = count_listed(chosen, length // GROUP_TOKENS, CHOSEN)
        key_count = listed * GROUP_TOKENS + length % GROUP_TOKENS
    first_tile, end_tile, idle = find_split(tl.cdiv(key_count, TILE_KEYS))
    if idle:
        tl.store(log_sums + part, float("-inf"), real_head)
        return

    queries = load_queries(q + row * row_stride + head * head_stride, DIM, BLOCK)
    if q_rope is not None:
        rope_queries = load_queries(q_rope + row * rope_row_stride + head * rope_head_stride, ROPE_DIM, ROPE_BLOCK)
    max_score, weight_sum, value_sum = start_softmax(sinks, head, BLOCK)
    for tile in range(first_tile, end_tile):
        key = tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
        if chosen is None:
            visible = key < length  # The rest of a page may hold an old request's NaN.
            token = tl.load(table + tile).to(tl.int64) * _PAGE + tl.arange(0, _PAGE)
        else:
            position, visible = _find_chosen_tokens(chosen, key, listed, length, GROUP_TOKENS)
            token = find_tokens(table, position, visible)
        keys = load_tokens(cache, scales, token, visible, kv_head * DIM, WIDTH, DIM, BLOCK)
        scores = tl.dot(queries, tl.trans(keys))
        if q_rope is not None:
            rope_keys = load_tokens(cache, scales, token, visible, DIM, WIDTH, ROPE_DIM, ROPE_BLOCK)
            scores = tl.dot(rope_queries, tl.trans(rope_keys), scores)
        if LATENT:
            values = keys
        else:
            values = load_tokens(cache, scales, token, visible, (KV_HEADS + kv_head) * DIM, WIDTH, DIM, BLOCK)
        max_score, weight_sum, value_sum = add_tile(scores * scale, visible, values, max_score, weight_sum, value_sum)

    store_split(parts, log_sums, part, real_head, max_score, weight_sum, value_sum, DIM)


@triton.jit
def _find_chosen_tokens(
    indices: tl.tensor, key: tl.tensor, listed: tl.tensor, length: tl.tensor, GROUP_TOKENS: tl.constexpr
) -> tl.tuple:
    """Returns the positions of these keys of a sparse row, and which of them the row sees.

    Keys count the tokens of the row's `listed` groups, and then those of its unfinished group.
    """
    ended = length // GROUP_TOKENS
    place = key // GROUP_TOKENS
    group, valid = load_chosen(indices, place, listed, ended)
    position = tl.where(valid, group, ended) * GROUP_TOKENS + key % GROUP_TOKENS
    return position, valid | ((place == listed) & (position < length))
