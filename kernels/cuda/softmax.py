"""Holds what the attention kernels share: the online softmax, and splitting a row's context and merging the results.

A row's context is a list of tiles, each of 32 keys. As in flash decoding, a program takes one row, up to 16 heads that
share a key, and one split of those tiles. The number of splits follows from the step's shapes and not from its lengths,
so one graph serves every context.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.protocols.plan import PAGE_TOKENS

TILE_KEYS = tl.constexpr(PAGE_TOKENS)  # In dense attention, a tile is a page.
_TILE_HEADS = tl.constexpr(16)
_MIN_SPLIT_TILES = tl.constexpr(4)  # The result of a shorter split would take more memory than its keys.
LOWEST_SCORE = tl.constexpr(-1e30)  # It is finite, so that a softmax that has seen no key yet gives no NaN.
_MAX_SPLITS = 64
_TARGET_PROGRAMS = 256  # That is two for each multiprocessor of the larger GPUs.
_MERGE_BLOCK = 32


class Splits(NamedTuple):
    """Holds the grid of an attention kernel, and the memory for its results."""

    grid: tuple[int, int, int]  # tiles of heads, splits, rows
    parts: Tensor  # [T, heads, splits, D]: each split's output
    log_sums: Tensor  # [T, heads, splits]: the logarithm of each split's softmax denominator


def plan_splits(q: Tensor, kv_heads: int, most_keys: int) -> Splits:
    """Splits the contexts of q [T, heads, D] among enough programs to fill the GPU. None has more than `most_keys`."""
    rows, heads, dim = q.shape
    head_tiles = kv_heads * triton.cdiv(heads // kv_heads, _TILE_HEADS.value)
    splits_to_fill_gpu = triton.cdiv(_TARGET_PROGRAMS, rows * head_tiles)
    splits_of_longest_context = triton.cdiv(most_keys, _MIN_SPLIT_TILES.value * TILE_KEYS.value)
    splits = min(splits_to_fill_gpu, splits_of_longest_context, _MAX_SPLITS)
    return Splits(
        grid=(head_tiles, splits, rows),
        parts=q.new_empty(rows, heads, splits, dim),
        log_sums=q.new_empty(rows, heads, splits),
    )


def warps_for(block: int) -> int:
    """Returns the warps of an attention kernel whose heads are padded to `block` elements."""
    return 8 if block > 128 else 4


@triton.jit
def find_heads(HEADS: tl.constexpr, KV_HEADS: tl.constexpr) -> tl.tuple:
    """Returns this program's KV head, its tile of query heads, and which of those are not padding."""
    GROUP_HEADS: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    head_in_group = tl.program_id(0) // KV_HEADS * _TILE_HEADS + tl.arange(0, _TILE_HEADS)
    head = kv_head * GROUP_HEADS + tl.minimum(head_in_group, GROUP_HEADS - 1)
    return kv_head, head, head_in_group < GROUP_HEADS


@triton.jit
def find_part(head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Returns where this program's results for these heads lie in `Splits.log_sums`."""
    return (tl.program_id(2) * HEADS + head) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def find_split(tiles: tl.tensor) -> tl.tuple:
    """Returns this program's first tile, the tile after its last, and whether it has nothing to write.

    The first split always writes its output, which may be the only one.
    """
    split = tl.program_id(1)
    split_tiles = tl.maximum(tl.cdiv(tiles, tl.num_programs(1)), _MIN_SPLIT_TILES)
    first = split * split_tiles
    end = tl.minimum(first + split_tiles, tiles)
    return first, end, (split > 0) & (first >= end)


@triton.jit
def load_queries(heads: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the `SIZE` elements at each of the addresses `heads`, in bf16."""
    i = tl.arange(0, BLOCK)[None, :]
    return tl.load(heads[:, None] + i, i < SIZE, 0.0).to(tl.bfloat16)


@triton.jit
def start_softmax(sinks: tl.tensor, head: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Returns the largest score, the sum of weights and the weighted sum of values before the first tile.

    Unless `sinks` is None, the first split starts with one key whose score is the head's sink, and whose value is 0.
    """
    max_score = tl.full((_TILE_HEADS,), LOWEST_SCORE, tl.float32)
    weight_sum = tl.zeros((_TILE_HEADS,), tl.float32)
    if sinks is not None:
        sink = tl.where(tl.program_id(1) == 0, tl.load(sinks + head), float("-inf"))
        max_score = tl.maximum(max_score, sink)
        weight_sum = tl.exp(sink - max_score)
    return max_score, weight_sum, tl.zeros((_TILE_HEADS, BLOCK), tl.float32)


@triton.jit
def add_tile(
    scores: tl.tensor,
    visible: tl.tensor,
    values: tl.tensor,
    max_score: tl.tensor,
    weight_sum: tl.tensor,
    value_sum: tl.tensor,
) -> tl.tuple:
    """Adds a tile's `visible` keys to the online softmax, whose sums are relative to the largest score so far."""
    scores = tl.where(visible[None, :], scores, float("-inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights = tl.exp(scores - new_max[:, None])
    rescale = tl.exp(max_score - new_max)
    value_sum = tl.dot(weights.to(tl.bfloat16), values, value_sum * rescale[:, None])
    return new_max, weight_sum * rescale + tl.sum(weights, 1), value_sum


@triton.jit
def store_split(
    parts: tl.tensor,
    log_sums: tl.tensor,
    part: tl.tensor,
    real_head: tl.tensor,
    max_score: tl.tensor,
    weight_sum: tl.tensor,
    value_sum: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Ends the online softmax, and writes this program's share of `Splits`."""
    i = tl.arange(0, value_sum.shape[1])[None, :]
    tl.store(log_sums + part, max_score + tl.log(weight_sum), real_head)
    tl.store(parts + part[:, None] * DIM + i, _average(value_sum, weight_sum[:, None]), real_head[:, None] & (i < DIM))


@triton.jit
def _average(value_sum: tl.tensor, weight_sum: tl.tensor) -> tl.tensor:
    """Divides by the sum of weights. A row that saw no key, as a padding row with stale indices may, gets zeros."""
    return value_sum / tl.where(weight_sum == 0, 1.0, weight_sum)


def merge(splits: Splits) -> Tensor:
    """Returns attention's output [T, heads, D], once its kernel has been launched."""
    rows, heads, count, dim = splits.parts.shape
    if count == 1:
        return splits.parts[:, :, 0]
    out = splits.parts.new_empty(rows, heads, dim)
    _merge[rows * heads, dim // _MERGE_BLOCK](
        parts=splits.parts,
        log_sums=splits.log_sums,
        out=out,
        splits=count,
        dim=dim,
        SPLITS=_MAX_SPLITS,
        BLOCK=_MERGE_BLOCK,
    )
    return out


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    dim: tl.tensor,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Averages the outputs of one head's splits, weighted by their softmax denominators."""
    head = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    split = tl.arange(0, SPLITS)[:, None]
    logs = tl.load(log_sums + head * splits + split, split < splits, float("-inf"))
    weights = tl.exp(logs - tl.maximum(tl.max(logs), LOWEST_SCORE))
    written = logs != float("-inf")  # An empty split wrote no output.
    outputs = tl.load(parts + (head * splits + split) * dim + i, written, 0.0)
    tl.store(out + head * dim + i, _average(tl.sum(outputs * weights, 0), tl.sum(weights)))
