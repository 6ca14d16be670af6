"""Paged attention, grouped-query and latent, for decode and prefill alike.

The cache is bf16 [tokens, width]: a token's keys and then its values, or its latent and then its rotary key. Or it is
int8, with a bf16 scale for every 32 of those elements.

A program takes one row, up to 16 heads that share a key, and one split of the row's context. The number of splits
follows from the step's shapes and not from its lengths, so one graph serves every context.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.protocols.plan import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_LEAST_PAGES = tl.constexpr(4)  # in a split; the result of a shorter one would outweigh its keys
_HEADS = 16
_MOST_SPLITS = 64
_PROGRAMS = 256  # two for each multiprocessor of the larger GPUs


class Pages(NamedTuple):
    values: Tensor
    scales: Tensor | None  # [tokens, width / 32]


def append(first: Tensor, second: Tensor, cache: Pages, batch: Batch) -> None:
    """Writes each row of both, side by side."""
    tables, width = batch.page_tables, cache.values.shape[1]
    _append[len(first), triton.cdiv(width, 1024)](
        *(first, second, *cache, batch.positions, batch.sequences, tables, tables.stride(0)),
        *(first.shape[1], width, first.stride(0), second.stride(0), 1024),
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
    cut: tl.tensor,
    width: tl.tensor,
    first_stride: tl.tensor,
    second_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row)
    page = tl.load(tables + tl.load(sequences + row) * table_stride + position // _PAGE).to(tl.int64)
    values = tl.load(first + row * first_stride + i, i < cut, 0.0)
    values += tl.load(second + row * second_stride + i - cut, (i >= cut) & (i < width), 0.0)
    start = (page * _PAGE + position % _PAGE) * width
    if scales is None:
        tl.store(cache + start + i, values.to(tl.bfloat16), i < width)
    else:
        groups, group = (
            tl.reshape(values, (BLOCK // 32, 32)),
            tl.program_id(1) * (BLOCK // 32) + tl.arange(0, BLOCK // 32),
        )
        scale = (tl.max(tl.abs(groups), 1) / 127 + tl.sum(groups * 0, 1)).to(tl.bfloat16)  # the sum keeps a NaN
        rounded = tl.floor(groups / tl.maximum(scale.to(tl.float32), 1e-37)[:, None] + 0.5)
        tl.store(
            cache + start + i, tl.reshape(tl.minimum(tl.maximum(rounded, -127), 127), (BLOCK,)).to(tl.int8), i < width
        )
        tl.store(scales + start // 32 + group, scale, group < width // 32)


def attend(q: Tensor, q_rope: Tensor | None, cache: Pages, batch: Batch, scale: float) -> Tensor:
    """With `q_rope`, the cache is latent."""
    (rows, heads, dim), tables = q.shape, batch.page_tables
    turned, kv_heads = (0, cache.values.shape[1] // (2 * dim)) if q_rope is None else (q_rope.shape[2], 1)
    tiles, block = kv_heads * triton.cdiv(heads // kv_heads, _HEADS), triton.next_power_of_2(dim)
    splits = min(triton.cdiv(_PROGRAMS, rows * tiles), triton.cdiv(tables.shape[1], _LEAST_PAGES.value), _MOST_SPLITS)
    parts, log_sums = q.new_empty(rows, heads, splits, dim), q.new_empty(rows, heads, splits)
    _attend[tiles, splits, rows](
        *(q, q_rope, *cache, batch.positions, batch.sequences, tables, parts, log_sums, scale, tables.stride(0)),
        *(*q.stride()[:2], *(q if q_rope is None else q_rope).stride()[:2], heads, kv_heads, dim, turned),
        *(_HEADS, block, triton.next_power_of_2(turned or 1)),
        num_warps=8 if block > 128 else 4,
        num_stages=2,
    )
    if splits == 1:
        return parts[:, :, 0]
    out = q.new_empty(rows, heads, dim)
    _merge[rows * heads, dim // 32](parts, log_sums, out, splits, dim, _MOST_SPLITS, 32)
    return out


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    q: tl.tensor,
    q_rope: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    TURNED_BLOCK: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = DIM + TURNED if TURNED else 2 * KV_HEADS * DIM
    tile, split, splits, row = tl.program_id(0), tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    kv_head, within = tile % KV_HEADS, tile // KV_HEADS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    head, i = kv_head * SHARING + tl.minimum(within, SHARING - 1), tl.arange(0, BLOCK)[None, :]
    length, table = tl.load(positions + row) + 1, tables + tl.load(sequences + row) * table_stride
    each, place = tl.maximum(tl.cdiv(length, _PAGE * splits), _LEAST_PAGES), (row * HEADS + head) * splits + split
    first, end = split * each, tl.minimum((split + 1) * each, tl.cdiv(length, _PAGE))
    if first >= end:
        tl.store(log_sums + place, float("-inf"), within < SHARING)
        return

    queries = tl.load(q + row * row_stride + head[:, None] * head_stride + i, i < DIM, 0.0).to(tl.bfloat16)
    if TURNED:
        j = tl.arange(0, TURNED_BLOCK)[None, :]
        turned = tl.load(q_rope + row * rope_row_stride + head[:, None] * rope_head_stride + j, j < TURNED, 0.0)
        turned = turned.to(tl.bfloat16)

    top, total = tl.full((TILE_HEADS,), float("-inf"), tl.float32), tl.zeros((TILE_HEADS,), tl.float32)
    mixed = tl.zeros((TILE_HEADS, BLOCK), tl.float32)
    for index in range(first, end):
        token = tl.arange(0, _PAGE)
        seen = index * _PAGE + token < length  # the rest of a page may hold an old request's NaN
        page = tl.load(table + index).to(tl.int64) * (_PAGE * WIDTH)
        keys = _load_page(cache, scales, page + kv_head * DIM, seen, WIDTH, DIM, BLOCK)
        scores = tl.dot(queries, tl.trans(keys))
        if TURNED:
            rotary = _load_page(cache, scales, page + DIM, seen, WIDTH, TURNED, TURNED_BLOCK)
            scores = tl.dot(turned, tl.trans(rotary), scores)
            values = keys
        else:
            values = _load_page(cache, scales, page + (KV_HEADS + kv_head) * DIM, seen, WIDTH, DIM, BLOCK)
        scores = tl.where(seen[None, :], scores * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        mixed = tl.dot(shares.to(tl.bfloat16), values, mixed * fade[:, None])
        top, total = higher, total * fade + tl.sum(shares, 1)

    tl.store(log_sums + place, top + tl.log(total), within < SHARING)
    tl.store(parts + place[:, None] * DIM + i, mixed / total[:, None], (within < SHARING)[:, None] & (i < DIM))


@triton.jit
def _load_page(
    cache: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    seen: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`SIZE` elements of each token, in bf16."""
    token, i = tl.arange(0, _PAGE)[:, None], tl.arange(0, BLOCK)[None, :]
    values = tl.load(cache + start + token * WIDTH + i, seen[:, None] & (i < SIZE), 0)
    if scales is not None:
        GROUPS: tl.constexpr = (BLOCK + 31) // 32
        j = tl.arange(0, GROUPS)[None, :]
        steps = tl.load(scales + start // 32 + token * (WIDTH // 32) + j, seen[:, None] & (32 * j < SIZE), 0.0)
        grouped = tl.reshape(values, (_PAGE, GROUPS, BLOCK // GROUPS)).to(tl.float32)
        values = tl.reshape((grouped * steps.to(tl.float32)[:, :, None]).to(tl.bfloat16), (_PAGE, BLOCK))
    return values


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    dim: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, i, split = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, SPLITS)[:, None]
    logs = tl.load(log_sums + head * splits + split, split < splits, float("-inf"))
    shares = tl.exp(logs - tl.max(logs))
    mixed = tl.load(parts + (head * splits + split) * dim + i, logs != float("-inf"), 0.0)  # an empty split wrote none
    tl.store(out + head * dim + i, tl.sum(mixed * shares, 0) / tl.sum(shares))
