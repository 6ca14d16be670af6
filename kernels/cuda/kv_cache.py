"""Writes tokens to the paged KV cache, and reads them back.

The cache is bf16 [tokens, width]. A token holds its keys and then its values, or its latent and then its RoPE key.
An 8-bit cache holds the same elements as int8, with a bf16 scale for every 32.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.protocols.plan import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_APPEND_BLOCK = 1024


class Pages(NamedTuple):
    """Holds one layer's KV cache. Only an 8-bit cache has scales."""

    values: Tensor  # [tokens, width]
    scales: Tensor | None  # [tokens, width / 32]


def append(first: Tensor, second: Tensor, cache: Pages, batch: Batch) -> None:
    """Writes each row of `first`, followed by the same row of `second`, to that row's token in the cache."""
    width = cache.values.shape[1]
    given = first.shape[1] + second.shape[1]
    if given != width:
        raise ValueError(f"the cache holds {width} values for each token, not {given}")
    _append[len(first), triton.cdiv(width, _APPEND_BLOCK)](
        first=first,
        second=second,
        cache=cache.values,
        scales=cache.scales,
        positions=batch.positions,
        sequences=batch.sequences,
        tables=batch.page_tables,
        table_stride=batch.page_tables.stride(0),
        first_width=first.shape[1],
        width=width,
        first_stride=first.stride(0),
        second_stride=second.stride(0),
        BLOCK=_APPEND_BLOCK,
    )


@triton.jit(do_not_specialize=["table_stride"])
def _append(
    first: tl.tensor,
    second: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    sequences: tl.tensor,
    tables: tl.tensor,
    table_stride: tl.tensor,
    first_width: tl.tensor,
    width: tl.tensor,
    first_stride: tl.tensor,
    second_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one block of one row's token to its page."""
    row = tl.program_id(0)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(first + row * first_stride + i, i < first_width, 0.0)
    values += tl.load(second + row * second_stride + i - first_width, (i >= first_width) & (i < width), 0.0)
    token = find_tokens(tables + tl.load(sequences + row) * table_stride, tl.load(positions + row), True)
    column = tl.program_id(1) * BLOCK
    store_token(cache, scales, token * width + column, values, width - column)


@triton.jit
def find_tokens(table: tl.tensor, position: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """Returns the rows of the cache that hold these positions of the sequence whose pages are in `table`."""
    return tl.load(table + position // _PAGE, visible, 0).to(tl.int64) * _PAGE + position % _PAGE


@triton.jit
def store_token(cache: tl.tensor, scales: tl.tensor, start: tl.tensor, values: tl.tensor, size: tl.tensor) -> None:
    """Writes up to `size` of the values, from the cache's element `start` on. `scales` is None for a bf16 cache."""
    BLOCK: tl.constexpr = values.shape[0]
    i = tl.arange(0, BLOCK)
    if scales is None:
        tl.store(cache + start + i, values.to(tl.bfloat16), i < size)
    else:
        GROUPS: tl.constexpr = BLOCK // 32
        groups = tl.reshape(values, (GROUPS, 32))
        group = tl.arange(0, GROUPS)
        # A maximum drops a NaN, so the sum of zeros carries it into the scale.
        scale = (tl.max(tl.abs(groups), 1) / 127 + tl.sum(groups * 0, 1)).to(tl.bfloat16)
        rounded = tl.floor(groups / tl.maximum(scale.to(tl.float32), 1e-37)[:, None] + 0.5)
        clamped = tl.minimum(tl.maximum(rounded, -127), 127)
        tl.store(cache + start + i, tl.reshape(clamped, (BLOCK,)).to(tl.int8), i < size)
        tl.store(scales + start // 32 + group, scale, group < size // 32)


@triton.jit
def load_tokens(
    cache: tl.tensor,
    scales: tl.tensor,
    token: tl.tensor,
    visible: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns up to `size` elements, from `column` on, of each of these rows of the cache, in bf16."""
    i = tl.arange(0, BLOCK)[None, :]
    values = tl.load(cache + token[:, None] * WIDTH + column + i, visible[:, None] & (i < size), 0)
    if scales is not None:
        GROUPS: tl.constexpr = (BLOCK + 31) // 32
        group = tl.arange(0, GROUPS)[None, :]
        real_group = visible[:, None] & (32 * group < size)
        group_scales = tl.load(scales + token[:, None] * (WIDTH // 32) + column // 32 + group, real_group, 0.0)
        grouped = tl.reshape(values, (token.shape[0], GROUPS, BLOCK // GROUPS)).to(tl.float32)
        values = tl.reshape(
            (grouped * group_scales.to(tl.float32)[:, :, None]).to(tl.bfloat16), (token.shape[0], BLOCK)
        )
    return values
