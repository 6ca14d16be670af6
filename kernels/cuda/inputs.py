"""Brings the inputs of a product into the form that its kernel takes.

That is a launch of its own, unless the kernel that computed the values has also written them rounded. Such a *rounded
copy* is found by the identity of the tensor that it was made with, so a view of that tensor has none.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from rapidmoe.kernels.cuda.formats.table import GROUP, same_column
from rapidmoe.kernels.cuda.ptx import load_eight
from rapidmoe.weights.quant_types import WORD_BYTES

FEW_ROWS = 8
NO_COPY: dict[str, Tensor | None] = {"rounded": None, "rounded_scales": None}
_GROUPS_PER_PROGRAM = 32
_rounded_copies: Any = WeakIdKeyDictionary()


class InputLayout(NamedTuple):
    """Says in what form a kernel takes its inputs."""

    dtype: torch.dtype
    columns: int  # An input is padded with zeros to this length.
    column_of: Any  # This is `Format.column`.


class Inputs(NamedTuple):
    """Holds the inputs of a product, in the order of the unpacked weights.

    Attributes:
        values: [inputs, columns] of floats or of int8. For `matvec`, a group's inputs are eight words. An input holds
            every group's first word, then every group's second, and so on, so that a warp's loads are coalesced.
        scales: [inputs, groups], if the values are int8.
    """

    values: Tensor
    scales: Tensor | None


def rounded_copy(result: Tensor, column_of: Any = same_column) -> dict[str, Tensor | None]:
    """Allocates a rounded copy of `result`, and returns the arguments of the kernel that has to fill both.

    They are None if no product would use the copy. `result` must not be changed afterwards.
    """
    if result.ndim != 2 or len(result) > FEW_ROWS or result.shape[1] % GROUP:
        return NO_COPY
    layout = InputLayout(torch.int8, result.shape[1], column_of)
    copy = _empty_inputs(result, layout, triton.next_power_of_2(len(result)))
    _rounded_copies[result] = layout, copy
    return {"rounded": copy.values, "rounded_scales": copy.scales}


def prepare(x: Tensor, layout: InputLayout, padded_rows: int, factors: Tensor | None) -> Inputs:
    """Reorders, pads and rounds x [T, inputs] or [T, heads, inputs], and returns `padded_rows` x heads inputs.

    Each is first multiplied by its value in `factors` [T, heads], if there are any. Those past T may hold anything.
    """
    copy_layout, copy = _rounded_copies.get(x, (None, None))
    if copy_layout == layout and factors is None:
        return Inputs(copy.values[:padded_rows], copy.scales[:padded_rows])

    x = x if x.ndim == 3 else x[:, None]
    rows, heads, inputs = x.shape
    groups = layout.columns // GROUP
    out = _empty_inputs(x, layout, padded_rows * heads)
    _prepare[len(out.values), triton.cdiv(groups, _GROUPS_PER_PROGRAM)](
        x=x,
        factors=factors,
        out=out.values,
        scales=out.scales,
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
    return out


def _empty_inputs(like: Tensor, layout: InputLayout, count: int) -> Inputs:
    scales = like.new_empty(count, layout.columns // GROUP) if layout.dtype == torch.int8 else None
    return Inputs(like.new_empty(count, layout.columns, dtype=layout.dtype), scales)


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
    _store_groups(values, out, scales, item, group, groups, PER_WORD)


@triton.jit
def store_rounded(
    values: tl.tensor, rounded: tl.tensor, scales: tl.tensor, row: tl.tensor, first: tl.tensor, size: tl.tensor
) -> None:
    """Writes a run of a row's values, from position `first` on, to its rounded copy if there is one.

    The run is whole groups, of which those past the row's `size` are dropped.
    """
    if rounded is not None:
        GROUPS: tl.constexpr = values.numel // 32
        group = first // 32 + tl.arange(0, GROUPS)[:, None]
        _store_groups(tl.reshape(values, (GROUPS, 32)), rounded, scales, row, group, size // 32, 4)


@triton.jit
def _store_groups(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    item: tl.tensor,
    group: tl.tensor,
    groups: tl.tensor,
    PER_WORD: tl.constexpr,
) -> None:
    """Writes `values` [n, 32] as the groups numbered `group` [n, 1] of one input."""
    position = 32 * group + tl.arange(0, 32)[None, :]
    if scales is not None:
        # The maximum and the rounding both lose a NaN. The sum keeps it in the scale.
        scale = tl.max(tl.abs(values), 1, keep_dims=True) / 127 + tl.sum(values * 0, 1, keep_dims=True)
        values = tl.floor(values / tl.maximum(scale, 1e-37) + 0.5)
        tl.store(scales + item * groups + group, scale, mask=group < groups)
    if PER_WORD is not None:
        word = position // PER_WORD
        position = (word & 7) * groups * 4 + (word >> 3) * PER_WORD + position % PER_WORD
    tl.store(out + item * groups * 32 + position, values.to(out.dtype.element_ty), mask=group < groups)


@triton.jit
def round_in_registers(floats: tl.tensor) -> tl.tuple:
    """Rounds the group of floats at each address as `prepare` would. Returns its eight quads, and its scale."""
    values = load_eight(floats) + load_eight(floats + 8) + load_eight(floats + 16) + load_eight(floats + 24)
    largest = tl.abs(values[0])
    for i in tl.static_range(1, 32):
        largest = tl.maximum(largest, tl.abs(values[i]), propagate_nan=tl.PropagateNan.ALL)
    scale = largest / 127
    inverse = 1 / tl.maximum(scale, 1e-37)
    quads = ()
    for word in tl.static_range(8):
        quad = tl.zeros(scale.shape, tl.int32)
        for byte in tl.static_range(4):
            quad |= (tl.floor(values[4 * word + byte] * inverse + 0.5).to(tl.int32) & 0xFF) << (8 * byte)
        quads += (quad,)
    return quads, scale
