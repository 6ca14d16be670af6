"""Holds what the kernels with recurrent state share: finding a sequence's rows and slots.

Only the GPU knows those rows and slots, and a kernel cannot raise. So it ignores rows past the step's end, and treats a
slot that the state does not have as -1.
"""

import triton
import triton.language as tl

# These arguments vary with the step or the plan, so no kernel may be specialized on them.
STEP_SIZES = ["rows", "sequences", "slots"]
_SEQUENCES_AT_ONCE = tl.constexpr(32)


def most_chunks(rows: int, sequences: int, chunk_rows: int) -> int:
    """Returns how many programs `find_chunk` needs, whatever the sequences' lengths are."""
    return rows // chunk_rows + sequences


@triton.jit
def find_chunk(row_starts: tl.tensor, sequences: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Returns this program's sequence, and its chunk in that sequence. The chunk may lie past the sequence's end.

    The programs of sequence s begin at row_starts[s] // ROWS + s, which leaves each sequence enough, and at least one.
    """
    sequence = 0
    for first in range(1, sequences, _SEQUENCES_AT_ONCE):
        later = first + tl.arange(0, _SEQUENCES_AT_ONCE)
        first_program = tl.load(row_starts + later, later < sequences, 0) // ROWS + later
        sequence += tl.sum(((later < sequences) & (first_program <= tl.program_id(0))).to(tl.int32))
    chunk = tl.program_id(0) - (tl.load(row_starts + sequence) // ROWS + sequence)
    return sequence, tl.maximum(chunk, 0)


@triton.jit
def row_range(row_starts: tl.tensor, sequence: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Returns a sequence's first row and the row after its last."""
    first = tl.minimum(tl.maximum(tl.load(row_starts + sequence), 0), rows)
    end = tl.minimum(tl.maximum(tl.load(row_starts + sequence + 1), first), rows)
    return first, end


@triton.jit
def find_slot(state: tl.tensor, slot_number: tl.tensor, slots: tl.tensor, SLOT_SIZE: tl.constexpr) -> tl.tuple:
    """Returns the address of the slot whose number is stored at `slot_number`, and whether that slot exists."""
    slot = tl.load(slot_number)
    return state + slot.to(tl.int64) * SLOT_SIZE, (slot >= 0) & (slot < slots)
