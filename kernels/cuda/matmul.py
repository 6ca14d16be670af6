"""Products with many rows, on the tensor cores. Items are grouped by matrix, and weights are unpacked to floats.

The terms *job* and *item* are defined in products.py, and *group* in formats/__init__.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats.table import Format
from rapidmoe.kernels.cuda.formats.tiles import as_tile
from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.device import Routing

# These give the sizes of the tile that the tensor cores take at a time.
_TILE_ROW_BYTES = 256  # Longer rows would not fit into every GPU's shared memory.
EXPERT_ITEMS = 32  # An expert gets only a few of a step's rows.
_DENSE_ITEMS = 64
_TILE_OUTPUTS = 64


def tile_groups(format: Format) -> int:
    """Returns the number of groups in one row of a tile."""
    return _TILE_ROW_BYTES // format.tile_dtype.itemsize // format.group_weights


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


def matmul(x: Tensor, stack: Packed, out: Tensor, *, rows: int, routing: Routing | None) -> None:
    """Multiplies each of `rows` rows by its jobs' matrices of the stack, into `out` [rows x jobs, outputs].

    A row's job j uses matrix j or, with a `routing`, the matrix of its j-th routed expert. An item of weight 0 is not
    written. x has one input for each item or one for each row, in the format's `tile_dtype` and padded to whole tiles.
    """
    matrices, outputs, _ = stack.words.shape
    if routing:
        # Only the GPU knows how many items an expert has, so one program loops over them all.
        members = members_by_expert(routing, matrices)
        tile_items = EXPERT_ITEMS
        item_programs = 1
    else:
        members = None
        tile_items = _DENSE_ITEMS
        item_programs = triton.cdiv(rows, _DENSE_ITEMS)

    _multiply_tiles[triton.cdiv(outputs, _TILE_OUTPUTS), matrices, item_programs](
        x=x,
        members=members,
        out=out,
        rows=rows,
        items_per_input=len(out) // len(x),
        out_stride=out.stride(0),
        **stack.arguments(),
        ITEMS=tile_items,
        OUTPUTS=_TILE_OUTPUTS,
        GROUPS=tile_groups(stack.format),
        GROUP=stack.format.group_weights,
        num_stages=2,
    )


@triton.jit(
    do_not_specialize=["rows", "items_per_input", "outputs", "out_stride", "groups", "block_scales_stride"],
    do_not_specialize_on_alignment=["out"],
)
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
    out_stride: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    block_scales_stride: tl.tensor,
    unpack: tl.constexpr,
    FLOATS: tl.constexpr,
    OFFSET: tl.constexpr,
    ITEMS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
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
        inputs = x + first_tile[:, None] * (GROUP * GROUPS) + tl.arange(0, GROUP * GROUPS)

        total = tl.zeros((ITEMS, OUTPUTS), tl.float32)
        for first_group in range(0, groups, GROUPS):
            lane_group = tl.minimum(first_group + lane % GROUPS, groups - 1)
            unpacked = unpack(words, block_scales, table, lane_row, lane_group, groups)
            input_tile = tl.load(inputs + GROUP * first_group)
            weights = as_tile(unpacked, FLOATS, OFFSET, OUTPUTS, input_tile.dtype)
            total = tl.dot(input_tile, tl.trans(weights), total, input_precision="tf32")
        if row_scales is not None:
            total *= tl.load(row_scales + matrix * outputs + output, mask=output < outputs)
        exists = (member < count)[:, None] & (output < outputs)
        tl.store(out + item[:, None] * out_stride + output, total, mask=exists)
