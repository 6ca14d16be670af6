"""Lays a step's segments out as the tensors that a device reads."""

import numpy as np
import torch
from msgspec import structs

from rapidmoe.kernels.device import Batch
from rapidmoe.moe.arbiter import Arbiter
from rapidmoe.protocols.steps import Segment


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
    batch = empty_batch(count, len(segments), pages, layers, urgent=only_decodes(segments))
    first = 0
    for index, segment in enumerate(segments):
        rows = slice(first, first + len(segment.tokens))
        positions = np.arange(segment.start, segment.end)
        phases = (positions >= segment.decode_from).astype(np.intp)
        batch.positions.numpy()[rows] = positions
        batch.sequences.numpy()[rows] = index
        batch.page_tables.numpy()[index, : len(segment.pages)] = segment.pages
        batch.thresholds.numpy()[:, rows] = arbiter.thresholds(segment.refine)[phases].T
        first = rows.stop
    return batch
