"""Computes paged attention, grouped-query (GQA) and latent (MLA), for decode and prefill alike.

The cache is bf16 [tokens, width]. A token holds its keys and then its values, or its latent and then its RoPE key.
An 8-bit cache holds the same elements as int8, with a bf16 scale for every 32.

In dense attention, a row's tiles are its pages. In sparse attention they are gathered, token by token, from its chosen
groups and then its unfinished one, and no other token is read. `softmax.py` says how tiles are shared among programs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.groups import chosen_arguments, count_listed, load_chosen
from rapidmoe.kernels.cuda.operands import check_shape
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
_APPEND_BLOCK = 1024


class Pages(NamedTuple):
    """Holds one layer's KV cache. Only an 8-bit cache has scales."""

    values: Tensor  # [tokens, width]
    scales: Tensor | None  # [tokens, width / 32]


def append(first: Tensor, second: Tensor | None, cache: Pages, batch: Batch) -> None:
    """Writes each row of `first`, followed by the same row of any `second`, to that row's token in the cache."""
    width = cache.values.shape[1]
    given = first.shape[1] if second is None else first.shape[1] + second.shape[1]
    if given != width:
        raise ValueError(f"the cache holds {width} values for each token, not {given}")
    _append[len(first), triton.cdiv(width, _APPEND_BLOCK)](
        first=first,
        second=second,
        cache=cache.values,
        scales=cache.scales,
        positions=batch.positions,
        sequences=batch.sequences,
        tables=batch.page_tables,
        table_stride=batch.page_tables.stride(0),
        first_width=first.shape[1],
        width=width,
        first_stride=first.stride(0),
        second_stride=0 if second is None else second.stride(0),
        BLOCK=_APPEND_BLOCK,
    )


@triton.jit(do_not_specialize=["table_stride"])
def _append(
    first: tl.tensor,
    second: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    first_width: tl.tensor,
    width: tl.tensor,
    first_stride: tl.tensor,
    second_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # Writes one block of one row's token to its page. `scales` is None for a bf16 cache. Otherwise every 32 elements
    # are rounded to int8 with one scale.
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row)
    page = tl.load(tables + tl.load(sequences + row) * table_stride + position // _PAGE).to(tl.int64)
    values = tl.load(first + row * first_stride + i, i < first_width, 0.0)
    if second is not None:
        values += tl.load(second + row * second_stride + i - first_width, (i >= first_width) & (i < width), 0.0)
    start = (page * _PAGE + position % _PAGE) * width
    if scales is None:
        tl.store(cache + start + i, values.to(tl.bfloat16), i < width)
    else:
        GROUPS: tl.constexpr = BLOCK // 32
        groups = tl.reshape(values, (GROUPS, 32))
        group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
        # A maximum drops a NaN, so the sum of zeros carries it into the scale.
        scale = (tl.max(tl.abs(groups), 1) / 127 + tl.sum(groups * 0, 1)).to(tl.bfloat16)
        rounded = tl.floor(groups / tl.maximum(scale.to(tl.float32), 1e-37)[:, None] + 0.5)
        clamped = tl.minimum(tl.maximum(rounded, -127), 127)
        tl.store(cache + start + i, tl.reshape(clamped, (BLOCK,)).to(tl.int8), i < width)
        tl.store(scales + start // 32 + group, scale, group < width // 32)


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
    if rope_dim != (0 if q_rope is None else q_rope.shape[2]):
        raise ValueError(f"the keys have {rope_dim} values for RoPE, and the queries must have as many")
    if sinks is not None:
        check_shape("sinks", sinks, (heads,))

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


@triton.jit(do_not_specialize=["table_stride", "chosen_stride"])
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
            token = tl.load(table + position // _PAGE, visible, 0).to(tl.int64) * _PAGE + position % _PAGE
        keys = _load_tokens(cache, scales, token, visible, kv_head * DIM, WIDTH, DIM, BLOCK)
        scores = tl.dot(queries, tl.trans(keys))
        if q_rope is not None:
            rope_keys = _load_tokens(cache, scales, token, visible, DIM, WIDTH, ROPE_DIM, ROPE_BLOCK)
            scores = tl.dot(rope_queries, tl.trans(rope_keys), scores)
        if LATENT:
            values = keys
        else:
            values = _load_tokens(cache, scales, token, visible, (KV_HEADS + kv_head) * DIM, WIDTH, DIM, BLOCK)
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


@triton.jit
def _load_tokens(
    cache: tl.tensor,
    scales: tl.tensor,
    token: tl.tensor,
    visible: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns `SIZE` elements, from `column` on, of each of these rows of the cache, in bf16."""
    i = tl.arange(0, BLOCK)[None, :]
    values = tl.load(cache + token[:, None] * WIDTH + column + i, visible[:, None] & (i < SIZE), 0)
    if scales is not None:
        GROUPS: tl.constexpr = (BLOCK + 31) // 32
        group = tl.arange(0, GROUPS)[None, :]
        real_group = visible[:, None] & (32 * group < SIZE)
        group_scales = tl.load(scales + token[:, None] * (WIDTH // 32) + column // 32 + group, real_group, 0.0)
        grouped = tl.reshape(values, (TILE_KEYS, GROUPS, BLOCK // GROUPS)).to(tl.float32)
        values = tl.reshape((grouped * group_scales.to(tl.float32)[:, :, None]).to(tl.bfloat16), (TILE_KEYS, BLOCK))
    return values
