"""Computes paged attention, grouped-query (GQA) and latent (MLA), for decode and prefill alike.

The cache is bf16 [tokens, width]. A token holds its keys and then its values, or its latent and then its RoPE key.
An 8-bit cache holds the same elements as int8, with a bf16 scale for every 32.

As in flash decoding, a program takes one row, up to 16 heads that share a key, and one split of the row's context.
The number of splits follows from the step's shapes and not from its lengths, so one graph serves every context.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.protocols.plan import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_MIN_SPLIT_PAGES = tl.constexpr(4)  # The result of a shorter split would take more memory than its keys.
_TILE_HEADS = 16
_MAX_SPLITS = 64
_TARGET_PROGRAMS = 256  # That is two for each multiprocessor of the larger GPUs.
_APPEND_BLOCK = 1024
_MERGE_BLOCK = 32


class Pages(NamedTuple):
    """Holds one layer's KV cache. Only an 8-bit cache has scales."""

    values: Tensor  # [tokens, width]
    scales: Tensor | None  # [tokens, width / 32]


def append(first: Tensor, second: Tensor, cache: Pages, batch: Batch) -> None:
    """Writes each row of `first`, followed by the same row of `second`, to that row's token in the cache."""
    width = cache.values.shape[1]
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
        second_stride=second.stride(0),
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


def attend(q: Tensor, q_rope: Tensor | None, cache: Pages, batch: Batch, scale: float) -> Tensor:
    """Attends causally from q [T, heads, D] to the cache, which is latent if there is a `q_rope`.

    It returns [T, heads, D]. With few rows, each context is split among several programs so as to fill the GPU, and a
    second kernel merges their results.
    """
    rows, heads, dim = q.shape
    if q_rope is None:
        rope_dim = 0
        rope_strides = q.stride()
        kv_heads = cache.values.shape[1] // (2 * dim)
    else:
        rope_dim = q_rope.shape[2]
        rope_strides = q_rope.stride()
        kv_heads = 1
    tiles = kv_heads * triton.cdiv(heads // kv_heads, _TILE_HEADS)
    splits_to_fill_gpu = triton.cdiv(_TARGET_PROGRAMS, rows * tiles)
    splits_of_longest_context = triton.cdiv(batch.page_tables.shape[1], _MIN_SPLIT_PAGES.value)
    splits = min(splits_to_fill_gpu, splits_of_longest_context, _MAX_SPLITS)

    block = triton.next_power_of_2(dim)
    parts = q.new_empty(rows, heads, splits, dim)
    log_sums = q.new_empty(rows, heads, splits)
    _attend[tiles, splits, rows](
        q=q,
        q_rope=q_rope,
        cache=cache.values,
        scales=cache.scales,
        positions=batch.positions,
        sequences=batch.sequences,
        tables=batch.page_tables,
        parts=parts,
        log_sums=log_sums,
        scale=scale,
        table_stride=batch.page_tables.stride(0),
        row_stride=q.stride(0),
        head_stride=q.stride(1),
        rope_row_stride=rope_strides[0],
        rope_head_stride=rope_strides[1],
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        ROPE_DIM=rope_dim,
        TILE_HEADS=_TILE_HEADS,
        BLOCK=block,
        ROPE_BLOCK=triton.next_power_of_2(max(rope_dim, 1)),
        num_warps=8 if block > 128 else 4,
        num_stages=2,
    )
    if splits == 1:
        return parts[:, :, 0]
    out = q.new_empty(rows, heads, dim)
    _merge[rows * heads, dim // _MERGE_BLOCK](
        parts=parts, log_sums=log_sums, out=out, splits=splits, dim=dim, SPLITS=_MAX_SPLITS, BLOCK=_MERGE_BLOCK
    )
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
    ROPE_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
) -> None:
    """Writes one split's output for a tile of heads, and the logarithm of its softmax's denominator.

    `ROPE_DIM` is 0 for GQA. For MLA it is the size of the RoPE key, and the latent is both the rest of the key and the
    value.
    """
    GROUP_HEADS: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = DIM + ROPE_DIM if ROPE_DIM else 2 * KV_HEADS * DIM
    tile = tl.program_id(0)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    row = tl.program_id(2)
    kv_head = tile % KV_HEADS
    head_in_group = tile // KV_HEADS * TILE_HEADS + tl.arange(0, TILE_HEADS)
    real_head = head_in_group < GROUP_HEADS
    head = kv_head * GROUP_HEADS + tl.minimum(head_in_group, GROUP_HEADS - 1)
    part = (row * HEADS + head) * splits + split
    i = tl.arange(0, BLOCK)[None, :]

    length = tl.load(positions + row) + 1
    table = tables + tl.load(sequences + row) * table_stride
    split_pages = tl.maximum(tl.cdiv(length, _PAGE * splits), _MIN_SPLIT_PAGES)
    first_page = split * split_pages
    end_page = tl.minimum((split + 1) * split_pages, tl.cdiv(length, _PAGE))
    if first_page >= end_page:
        tl.store(log_sums + part, float("-inf"), real_head)
        return

    queries = tl.load(q + row * row_stride + head[:, None] * head_stride + i, i < DIM, 0.0).to(tl.bfloat16)
    if ROPE_DIM:
        j = tl.arange(0, ROPE_BLOCK)[None, :]
        rope_heads = q_rope + row * rope_row_stride + head[:, None] * rope_head_stride
        rope_queries = tl.load(rope_heads + j, j < ROPE_DIM, 0.0).to(tl.bfloat16)

    # This is the online softmax: both sums are kept relative to the largest score so far.
    max_score = tl.full((TILE_HEADS,), float("-inf"), tl.float32)
    weight_sum = tl.zeros((TILE_HEADS,), tl.float32)
    value_sum = tl.zeros((TILE_HEADS, BLOCK), tl.float32)
    for index in range(first_page, end_page):
        visible = index * _PAGE + tl.arange(0, _PAGE) < length  # The rest of a page may hold an old request's NaN.
        page = tl.load(table + index).to(tl.int64) * (_PAGE * WIDTH)
        keys = _load_page(cache, scales, page + kv_head * DIM, visible, WIDTH, DIM, BLOCK)
        scores = tl.dot(queries, tl.trans(keys))
        if ROPE_DIM:
            rope_keys = _load_page(cache, scales, page + DIM, visible, WIDTH, ROPE_DIM, ROPE_BLOCK)
            scores = tl.dot(rope_queries, tl.trans(rope_keys), scores)
            values = keys
        else:
            values = _load_page(cache, scales, page + (KV_HEADS + kv_head) * DIM, visible, WIDTH, DIM, BLOCK)
        scores = tl.where(visible[None, :], scores * scale, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max[:, None])
        rescale = tl.exp(max_score - new_max)
        value_sum = tl.dot(weights.to(tl.bfloat16), values, value_sum * rescale[:, None])
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_score = new_max

    tl.store(log_sums + part, max_score + tl.log(weight_sum), real_head)
    tl.store(parts + part[:, None] * DIM + i, value_sum / weight_sum[:, None], real_head[:, None] & (i < DIM))


@triton.jit
def _load_page(
    cache: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    visible: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns `SIZE` elements of each token of a page, in bf16. The first token's begin at element `start`."""
    token = tl.arange(0, _PAGE)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    values = tl.load(cache + start + token * WIDTH + i, visible[:, None] & (i < SIZE), 0)
    if scales is not None:
        GROUPS: tl.constexpr = (BLOCK + 31) // 32
        group = tl.arange(0, GROUPS)[None, :]
        real_group = visible[:, None] & (32 * group < SIZE)
        group_scales = tl.load(scales + start // 32 + token * (WIDTH // 32) + group, real_group, 0.0)
        grouped = tl.reshape(values, (_PAGE, GROUPS, BLOCK // GROUPS)).to(tl.float32)
        values = tl.reshape((grouped * group_scales.to(tl.float32)[:, :, None]).to(tl.bfloat16), (_PAGE, BLOCK))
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
    """Averages the outputs of one head's splits, weighted by their softmax denominators."""
    head = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    split = tl.arange(0, SPLITS)[:, None]
    logs = tl.load(log_sums + head * splits + split, split < splits, float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    written = logs != float("-inf")  # An empty split wrote no output.
    outputs = tl.load(parts + (head * splits + split) * dim + i, written, 0.0)
    tl.store(out + head * dim + i, tl.sum(outputs * weights, 0) / tl.sum(weights))
