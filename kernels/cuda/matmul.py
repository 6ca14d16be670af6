"""Products with many rows, on the tensor cores. Items are grouped by matrix, and weights are unpacked to bf16.

The terms *job* and *item* are defined in products.py, and *group* in formats.py.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats import as_tile
from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.device import Routing

# These give the sizes of the tile that the tensor cores take at a time.
TILE_GROUPS = 4
EXPERT_ITEMS = 32  # An expert gets only a few of a step's rows.
_DENSE_ITEMS = 64
_TILE_OUTPUTS = 64


def members_by_expert(routing: Routing, experts: int) -> Tensor:
    """Returns [E, 1 + T]: for each expert, how often it was routed to, and then where.

    Each of those items is an index into the flattened routing [T, K]. Those of weight 0 are left out, and the rest of
    an expert's row is not written.
    """
    members = routing.experts.new_empty(experts, 1 + len(routing.experts))
    _list_members[(experts,)](
        experts=routing.experts,
        routing_weights=routing.weights,
        members=members,
        items=routing.experts.numel(),
        stride=members.stride(0),
        BLOCK=1024,
    )
    return members


@triton.jit(do_not_specialize=["items", "stride"])
def _list_members(
    experts: tl.tensor,
    routing_weights: tl.tensor,
    members: tl.tensor,
    items: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Lists one expert's items in order, leaving out those of weight 0."""
    expert = tl.program_id(0)
    members += expert * stride
    count = 0
    for first_item in range(0, items, BLOCK):
        item = first_item + tl.arange(0, BLOCK)
        is_member = tl.load(experts + item, mask=item < items, other=-1) == expert
        is_member &= tl.load(routing_weights + item, mask=item < items, other=0.0) != 0
        tl.store(members + count + tl.cumsum(is_member.to(tl.int32), 0), item, mask=is_member)
        count += tl.sum(is_member.to(tl.int32))
    tl.store(members, count)


def matmul(x: Tensor, stack: Packed, *, rows: int, jobs: int, routing: Routing | None) -> Tensor:
    """Multiplies each of `rows` rows by `jobs` matrices of the stack, and returns [rows x jobs, outputs].

    A row's job j uses matrix j or, with a `routing`, the matrix of its j-th routed expert. x is bf16, as
    `products._as_bf16` prepares it, with one input for each item or one for each row.
    """
    matrices, outputs, _ = stack.words.shape
    if routing:
        # Only the GPU knows how many items an expert has, so one program loops over them all.
        members = members_by_expert(routing, matrices)
        tile_items = EXPERT_ITEMS
        item_programs = 1
        out = x.new_zeros(rows * jobs, outputs, dtype=torch.float32)  # No program writes an item of weight 0.
    else:
        members = None
        tile_items = _DENSE_ITEMS
        item_programs = triton.cdiv(rows, _DENSE_ITEMS)
        out = x.new_empty(rows * jobs, outputs, dtype=torch.float32)

    _multiply_tiles[triton.cdiv(outputs, _TILE_OUTPUTS), matrices, item_programs](
        x=x,
        words=stack.words,
        block_scales=stack.block_scales,
        table=stack.table,
        row_scales=stack.row_scales,
        members=members,
        out=out,
        rows=rows,
        items_per_input=len(out) // len(x),
        outputs=outputs,
        groups=stack.groups,
        stride=stack.stride,
        block_scales_stride=stack.block_scales_stride,
        unpack=stack.format.unpack,
        OFFSET=stack.format.offset,
        ITEMS=tile_items,
        OUTPUTS=_TILE_OUTPUTS,
        GROUPS=TILE_GROUPS,
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize=["rows", "items_per_input", "outputs", "groups", "block_scales_stride"])
def _multiply_tiles(
    x: tl.tensor,
    words: tl.tensor,
    block_scales: tl.tensor,
    table: tl.tensor,
    row_scales: tl.tensor,
    members: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    items_per_input: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    block_scales_stride: tl.tensor,
    unpack: tl.constexpr,
    OFFSET: tl.constexpr,
    ITEMS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Computes OUTPUTS outputs of one matrix, for ITEMS of its items at a time.

    Past an edge it reads the last row, group or item again. The inputs' padding of zeros cancels a repeated group.
    """
    matrix = tl.program_id(1)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    words += matrix.to(tl.int64) * stride
    if block_scales is not None:
        block_scales += matrix.to(tl.int64) * block_scales_stride
    lane = tl.arange(0, OUTPUTS * GROUPS)
    lane_row = tl.minimum(tl.program_id(0) * OUTPUTS + lane // GROUPS, outputs - 1)
    count = rows
    if members is not None:
        members += matrix * (1 + rows)
        count = tl.load(members)

    for first_member in range(tl.program_id(2) * ITEMS, count, tl.num_programs(2) * ITEMS):
        member = first_member + tl.arange(0, ITEMS)
        if members is None:
            item = tl.minimum(member, count - 1) * tl.num_programs(1) + matrix
        else:
            item = tl.load(members + 1 + tl.minimum(member, count - 1))
        first_tile = item // items_per_input * tl.cdiv(groups, GROUPS)
        inputs = x + first_tile[:, None] * (32 * GROUPS) + tl.arange(0, 32 * GROUPS)

        total = tl.zeros((ITEMS, OUTPUTS), tl.float32)
        for first_group in range(0, groups, GROUPS):
            lane_group = tl.minimum(first_group + lane % GROUPS, groups - 1)
            quads, scales = unpack(words, block_scales, table, lane_row, lane_group, groups)
            input_tile = tl.load(inputs + 32 * first_group)
            total = tl.dot(input_tile, tl.trans(as_tile(quads, scales, OFFSET, OUTPUTS)), total)
        if row_scales is not None:
            total *= tl.load(row_scales + matrix * outputs + output, mask=output < outputs)
        tl.store(out + item[:, None] * outputs + output, total, mask=(member < count)[:, None] & (output < outputs))
