"""Routing, fused with the `paper` recipe's arbitration, and the other products with float32 vectors: kept neurons."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.device import ExpertSelection, Gating, Routing

_BLOCK = 2048


@triton.jit
def _dot(x: tl.tensor, vector: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        i = first + tl.arange(0, BLOCK)
        sums += tl.load(x + i, i < size, 0.0) * tl.load(vector + i, i < size, 0.0)
    return tl.sum(sums)


def route(x: Tensor, gating: Gating) -> Routing:
    routing = _empty_routing(x, gating)
    _launch(x, gating, routing, None, None, None, None)
    return routing


def arbitrate(x: Tensor, gating: Gating, thresholds: Tensor) -> ExpertSelection:
    routing = _empty_routing(x, gating)
    shares, critical, rest = (x.new_empty(routing.weights.shape) for _ in range(3))
    _launch(x, gating, routing, thresholds, shares, critical, rest)
    return ExpertSelection(routing, shares, Routing(routing.experts, critical), Routing(routing.experts, rest))


def _empty_routing(x: Tensor, gating: Gating) -> Routing:
    weights = x.new_empty(len(x), gating.router.top_k)
    return Routing(weights.new_empty(weights.shape, dtype=torch.int32), weights)


def _launch(x: Tensor, gating: Gating, routing: Routing, *verdict: Tensor | None) -> None:
    (experts, hidden), router = gating.matrix.shape, gating.router
    logits, size = x.new_empty(len(x), experts), experts // router.groups
    _logits[experts, len(x)](x, gating.matrix, logits, hidden, x.stride(0), _BLOCK)
    _choose[(len(x),)](
        *(logits, gating.bias, *routing, *verdict, float(router.scale), router.sigmoid, router.normalize),
        *(router.groups, size, router.kept_groups, router.top_k),
        *map(triton.next_power_of_2, (router.groups, size, router.top_k)),
        num_warps=1,
    )


@triton.jit
def _logits(
    x: tl.tensor, matrix: tl.tensor, out: tl.tensor, hidden: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    expert, row = tl.program_id(0), tl.program_id(1)
    logit = _dot(x + row * stride, matrix + expert * hidden, hidden, BLOCK)
    # A NaN in x is reported later; the experts must be real.
    tl.store(out + row * tl.num_programs(0) + expert, tl.where(tl.abs(logit) < float("inf"), logit, 0.0))


@triton.jit(do_not_specialize_on_alignment=["thresholds"])
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    thresholds: tl.tensor,
    shares: tl.tensor,
    critical: tl.tensor,
    rest: tl.tensor,
    scale: tl.tensor,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    row, group, member = tl.program_id(0), tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    real = (group < GROUPS) & (member < SIZE)
    expert = tl.where(real, group * SIZE + member, GROUPS * SIZE)
    scores = tl.load(logits + row * (GROUPS * SIZE) + expert, real, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = tl.where(real, scores + tl.load(bias + expert, real, 0.0), float("-inf"))
    if KEPT_GROUPS < GROUPS:
        ranks = tl.where(_better_groups(ranks, SIGMOID and SIZE > 1) < KEPT_GROUPS, ranks, float("-inf"))

    slot, chosen, weight = tl.arange(0, SLOTS), tl.zeros((SLOTS,), tl.int32), tl.zeros((SLOTS,), tl.float32)
    for turn in range(TOP_K):
        best = tl.min(tl.where(ranks == tl.max(ranks), expert, GROUPS * SIZE - 1))
        chosen = tl.where(slot == turn, best, chosen)
        weight = tl.where(slot == turn, tl.sum(tl.where(expert == best, scores, 0.0)), weight)
        ranks = tl.where(expert == best, float("-inf"), ranks)
    share, place = weight / (tl.sum(weight) + 1e-20), row * TOP_K + slot
    weight = scale * (share if NORMALIZE else weight)
    tl.store(experts + place, chosen, slot < TOP_K)
    tl.store(weights + place, weight, slot < TOP_K)
    if thresholds is not None:
        passes = share >= tl.load(thresholds + row)
        tl.store(shares + place, share, slot < TOP_K)
        tl.store(critical + place, tl.where(passes, weight, 0.0), slot < TOP_K)
        tl.store(rest + place, tl.where(passes, 0.0, weight), slot < TOP_K)


@triton.jit
def _better_groups(ranks: tl.tensor, BEST_TWO: tl.constexpr) -> tl.tensor:
    """For each group of ranks [groups, members], how many others come before it."""
    group, member, best = tl.arange(0, ranks.shape[0]), tl.arange(0, ranks.shape[1])[None, :], tl.max(ranks, 1)
    if BEST_TWO:
        first = tl.min(tl.where(ranks == best[:, None], member, ranks.shape[1]), 1, keep_dims=True)
        best += tl.max(tl.where(member == first, float("-inf"), ranks), 1)
    ties = (best[None, :] == best[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(((best[None, :] > best[:, None]) | ties).to(tl.int32), 1, keep_dims=True)


def kept_neurons(x: Tensor, routing: Routing, owners: Tensor, vectors: Tensor) -> Tensor:
    (rows, top_k), (count, _, hidden) = routing.experts.shape, vectors.shape
    coefficients, out = x.new_empty(rows, count), x.new_empty(x.shape)
    _kept_coefficients[count, rows](
        x, *routing, owners, vectors, coefficients, hidden, x.stride(0), top_k, triton.next_power_of_2(top_k), _BLOCK
    )
    _kept_sum[hidden // 64, rows](coefficients, vectors, out, count, hidden, triton.next_power_of_2(count), 64)
    return out


@triton.jit
def _kept_coefficients(
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    owners: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    stride: tl.tensor,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    neuron, row, slot = tl.program_id(0), tl.program_id(1), tl.arange(0, SLOTS)
    routed = tl.load(experts + row * TOP_K + slot, slot < TOP_K, -1) == tl.load(owners + neuron)
    coefficient = tl.sum(tl.load(weights + row * TOP_K + slot, routed, 0.0))
    if coefficient != 0:
        gate = _dot(x + row * stride, vectors + 3 * neuron * hidden, hidden, BLOCK)
        coefficient *= (
            gate * tl.sigmoid(gate) * _dot(x + row * stride, vectors + (3 * neuron + 1) * hidden, hidden, BLOCK)
        )
    tl.store(out + row * tl.num_programs(0) + neuron, coefficient)


@triton.jit
def _kept_sum(
    coefficients: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    hidden: tl.tensor,
    NEURONS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, i, neuron = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, NEURONS)[:, None]
    coefficient = tl.load(coefficients + row * count + neuron, neuron < count, 0.0)
    down = tl.load(vectors + (3 * neuron + 2) * hidden + i, coefficient != 0, 0.0)
    tl.store(out + row * hidden + i, tl.sum(coefficient * down, 0))
