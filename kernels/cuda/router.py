"""Routes rows to experts. The kernel that chooses also arbitrates for `paper`, or rotates for `neuron`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.formats.table import coded_format
from rapidmoe.kernels.cuda.inputs import NO_COPY, rounded_copy, store_rounded
from rapidmoe.kernels.cuda.operands import check_shape
from rapidmoe.kernels.cuda.rotation import rotate_block
from rapidmoe.kernels.device import ExpertSelection, Gating, Routing
from rapidmoe.weights.codes import ROTATION_BLOCK
from rapidmoe.weights.planes import BASE_CODE

DOT_BLOCK = 2048
_TILE_ROWS = 32  # The logits of more rows than this are a matrix product.
_TILE_EXPERTS = 32
_TILE_INPUTS = 64
_ROTATION_BLOCK = tl.constexpr(ROTATION_BLOCK)


@triton.jit
def dot(x: tl.tensor, vector: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, size, BLOCK):
        i = first + tl.arange(0, BLOCK)
        sums += tl.load(x + i, i < size, 0.0) * tl.load(vector + i, i < size, 0.0)
    return tl.sum(sums)


def route(x: Tensor, gating: Gating) -> Routing:
    routing = _empty_routing(x, gating)
    _launch(x, gating, routing)
    return routing


def route_and_rotate(x: Tensor, gating: Gating, signs: Tensor) -> tuple[Routing, Tensor]:
    routing = _empty_routing(x, gating)
    rotated = x.new_empty(x.shape)
    _launch(x, gating, routing, signs=signs, rotated=rotated)
    return routing, rotated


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
    signs: Tensor | None = None,
    rotated: Tensor | None = None,
) -> None:
    """Runs the router's two kernels, which fill `routing`.

    They also fill `selection` if there are `thresholds`, and `rotated` if there are `signs`.
    """
    router = gating.router
    experts, hidden = gating.matrix.shape
    group_size = experts // router.groups
    if gating.preset_experts is not None:
        check_shape("preset experts", gating.preset_experts, (len(x), router.top_k))
    column_of = coded_format(BASE_CODE, hidden).column
    blocks = 0 if rotated is None else triton.cdiv(hidden, ROTATION_BLOCK)
    _choose[len(x), 1 + blocks](
        x=x,
        signs=signs,
        rotated=rotated,
        **(NO_COPY if rotated is None else rounded_copy(rotated, column_of)),
        hidden=hidden,
        x_stride=x.stride(0),
        column_of=column_of,
        logits=_compute_logits(x, gating.matrix),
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


def _compute_logits(x: Tensor, matrix: Tensor) -> Tensor:
    rows = len(x)
    experts, hidden = matrix.shape
    out = x.new_empty(rows, experts)
    operands = {"x": x, "matrix": matrix, "out": out, "hidden": hidden, "x_stride": x.stride(0)}
    if rows <= _TILE_ROWS:
        _logits[experts, rows](**operands, BLOCK=DOT_BLOCK)
    else:
        _logit_tiles[triton.cdiv(experts, _TILE_EXPERTS), triton.cdiv(rows, _TILE_ROWS)](
            **operands, rows=rows, experts=experts, ROWS=_TILE_ROWS, EXPERTS=_TILE_EXPERTS, INPUTS=_TILE_INPUTS
        )
    return out


@triton.jit
def _logits(
    x: tl.tensor, matrix: tl.tensor, out: tl.tensor, hidden: tl.tensor, x_stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    # Computes one expert's router logit for one row.
    expert = tl.program_id(0)
    row = tl.program_id(1)
    logit = dot(x + row * x_stride, matrix + expert * hidden, hidden, BLOCK)
    tl.store(out + row * tl.num_programs(0) + expert, logit)


@triton.jit(do_not_specialize=["rows"])
def _logit_tiles(
    x: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    hidden: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    ROWS: tl.constexpr,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Computes a tile of logits in full float32, because the tensor cores' rounding would change close choices."""
    expert = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)[None, :]
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros((ROWS, EXPERTS), tl.float32)
    for first in range(0, hidden, INPUTS):
        i = first + tl.arange(0, INPUTS)
        inputs = tl.load(x + row * x_stride + i[None, :], (row < rows) & (i[None, :] < hidden), 0.0)
        weights = tl.load(matrix + expert * hidden + i[:, None], (expert < experts) & (i[:, None] < hidden), 0.0)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    tl.store(out + row * experts + expert, total, (row < rows) & (expert < experts))


@triton.jit(do_not_specialize_on_alignment=["preset_experts", "thresholds"])
def _choose(
    x: tl.tensor,
    signs: tl.tensor,
    rotated: tl.tensor,
    rounded: tl.tensor,
    rounded_scales: tl.tensor,
    hidden: tl.tensor,
    x_stride: tl.tensor,
    column_of: tl.constexpr,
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
    With `signs`, each further program of the row rotates one block of x, and rounds it for the bases.
    """
    row = tl.program_id(0)
    if signs is not None:  # noqa: SIM102 (Triton decides only this test when it compiles.)
        if tl.program_id(1) > 0:
            block = tl.program_id(1) - 1
            rotate_block(x + row * x_stride, signs, rotated + row * hidden, block, hidden, False)
            tl.debug_barrier()  # The bases take a block's columns in another order.
            column = column_of(block * _ROTATION_BLOCK + tl.arange(0, _ROTATION_BLOCK), hidden)
            reordered = tl.load(rotated + row * hidden + column, column < hidden, 0.0)
            store_rounded(reordered, rounded, rounded_scales, row, block * _ROTATION_BLOCK, hidden)
            return

    group = tl.arange(0, PADDED_GROUPS)[:, None]
    member = tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    exists = (group < GROUPS) & (member < GROUP_SIZE)
    expert = tl.where(exists, group * GROUP_SIZE + member, GROUPS * GROUP_SIZE)
    row_logits = tl.load(logits + row * (GROUPS * GROUP_SIZE) + expert, exists, 0.0)
    # A NaN in x is reported later. Until then, the row still needs experts that exist.
    row_logits = tl.where(exists, tl.where(tl.abs(row_logits) < float("inf"), row_logits, 0.0), float("-inf"))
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
