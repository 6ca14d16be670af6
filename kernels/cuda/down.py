"""Computes down under the `neuron` recipe, where it is a weighted sum of coded vectors and not a set of dot products.

A *pair* is one routed expert of one row, and a *group* is 32 consecutive weights of a vector. A neuron's *coefficient*
is its activation times the scale of its down vector.
"""

from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats.table import CODES_WITH_TAIL
from rapidmoe.kernels.cuda.formats.tiles import as_tile
from rapidmoe.kernels.cuda.matmul import EXPERT_ITEMS, members_by_expert, tile_groups
from rapidmoe.kernels.cuda.packing import Packed
from rapidmoe.kernels.cuda.ptx import dot_high_pair, dot_low_pair, stack
from rapidmoe.kernels.device import Routing

_RUN_NEURONS = 256  # One program can sum at most this many in int32.
_THREADS = 128
_MOST_GROUPS = 32  # One program takes at most this many groups of each vector.
_TILE_NEURONS = 64


class Selection(NamedTuple):
    """Lists the refined and the rough neurons of each of a step's T x K pairs."""

    order: Tensor  # [T K, I]: the refined neurons in ascending order, and then the rough ones
    counts: Tensor  # [T K]: the number of refined neurons


def stream_down(
    activations: Tensor, routing: Routing, down: Packed, part: tuple[Selection, Literal["rough", "refined"]] | None
) -> Tensor:
    """Applies down to the `activations` [T, K, I] of a few rows, and returns partial sums [T, n, H].

    The caller adds them up over n. `part` restricts the sum to the rough or to the refined neurons of a selection, and
    only their vectors are read. With None, it takes every neuron.
    """
    rows, top_k, width = activations.shape
    runs = triton.cdiv(width, _RUN_NEURONS)
    program_groups = min(triton.next_power_of_2(down.groups), _MOST_GROUPS)
    out = activations.new_empty(rows, top_k * runs, down.columns)
    selection, which = part or (None, "all")
    _stream_down[triton.cdiv(down.groups, program_groups), runs, rows * top_k](
        activations=activations,
        experts=routing.experts,
        weights=routing.weights,
        order=selection.order if selection else None,
        counts=selection.counts if selection else None,
        words=down.words,
        table=down.table,
        scales=down.row_scales,
        out=out,
        width=width,
        groups=down.groups,
        expert_stride=down.stride,
        unpack=down.format.unpack,
        column_of=down.format.column,
        OFFSET=down.format.offset,
        ROUGH=which == "rough",
        RUN=_RUN_NEURONS,
        N=_THREADS // program_groups,
        G=program_groups,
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
    expert_stride: tl.tensor,
    unpack: tl.constexpr,
    column_of: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUGH: tl.constexpr,
    RUN: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
) -> None:
    """Sums G groups of the vectors in one run of one pair's neurons, with N neurons side by side.

    A run is at most RUN neurons. `order` and `counts` are a `Selection`, of which ROUGH chooses the rough neurons and
    otherwise the refined ones, or they are None for every neuron. `unpack`, `column_of` and OFFSET are the fields of a
    `Format`.
    """
    run = tl.program_id(1)
    runs = tl.num_programs(1)
    pair = tl.program_id(2)

    # The run is [first, end) of the neurons, or of their list in `order`.
    first = 0
    end = width
    if order is not None:
        order += pair * width
        if ROUGH:
            first = tl.load(counts + pair)
        else:
            end = tl.load(counts + pair)
    run_neurons = tl.cdiv(end - first, runs)
    first += run * run_neurons
    weight = tl.load(weights + pair)
    end = tl.where(weight != 0, tl.minimum(first + run_neurons, end), 0)
    expert = tl.load(experts + pair).to(tl.int64)
    words += expert * expert_stride
    scales += expert * width
    activations += pair * width

    # The coefficients are rounded to multiples of `unit`. They are heavy-tailed, so they get 16 bits and not 8.
    if weight != 0:  # The slot of an expert of weight 0 may be in the middle of being written.
        _, coefficients = _coefficients(activations, scales, order, first + tl.arange(0, RUN), end)
    else:
        coefficients = tl.zeros((RUN,), tl.float32)
    unit = tl.max(tl.abs(coefficients)) / 32767 + tl.sum(coefficients * 0)  # The sum keeps a NaN.
    per_unit = 1 / tl.maximum(unit, 1e-37)

    thread = tl.arange(0, N * G)
    group = tl.minimum(tl.program_id(0) * G + thread % G, groups - 1)
    coefficient_sum = tl.zeros((N * G,), tl.int32)
    sums = ()  # Each thread has a register for each weight of its group.
    for _ in tl.static_range(32):
        sums += (tl.zeros((N * G,), tl.int32),)
    for start in range(first, end, 4 * N):
        for step in tl.static_range(4):  # This is unrolled so that four neurons' loads are in flight.
            positions = start + step * N + thread // G
            neuron, coefficient = _coefficients(activations, scales, order, positions, end)
            rounded = tl.floor(coefficient * per_unit + 0.5).to(tl.int32)
            sums = _add_scaled(sums, unpack(words, None, table, neuron, group, groups)[0], rounded)
            coefficient_sum += rounded

    # A weight is its unpacked byte minus OFFSET.
    exact = tl.reshape(stack(sums, 5), (N * G, 32)) - OFFSET * coefficient_sum[:, None]
    totals = tl.sum(tl.reshape(exact.to(tl.float32), (N, G, 32)), 0)
    out_group = tl.program_id(0) * G + tl.arange(0, G)
    columns = column_of(32 * out_group[:, None] + tl.arange(0, 32), 32 * groups)
    out += (pair * runs + run) * groups * 32
    tl.store(out + columns, totals * (unit * weight), out_group[:, None] < groups)


@triton.jit
def _coefficients(
    activations: tl.tensor, scales: tl.tensor, order: tl.tensor, positions: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """Returns the neurons at some positions, and their coefficients. A position from `end` on has coefficient 0."""
    neuron = tl.maximum(tl.minimum(positions, end - 1), 0)
    if order is not None:
        neuron = tl.load(order + neuron)
    return neuron, tl.where(positions < end, tl.load(activations + neuron) * tl.load(scales + neuron), 0.0)


@triton.jit
def _add_scaled(sums: tl.tuple, quads: tl.tuple, factor: tl.tensor) -> tl.tuple:
    """Adds `factor` times each byte of 8 quads to 32 sums.

    A dot product with (factor, 0) takes a byte out of its quad and multiplies it in one instruction.
    """
    even = factor & 0xFFFF
    odd = factor << 16
    added = ()
    for i in tl.static_range(8):
        added += (dot_low_pair(even, quads[i], sums[4 * i]), dot_low_pair(odd, quads[i], sums[4 * i + 1]))
        added += (dot_high_pair(even, quads[i], sums[4 * i + 2]), dot_high_pair(odd, quads[i], sums[4 * i + 3]))
    return added


def grouped_down(activations: Tensor, routing: Routing, down: Packed) -> Tensor:
    """Applies down to the `activations` [T, K, I] of many rows on the tensor cores, one expert to a program.

    It returns each routed expert's weighted output [T, K, H], which the caller adds up over K.
    """
    rows, top_k, width = activations.shape
    experts = len(down.words)
    out = activations.new_zeros(rows, top_k, down.columns)
    program_groups = tile_groups(down.format)
    _multiply_down[triton.cdiv(down.groups, program_groups), experts](
        activations=activations,
        weights=routing.weights,
        members=members_by_expert(routing, experts),
        words=down.words,
        table=down.table,
        scales=down.row_scales,
        out=out,
        rows=rows,
        width=width,
        groups=down.groups,
        expert_stride=down.stride,
        unpack=down.format.unpack,
        column_of=down.format.column,
        OFFSET=down.format.offset,
        M=EXPERT_ITEMS,
        N=_TILE_NEURONS,
        G=program_groups,
        RAGGED=down.groups % program_groups != 0,
        num_warps=8 if down.format in CODES_WITH_TAIL.values() else 4,  # With four, the tail's addresses would spill.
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
    expert_stride: tl.tensor,
    unpack: tl.constexpr,
    column_of: tl.constexpr,
    OFFSET: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    G: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Computes G groups of columns for all the pairs of one expert, in tiles of M pairs by N neurons.

    RAGGED says that the last program has fewer than G groups.
    """
    expert = tl.program_id(1).to(tl.int64)
    own_members = members + tl.program_id(1) * (1 + rows)  # These are a count, and then that many pairs.
    words += expert * expert_stride
    count = tl.load(own_members)
    group = tl.minimum(tl.program_id(0) * G + tl.arange(0, N * G) % G, groups - 1)
    columns = column_of(tl.program_id(0) * G * 32 + tl.arange(0, G * 32), 32 * groups)
    for start in range(0, count, M):
        member = start + tl.arange(0, M)[:, None]
        pair = tl.load(own_members + 1 + tl.minimum(member, count - 1))
        total = tl.zeros((M, G * 32), tl.float32)
        for first in range(0, width, N):
            neuron = first + tl.arange(0, N)
            coefficients = tl.load(activations + pair * width + neuron, neuron[None, :] < width, 0.0)
            coefficients *= tl.load(scales + expert * width + neuron, neuron < width, 0.0)
            row = tl.minimum(first + tl.arange(0, N * G) // G, width - 1)
            unpacked = unpack(words, None, table, row, group, groups)
            vectors = as_tile(unpacked, FLOATS=False, OFFSET=OFFSET, ROWS=N, DTYPE=tl.bfloat16)
            total = tl.dot(coefficients.to(tl.bfloat16), vectors, total)
        exists = member < count
        if RAGGED:
            exists = exists & (columns < 32 * groups)[None, :]
        tl.store(out + pair * groups * 32 + columns, total * tl.load(weights + pair), exists)
