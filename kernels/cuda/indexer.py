"""Scores a row's entries, and selects exactly the best of them. It takes three launches:

1. The scan scores the entries on the tensor cores, and writes each score as a rank: an integer with the same order.
2. Each of up to 16 programs keeps the best entries of one split of a row, as candidates.
3. One program keeps the best of a row's candidates.

The last two are the same radix select, which keeps entries in their order and uses no atomics. The grids follow from
the width of the page tables, but every loop from the row's own length, so one graph serves every context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.cuda.groups import load_entries, most_entries
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.sparse import SELECTION_SCRATCH_BYTES, EntryCache

_SCAN_ENTRIES = 64
_SCAN_PROGRAMS = 512  # That is four for each multiprocessor of the larger GPUs.
_MAX_SPLITS = 16
_ENTRIES_PER_CANDIDATE = 8  # A split is at least this many times as long as its list of candidates.
_SELECT_BLOCK = tl.constexpr(2048)
_SELECT_WARPS = 16
_STEP_SIZES = ["first_row", "capacity"]


def select_entries(q: Tensor, weights: Tensor | None, entries: EntryCache, batch: Batch, count: int) -> Tensor:
    """Implements `DenseOps.select_entries`. The queries are rounded to bf16."""
    rows, heads, width = q.shape
    if width != entries.values.shape[2]:
        raise ValueError(f"the queries have {width} values, but the entries have {entries.values.shape[2]}")
    if count < 1:
        raise ValueError(f"at least one entry must be selected, not {count}")
    if weights is not None:
        check_shape("weights", weights, (rows, heads), strided_rows=True)

    capacity = max(most_entries(entries, batch), 1)
    min_split = _ENTRIES_PER_CANDIDATE * count
    splits = min(triton.cdiv(capacity, min_split), _MAX_SPLITS)
    row_bytes = 4 * (capacity + 2 * splits * count)
    tile_rows = min(max(SELECTION_SCRATCH_BYTES // row_bytes, 1), rows)
    ranks = q.new_empty(tile_rows, capacity, dtype=torch.int32)
    candidates = ranks.new_empty(tile_rows, splits, count)
    candidate_ranks = ranks.new_empty(tile_rows, splits, count)
    chosen = ranks.new_empty(rows, count)

    for first_row in range(0, rows, tile_rows):
        tile = min(tile_rows, rows - first_row)
        common = {
            "positions": batch.positions,
            "first_row": first_row,
            "capacity": capacity,
            "GROUP_TOKENS": entries.group_tokens,
            "COUNT": count,
        }
        # Rows come first in the grid, so that the programs that run together read the same entries.
        _scan_entries[tile, min(triton.cdiv(_SCAN_PROGRAMS, tile), triton.cdiv(capacity, _SCAN_ENTRIES))](
            q=q,
            weights=weights,
            entries=entries.values,
            sequences=batch.sequences,
            tables=batch.page_tables,
            ranks=ranks,
            table_stride=batch.page_tables.stride(0),
            row_stride=q.stride(0),
            head_stride=q.stride(1),
            weight_stride=0 if weights is None else weights.stride(0),
            **common,
            HEADS=heads,
            WIDTH=width,
            TILE=_SCAN_ENTRIES,
            HEAD_BLOCK=max(triton.next_power_of_2(heads), 16),
            BLOCK=triton.next_power_of_2(width),
        )
        _select_in_split[tile, splits](
            ranks=ranks,
            candidates=candidates,
            candidate_ranks=candidate_ranks,
            **common,
            MIN_SPLIT=min_split,
            num_warps=_SELECT_WARPS,
            maxnreg=128,
        )
        _select_among_splits[(tile,)](
            candidates=candidates,
            candidate_ranks=candidate_ranks,
            chosen=chosen,
            splits=splits,
            **common,
            MIN_SPLIT=min_split,
            num_warps=_SELECT_WARPS,
            maxnreg=128,
        )
    return chosen


@triton.jit(do_not_specialize=[*_STEP_SIZES, "table_stride"])
def _scan_entries(
    q: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    ranks: tl.tensor,
    table_stride: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    weight_stride: tl.tensor,
    positions: tl.tensor,
    first_row: tl.tensor,
    capacity: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    COUNT: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the ranks of some of one row's entries. The row's programs take tiles of entries in turn."""
    row = first_row + tl.program_id(0)
    ended = _count_ended(positions + row, capacity, GROUP_TOKENS)
    first_entry = tl.program_id(1) * TILE
    # If there is room for every entry, all are selected whatever their ranks are.
    if (ended <= COUNT) | (first_entry >= ended):
        return
    table = tables + tl.load(sequences + row) * table_stride
    head = tl.arange(0, HEAD_BLOCK)[None, :]
    i = tl.arange(0, BLOCK)[:, None]
    queries = tl.load(q + row * row_stride + head * head_stride + i, (head < HEADS) & (i < WIDTH), 0.0).to(tl.bfloat16)
    if weights is not None:
        head_weights = tl.load(weights + row * weight_stride + head, head < HEADS, 0.0)

    for first in range(first_entry, ended, tl.num_programs(1) * TILE):
        group = first + tl.arange(0, TILE)
        keys = load_entries(entries, table, group, group < ended, GROUP_TOKENS, WIDTH, BLOCK)
        by_head = tl.maximum(tl.dot(keys, queries), 0.0)
        if weights is not None:
            by_head *= head_weights
        tl.store(ranks + tl.program_id(0) * capacity + group, _rank(tl.sum(by_head, 1)), group < ended)


@triton.jit
def _count_ended(position: tl.tensor, capacity: tl.tensor, GROUP_TOKENS: tl.constexpr) -> tl.tensor:
    """Returns the number of entries of the row whose position is stored at `position`."""
    return tl.minimum((tl.load(position) + 1) // GROUP_TOKENS, capacity)


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """Returns 32 bits that have the scores' order when they are read as unsigned. Both zeros get the same bits."""
    bits = score.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(bits < 0, -magnitude, magnitude) ^ -0x80000000


@triton.jit(do_not_specialize=_STEP_SIZES)
def _select_in_split(
    ranks: tl.tensor,
    candidates: tl.tensor,
    candidate_ranks: tl.tensor,
    positions: tl.tensor,
    first_row: tl.tensor,
    capacity: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    COUNT: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
) -> None:
    """Writes the indices and the ranks of the best `COUNT` entries in one split of one row."""
    row_in_tile = tl.program_id(0)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    ended = _count_ended(positions + first_row + row_in_tile, capacity, GROUP_TOKENS)
    split_size = _split_size(ended, splits, MIN_SPLIT)
    first = split * split_size
    end = tl.minimum(first + split_size, ended)
    target = (row_in_tile * splits + split) * COUNT
    _keep_best(ranks + row_in_tile * capacity, None, first, end, candidates + target, candidate_ranks + target, COUNT)


@triton.jit(do_not_specialize=[*_STEP_SIZES, "splits"])
def _select_among_splits(
    candidates: tl.tensor,
    candidate_ranks: tl.tensor,
    chosen: tl.tensor,
    splits: tl.tensor,
    positions: tl.tensor,
    first_row: tl.tensor,
    capacity: tl.tensor,
    GROUP_TOKENS: tl.constexpr,
    COUNT: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
) -> None:
    """Writes the indices of one row's best `COUNT` candidates, and fills any room that is left with -1."""
    row = first_row + tl.program_id(0)
    ended = _count_ended(positions + row, capacity, GROUP_TOKENS)
    split_size = _split_size(ended, splits, MIN_SPLIT)
    # The candidates have no gaps, because only the last split that has any can have fewer than `COUNT`.
    total = ended // split_size * COUNT + tl.minimum(ended % split_size, COUNT)
    source = tl.program_id(0) * splits * COUNT
    target = chosen + row * COUNT
    _keep_best(candidate_ranks + source, candidates + source, 0, total, target, None, COUNT)
    for first in range(total, COUNT, _SELECT_BLOCK):
        place = first + tl.arange(0, _SELECT_BLOCK)
        tl.store(target + place, -1, place < COUNT)


@triton.jit
def _split_size(ended: tl.tensor, splits: tl.tensor, MIN_SPLIT: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(ended, splits), MIN_SPLIT)


@triton.jit
def _keep_best(
    ranks: tl.tensor,
    indices: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    kept_indices: tl.tensor,
    kept_ranks: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    """Copies the best `COUNT` of the items from `first` to `end`, in their order. Of equal ranks, the earlier wins.

    If `indices` is None, an item's index is its place. If `kept_ranks` is None, only the indices are copied.
    """
    threshold, room_for_ties = _find_threshold(ranks, first, end, COUNT)
    better_before = 0
    ties_before = 0
    for start in range(first, end, _SELECT_BLOCK):
        place = start + tl.arange(0, _SELECT_BLOCK)
        rank = _load_ranks(ranks, place, end)
        better = rank > threshold
        tied = (rank == threshold) & (place < end)
        better_so_far = better_before + tl.cumsum(better.to(tl.int32), 0)
        ties_so_far = ties_before + tl.cumsum(tied.to(tl.int32), 0)
        kept = better | (tied & (ties_so_far <= room_for_ties))
        target = better_so_far + tl.minimum(ties_so_far, room_for_ties) - 1
        tl.store(kept_indices + target, place if indices is None else tl.load(indices + place, kept), kept)
        if kept_ranks is not None:
            tl.store(kept_ranks + target, rank.to(tl.int32, bitcast=True), kept)
        better_before = tl.max(better_so_far)
        ties_before = tl.max(ties_so_far)


@triton.jit
def _find_threshold(ranks: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Returns a threshold and a number n: the best `COUNT` ranks are those above it and the first n that equal it.

    It sets the threshold's bits from the highest down, each if at least `COUNT` ranks still reach the result. It stops
    as soon as no more than `COUNT` do.
    """
    threshold = tl.full((), 0, tl.uint32)
    bit = tl.full((), 1 << 31, tl.uint32)
    reaching = end - first
    beyond = 0  # This many ranks reach the lowest value that was tried and found too high.
    while (reaching > COUNT) & (bit != 0):
        tried = threshold | bit
        counts = tl.zeros((_SELECT_BLOCK,), tl.int32)
        for start in range(first, end, _SELECT_BLOCK):
            counts += (_load_ranks(ranks, start + tl.arange(0, _SELECT_BLOCK), end) >= tried).to(tl.int32)
        count = tl.sum(counts)
        if count >= COUNT:
            threshold = tried
            reaching = count
        else:
            beyond = count
        bit >>= 1
    return threshold, COUNT - beyond


@triton.jit
def _load_ranks(ranks: tl.tensor, place: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Returns the ranks at these places as unsigned integers, and the lowest rank from `end` on."""
    return tl.load(ranks + place, place < end, 0).to(tl.uint32, bitcast=True)
