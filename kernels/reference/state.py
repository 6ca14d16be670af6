"""Walks the sequences of a step that keeps recurrent state."""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from rapidmoe.kernels.batch import Batch


def each_sequence(state: Tensor, batch: Batch) -> Iterator[tuple[slice, Tensor, int]]:
    """Yields each sequence's rows, its state before the step, and the slot that it writes.

    That slot is -1 if the state is to be dropped.
    """
    spans = pairwise(batch.row_starts.tolist())
    for (first, end), read, write in zip(spans, batch.read_slots.tolist(), batch.write_slots.tolist(), strict=True):
        before = state[read] if read >= 0 else state.new_zeros(state.shape[1:])
        yield slice(first, end), before, write
