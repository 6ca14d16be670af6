"""Lays a step's segments out as the tensors that a device reads."""

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray

from rapidmoe.kernels.device import Batch
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.protocols.steps import Segment

RowCounts = NDArray[np.int32]  # [rows, COUNTS]: each row's `Counts`


def only_decodes(segments: list[Segment]) -> bool:
    return all(len(segment.tokens) == 1 for segment in segments)


def in_pieces(segment: Segment, rows: int) -> list[Segment]:
    return [
        structs.replace(segment, tokens=segment.tokens[first : first + rows], start=segment.start + first)
        for first in range(0, len(segment.tokens), rows)
    ]


def empty_batch(rows: int, sequences: int, pages: int, layers: int, urgent: bool) -> Batch:
    return Batch(
        positions=torch.zeros(rows, dtype=torch.int32),
        sequences=torch.zeros(rows, dtype=torch.int32),
        page_tables=torch.zeros(sequences, pages, dtype=torch.int32),
        thresholds=torch.zeros(layers, rows),
        refined=torch.zeros(rows, dtype=torch.int32),
        urgent=urgent,
    )


def make_batch(segments: list[Segment], arbiter: Arbiter, pages: int, layers: int) -> Batch:
    """On the host, with page tables of this length."""
    count = sum(len(segment.tokens) for segment in segments)
    positions, sequences, refined = (np.zeros(count, np.int32) for _ in range(3))
    tables, thresholds = np.zeros((len(segments), pages), np.int32), np.empty((layers, count), np.float32)
    first = 0
    for index, segment in enumerate(segments):
        rows = slice(first, first + len(segment.tokens))
        positions[rows], sequences[rows] = range(segment.start, segment.end), index
        tables[index, : len(segment.pages)] = segment.pages
        prefill, decode = arbiter.thresholds(segment.refine)[:, :, None]
        thresholds[:, rows] = np.where(positions[rows] < segment.decode_from, prefill, decode)
        first = rows.stop
    tensor = torch.from_numpy
    return Batch(
        tensor(positions),
        tensor(sequences),
        tensor(tables),
        tensor(thresholds),
        tensor(refined),
        only_decodes(segments),
    )
