"""Implements the reference attention in all its forms. A mask hides what a row does not see, so nothing is sparse."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.reference.entries import visible_entries
from rapidmoe.kernels.reference.state import each_sequence
from rapidmoe.kernels.sparse import ChosenGroups, EntryCache
from rapidmoe.protocols.plan import PAGE_TOKENS

_QUERY_ROWS = 256  # The attention scores of this many rows are in memory at once.


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    batch: Batch,
    scale: float,
    sinks: Tensor | None = None,
    chosen: ChosenGroups | None = None,
) -> Tensor:
    """Implements `DenseOps.attention`. A cached token is its keys and then its values."""
    out = q.new_empty(q.shape)
    for rows, cached, visible in _by_sequence(torch.cat([k, v], 1).flatten(1), cache, batch, chosen):
        keys, values = cached.view(-1, 2, *k.shape[1:]).unbind(1)
        out[rows] = _attend(q[rows], keys, values, visible, scale, sinks)
    return out


def latent_attention(
    q: Tensor,
    q_rope: Tensor | None,
    latent: Tensor,
    k_rope: Tensor | None,
    cache: Tensor,
    batch: Batch,
    scale: float,
    chosen: ChosenGroups | None = None,
) -> Tensor:
    """Attends in the latent space, for `UnfusedDense.mla`."""
    out = q.new_empty(q.shape)
    new = latent if k_rope is None else torch.cat([latent, k_rope], 1)
    for rows, keys, visible in _by_sequence(new, cache, batch, chosen):
        queries = q[rows] if q_rope is None else torch.cat([q[rows], q_rope[rows]], 2)
        scores = queries @ keys.T * scale
        hidden = ~visible[:, None]
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        out[rows] = weights.masked_fill_(hidden, 0) @ keys[:, : q.shape[2]]  # The softmax of no token is NaN.
    return out


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    state: Tensor,
    batch: Batch,
    scale: float,
    sinks: Tensor | None = None,
    entries: EntryCache | None = None,
    chosen: ChosenGroups | None = None,
) -> Tensor:
    """Implements `DenseOps.window_attention`. A slot holds the latest tokens in their order."""
    window = state.shape[1]
    out = q.new_empty(q.shape)
    new = (k if v is None else torch.cat([k, v], 1)).flatten(1)
    for span, history, write_slot in each_sequence(state, batch):
        tokens = torch.cat([history, new[span]])
        for first in range(0, span.stop - span.start, _QUERY_ROWS):
            rows = torch.arange(span.start + first, span.stop, device=q.device)[:_QUERY_ROWS]
            positions = batch.positions[rows, None]
            recent = tokens[first : first + window + len(rows)].view(window + len(rows), -1, *k.shape[1:])
            recent_positions = positions[0] - window + torch.arange(len(recent), device=q.device)
            visible = (recent_positions > (positions - window).clamp_min(-1)) & (recent_positions <= positions)
            if entries is not None:
                pooled, ended = visible_entries(entries, batch, rows)
                if chosen is not None:
                    ended &= _is_chosen(chosen.indices[rows], len(pooled))
                recent = torch.cat([recent, pooled[:, None, None]])
                visible = torch.cat([visible, ended], 1)
            out[rows] = _attend(q[rows], recent[:, 0], recent[:, -1], visible, scale, sinks)
        if write_slot >= 0:
            state[write_slot] = tokens[-window:]
    return out


def _attend(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """Attends from q [rows, heads, D] to the `visible` [rows, tokens] of `keys` and `values` [tokens, KV heads, D]."""
    mask = visible
    if sinks is not None:
        # A sink acts as one more token, whose key and value are zeros and whose score comes from the mask.
        keys, values = (pad(each, (0, 0, 0, 0, 0, 1)) for each in (keys, values))
        mask = pad(torch.where(visible, 0.0, -torch.inf), (0, 1)).repeat(len(sinks), 1, 1)
        mask[..., -1] = sinks[:, None]
    q, keys, values = (each.transpose(0, 1)[None] for each in (q, keys, values))
    return scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def _by_sequence(
    new: Tensor, cache: Tensor, batch: Batch, chosen: ChosenGroups | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Appends `new` to the cache, and then walks the step's rows a few at a time, within one sequence.

    It yields those rows, all that their sequence has cached, and the mask [rows, cached tokens] of what they see.
    """
    for sequence in torch.unique(batch.sequences).tolist():
        rows = torch.where(batch.sequences == sequence)[0]
        context = torch.arange(int(batch.positions[rows].max()) + 1, device=new.device)
        cache_rows = batch.page_tables[sequence, context // PAGE_TOKENS] * PAGE_TOKENS + context % PAGE_TOKENS
        cache[cache_rows[batch.positions[rows]]] = new[rows]
        for query_rows in torch.split(rows, _QUERY_ROWS):
            positions = batch.positions[query_rows, None]
            visible = context <= positions
            if chosen is not None:
                groups = context // chosen.group_tokens
                unfinished = groups == (positions + 1) // chosen.group_tokens
                visible &= _is_chosen(chosen.indices[query_rows], int(groups[-1]) + 1)[:, groups] | unfinished
            yield query_rows, cache[cache_rows], visible


def _is_chosen(indices: Tensor, groups: int) -> Tensor:
    """Turns `indices` [rows, n] into a mask [rows, groups]. An index outside that range marks nothing."""
    in_range = (indices >= 0) & (indices < groups)
    mask = indices.new_zeros(len(indices), groups + 1, dtype=torch.bool)
    return mask.scatter_(1, indices.where(in_range, groups).long(), True)[:, :groups]
