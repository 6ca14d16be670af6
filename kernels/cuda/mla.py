"""Computes multi-head latent attention (MLA), in whichever of its two forms is cheaper.

In the *absorbed* form, queries are projected into the latent space and attend to the cache as it is, which suits a few
rows. A chunk of a prompt takes the *expanded* form: the latents are projected to each head's keys and values, which are
far shorter than a latent, and the chunk's rows share that work.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch, Chunk
from rapidmoe.kernels.cuda.attention import attend
from rapidmoe.kernels.cuda.formats.tiles import as_tile
from rapidmoe.kernels.cuda.kv_cache import Pages, find_tokens, load_tokens, store_token
from rapidmoe.kernels.cuda.packing import PackedMatrix
from rapidmoe.kernels.cuda.prefill_attention import Expanded, Softmax, attend_chunk, by_chunks
from rapidmoe.kernels.cuda.products import linear, linear_by_head
from rapidmoe.kernels.cuda.rope import ROPE_HEADS
from rapidmoe.kernels.cuda.rows import rms_normed
from rapidmoe.kernels.latent import LatentWeights
from rapidmoe.kernels.sparse import ChosenGroups

# So many expanded tokens take no more memory than one row's two vectors in the latent space would.
_EXPANDED_TOKENS_PER_ROW = 4
_TILE_TOKENS = 128
_TILE = 64  # A tile of weights has this many rows and columns.


def mla(
    q: Tensor,
    q_rope: Tensor | None,
    latent: Tensor,
    k_rope: Tensor | None,
    weights: LatentWeights,
    cache: Pages,
    batch: Batch,
    scale: float,
    chosen: ChosenGroups | None = None,
) -> Tensor:
    """Implements `DenseOps.mla`. Rows that each choose their own tokens cannot share any, and so are absorbed."""
    rotated = _append_and_rotate(q_rope, latent, k_rope, weights, cache, batch)

    def absorbed(rows: slice, batch: Batch) -> Tensor:
        q_latent = linear(q[rows], weights.key_up)
        q_rope = None if rotated is None else rotated[rows]
        out = attend(q_latent, cache, batch, scale, latent=True, q_rope=q_rope, chosen=chosen)
        return linear_by_head(out, weights.value_up)

    def expanded(chunk: Chunk, out: Tensor) -> None:
        softmax = Softmax.into(out)
        q_rope = None if rotated is None else rotated[chunk.rows]
        context = range(chunk.start + len(out))
        at_once = _EXPANDED_TOKENS_PER_ROW * len(out)
        keys = q.new_empty(at_once, *q.shape[1:], dtype=torch.bfloat16)
        values = q.new_empty(at_once, *out.shape[1:], dtype=torch.bfloat16)
        table = batch.page_tables[chunk.sequence]
        for first in context[::at_once]:
            run = Expanded(context[first : first + at_once], keys, values)
            _expand(cache, table, run.positions, weights.key_up, keys, rank=latent.shape[1], transposed=True)
            _expand(cache, table, run.positions, weights.value_up, values, rank=latent.shape[1], transposed=False)
            attend_chunk(q[chunk.rows], cache, batch, chunk, scale, softmax, q_rope=q_rope, expanded=run)

    if chosen is not None or not batch.chunks:
        return absorbed(slice(None), batch)
    rows, heads, _ = q.shape
    out = q.new_empty(rows, heads, weights.value_up[0].rows // heads)
    return by_chunks(out, batch, expanded, absorbed).flatten(1)


def _append_and_rotate(
    q_rope: Tensor | None, latent: Tensor, k_rope: Tensor | None, weights: LatentWeights, cache: Pages, batch: Batch
) -> Tensor | None:
    """Caches each row's normalized latent and rotated key, and returns the rotated `q_rope`."""
    rows, rank = latent.shape
    _, heads, rope_dim = (0, 0, 0) if q_rope is None else q_rope.shape
    if rank + rope_dim != cache.values.shape[1]:
        raise ValueError(f"the cache holds {cache.values.shape[1]} values for each token, not {rank + rope_dim}")
    rotated = None if q_rope is None else q_rope.new_empty(q_rope.shape)
    _begin_latent[rows, 1 + triton.cdiv(heads, ROPE_HEADS)](
        q_rope=q_rope,
        latent=latent,
        k_rope=k_rope,
        norm=weights.norm,
        frequencies=weights.frequencies,
        positions=batch.positions,
        sequences=batch.sequences,
        tables=batch.page_tables,
        cache=cache.values,
        scales=cache.scales,
        rotated=rotated,
        eps=weights.eps,
        gain=float(weights.rope_gain),
        heads=heads,
        table_stride=batch.page_tables.stride(0),
        row_stride=0 if q_rope is None else q_rope.stride(0),
        head_stride=0 if q_rope is None else q_rope.stride(1),
        latent_stride=latent.stride(0),
        key_stride=0 if k_rope is None else k_rope.stride(0),
        RANK=rank,
        ROPE_DIM=rope_dim,
        BLOCK=triton.next_power_of_2(rank),
        ROPE_BLOCK=triton.next_power_of_2(max(rope_dim, 1)),
        HEADS=ROPE_HEADS,
        maxnreg=128,
    )
    return rotated


@triton.jit(do_not_specialize=["table_stride"])
def _begin_latent(
    q_rope: tl.tensor,
    latent: tl.tensor,
    k_rope: tl.tensor,
    norm: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    rotated: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    heads: tl.tensor,
    table_stride: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    latent_stride: tl.tensor,
    key_stride: tl.tensor,
    RANK: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Has a row's first program write its token to the cache, and each of the others rotate HEADS of its queries."""
    row = tl.program_id(0)
    position = tl.load(positions + row)
    start = find_tokens(tables + tl.load(sequences + row) * table_stride, position, True) * (RANK + ROPE_DIM)
    if tl.program_id(1) == 0:
        column = tl.arange(0, BLOCK)
        values = tl.load(latent + row * latent_stride + column, column < RANK, 0.0)
        store_token(cache, scales, start, rms_normed(values, norm, RANK, eps), RANK)

    if q_rope is not None:
        PAIRS: tl.constexpr = ROPE_DIM // 2
        i = tl.arange(0, ROPE_BLOCK)
        real = i < ROPE_DIM
        partner = (i + PAIRS) % ROPE_DIM
        angle = position.to(tl.float32) * tl.load(frequencies + i % PAIRS)
        cos = gain * tl.cos(angle)
        sin = tl.where(i < PAIRS, -gain, gain) * tl.sin(angle)
        if tl.program_id(1) == 0:
            key = k_rope + row * key_stride
            rotated_key = tl.load(key + i, real, 0.0) * cos + tl.load(key + partner) * sin
            store_token(cache, scales, start + RANK, rotated_key, ROPE_DIM)
        else:
            head = (tl.program_id(1) - 1) * HEADS + tl.arange(0, HEADS)[:, None]
            exists = (head < heads) & real[None, :]
            query = q_rope + row * row_stride + head * head_stride
            rotated_query = tl.load(query + i, exists) * cos + tl.load(query + partner, exists) * sin
            tl.store(rotated + (row * heads + head) * ROPE_DIM + i, rotated_query, exists)


def _expand(
    cache: Pages, table: Tensor, positions: range, matrix: PackedMatrix, out: Tensor, *, rank: int, transposed: bool
) -> None:
    """Projects the latents of these positions into `out` [tokens, heads, D].

    A head's part of the matrix is [D, rank] or, if `transposed`, [rank, D].
    """
    _, heads, dim = out.shape
    (whole,) = matrix
    stack = whole.split_rows(heads)
    _expand_tiles[triton.cdiv(dim, _TILE), heads, triton.cdiv(len(positions), _TILE_TOKENS)](
        cache=cache.values,
        scales=cache.scales,
        pages=table,
        out=out,
        first_position=positions.start,
        tokens=len(positions),
        **stack.arguments(),
        GROUP=stack.format.group_weights,
        TRANSPOSED=transposed,
        RANK=rank,
        DIM=dim,
        WIDTH=cache.values.shape[1],
        TOKENS=_TILE_TOKENS,
        TILE=_TILE,
        num_stages=2,
    )


@triton.jit(
    do_not_specialize=["first_position", "tokens", "outputs", "groups", "block_scales_stride"],
    do_not_specialize_on_alignment=["pages"],
)
def _expand_tiles(
    cache: tl.tensor,
    scales: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    first_position: tl.tensor,
    tokens: tl.tensor,
    words: tl.tensor,
    block_scales: tl.tensor,
    table: tl.tensor,
    row_scales: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    block_scales_stride: tl.tensor,
    unpack: tl.constexpr,
    FLOATS: tl.constexpr,
    OFFSET: tl.constexpr,
    GROUP: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RANK: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes TILE elements of one head for TOKENS tokens. Past an edge it reads the last row or group again."""
    head = tl.program_id(1)
    first_element = tl.program_id(0) * TILE
    place = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    exists = place < tokens
    token = find_tokens(pages, first_position + place, exists)
    words += head.to(tl.int64) * stride
    if block_scales is not None:
        block_scales += head.to(tl.int64) * block_scales_stride

    GROUPS: tl.constexpr = TILE // GROUP
    lane = tl.arange(0, TILE * GROUPS)
    total = tl.zeros((TOKENS, TILE), tl.float32)
    for first in range(0, RANK, TILE):
        first_row = first if TRANSPOSED else first_element
        first_column = first_element if TRANSPOSED else first
        lane_row = tl.minimum(first_row + lane // GROUPS, outputs - 1)
        lane_group = tl.minimum(first_column // GROUP + lane % GROUPS, groups - 1)
        unpacked = unpack(words, block_scales, table, lane_row, lane_group, groups)
        weights = as_tile(unpacked, FLOATS, OFFSET, TILE, tl.bfloat16)
        if row_scales is not None:
            row = tl.minimum(first_row + tl.arange(0, TILE), outputs - 1)
            weights = (weights * tl.load(row_scales + head * outputs + row)[:, None]).to(tl.bfloat16)
        latents = load_tokens(cache, scales, token, exists, first, WIDTH, RANK - first, TILE)
        total = tl.dot(latents, weights if TRANSPOSED else tl.trans(weights), total)

    element = first_element + tl.arange(0, TILE)[None, :]
    target = out + (place[:, None] * tl.num_programs(1) + head) * DIM + element
    tl.store(target, total.to(tl.bfloat16), exists[:, None] & (element < DIM))
