"""Kernels that read and write several residual streams. `DenseOps` says what each function returns.

A hyper-connection takes two launches. The first divides its projection among many programs, as one multiprocessor
would take too long to read the weights. The second adds up their parts, and does all the rest.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.streams import BlockInput, HyperWeights

# One program of the projection takes a tile of this many rows, logits and columns.
_TILE_ROWS = 16
_TILE_LOGITS = 32
_TILE_COLUMNS = 128
_PARTS_AT_ONCE = 128
_BLOCK = 256  # The other kernels' blocks are small, so that even one row is spread over several multiprocessors.


def hyper_connect(streams: Tensor, weights: HyperWeights) -> BlockInput:
    rows, count, size = streams.shape
    writes = len(weights.projection) > count
    logits = (2 + count) * count if writes else count
    width = count * size
    check_shape("streams", streams, (rows, count, size))
    check_shape("projection", weights.projection, (logits, width))
    check_shape("scales", weights.scales, (3 if writes else 1,))
    check_shape("bias", weights.bias, (logits,))
    check_shape("norm", weights.norm, (size,))

    parts = triton.cdiv(width, _TILE_COLUMNS)
    products = streams.new_empty(rows, parts, logits)
    squares = streams.new_empty(rows, parts)
    _project_streams[parts, triton.cdiv(rows, _TILE_ROWS), triton.cdiv(logits, _TILE_LOGITS)](
        streams=streams,
        projection=weights.projection,
        products=products,
        squares=squares,
        rows=rows,
        WIDTH=width,
        LOGITS=logits,
        TILE_ROWS=_TILE_ROWS,
        TILE_LOGITS=_TILE_LOGITS,
        TILE_COLUMNS=_TILE_COLUMNS,
    )
    read = BlockInput(
        x=streams.new_empty(rows, size),
        write_weights=streams.new_empty(rows, count) if writes else None,
        mix=streams.new_empty(rows, count, count) if writes else None,
    )
    _connect_streams[rows, 2 if writes else 1](
        streams=streams,
        products=products,
        squares=squares,
        scales=weights.scales,
        bias=weights.bias,
        norm=weights.norm,
        x=read.x,
        write_weights=read.write_weights,
        mix=read.mix,
        norm_eps=float(weights.norm_eps),
        eps=float(weights.eps),
        rounds=weights.sinkhorn_rounds,
        SIZE=size,
        STREAMS=count,
        LOGITS=logits,
        PARTS=parts,
        PADDED_STREAMS=triton.next_power_of_2(count),
        PARTS_AT_ONCE=min(_PARTS_AT_ONCE, triton.next_power_of_2(parts)),
        BLOCK=triton.next_power_of_2(size),
        num_warps=8,
    )
    return read


@triton.jit(do_not_specialize=["rows"])
def _project_streams(
    streams: tl.tensor,
    projection: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    LOGITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_LOGITS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    # Computes what one part of the columns adds to some rows' logits, and to their sums of squares.
    part = tl.program_id(0)
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    logit = tl.program_id(2) * TILE_LOGITS + tl.arange(0, TILE_LOGITS)[None, :]
    column = part * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    values = tl.load(streams + row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH), 0.0)
    weights = tl.load(projection + logit * WIDTH + column[:, None], (logit < LOGITS) & (column[:, None] < WIDTH), 0.0)
    # Three TF32 products on the tensor cores are nearly as precise as one in float32.
    product = tl.dot(values, weights, input_precision="tf32x3")
    place = row * tl.num_programs(0) + part
    tl.store(products + place * LOGITS + logit, product, (row < rows) & (logit < LOGITS))
    tl.store(squares + place, tl.sum(values * values, 1)[:, None], (row < rows) & (tl.program_id(2) == 0))


@triton.jit
def _connect_streams(
    streams: tl.tensor,
    products: tl.tensor,
    squares: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    x: tl.tensor,
    write_weights: tl.tensor,
    mix: tl.tensor,
    norm_eps: tl.tensor,
    eps: tl.tensor,
    rounds: tl.tensor,
    SIZE: tl.constexpr,
    STREAMS: tl.constexpr,
    LOGITS: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    PARTS_AT_ONCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finishes one row's hyper-connection. Sinkhorn's rounds are a long chain, so a second program runs them.

    The first program writes the block's input. The second, which the head lacks, writes the write weights and the mix.
    """
    row = tl.program_id(0)
    products += row * (PARTS * LOGITS)
    only = tl.arange(0, 1)
    row_squares = _sum_parts(squares + row * PARTS, only, only == 0, 1, PARTS, PARTS_AT_ONCE)
    # The norm before the projection has no weights, so it is one factor that can be applied afterwards.
    inverse_rms = tl.rsqrt(tl.sum(row_squares) / (STREAMS * SIZE) + norm_eps)

    group = tl.program_id(1)  # The first group of logits is for reading, and the second for writing.
    stream = tl.arange(0, PADDED_STREAMS)
    exists = stream < STREAMS
    logits = _sum_parts(products, group * STREAMS + stream, exists, LOGITS, PARTS, PARTS_AT_ONCE)
    logits = logits * inverse_rms * tl.load(scales + group) + tl.load(bias + group * STREAMS + stream, exists, 0.0)
    gates = tl.sigmoid(logits)

    if group == 0:
        i = tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for index in tl.static_range(STREAMS):
            read_weight = tl.sum(tl.where(stream == index, gates, 0.0)) + eps
            total += read_weight * tl.load(streams + (row * STREAMS + index) * SIZE + i, i < SIZE, 0.0)
        total *= tl.rsqrt(tl.sum(total * total) / SIZE + norm_eps)
        tl.store(x + row * SIZE + i, total * tl.load(norm + i, i < SIZE, 0.0), i < SIZE)
    elif mix is not None:
        tl.store(write_weights + row * STREAMS + stream, 2 * gates, exists)
        # The mix is loaded flat. That puts it within one warp, so that Sinkhorn's sums need no barrier.
        source = tl.arange(0, PADDED_STREAMS * PADDED_STREAMS) // PADDED_STREAMS
        target = tl.arange(0, PADDED_STREAMS * PADDED_STREAMS) % PADDED_STREAMS
        cell = source * STREAMS + target
        is_cell = (source < STREAMS) & (target < STREAMS)
        cells = _sum_parts(products, 2 * STREAMS + cell, is_cell, LOGITS, PARTS, PARTS_AT_ONCE)
        cells = cells * inverse_rms * tl.load(scales + 2) + tl.load(bias + 2 * STREAMS + cell, is_cell, 0.0)
        square = tl.reshape(cells, (PADDED_STREAMS, PADDED_STREAMS))
        square = _sinkhorn(square, exists, rounds, eps)
        tl.store(mix + row * (STREAMS * STREAMS) + cell, tl.reshape(square, cell.shape), is_cell)


@triton.jit
def _sum_parts(
    parts: tl.tensor,
    columns: tl.tensor,
    exists: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    PARTS_AT_ONCE: tl.constexpr,
) -> tl.tensor:
    # Returns the sums of some columns of `parts` [PARTS, WIDTH]. `exists` masks `columns`.
    sums = tl.zeros((PARTS_AT_ONCE, columns.shape[0]), tl.float32)
    for first in tl.static_range(0, PARTS, PARTS_AT_ONCE):
        part = first + tl.arange(0, PARTS_AT_ONCE)[:, None]
        sums += tl.load(parts + part * WIDTH + columns[None, :], (part < PARTS) & exists[None, :], 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _sinkhorn(logits: tl.tensor, exists: tl.tensor, rounds: tl.tensor, eps: tl.tensor) -> tl.tensor:
    # Turns a square of logits into a mix whose rows and columns each sum to about 1. `exists` masks both its axes.
    logits = tl.where(exists[None, :], logits, float("-inf"))
    mix = tl.exp(logits - tl.max(logits, 1)[:, None])
    mix = tl.where(exists[:, None] & exists[None, :], mix / tl.sum(mix, 1)[:, None] + eps, 0.0)
    mix /= tl.sum(mix, 0)[None, :] + eps
    for _ in range(1, rounds):
        mix /= tl.sum(mix, 1)[:, None] + eps
        mix /= tl.sum(mix, 0)[None, :] + eps
    return mix


def stream_gates(x: Tensor, rank: int, scale: float) -> tuple[Tensor, Tensor]:
    rows, size = x.shape
    low_rank = x.new_empty(rows, rank)
    write_weights = x.new_empty(rows, size - rank)
    _stream_gates[rows, triton.cdiv(size, _BLOCK)](
        x=x,
        low_rank=low_rank,
        write_weights=write_weights if size > rank else None,
        scale=float(scale),
        x_stride=x.stride(0),
        RANK=rank,
        SIZE=size,
        BLOCK=_BLOCK,
    )
    return low_rank, write_weights


@triton.jit
def _stream_gates(
    x: tl.tensor,
    low_rank: tl.tensor,
    write_weights: tl.tensor,
    scale: tl.tensor,
    x_stride: tl.tensor,
    RANK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scaled = scale * tl.load(x + row * x_stride + i, i < SIZE, 0.0)
    sigmoid = tl.sigmoid(scaled)
    tl.store(low_rank + row * RANK + i, scaled * sigmoid, i < RANK)
    if write_weights is not None:
        tl.store(write_weights + row * (SIZE - RANK) + i - RANK, 2 * sigmoid, (i >= RANK) & (i < SIZE))


def average_streams(streams: Tensor, gates: Tensor | None = None) -> Tensor:
    rows, count, size = streams.shape
    check_shape("streams", streams, (rows, count, size))
    if gates is not None:
        check_shape("gates", gates, (rows, count, size))
    out = streams.new_empty(rows, size)
    _average_streams[rows, triton.cdiv(size, _BLOCK)](
        streams=streams, gates=gates, out=out, SIZE=size, STREAMS=count, BLOCK=_BLOCK, num_warps=2
    )
    return out


@triton.jit
def _average_streams(
    streams: tl.tensor, gates: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, STREAMS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(STREAMS):
        element = (row * STREAMS + stream) * SIZE + i
        values = tl.load(streams + element, i < SIZE, 0.0)
        if gates is not None:
            values *= tl.sigmoid(tl.load(gates + element, i < SIZE, 0.0))
        total += values
    tl.store(out + row * SIZE + i, total / STREAMS, i < SIZE)


def write_streams(streams: Tensor, y: Tensor, weights: Tensor, mix: Tensor | None, scale: float) -> Tensor:
    """Uses one compiled kernel with and without a mix, since only streamed prefill leaves it out in some models."""
    rows, count, size = streams.shape
    check_shape("streams", streams, (rows, count, size))
    check_shape("y", y, (rows, size), strided_rows=True)
    check_shape("weights", weights, (rows, count))
    if mix is not None:
        check_shape("mix", mix, (rows, count, count))
    out = streams.new_empty(streams.shape)
    _write_streams[rows, triton.cdiv(size, _BLOCK)](
        streams=streams,
        y=y,
        weights=weights,
        mix=weights if mix is None else mix,
        out=out,
        scale=float(scale),
        has_mix=int(mix is not None),
        y_stride=y.stride(0),
        SIZE=size,
        STREAMS=count,
        PADDED_STREAMS=triton.next_power_of_2(count),
        BLOCK=_BLOCK,
        num_warps=2,
    )
    return out


@triton.jit(do_not_specialize=["has_mix"])
def _write_streams(
    streams: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    mix: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    has_mix: tl.tensor,
    y_stride: tl.tensor,
    SIZE: tl.constexpr,
    STREAMS: tl.constexpr,
    PADDED_STREAMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Writes one block of columns of all of a row's new streams, so that it reads the old ones only once.
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    target = tl.arange(0, PADDED_STREAMS)[:, None]
    exists = target < STREAMS
    element = (row * STREAMS + target) * SIZE + i
    weight = scale * tl.load(weights + row * STREAMS + target, exists, 0.0)
    total = weight * tl.load(y + row * y_stride + i, i < SIZE, 0.0)
    if has_mix:
        for source in tl.static_range(STREAMS):
            shares = tl.load(mix + (row * STREAMS + source) * STREAMS + target, exists, 0.0)
            total += shares * tl.load(streams + (row * STREAMS + source) * SIZE + i, i < SIZE, 0.0)
    else:
        total += tl.load(streams + element, exists & (i < SIZE), 0.0)
    tl.store(out + element, total, exists & (i < SIZE))
