"""Holds what the kernels that work on groups of tokens share: reading a row's chosen groups, and finding entries."""

from typing import Any

import triton
import triton.language as tl

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.sparse import ChosenGroups, EntryCache
from rapidmoe.protocols.plan import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_INDICES_AT_ONCE = tl.constexpr(1024)


def most_entries(entries: EntryCache, batch: Batch) -> int:
    """Returns how many entries a sequence that fills its page table has."""
    return batch.page_tables.shape[1] * PAGE_TOKENS // entries.group_tokens


def chosen_arguments(chosen: ChosenGroups | None, rows: int) -> dict[str, Any]:
    """Returns the arguments `chosen`, `chosen_stride` and `CHOSEN` of an attention kernel."""
    if chosen is None:
        return {"chosen": None, "chosen_stride": 0, "CHOSEN": 0}
    count = chosen.indices.shape[-1]
    check_shape("the chosen indices", chosen.indices, (rows, count), strided_rows=True)
    if chosen.indices.is_floating_point():
        raise ValueError("the chosen indices must be integers")
    return {"chosen": chosen.indices, "chosen_stride": chosen.indices.stride(0), "CHOSEN": count}


@triton.jit
def count_listed(indices: tl.tensor, ended: tl.tensor, CHOSEN: tl.constexpr) -> tl.tensor:
    """Returns how far a row's `CHOSEN` indices must be read: up to the last that names one of its `ended` groups.

    In a short context, that spares attention the tiles of -1 that fill the list.
    """
    listed = 0
    for first in range(0, CHOSEN, _INDICES_AT_ONCE):
        place = first + tl.arange(0, _INDICES_AT_ONCE)
        _, valid = load_chosen(indices, place, CHOSEN, ended)
        listed = tl.maximum(listed, tl.max(tl.where(valid, place + 1, 0)))
    return listed


@triton.jit
def load_chosen(indices: tl.tensor, place: tl.tensor, listed: tl.tensor, ended: tl.tensor) -> tl.tuple:
    """Returns the groups at these places among a row's `listed` indices, and which of them exist and have ended."""
    group = tl.load(indices + place, place < listed, -1)
    return group, (group >= 0) & (group < ended)


@triton.jit
def find_entry(table: tl.tensor, group: tl.tensor, mask: tl.tensor, GROUP_TOKENS: tl.constexpr) -> tl.tensor:
    """Returns the row of `EntryCache.values`, counted over all pages, that holds each group's entry."""
    PAGE_ENTRIES: tl.constexpr = (_PAGE + GROUP_TOKENS - 1) // GROUP_TOKENS
    last_token = (group + 1) * GROUP_TOKENS - 1
    page = tl.load(table + last_token // _PAGE, mask, 0).to(tl.int64)
    return page * PAGE_ENTRIES + last_token % _PAGE // GROUP_TOKENS


@triton.jit
def load_entries(
    entries: tl.tensor,
    table: tl.tensor,
    group: tl.tensor,
    mask: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns these groups' entries [groups, BLOCK], with zeros where `mask` is false."""
    i = tl.arange(0, BLOCK)[None, :]
    start = find_entry(table, group, mask, GROUP_TOKENS) * WIDTH
    return tl.load(entries + start[:, None] + i, mask[:, None] & (i < WIDTH), 0.0)
