"""Products with packed matrices, for dense layers and routed experts alike.

A "job" is one use of a matrix of a stack: by an attention head, or by one of a row's routed experts. An "item" is a row
of the result, which is one row of the step in one job.

Up to `FEW_ROWS` rows, the inputs are rounded to int8, and each job streams its matrix through dp4a (matvec.py). With
more, the items are grouped by matrix, and the weights are unpacked to bf16 for the tensor cores (matmul.py).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats import GROUP
from rapidmoe.kernels.cuda.matmul import TILE_GROUPS, matmul
from rapidmoe.kernels.cuda.matvec import Int8Inputs, matvec
from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.device import Routing

FEW_ROWS = 8
_GROUPS_PER_PROGRAM = 32


def linear(x: Tensor, matrix: Packed) -> Tensor:
    """Multiplies x [T, heads, inputs] by a matrix whose rows are divided equally among the heads."""
    rows, heads, _ = x.shape
    stack = matrix.split_rows(heads)
    if rows > FEW_ROWS:
        out = matmul(_as_bf16(x, stack), stack, rows=rows, jobs=heads, routing=None)
        return out.view(rows, heads, -1)
    # The kernel is compiled for each number of rows, so padding keeps the variants few.
    padded_rows = triton.next_power_of_2(rows)
    out = matvec(_as_int8(x, stack, padded_rows), stack, rows=padded_rows, jobs=heads, routing=None)
    return out.view(padded_rows, heads, -1)[:rows]


def routed(x: Tensor, routing: Routing, stack: Packed, weighted: bool) -> Tensor:
    """Multiplies each row by its K routed experts' matrices, and returns [T, K, outputs].

    x is [T, K, inputs], or [T, 1, inputs] if a row's experts share their input. If `weighted`, each product is scaled
    by its routing weight.
    """
    rows, top_k = routing.experts.shape
    factors = routing.weights if weighted else None
    if rows > FEW_ROWS:
        out = matmul(_as_bf16(x, stack, factors), stack, rows=rows, jobs=top_k, routing=routing)
    else:
        # Rows seldom share an expert, so every item is a job of its own.
        out = matvec(_as_int8(x, stack, rows, factors), stack, rows=1, jobs=rows * top_k, routing=routing)
    return out.view(rows, top_k, -1)


def _as_bf16(x: Tensor, stack: Packed, factors: Tensor | None = None) -> Tensor:
    """Returns the inputs in the order of the unpacked weights, padded with zeros to whole tiles.

    x is [T, heads, inputs], and the result has one row for each head of each row. Each of those is multiplied by its
    value in `factors` [T, heads], if there are any.
    """
    rows, heads, _ = x.shape
    groups = triton.cdiv(stack.groups, TILE_GROUPS) * TILE_GROUPS
    out = x.new_empty(rows * heads, groups * GROUP, dtype=torch.bfloat16)
    _launch_prepare(x, stack, factors=factors, out=out, scales=None)
    return out


def _as_int8(x: Tensor, stack: Packed, padded_rows: int, factors: Tensor | None = None) -> Int8Inputs:
    """Rounds the inputs to int8, in the order of the unpacked weights. Any rows beyond those of x are zeros.

    x is [T, heads, inputs], and the result has `padded_rows` x heads inputs. Each is first multiplied by its value in
    `factors` [T, heads], if there are any.
    """
    _, heads, _ = x.shape
    out = x.new_empty(padded_rows * heads, stack.groups * GROUP, dtype=torch.int8)
    scales = x.new_empty(padded_rows * heads, stack.groups)
    _launch_prepare(x, stack, factors=factors, out=out, scales=scales)
    return Int8Inputs(quads=out.view(torch.int32), scales=scales)


def _launch_prepare(x: Tensor, stack: Packed, *, factors: Tensor | None, out: Tensor, scales: Tensor | None) -> None:
    """Fills `out` with x in the order of the stack's unpacked weights: as int8 with `scales`, or else as bf16."""
    rows, heads, inputs = x.shape
    groups = out.shape[1] // GROUP
    _prepare[len(out), triton.cdiv(groups, _GROUPS_PER_PROGRAM)](
        x=x,
        factors=factors,
        out=out,
        scales=scales,
        rows=rows,
        heads=heads,
        inputs=inputs,
        row_stride=x.stride(0),
        head_stride=x.stride(1),
        groups=groups,
        column_of=stack.format.column,
        GROUPS=_GROUPS_PER_PROGRAM,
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
    GROUPS: tl.constexpr,
) -> None:
    """Reorders and scales some groups of one input. It writes `Int8Inputs` if there are `scales`, and else bf16."""
    item = tl.program_id(0)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    position = tl.arange(0, 32)[None, :]
    column = column_of(32 * group + position)
    exists = (column < inputs) & (item < rows * heads)
    values = tl.load(x + item // heads * row_stride + item % heads * head_stride + column, mask=exists, other=0.0)
    if factors is not None:
        values *= tl.load(factors + item)

    if scales is None:
        tl.store(out + (item * groups + group) * 32 + position, values.to(tl.bfloat16), mask=group < groups)
    else:
        # The maximum and the rounding both lose a NaN. The sum keeps it in the scale.
        scale = tl.max(tl.abs(values), 1, keep_dims=True) / 127 + tl.sum(values * 0, 1, keep_dims=True)
        rounded = tl.floor(values / tl.maximum(scale, 1e-37) + 0.5).to(tl.int8)
        quad = (8 * item + (position >> 2)) * groups + group
        tl.store(out + quad * 4 + (position & 3), rounded, mask=group < groups)
        tl.store(scales + item * groups + group, scale, mask=group < groups)
