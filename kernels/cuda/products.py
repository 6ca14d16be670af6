"""Products with packed matrices, for dense layers and routed experts alike.

A "job" is one use of a matrix of a stack: by an attention head, or by one of a row's routed experts. An "item" is a row
of the result, which is one row of the step in one job.

Up to `FEW_ROWS` rows, each job streams its matrix past inputs that are rounded to int8, or past float32 inputs if the
weights are floats (matvec.py). With more, the items are grouped by matrix for the tensor cores (matmul.py).

A product may have several stacks, of different formats. Each one writes its own columns of the result.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from rapidmoe.kernels.cuda.inputs import FEW_ROWS, InputLayout, prepare
from rapidmoe.kernels.cuda.matmul import matmul, tile_groups
from rapidmoe.kernels.cuda.matvec import matvec, matvec_by_head
from rapidmoe.kernels.cuda.packing import Packed, PackedMatrix
from rapidmoe.kernels.cuda.rows import add
from rapidmoe.kernels.device import Routing


def linear(x: Tensor, matrix: PackedMatrix) -> Tensor:
    """Implements `DenseOps.linear`."""
    if x.ndim == 3:
        return linear_by_head(x, matrix).view(*x.shape[:2], -1)
    return _multiply(x, matrix, rows=_padded(len(x)), jobs=1)[: len(x)]


def add_linear(onto: Tensor, x: Tensor, matrix: PackedMatrix) -> Tensor:
    """Implements `DenseOps.add_linear`."""
    if len(x) > FEW_ROWS:
        return add(onto, linear(x, matrix))
    return _multiply(x, matrix, rows=_padded(len(x)), jobs=1, onto=onto)[: len(x)]


def linear_by_head(x: Tensor, matrix: PackedMatrix) -> Tensor:
    """Multiplies x [T, heads, inputs] by a matrix whose rows are divided equally among the heads.

    The heads' results lie side by side, [T, outputs].
    """
    rows, heads, inputs = x.shape
    if len(matrix) > 1:
        raise ValueError("a matrix that is divided among heads must have one type")
    stack = matrix[0].split_rows(heads)
    if rows == 1 and not stack.format.floats and stack.columns == inputs:
        return matvec_by_head(x, stack)
    return _multiply(x, [stack], rows=_padded(rows), jobs=heads).view(-1, matrix[0].rows)[:rows]


def routed(x: Tensor, routing: Routing, stacks: Sequence[Packed], weighted: bool) -> Tensor:
    """Multiplies each row by its K routed experts' matrices, and returns [T, K, outputs].

    x is [T, K, inputs], or [T, inputs] if a row's experts share their input. If `weighted`, each product is scaled by
    its routing weight.
    """
    rows, top_k = routing.experts.shape
    factors = routing.weights if weighted else None
    return _multiply(x, stacks, rows=rows, jobs=top_k, routing=routing, factors=factors).view(rows, top_k, -1)


def _padded(rows: int) -> int:
    """Rounds a few rows up, because their kernel is compiled for each number of them."""
    return rows if rows > FEW_ROWS else int(triton.next_power_of_2(rows))


def _multiply(
    x: Tensor,
    stacks: Sequence[Packed],
    *,
    rows: int,
    jobs: int,
    routing: Routing | None = None,
    factors: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    """Returns the stacks' products side by side, [rows x jobs, outputs]. Only a few rows can be added `onto` others."""
    widths = [stack.rows for stack in stacks]
    out = x.new_empty(rows * jobs, sum(widths))
    if routing and rows > FEW_ROWS:
        out.zero_()  # `matmul` does not write an item of weight 0.

    layouts = [_input_layout(stack, rows) for stack in stacks]
    inputs = {layout: prepare(x, layout, rows, factors) for layout in dict.fromkeys(layouts)}
    first = 0
    for stack, layout in zip(stacks, layouts, strict=True):
        columns = slice(first, first + stack.rows)
        if rows > FEW_ROWS:
            matmul(inputs[layout].values, stack, out[:, columns], rows=rows, routing=routing)
        else:
            addend = None if onto is None else onto[:, columns]
            matvec(inputs[layout], stack, out[:, columns], rows=rows, routing=routing, onto=addend)
        first = columns.stop
    return out


def _input_layout(stack: Packed, rows: int) -> InputLayout:
    format = stack.format
    if rows <= FEW_ROWS:
        return InputLayout(torch.float32 if format.floats else torch.int8, stack.columns, format.column)
    tile_columns = tile_groups(format) * format.group_weights
    return InputLayout(format.tile_dtype, triton.cdiv(stack.columns, tile_columns) * tile_columns, format.column)
