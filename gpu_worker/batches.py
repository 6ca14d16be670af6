"""Lays out a step's segments as the tensors that a device reads."""

from dataclasses import replace
from enum import IntEnum
from itertools import accumulate

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray

from rapidmoe.kernels.batch import Batch, Chunk
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.protocols.steps import COUNTS, MAX_PRECEDING_TOKENS, NO_SLOT, Segment

# From about this many rows on, every kind of attention gains by taking them together.
_MIN_CHUNK_ROWS = 96

RowCounts = NDArray[np.int32]  # [rows, COUNTS]: each row's `Counts`


class CountColumn(IntEnum):
    """Names the columns of `RowCounts`, which are the fields of `Counts` in their order."""

    REFINED = 0
    MISSED = 1
    COPIED = 2
    PREFETCHED = 3


def zero_counts(rows: int) -> RowCounts:
    return np.zeros((rows, COUNTS), np.int32)


def only_decodes(segments: list[Segment]) -> bool:
    """Tells whether every segment goes on from a sampled token, with or without drafts."""
    return all(segment.phase == "decode" for segment in segments)


def split_segment(segment: Segment, rows: int) -> list[Segment]:
    """Cuts a segment into pieces of at most `rows` tokens. Each goes on from the state that the one before wrote."""
    return [
        structs.replace(
            segment,
            tokens=segment.tokens[first : first + rows],
            start=segment.start + first,
            read_slot=segment.write_slot if first else segment.read_slot,
            page_copy=None if first else segment.page_copy,
            preceding_tokens=(segment.preceding_tokens + segment.tokens[:first])[-MAX_PRECEDING_TOKENS:],
        )
        for first in range(0, len(segment.tokens), rows)
    ]


def empty_batch(rows: int, sequences: int, pages: int, layers: int, urgent: bool) -> Batch:
    """Returns a batch to be filled in. `pages` is the width of its page tables; `layers` counts MoE layers.

    Until then, every row belongs to sequence 0 and has thresholds of 0, which refine everything. `urgent` has the CPU
    workers answer its requests before those of prefill.
    """
    row_starts = torch.zeros(sequences + 1, dtype=torch.int32)
    row_starts[-1] = rows
    return Batch(
        positions=torch.zeros(rows, dtype=torch.int32),
        sequences=torch.zeros(rows, dtype=torch.int32),
        row_starts=row_starts,
        page_tables=torch.zeros(sequences, pages, dtype=torch.int32),
        read_slots=torch.full((sequences,), NO_SLOT, dtype=torch.int32),
        write_slots=torch.full((sequences,), NO_SLOT, dtype=torch.int32),
        thresholds=torch.zeros(layers, rows),
        refined=torch.zeros(rows, dtype=torch.int32),
        urgent=urgent,
    )


def batch_of(segments: list[Segment], arbiter: Arbiter, layers: int) -> Batch:
    """Lays the segments out in host memory. `layers` counts MoE layers."""
    rows = sum(len(segment.tokens) for segment in segments)
    pages = max(len(segment.pages) for segment in segments)
    batch = empty_batch(rows, len(segments), pages=pages, layers=layers, urgent=only_decodes(segments))
    HostBatch(batch, arbiter).fill(segments)
    ends = accumulate(len(segment.tokens) for segment in segments)
    chunks = [
        Chunk(sequence, rows=slice(end - len(segment.tokens), end), start=segment.start)
        for sequence, (segment, end) in enumerate(zip(segments, ends, strict=True))
        if len(segment.tokens) >= _MIN_CHUNK_ROWS
    ]
    return replace(batch, chunks=tuple(chunks))


class HostBatch:
    """Fills a batch in host memory, again and again."""

    def __init__(self, batch: Batch, arbiter: Arbiter) -> None:
        self._arbiter = arbiter
        # A decode step writes through these views, which is far quicker than through torch.
        self._positions = batch.positions.numpy()
        self._sequences = batch.sequences.numpy()
        self._row_starts = batch.row_starts.numpy()
        self._page_tables = batch.page_tables.numpy()
        self._read_slots = batch.read_slots.numpy()
        self._write_slots = batch.write_slots.numpy()
        self._thresholds = batch.thresholds.numpy()
        self._refined = batch.refined.numpy()

    def fill(self, segments: list[Segment]) -> None:
        """Overwrites the batch with these segments' positions, page tables, state slots and thresholds.

        Past a sequence's last page, its page table keeps whatever it held. Any sequences beyond the segments get no
        rows and no slots.
        """
        self._refined[:] = 0
        first = 0
        for index, segment in enumerate(segments):
            end = first + len(segment.tokens)
            self._positions[first:end] = range(segment.start, segment.end)
            self._sequences[first:end] = index
            self._row_starts[index + 1] = end
            self._page_tables[index, : len(segment.pages)] = segment.pages
            self._read_slots[index] = segment.read_slot
            self._write_slots[index] = segment.write_slot

            prefill_thresholds, decode_thresholds = self._arbiter.thresholds(segment.refine)
            first_decode_row = min(first + max(segment.decode_from - segment.start, 0), end)
            self._thresholds[:, first:first_decode_row] = prefill_thresholds[:, None]
            self._thresholds[:, first_decode_row:end] = decode_thresholds[:, None]
            first = end
        if len(segments) < len(self._read_slots):
            self._row_starts[len(segments) :] = first
            self._read_slots[len(segments) :] = NO_SLOT
            self._write_slots[len(segments) :] = NO_SLOT
