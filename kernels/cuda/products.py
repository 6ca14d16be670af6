"""Products with packed matrices.

A "job" is one matrix of a stack: a head's, or a routed expert's. An "item" is a row of the result: one row of the step
in one job. Up to `FEW_ROWS` rows, inputs are rounded to int8 and each job streams its matrix through dp4a. With more,
items are grouped by matrix, and weights are unpacked to bf16 for the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats import CROWDED, GROUP, as_tile
from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.cuda.ptx import dot_quads
from rapidmoe.kernels.device import Routing

FEW_ROWS = 8
TILE_GROUPS = 4  # that the tensor cores take at a time
EXPERT_ITEMS = 32  # in a tile; an expert gets few of a step's rows


def linear(x: Tensor, matrix: Packed) -> Tensor:
    """x is [T, heads, inputs], and each head has its own run of the matrix's rows."""
    rows, heads, _ = x.shape
    stack = matrix.split_rows(heads)
    if rows > FEW_ROWS:
        return _by_tiles(_as_bf16(x, stack), stack, rows, heads, None).view(rows, heads, -1)
    padded = triton.next_power_of_2(rows)
    return _by_rows(*_as_int8(x, stack, padded), stack, padded, heads, None).view(padded, heads, -1)[:rows]


def routed(x: Tensor, routing: Routing, stack: Packed, weighted: bool) -> Tensor:
    """[T, K, outputs], from x [T, K, inputs] or, for the same input to a row's experts, [T, 1, inputs]."""
    (rows, top_k), factors = routing.experts.shape, routing.weights if weighted else None
    if rows > FEW_ROWS:
        out = _by_tiles(_as_bf16(x, stack, factors), stack, rows, top_k, routing)
    else:
        out = _by_rows(*_as_int8(x, stack, rows, factors), stack, 1, rows * top_k, routing)
    return out.view(rows, top_k, -1)


def _as_bf16(x: Tensor, stack: Packed, factors: Tensor | None = None) -> Tensor:
    """In the order of the unpacked weights, and with zeros up to a whole tile."""
    groups = triton.cdiv(stack.groups, TILE_GROUPS) * TILE_GROUPS
    out = x.new_empty(x.shape[0] * x.shape[1], groups * GROUP, dtype=torch.bfloat16)
    _launch_prepare(x, factors, out, None, groups, stack)
    return out


def _as_int8(x: Tensor, stack: Packed, rows: int, factors: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """As quads [items, 8, groups], and a scale for each group."""
    out = x.new_empty(rows * x.shape[1], stack.groups * GROUP, dtype=torch.int8)
    scales = x.new_empty(len(out), stack.groups)
    _launch_prepare(x, factors, out, scales, stack.groups, stack)
    return out.view(torch.int32), scales


def _launch_prepare(
    x: Tensor, factors: Tensor | None, out: Tensor, scales: Tensor | None, groups: int, stack: Packed
) -> None:
    _prepare[len(out), triton.cdiv(groups, 32)](
        x, factors, out, scales, *x.shape, x.stride(0), x.stride(1), groups, stack.format.column, G=32
    )


@triton.jit(do_not_specialize=["rows", "heads", "inputs", "row_stride", "head_stride", "groups"])
def _prepare(
    x: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    inputs: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    groups: tl.tensor,
    column_of: tl.constexpr,
    G: tl.constexpr,
) -> None:
    item, group, place = tl.program_id(0), tl.program_id(1) * G + tl.arange(0, G)[:, None], tl.arange(0, 32)[None, :]
    column = column_of(32 * group + place)
    real = (column < inputs) & (item < rows * heads)
    values = tl.load(x + item // heads * row_stride + item % heads * head_stride + column, real, 0.0)
    if factors is not None:
        values *= tl.load(factors + item)
    if scales is None:
        tl.store(out + (item * groups + group) * 32 + place, values.to(tl.bfloat16), group < groups)
    else:
        # The maximum and the rounding both lose a NaN. The sum keeps it in the scale.
        scale = tl.max(tl.abs(values), 1, keep_dims=True) / 127 + tl.sum(values * 0, 1, keep_dims=True)
        rounded = tl.floor(values / tl.maximum(scale, 1e-37) + 0.5).to(tl.int8)
        tl.store(out + ((8 * item + (place >> 2)) * groups + group) * 4 + (place & 3), rounded, group < groups)
        tl.store(scales + item * groups + group, scale, group < groups)


def _by_rows(quads: Tensor, scales: Tensor, stack: Packed, rows: int, jobs: int, routing: Routing | None) -> Tensor:
    outputs, (unpack, _, offset) = stack.words.shape[1], stack.format
    out = scales.new_empty(rows * jobs, outputs)
    # A thread takes one group of several rows, so that many loads are in flight and share its inputs. A lone matrix
    # fills the GPU only if its programs are a few rows high.
    across = min(triton.next_power_of_2(stack.groups), 32 if routing else 128)
    high = 128 // across * (8 if routing and stack.format not in CROWDED else 4 if rows < 4 else 2)
    _stream_rows[triton.cdiv(outputs, high), jobs](
        *(
            quads,
            scales,
            stack.words,
            stack.block_scales,
            stack.table,
            stack.row_scales,
            *(routing or (None, None)),
            out,
        ),
        *(
            len(out) // len(quads),
            outputs,
            stack.groups,
            stack.stride,
            stack.block_scales_stride,
            unpack,
            offset,
            rows,
            high,
            across,
        ),
        maxnreg=128,
    )
    return out


@triton.jit(do_not_specialize=["sharing", "outputs", "groups", "block_scales_stride"])
def _stream_rows(
    x: tl.tensor,
    x_scales: tl.tensor,
    words: tl.tensor,
    block_scales: tl.tensor,
    table: tl.tensor,
    row_scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    sharing: tl.tensor,  # consecutive items that have the same input
    outputs: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    block_scales_stride: tl.tensor,
    unpack: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
) -> None:
    job, jobs, output = tl.program_id(1), tl.num_programs(1), tl.program_id(0) * N + tl.arange(0, N)
    matrix, end = job, groups
    if experts is not None:
        matrix, end = tl.load(experts + job), tl.where(tl.load(weights + job) != 0, groups, 0)
    words += matrix.to(tl.int64) * stride
    if block_scales is not None:
        block_scales += matrix.to(tl.int64) * block_scales_stride
    # Past an edge it reads the last row or group again, which is cheaper than masks.
    line = tl.minimum(tl.program_id(0) * N + tl.arange(0, N * G) // G, outputs - 1)
    sums = ()
    for _ in tl.static_range(ROWS):
        sums += (tl.zeros((N * G,), tl.float32),)
    for first in range(0, end, G):
        quads, scales = unpack(
            words, block_scales, table, line, tl.minimum(first + tl.arange(0, N * G) % G, groups - 1), groups
        )
        wanted = first + tl.arange(0, G)
        group, added = tl.minimum(wanted, groups - 1), ()
        for row in tl.static_range(ROWS):
            source = (row * jobs + job) // sharing * groups
            early = _dot(quads[:4], scales[0::2], x + 8 * source, group, groups, OFFSET, N)
            late = _dot(quads[4:], scales[1::2], x + 8 * source + 4 * groups, group, groups, OFFSET, N)
            scale = _repeat(tl.where(wanted < groups, tl.load(x_scales + source + group), 0.0), N)
            added += (sums[row] + (early + late) * scale,)
        sums = added
    for row in tl.static_range(ROWS):
        total = tl.sum(tl.reshape(sums[row], (N, G)), 1)
        if row_scales is not None:
            total *= tl.load(row_scales + matrix * outputs + output, (output < outputs) & (end > 0), 0.0)
        tl.store(out + (row * jobs + job) * outputs + output, total, output < outputs)


@triton.jit
def _dot(
    quads: tl.tuple,
    scales: tl.tuple,
    x: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    OFFSET: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    inputs, plain = (), tl.zeros(group.shape, tl.int32)
    for i in tl.static_range(4):
        inputs += (tl.load(x + (i * groups + group)),)
        if OFFSET or len(scales) == 2:
            plain = dot_quads(inputs[i], 0x01010101, plain)
    total = _repeat(-OFFSET * plain, N)
    for i in tl.static_range(4):
        total = dot_quads(quads[i], _repeat(inputs[i], N), total)
    scaled = total.to(tl.float32) * scales[0]
    if len(scales) == 2:
        scaled -= _repeat(plain.to(tl.float32), N) * scales[1]
    return scaled


@triton.jit
def _repeat(values: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(values[None, :], (N, values.shape[0])), (N * values.shape[0],))


def members_by_expert(routing: Routing, experts: int) -> Tensor:
    """[E, 1 + T]: how many items each expert has, and then which."""
    members = routing.experts.new_empty(experts, 1 + len(routing.experts))
    _list_members[(experts,)](*routing, members, routing.experts.numel(), members.stride(0), BLOCK=1024)
    return members


@triton.jit(do_not_specialize=["items", "stride"])
def _list_members(
    experts: tl.tensor, weights: tl.tensor, members: tl.tensor, items: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    own, count = members + tl.program_id(0) * stride, 0
    for first in range(0, items, BLOCK):
        item = first + tl.arange(0, BLOCK)
        mine = tl.load(experts + item, item < items, -1) == tl.program_id(0)
        mine &= tl.load(weights + item, item < items, 0.0) != 0
        tl.store(own + count + tl.cumsum(mine.to(tl.int32), 0), item, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(own, count)


def _by_tiles(x: Tensor, stack: Packed, rows: int, jobs: int, routing: Routing | None) -> Tensor:
    (matrices, outputs, _), (unpack, _, offset) = stack.words.shape, stack.format
    if routing:
        members, items, lanes = members_by_expert(routing, matrices), EXPERT_ITEMS, 1
        out = x.new_zeros(rows * jobs, outputs, dtype=torch.float32)
    else:
        members, items, lanes = None, 64, triton.cdiv(rows, 64)
        out = x.new_empty(rows * jobs, outputs, dtype=torch.float32)
    _multiply_tiles[triton.cdiv(outputs, 64), matrices, lanes](
        *(
            x,
            stack.words,
            stack.block_scales,
            stack.table,
            stack.row_scales,
            members,
            out,
            rows,
            len(out) // len(x),
            outputs,
        ),
        *(stack.groups, stack.stride, stack.block_scales_stride, unpack, offset, items, 64, TILE_GROUPS),
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize=["rows", "sharing", "outputs", "groups", "block_scales_stride"])
def _multiply_tiles(
    x: tl.tensor,
    words: tl.tensor,
    block_scales: tl.tensor,
    table: tl.tensor,
    row_scales: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    sharing: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    block_scales_stride: tl.tensor,
    unpack: tl.constexpr,
    OFFSET: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
) -> None:
    matrix, output = tl.program_id(1), tl.program_id(0) * N + tl.arange(0, N)
    words += matrix.to(tl.int64) * stride
    if block_scales is not None:
        block_scales += matrix.to(tl.int64) * block_scales_stride
    row, count = tl.minimum(tl.program_id(0) * N + tl.arange(0, N * G) // G, outputs - 1), rows
    if members is not None:
        count = tl.load(members + matrix * (1 + rows))
    for start in range(tl.program_id(2) * M, count, tl.num_programs(2) * M):
        member = start + tl.arange(0, M)
        if members is None:
            item = tl.minimum(member, count - 1) * tl.num_programs(1) + matrix
        else:
            item = tl.load(members + matrix * (1 + rows) + 1 + tl.minimum(member, count - 1))
        inputs = x + (item // sharing * tl.cdiv(groups, G))[:, None] * (32 * G) + tl.arange(0, 32 * G)
        total = tl.zeros((M, N), tl.float32)
        for first in range(0, groups, G):
            group = tl.minimum(first + tl.arange(0, N * G) % G, groups - 1)
            quads, scales = unpack(words, block_scales, table, row, group, groups)
            total = tl.dot(tl.load(inputs + 32 * first), tl.trans(as_tile(quads, scales, OFFSET, N)), total)
        if row_scales is not None:
            total *= tl.load(row_scales + matrix * outputs + output, output < outputs)
        tl.store(out + item[:, None] * outputs + output, total, (member < count)[:, None] & (output < outputs))
