"""Scores vectors, and finds the averaged rule's thresholds. `ExpertOps` says what each function returns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.cuda.activation import constants_of, factors
from rapidmoe.kernels.cuda.packing import PackedExperts
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.stages import BASE_ERROR

_BLOCK = 1024
_BASE_ERROR = tl.constexpr(BASE_ERROR)


def score_vectors(
    gate: Tensor,
    up: Tensor,
    routing: Routing,
    base: PackedExperts,
    noise: float,
    gain: float,
    activation: Activation = SWIGLU,
) -> tuple[Tensor, Tensor]:
    """Returns the rough activations [T, K, I], and the scores [T, K, 3, I] (`ExpertOps.score_vectors`)."""
    rows, top_k, width = gate.shape
    activations = gate.new_empty(gate.shape)
    scores = gate.new_empty(rows, top_k, 3, width)
    _score[routing.experts.numel(), triton.cdiv(width, _BLOCK)](
        gates=gate,
        ups=up,
        experts=routing.experts,
        weights=routing.weights,
        gate_up_scales=base.inward[0].row_scales,
        down_scales=base.down.row_scales,
        activations=activations,
        scores=scores,
        noise=float(noise),
        gain=float(gain),
        width=width,
        pair_stride=pair_stride(gate, up),
        **constants_of(activation),
        BLOCK=_BLOCK,
    )
    return activations, scores


def pair_stride(gate: Tensor, up: Tensor) -> int:
    """Returns the distance from one routed expert's values to the next's, which must be the same in gate and up.

    Both are [T, K, I]. The distance is 2 I if they are the halves of one tensor.
    """
    (stride,) = {each.view(-1, each.shape[2]).stride(0) for each in (gate, up)}
    return stride


@triton.jit
def _score(
    gates: tl.tensor,
    ups: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    gate_up_scales: tl.tensor,
    down_scales: tl.tensor,
    activations: tl.tensor,
    scores: tl.tensor,
    noise: tl.tensor,
    gain: tl.tensor,
    width: tl.tensor,
    pair_stride: tl.tensor,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Activates and scores one block of neurons of one pair, which is one routed expert of one row."""
    pair = tl.program_id(0)
    neuron = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    weight = tl.load(weights + pair)
    expert_start = tl.load(experts + pair) * width
    exists = neuron < width
    has_scales = exists & (weight != 0)  # The slot of an expert of weight 0 may be in the middle of being written.

    gate = tl.load(gates + pair * pair_stride + neuron, exists)
    up = tl.load(ups + pair * pair_stride + neuron, exists)
    gate, sigmoid, up = factors(gate, up, LIMIT, ALPHA, UP_OFFSET)
    gate_scale = tl.load(gate_up_scales + 2 * expert_start + neuron, has_scales, 0.0)
    up_scale = tl.load(gate_up_scales + 2 * expert_start + width + neuron, has_scales, 0.0)
    down_scale = tl.load(down_scales + expert_start + neuron, has_scales, 0.0)
    product = gate * up
    tl.store(activations + pair * width + neuron, gain * sigmoid * product, exists)

    slope = 1 + tl.maximum(ALPHA * gate * (1 - sigmoid), 0.0)
    gate_noise = noise * gate_scale * gate_scale
    up_noise = noise * up_scale * up_scale
    from_gate = gate_noise * up * up
    from_up = up_noise * gate * gate
    common = weight * down_scale * sigmoid
    scores += 3 * pair * width + neuron
    tl.store(scores, common * slope * tl.sqrt(from_gate), exists)
    tl.store(scores + width, common * tl.sqrt(from_up + _BASE_ERROR * gate_noise * up_noise), exists)
    tl.store(scores + 2 * width, common * tl.sqrt(product * product + _BASE_ERROR * (from_gate + from_up)), exists)


def averaged_thresholds(scores: Tensor, thresholds: Tensor) -> Tensor:
    """Returns thresholds [T] at which each row of `scores` [T, n] passes as many as the mean sorted row would.

    A row that may pass none gets infinity, and a threshold of 0 stays. Unlike every other operation this runs on
    torch's own kernels, because it needs their sort.
    """
    finite = scores.nan_to_num(nan=0, posinf=0, neginf=0)  # A failed row must not sway the others.
    ranked = finite.sort(descending=True).values
    passing = (ranked.mean(0) >= thresholds[:, None]).sum(1)
    lowest_passing = ranked.gather(1, (passing[:, None] - 1).clamp_min(0))[:, 0]
    return lowest_passing.masked_fill(passing == 0, torch.inf).masked_fill(thresholds == 0, 0)
