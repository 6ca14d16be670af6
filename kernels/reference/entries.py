"""Implements the reference operations on entries: pooling tokens into them, caching them and choosing among them."""

import torch
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.reference.state import each_sequence
from rapidmoe.kernels.sparse import EntryCache
from rapidmoe.protocols.plan import PAGE_TOKENS

_QUERY_ROWS = 64  # The scores of this many rows' heads are in memory at once.


def pool(
    values: Tensor, gates: Tensor | None, bias: Tensor | None, state: Tensor, batch: Batch, group_tokens: int
) -> Tensor:
    """Implements `DenseOps.pool`. A slot holds the latest tokens in their order, each as its values and its gates."""
    span = state.shape[1]
    parts = span // group_tokens
    out = values.new_zeros(len(values), values.shape[1] // parts)
    new = values if gates is None else torch.cat([values, gates], 1)
    for rows, history, write_slot in each_sequence(state, batch):
        tokens = torch.cat([history, new[rows]])
        positions = batch.positions[rows].long()
        (ending,) = torch.where((positions + 1) % group_tokens == 0)
        offsets = torch.arange(span, device=values.device)
        spans = tokens[ending[:, None] + 1 + offsets]
        logits = torch.zeros_like(spans)
        if gates is not None:
            assert bias is not None
            spans, logits = spans.chunk(2, -1)
            logits = logits + bias.repeat(parts, 1)
        before_start = positions[ending, None] + 1 - span + offsets < 0
        logits = logits.masked_fill(before_start[..., None], -torch.inf)
        out[rows.start + ending] = (_own_parts(logits, parts).softmax(1) * _own_parts(spans, parts)).sum(1)
        if write_slot >= 0:
            state[write_slot] = tokens[-span:]
    return out


def _own_parts(spans: Tensor, parts: int) -> Tensor:
    """Keeps the n-th part of the columns for the n-th group of tokens in each of `spans` [entries, tokens, columns]."""
    return torch.cat([group.chunk(parts, 2)[index] for index, group in enumerate(spans.chunk(parts, 1))], 1)


def append_entries(x: Tensor, entries: EntryCache, batch: Batch) -> None:
    """Implements `DenseOps.append_entries`."""
    ending = (batch.positions + 1) % entries.group_tokens == 0
    positions = batch.positions[ending]
    pages = batch.page_tables[batch.sequences[ending], positions // PAGE_TOKENS]
    entries.values[pages, positions % PAGE_TOKENS // entries.group_tokens] = x[ending]


def visible_entries(entries: EntryCache, batch: Batch, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the entries of the sequence that `rows` belong to, and the mask [rows, entries] of the ended groups."""
    positions = batch.positions[rows]
    size = entries.group_tokens
    ends = (torch.arange((int(positions.max()) + 1) // size, device=rows.device) + 1) * size - 1
    pages = batch.page_tables[batch.sequences[rows[0]], ends // PAGE_TOKENS]
    return entries.values[pages, ends % PAGE_TOKENS // size], ends <= positions[:, None]


def select_entries(q: Tensor, weights: Tensor | None, entries: EntryCache, batch: Batch, count: int) -> Tensor:
    """Implements `DenseOps.select_entries`."""
    chosen = q.new_full((len(q), count), -1, dtype=torch.int32)
    for sequence in torch.unique(batch.sequences).tolist():
        for rows in torch.split(torch.where(batch.sequences == sequence)[0], _QUERY_ROWS):
            keys, visible = visible_entries(entries, batch, rows)
            by_head = (q[rows] @ keys.T).relu_()
            scores = (by_head if weights is None else by_head * weights[rows, :, None]).sum(1)
            ranked = scores.masked_fill(~visible, -torch.inf).argsort(dim=1, descending=True, stable=True)
            best = ranked[:, :count].sort(1).values
            chosen[rows, : best.shape[1]] = best.where(visible.gather(1, best), -1).int()
    return chosen
