"""Down under the `neuron` recipe: a weighted sum of the neurons' coded vectors, not dot products with rows."""

from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats import GROUP, as_tile
from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.cuda.products import EXPERT_ITEMS, TILE_GROUPS, members_by_expert
from rapidmoe.kernels.cuda.ptx import dot_high_pair, dot_low_pair, stack
from rapidmoe.kernels.device import Routing

_RUN_NEURONS = 256  # the most that one program sums, in int32


class Selection(NamedTuple):
    """Of a step's T x K routed experts."""

    order: Tensor  # [T K, I]: the refined neurons, ascending, and then the rough ones
    counts: Tensor  # [T K], of the refined


def stream_down(
    activations: Tensor, routing: Routing, down: Packed, part: tuple[Selection, Literal["rough", "refined"]] | None
) -> Tensor:
    """For few rows: [T, n, H], to be summed over n. Given a `part`, it reads only those neurons' vectors."""
    rows, top_k, width = activations.shape
    runs, across = triton.cdiv(width, _RUN_NEURONS), min(triton.next_power_of_2(down.groups), 32)
    out = activations.new_empty(rows, top_k * runs, down.groups * GROUP)
    listed, which = part or ((None, None), "all")
    _stream_down[triton.cdiv(down.groups, across), runs, rows * top_k](
        *(activations, *routing, *listed, down.words, down.table, down.row_scales, out),
        *(width, down.groups, down.stride, *down.format, which == "rough", _RUN_NEURONS, 128 // across, across),
        maxnreg=128,
    )
    return out


@triton.jit(do_not_specialize=["width", "groups"])
def _stream_down(
    activations: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    unpack: tl.constexpr,
    column_of: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUGH: tl.constexpr,
    RUN: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
) -> None:
    run, runs, item = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    first, end = 0, width
    if order is not None:
        order += item * width
        if ROUGH:
            first = tl.load(counts + item)
        else:
            end = tl.load(counts + item)
    each = tl.cdiv(end - first, runs)
    first += run * each
    weight = tl.load(weights + item)
    end = tl.where(weight != 0, tl.minimum(first + each, end), 0)
    expert = tl.load(experts + item).to(tl.int64)
    words += expert * stride
    scales += expert * width
    activations += item * width

    # Coefficients are heavy-tailed, so they get 16 bits.
    if weight != 0:  # or else its slot may be in the middle of being written
        _, coefficients = _coefficients(activations, scales, order, first + tl.arange(0, RUN), end)
    else:
        coefficients = tl.zeros((RUN,), tl.float32)
    unit = tl.max(tl.abs(coefficients)) / 32767 + tl.sum(coefficients * 0)  # the sum keeps a NaN
    per_unit = 1 / tl.maximum(unit, 1e-37)

    thread = tl.arange(0, N * G)
    group, sums, plain = tl.minimum(tl.program_id(0) * G + thread % G, groups - 1), (), tl.zeros((N * G,), tl.int32)
    for _ in tl.static_range(32):
        sums += (tl.zeros((N * G,), tl.int32),)
    for start in range(first, end, 4 * N):
        for turn in tl.static_range(4):  # unrolled, so that four neurons' loads are in flight
            places = start + turn * N + thread // G
            neuron, coefficient = _coefficients(activations, scales, order, places, end)
            rounded = tl.floor(coefficient * per_unit + 0.5).to(tl.int32)
            sums = _add_scaled(sums, unpack(words, None, table, neuron, group, groups)[0], rounded)
            plain += rounded
    exact = tl.reshape(stack(sums, 5), (N * G, 32)) - OFFSET * plain[:, None]
    totals, wanted = tl.sum(tl.reshape(exact.to(tl.float32), (N, G, 32)), 0), tl.program_id(0) * G + tl.arange(0, G)
    columns = column_of(32 * wanted[:, None] + tl.arange(0, 32))
    out += (item * runs + run) * groups * 32
    tl.store(out + columns, totals * (unit * weight), wanted[:, None] < groups)


@triton.jit
def _coefficients(
    activations: tl.tensor, scales: tl.tensor, order: tl.tensor, places: tl.tensor, end: tl.tensor
) -> tl.tuple:
    neuron = tl.maximum(tl.minimum(places, end - 1), 0)
    if order is not None:
        neuron = tl.load(order + neuron)
    return neuron, tl.where(places < end, tl.load(activations + neuron) * tl.load(scales + neuron), 0.0)


@triton.jit
def _add_scaled(sums: tl.tuple, quads: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """A dot product with (factor, 0) takes a byte out of its quad and multiplies it in one instruction."""
    even, odd, added = factor & 0xFFFF, factor << 16, ()
    for i in tl.static_range(8):
        added += (dot_low_pair(even, quads[i], sums[4 * i]), dot_low_pair(odd, quads[i], sums[4 * i + 1]))
        added += (dot_high_pair(even, quads[i], sums[4 * i + 2]), dot_high_pair(odd, quads[i], sums[4 * i + 3]))
    return added


def grouped_down(activations: Tensor, routing: Routing, down: Packed) -> Tensor:
    """For many rows: [T, K, H], to be summed over K."""
    (rows, top_k, width), experts = activations.shape, len(down.words)
    out = activations.new_zeros(rows, top_k, down.groups * GROUP)
    _multiply_down[down.groups // TILE_GROUPS, experts](
        *(activations, routing.weights, members_by_expert(routing, experts), down.words, down.table, down.row_scales),
        *(out, rows, width, down.groups, down.stride, *down.format, EXPERT_ITEMS, 64, TILE_GROUPS),
        num_stages=2,
    )
    return out


@triton.jit(do_not_specialize=["rows", "groups"])
def _multiply_down(
    activations: tl.tensor,
    weights: tl.tensor,
    members: tl.tensor,
    words: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    unpack: tl.constexpr,
    column_of: tl.constexpr,
    OFFSET: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
) -> None:
    expert, own = tl.program_id(1).to(tl.int64), members + tl.program_id(1) * (1 + rows)
    words += expert * stride
    count, group = tl.load(own), tl.minimum(tl.program_id(0) * G + tl.arange(0, N * G) % G, groups - 1)
    columns = column_of(tl.program_id(0) * G * 32 + tl.arange(0, G * 32))
    for start in range(0, count, M):
        member = start + tl.arange(0, M)[:, None]
        item = tl.load(own + 1 + tl.minimum(member, count - 1))
        total = tl.zeros((M, G * 32), tl.float32)
        for first in range(0, width, N):
            neuron = first + tl.arange(0, N)
            coefficients = tl.load(activations + item * width + neuron, neuron[None, :] < width, 0.0)
            coefficients *= tl.load(scales + expert * width + neuron, neuron < width, 0.0)
            row = tl.minimum(first + tl.arange(0, N * G) // G, width - 1)
            quads, ones = unpack(words, None, table, row, group, groups)
            total = tl.dot(coefficients.to(tl.bfloat16), as_tile(quads, ones, OFFSET, N), total)
        tl.store(out + item * groups * 32 + columns, total * tl.load(weights + item), member < count)
