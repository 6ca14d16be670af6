"""Products with packed matrices, for dense layers and routed experts alike.

A "job" is one use of a matrix of a stack: by an attention head, or by one of a row's routed experts. An "item" is a row
of the result, which is one row of the step in one job.

Up to `FEW_ROWS` rows, each job streams its matrix past inputs that are rounded to int8, or past float32 inputs if the
weights are floats (matvec.py). With more, the items are grouped by matrix for the tensor cores (matmul.py).

A product may have several stacks, of different formats. Each one writes its own columns of the result.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats.table import GROUP
from rapidmoe.kernels.cuda.matmul import matmul, tile_groups
from rapidmoe.kernels.cuda.matvec import Inputs, matvec
from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.device import Routing
from rapidmoe.weights.quant_types import WORD_BYTES

FEW_ROWS = 8
_GROUPS_PER_PROGRAM = 32


class _InputLayout(NamedTuple):
    """Says in what form a kernel takes its inputs. Stacks that agree on it share them."""

    dtype: torch.dtype
    columns: int  # An input is padded with zeros to this length.
    column_of: Any  # This is `Format.column`.


def linear(x: Tensor, parts: Sequence[Packed]) -> Tensor:
    """Multiplies x [T, heads, inputs] by a matrix whose rows are divided equally among the heads."""
    rows, heads, _ = x.shape
    if heads > 1 and len(parts) > 1:
        raise ValueError("a matrix that is divided among heads must have one type")
    # The kernel for few rows is compiled for each number of them, so padding keeps the variants few.
    padded_rows = rows if rows > FEW_ROWS else triton.next_power_of_2(rows)
    stacks = [part.split_rows(heads) for part in parts]
    return _multiply(x, stacks, rows=padded_rows, jobs=heads, routing=None, factors=None)[:rows]


def routed(x: Tensor, routing: Routing, stacks: Sequence[Packed], weighted: bool) -> Tensor:
    """Multiplies each row by its K routed experts' matrices, and returns [T, K, outputs].

    x is [T, K, inputs], or [T, 1, inputs] if a row's experts share their input. If `weighted`, each product is scaled
    by its routing weight.
    """
    rows, top_k = routing.experts.shape
    return _multiply(x, stacks, rows=rows, jobs=top_k, routing=routing, factors=routing.weights if weighted else None)


def _multiply(
    x: Tensor, stacks: Sequence[Packed], *, rows: int, jobs: int, routing: Routing | None, factors: Tensor | None
) -> Tensor:
    """Returns the stacks' products side by side, [rows, jobs, outputs]. Any rows beyond those of x are zeros."""
    widths = [stack.rows for stack in stacks]
    out = x.new_empty(rows * jobs, sum(widths))
    if routing and rows > FEW_ROWS:
        out.zero_()  # `matmul` does not write an item of weight 0.

    layouts = [_input_layout(stack, rows) for stack in stacks]
    inputs = {layout: _prepare_inputs(x, layout, rows, factors) for layout in dict.fromkeys(layouts)}
    for stack, layout, columns in zip(stacks, layouts, out.split_with_sizes(widths, 1), strict=True):
        if rows > FEW_ROWS:
            matmul(inputs[layout].values, stack, columns, rows=rows, routing=routing)
        else:
            matvec(inputs[layout], stack, columns, rows=rows, routing=routing)
    return out.view(rows, jobs, -1)


def _input_layout(stack: Packed, rows: int) -> _InputLayout:
    format = stack.format
    if rows <= FEW_ROWS:
        return _InputLayout(torch.float32 if format.floats else torch.int8, stack.columns, format.column)
    tile_columns = tile_groups(format) * format.group_weights
    return _InputLayout(format.tile_dtype, triton.cdiv(stack.columns, tile_columns) * tile_columns, format.column)


def _prepare_inputs(x: Tensor, layout: _InputLayout, padded_rows: int, factors: Tensor | None) -> Inputs:
    """Reorders, pads and rounds x [T, heads, inputs], and returns `padded_rows` x heads inputs.

    Each is first multiplied by its value in `factors` [T, heads], if there are any.
    """
    rows, heads, inputs = x.shape
    groups = layout.columns // GROUP
    out = x.new_empty(padded_rows * heads, layout.columns, dtype=layout.dtype)
    scales = x.new_empty(len(out), groups) if layout.dtype == torch.int8 else None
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
        column_of=layout.column_of,
        PER_WORD=WORD_BYTES // layout.dtype.itemsize if padded_rows <= FEW_ROWS else None,
        GROUPS=_GROUPS_PER_PROGRAM,
    )
    return Inputs(values=out, scales=scales)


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
    PER_WORD: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Reorders and scales GROUPS runs of 32 values of one input. It writes int8 if there are `scales`, and else floats.

    For `matvec`, PER_WORD values make a word, and the words are laid out as `Inputs` says. For `matmul` it is None.
    """
    item = tl.program_id(0)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    position = 32 * group + tl.arange(0, 32)[None, :]
    column = column_of(position, inputs)
    exists = (column < inputs) & (item < rows * heads)
    values = tl.load(x + item // heads * row_stride + item % heads * head_stride + column, mask=exists, other=0.0)
    if factors is not None:
        values *= tl.load(factors + item)

    if scales is not None:
        # The maximum and the rounding both lose a NaN. The sum keeps it in the scale.
        scale = tl.max(tl.abs(values), 1, keep_dims=True) / 127 + tl.sum(values * 0, 1, keep_dims=True)
        values = tl.floor(values / tl.maximum(scale, 1e-37) + 0.5)
        tl.store(scales + item * groups + group, scale, mask=group < groups)
    if PER_WORD is not None:
        word = position // PER_WORD
        position = (word & 7) * groups * 4 + (word >> 3) * PER_WORD + position % PER_WORD
    tl.store(out + item * groups * 32 + position, values.to(out.dtype.element_ty), mask=group < groups)
