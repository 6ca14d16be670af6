"""Routes rows to experts, fused with the `paper` recipe's arbitration, and computes the kept neurons.

These are the experts' only products with float32 weights. `ExpertOps` says what each function returns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.cuda.activation import constants_of, factors
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.device import ExpertSelection, Gating, Routing

_DOT_BLOCK = 2048
_KEPT_COLUMNS = 64


@triton.jit
def _dot(x: tl.tensor, vector: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        i = first + tl.arange(0, BLOCK)
        sums += tl.load(x + i, i < size, 0.0) * tl.load(vector + i, i < size, 0.0)
    return tl.sum(sums)


def route(x: Tensor, gating: Gating) -> Routing:
    routing = _empty_routing(x, gating)
    _launch(x, gating, routing)
    return routing


def arbitrate(x: Tensor, gating: Gating, thresholds: Tensor) -> ExpertSelection:
    """Routes, and picks the experts whose share of the row's routing weights reaches `thresholds` [T]."""
    routing = _empty_routing(x, gating)
    shape = routing.weights.shape
    selection = ExpertSelection(
        routing=routing,
        scores=x.new_empty(shape),
        critical=Routing(routing.experts, x.new_empty(shape)),
        rest=Routing(routing.experts, x.new_empty(shape)),
    )
    _launch(x, gating, routing, thresholds=thresholds, selection=selection)
    return selection


def _empty_routing(x: Tensor, gating: Gating) -> Routing:
    shape = (len(x), gating.router.top_k)
    return Routing(x.new_empty(shape, dtype=torch.int32), x.new_empty(shape))


def _launch(
    x: Tensor,
    gating: Gating,
    routing: Routing,
    thresholds: Tensor | None = None,
    selection: ExpertSelection | None = None,
) -> None:
    """Runs the router's two kernels, which fill `routing`, and also `selection` if there are `thresholds`."""
    router = gating.router
    experts, hidden = gating.matrix.shape
    group_size = experts // router.groups
    if gating.preset_experts is not None:
        check_shape("preset experts", gating.preset_experts, (len(x), router.top_k))
    logits = x.new_empty(len(x), experts)
    _logits[experts, len(x)](
        x=x, matrix=gating.matrix, out=logits, hidden=hidden, x_stride=x.stride(0), BLOCK=_DOT_BLOCK
    )
    _choose[(len(x),)](
        logits=logits,
        bias=gating.bias,
        preset_experts=gating.preset_experts,
        experts=routing.experts,
        weights=routing.weights,
        thresholds=thresholds,
        expert_scores=selection.scores if selection else None,
        critical_weights=selection.critical.weights if selection else None,
        rest_weights=selection.rest.weights if selection else None,
        scale=float(router.scale),
        SCORE_FUNCTION=router.score_function.value,
        LOGIT_BIAS=router.logit_bias,
        NORMALIZE=router.normalize,
        GROUPS=router.groups,
        GROUP_SIZE=group_size,
        KEPT_GROUPS=router.kept_groups,
        TOP_K=router.top_k,
        PADDED_GROUPS=triton.next_power_of_2(router.groups),
        PADDED_GROUP_SIZE=triton.next_power_of_2(group_size),
        PADDED_TOP_K=triton.next_power_of_2(router.top_k),
        num_warps=1,
    )


@triton.jit
def _logits(
    x: tl.tensor, matrix: tl.tensor, out: tl.tensor, hidden: tl.tensor, x_stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # Computes one expert's router logit for one row.
    expert = tl.program_id(0)
    row = tl.program_id(1)
    logit = _dot(x + row * x_stride, matrix + expert * hidden, hidden, BLOCK)
    # A NaN in x is reported later. Until then, the row still needs experts that exist.
    tl.store(out + row * tl.num_programs(0) + expert, tl.where(tl.abs(logit) < float("inf"), logit, 0.0))


@triton.jit(do_not_specialize_on_alignment=["preset_experts", "thresholds"])
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    preset_experts: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    thresholds: tl.tensor,
    expert_scores: tl.tensor,
    critical_weights: tl.tensor,
    rest_weights: tl.tensor,
    scale: tl.tensor,
    SCORE_FUNCTION: tl.constexpr,
    LOGIT_BIAS: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
) -> None:
    """Chooses one row's experts, from a tile of their logits that is [groups, members].

    `preset_experts` is None unless the experts are given.
    `thresholds` is None for plain routing. Otherwise it also writes the fields of an `ExpertSelection`.
    """
    row = tl.program_id(0)
    group = tl.arange(0, PADDED_GROUPS)[:, None]
    member = tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    exists = (group < GROUPS) & (member < GROUP_SIZE)
    expert = tl.where(exists, group * GROUP_SIZE + member, GROUPS * GROUP_SIZE)
    row_logits = tl.load(logits + row * (GROUPS * GROUP_SIZE) + expert, exists, float("-inf"))
    biases = tl.load(bias + expert, exists, 0.0)
    scores = _scores(row_logits + biases if LOGIT_BIAS else row_logits, SCORE_FUNCTION)

    ranks = tl.arange(0, PADDED_TOP_K)
    chosen = tl.zeros((PADDED_TOP_K,), tl.int32)
    weight = tl.zeros((PADDED_TOP_K,), tl.float32)
    if preset_experts is not None:
        chosen = tl.load(preset_experts + row * TOP_K + ranks, ranks < TOP_K, 0)
        chosen = tl.where((chosen >= 0) & (chosen < GROUPS * GROUP_SIZE), chosen, 0)
        for rank in range(TOP_K):
            given = tl.sum(tl.where(ranks == rank, chosen, 0))
            first_rank = tl.min(tl.where(chosen == given, ranks, TOP_K))
            weight += tl.where(ranks == first_rank, tl.sum(tl.where(expert == given, scores, 0.0)), 0.0)
    else:
        biased = tl.where(exists, scores if LOGIT_BIAS else scores + biases, float("-inf"))
        if KEPT_GROUPS < GROUPS:
            group_ranks = _group_ranks(biased, SCORE_FUNCTION != "softmax" and GROUP_SIZE > 1)
            biased = tl.where(group_ranks < KEPT_GROUPS, biased, float("-inf"))
        # Each pass takes the best expert that is left. A tie goes to the lower number.
        for rank in range(TOP_K):
            best = tl.min(tl.where(biased == tl.max(biased), expert, GROUPS * GROUP_SIZE - 1))
            chosen = tl.where(ranks == rank, best, chosen)
            weight = tl.where(ranks == rank, tl.sum(tl.where(expert == best, scores, 0.0)), weight)
            biased = tl.where(expert == best, float("-inf"), biased)

    normalized = weight / (tl.sum(weight) + 1e-20)
    weight = scale * (normalized if NORMALIZE else weight)
    pair = row * TOP_K + ranks
    tl.store(experts + pair, chosen, ranks < TOP_K)
    tl.store(weights + pair, weight, ranks < TOP_K)
    if thresholds is not None:
        critical = normalized >= tl.load(thresholds + row)
        tl.store(expert_scores + pair, normalized, ranks < TOP_K)
        tl.store(critical_weights + pair, tl.where(critical, weight, 0.0), ranks < TOP_K)
        tl.store(rest_weights + pair, tl.where(critical, 0.0, weight), ranks < TOP_K)


@triton.jit
def _scores(logits: tl.tensor, SCORE_FUNCTION: tl.constexpr) -> tl.tensor:
    """Returns the scores of one row's logits. A logit of minus infinity gets 0."""
    if SCORE_FUNCTION == "sigmoid":
        scores = tl.sigmoid(logits)
    elif SCORE_FUNCTION == "sqrtsoftplus":
        # softplus(x) = max(x, 0) + log(1 + e), where e = exp(-|x|). The sum 1 + e would round most of a small e away,
        # and the weights are ratios of scores, so the logarithm's series is used there.
        e = tl.exp(-tl.abs(logits))
        logarithm = tl.where(e < 0.05, e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4))), tl.log(1 + e))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + logarithm)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    return scores


@triton.jit
def _group_ranks(biased: tl.tensor, BEST_TWO: tl.constexpr) -> tl.tensor:
    """Returns the rank of each group of scores [groups, members], with 0 for the best.

    A group counts as its best score or, with BEST_TWO, as the sum of its best two. A tie goes to the lower group.
    """
    group = tl.arange(0, biased.shape[0])
    member = tl.arange(0, biased.shape[1])[None, :]
    score = tl.max(biased, 1)
    if BEST_TWO:
        best_member = tl.min(tl.where(biased == score[:, None], member, biased.shape[1]), 1, keep_dims=True)
        score += tl.max(tl.where(member == best_member, float("-inf"), biased), 1)
    wins_tie = (score[None, :] == score[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(((score[None, :] > score[:, None]) | wins_tie).to(tl.int32), 1, keep_dims=True)


def kept_neurons(
    x: Tensor,
    routing: Routing,
    owners: Tensor,
    vectors: Tensor,
    activation: Activation = SWIGLU,
    biases: Tensor | None = None,
) -> Tensor:
    """Returns the output [T, H] of unquantized neurons `vectors` [n, 3, H], whose experts are `owners` [n]."""
    rows, top_k = routing.experts.shape
    count, _, hidden = vectors.shape
    coefficients = x.new_empty(rows, count)
    out = x.new_empty(x.shape)
    _kept_coefficients[count, rows](
        x=x,
        experts=routing.experts,
        weights=routing.weights,
        owners=owners,
        vectors=vectors,
        biases=biases,
        out=coefficients,
        hidden=hidden,
        x_stride=x.stride(0),
        TOP_K=top_k,
        PADDED_TOP_K=triton.next_power_of_2(top_k),
        **constants_of(activation),
        BLOCK=_DOT_BLOCK,
    )
    _kept_sum[hidden // _KEPT_COLUMNS, rows](
        coefficients=coefficients,
        vectors=vectors,
        out=out,
        count=count,
        hidden=hidden,
        PADDED_COUNT=triton.next_power_of_2(count),
        COLUMNS=_KEPT_COLUMNS,
    )
    return out


@triton.jit
def _kept_coefficients(
    x: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    owners: tl.tensor,
    vectors: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    x_stride: tl.tensor,
    TOP_K: tl.constexpr,
    PADDED_TOP_K: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes one neuron's activation times its expert's routing weight, which is 0 if the row is not routed there."""
    neuron = tl.program_id(0)
    row = tl.program_id(1)
    ranks = tl.arange(0, PADDED_TOP_K)
    is_owner = tl.load(experts + row * TOP_K + ranks, ranks < TOP_K, -1) == tl.load(owners + neuron)
    coefficient = tl.sum(tl.load(weights + row * TOP_K + ranks, is_owner, 0.0))
    if coefficient != 0:
        gate = _dot(x + row * x_stride, vectors + 3 * neuron * hidden, hidden, BLOCK)
        up = _dot(x + row * x_stride, vectors + (3 * neuron + 1) * hidden, hidden, BLOCK)
        if biases is not None:
            gate += tl.load(biases + 2 * neuron)
            up += tl.load(biases + 2 * neuron + 1)
        gate, sigmoid, up = factors(gate, up, LIMIT, ALPHA, UP_OFFSET)
        coefficient *= gate * sigmoid * up
    tl.store(out + row * tl.num_programs(0) + neuron, coefficient)


@triton.jit
def _kept_sum(
    coefficients: tl.tensor,
    vectors: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    hidden: tl.tensor,
    PADDED_COUNT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums some columns of the neurons' down vectors for one row. A vector whose coefficient is 0 is not read."""
    row = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    neuron = tl.arange(0, PADDED_COUNT)[:, None]
    coefficient = tl.load(coefficients + row * count + neuron, neuron < count, 0.0)
    down = tl.load(vectors + (3 * neuron + 2) * hidden + column, coefficient != 0, 0.0)
    tl.store(out + row * hidden + column, tl.sum(coefficient * down, 0))
