"""Keeps a sequence's latest tokens in a slot of recurrent state, for windows and pools.

A slot is a ring [length, width], in which the token at position p has row p % length. A token is one vector or two side
by side: keys and any values, or a pool's values and any gates. So a decode step that keeps its slot writes one row.

Kernels only read the ring, and take the step's own tokens from their inputs. `save` is launched after them, and so no
program can overwrite a row that another has yet to read.
"""

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.cuda.recurrent import find_slot, row_range

_SAVE_ROWS = 8
_SAVE_BLOCK = 256


def check_ring(first: Tensor, second: Tensor | None, state: Tensor) -> None:
    """Raises ValueError unless `state` holds rings of tokens that are a row of `first` and then of any `second`."""
    vectors = [first] if second is None else [first, second]
    for each in vectors:
        check_shape("the step's tokens", each, tuple(first.shape), strided_rows=True)
    check_shape("state", state, (*state.shape[:2], len(vectors) * first.shape[1]))


@triton.jit
def load_recent(
    step: tl.tensor,
    step_stride: tl.tensor,
    ring: tl.tensor,
    has_ring: tl.tensor,
    row: tl.tensor,
    first_row: tl.tensor,
    position: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns these columns of a sequence's tokens, whose `row` and `position` are [tokens, 1].

    A token whose row would lie before the sequence's `first_row` comes from the ring, or is zeros if there is none.
    """
    in_step = row >= first_row
    source = tl.where(in_step, step + row.to(tl.int64) * step_stride, ring + position % LENGTH * WIDTH)
    return tl.load(source + column, mask & (in_step | has_ring), 0.0)


def save(first: Tensor, second: Tensor | None, state: Tensor, batch: Batch) -> None:
    """Writes each sequence's ring, as it is after the step's tokens, to the slot that the batch names."""
    rows, size = first.shape
    slots, length, width = state.shape
    _save_ring[len(batch.read_slots), triton.cdiv(length, _SAVE_ROWS), triton.cdiv(size, _SAVE_BLOCK)](
        first=first,
        second=second,
        state=state,
        positions=batch.positions,
        row_starts=batch.row_starts,
        read_slots=batch.read_slots,
        write_slots=batch.write_slots,
        rows=rows,
        slots=slots,
        first_stride=first.stride(0),
        second_stride=0 if second is None else second.stride(0),
        SIZE=size,
        LENGTH=length,
        WIDTH=width,
        ROWS=_SAVE_ROWS,
        BLOCK=_SAVE_BLOCK,
        maxnreg=128,
    )


@triton.jit(do_not_specialize=["rows", "slots"])
def _save_ring(
    first: tl.tensor,
    second: tl.tensor,
    state: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    read_slots: tl.tensor,
    write_slots: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    first_stride: tl.tensor,
    second_stride: tl.tensor,
    SIZE: tl.constexpr,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one block of one sequence's ring. It reads the old ring only if that is in another slot."""
    sequence = tl.program_id(0)
    new_ring, has_new_ring = find_slot(state, write_slots + sequence, slots, LENGTH * WIDTH)
    if not has_new_ring:
        return
    old_ring, has_old_ring = find_slot(state, read_slots + sequence, slots, LENGTH * WIDTH)
    moves = tl.load(read_slots + sequence) != tl.load(write_slots + sequence)
    first_row, end_row = row_range(row_starts, sequence, rows)
    last_position = tl.load(positions + end_row - 1, end_row > first_row, 0)

    place = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    age = (last_position + LENGTH - place) % LENGTH  # The latest token of each place is this far before the last.
    row = end_row - 1 - age
    written = (place < LENGTH) & ((row >= first_row) | moves) & (column < SIZE)
    target = new_ring + place * WIDTH + column
    tokens = load_recent(
        first, first_stride, old_ring, has_old_ring, row, first_row, place, column, written, LENGTH, WIDTH
    )
    tl.store(target, tokens, written)
    if second is not None:
        tokens = load_recent(
            second, second_stride, old_ring + SIZE, has_old_ring, row, first_row, place, column, written, LENGTH, WIDTH
        )
        tl.store(target + SIZE, tokens, written)
