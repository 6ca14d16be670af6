"""Pools groups of tokens into entries, and writes those to their pages. `ring.py` keeps a pool's latest tokens."""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda import ring
from rapidmoe.kernels.cuda.groups import find_entry
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.cuda.recurrent import find_slot, row_range
from rapidmoe.kernels.cuda.ring import load_recent
from rapidmoe.kernels.sparse import EntryCache

_POOL_VALUES = 2048  # A program holds about this many: some columns of all the tokens that an entry covers.
_APPEND_BLOCK = 512


def pool(
    values: Tensor, gates: Tensor | None, bias: Tensor | None, state: Tensor, batch: Batch, group_tokens: int
) -> Tensor:
    """Implements `DenseOps.pool`."""
    rows, columns = values.shape
    ring.check_ring(values, gates, state)
    slots, span, width = state.shape
    if span not in (group_tokens, 2 * group_tokens):
        raise ValueError(f"a pool's state must span one or two groups of {group_tokens} tokens, not {span} tokens")
    if columns % (span // group_tokens):
        raise ValueError(f"a pool that spans two groups needs an even number of columns, not {columns}")
    if (gates is None) != (bias is None):
        raise ValueError("a pool must have both gates and a bias, or neither")
    if bias is not None:
        check_shape("bias", bias, (group_tokens, columns))

    size = columns // (span // group_tokens)
    span_block = triton.next_power_of_2(span)
    block = min(triton.cdiv(_POOL_VALUES, span_block), triton.next_power_of_2(size))
    out = values.new_empty(rows, size)
    _pool[rows, triton.cdiv(size, block)](
        values=values,
        gates=gates,
        bias=bias,
        state=state,
        positions=batch.positions,
        sequences=batch.sequences,
        row_starts=batch.row_starts,
        read_slots=batch.read_slots,
        out=out,
        slots=slots,
        value_stride=values.stride(0),
        gate_stride=0 if gates is None else gates.stride(0),
        GROUP_TOKENS=group_tokens,
        SPAN=span,
        COLUMNS=columns,
        WIDTH=width,
        SIZE=size,
        SPAN_BLOCK=span_block,
        BLOCK=block,
        maxnreg=128,
    )
    ring.save(values, gates, state, batch)
    return out


@triton.jit(do_not_specialize=["slots"])
def _pool(
    values: tl.tensor,
    gates: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    row_starts: tl.tensor,
    read_slots: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    value_stride: tl.tensor,
    gate_stride: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    SPAN: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one block of one row's entry, which has `SIZE` values. `gates` and `bias` are None for a mean."""
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    length = tl.load(positions + row) + 1
    if length % GROUP_TOKENS != 0:
        tl.store(out + row * SIZE + i, 0.0, i < SIZE)
        return
    sequence = tl.load(sequences + row)
    first_row, _ = row_range(row_starts, sequence, tl.num_programs(0))
    value_ring, has_ring = find_slot(state, read_slots + sequence, slots, SPAN * WIDTH)

    token = tl.arange(0, SPAN_BLOCK)[:, None]
    token_row = row + 1 - SPAN + token
    position = length - SPAN + token
    exists = (token < SPAN) & (position >= 0)
    column = token // GROUP_TOKENS * SIZE + i[None, :]  # Each group of the span gives its own part of the columns.
    mask = exists & (i[None, :] < SIZE)
    pooled = load_recent(
        values, value_stride, value_ring, has_ring, token_row, first_row, position, column, mask, SPAN, WIDTH
    )
    if gates is None:
        weights = exists.to(tl.float32)
    else:
        logits = load_recent(
            gates,
            gate_stride,
            value_ring + COLUMNS,
            has_ring,
            token_row,
            first_row,
            position,
            column,
            mask,
            SPAN,
            WIDTH,
        )
        logits += tl.load(bias + token % GROUP_TOKENS * COLUMNS + column, mask, 0.0)
        logits = tl.where(exists, logits, float("-inf"))
        weights = tl.exp(logits - tl.max(logits, 0)[None, :])
    tl.store(out + row * SIZE + i, tl.sum(weights * pooled, 0) / tl.sum(weights, 0), i < SIZE)


def append_entries(x: Tensor, entries: EntryCache, batch: Batch) -> None:
    """Implements `DenseOps.append_entries`."""
    rows = len(batch.positions)
    width = entries.values.shape[2]
    check_shape("x", x, (rows, width), strided_rows=True)
    _append_entries[rows, triton.cdiv(width, _APPEND_BLOCK)](
        x=x,
        entries=entries.values,
        positions=batch.positions,
        sequences=batch.sequences,
        tables=batch.page_tables,
        table_stride=batch.page_tables.stride(0),
        x_stride=x.stride(0),
        GROUP_TOKENS=entries.group_tokens,
        WIDTH=width,
        BLOCK=_APPEND_BLOCK,
    )


@triton.jit(do_not_specialize=["table_stride"])
def _append_entries(
    x: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    x_stride: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one block of one row to its page, if the row ends a group."""
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row)
    ends_group = (position + 1) % GROUP_TOKENS == 0
    table = tables + tl.load(sequences + row) * table_stride
    start = find_entry(table, position // GROUP_TOKENS, ends_group, GROUP_TOKENS) * WIDTH
    written = ends_group & (i < WIDTH)
    tl.store(entries + start + i, tl.load(x + row * x_stride + i, written).to(tl.bfloat16), written)
