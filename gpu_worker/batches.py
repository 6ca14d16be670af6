"""Lays a step's segments out as the tensors that a device reads."""

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray

from rapidmoe.kernels.batch import Batch
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.protocols.steps import NO_SLOT, Segment

RowCounts = NDArray[np.int32]  # [rows, COUNTS]: each row's `Counts`


def only_decodes(segments: list[Segment]) -> bool:
    """Tells whether every segment decodes a single token, which is what a recorded graph can replay."""
    return all(segment.phase == "decode" and len(segment.tokens) == 1 for segment in segments)


def in_pieces(segment: Segment, rows: int) -> list[Segment]:
    return [
        structs.replace(segment, tokens=segment.tokens[first : first + rows], start=segment.start + first)
        for first in range(0, len(segment.tokens), rows)
    ]


def empty_batch(rows: int, sequences: int, pages: int, layers: int, urgent: bool) -> Batch:
    return Batch(
        positions=torch.zeros(rows, dtype=torch.int32),
        sequences=torch.zeros(rows, dtype=torch.int32),
        row_starts=torch.zeros(sequences + 1, dtype=torch.int32),
        page_tables=torch.zeros(sequences, pages, dtype=torch.int32),
        read_slots=torch.full((sequences,), NO_SLOT, dtype=torch.int32),
        write_slots=torch.full((sequences,), NO_SLOT, dtype=torch.int32),
        thresholds=torch.zeros(layers, rows),
        refined=torch.zeros(rows, dtype=torch.int32),
        urgent=urgent,
    )


class HostBatch:
    """A batch on the host, which can be laid out anew for as many rows and sequences."""

    def __init__(self, segments: list[Segment], arbiter: Arbiter, pages: int, layers: int) -> None:
        rows = sum(len(segment.tokens) for segment in segments)
        self.batch = empty_batch(rows, len(segments), pages, layers, only_decodes(segments))
        self._arrays, self._arbiter = [tensor.numpy() for tensor in self.batch.tensors], arbiter
        self.lay_out(segments)

    def lay_out(self, segments: list[Segment]) -> None:
        """A page table keeps whatever it held past its sequence's last page."""
        positions, sequences, row_starts, tables, read_slots, write_slots, thresholds, refined = self._arrays
        refined[:] = end = 0
        for index, segment in enumerate(segments):
            first, end = end, end + len(segment.tokens)
            positions[first:end], sequences[first:end] = range(segment.start, segment.end), index
            row_starts[index + 1] = end
            read_slots[index] = segment.read_slot
            write_slots[index] = segment.write_slot
            tables[index, : len(segment.pages)] = segment.pages
            turn = min(first + max(segment.decode_from - segment.start, 0), end)
            thresholds[:, first:turn], thresholds[:, turn:end] = self._arbiter.thresholds(segment.refine)[:, :, None]
