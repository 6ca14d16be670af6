"""Scores neurons for the arbiter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rapidmoe.kernels.cuda.packing import PackedExperts
from rapidmoe.kernels.device import Routing

_BLOCK = 1024


def score_neurons(
    gate: Tensor, up: Tensor, routing: Routing, base: PackedExperts, noise: float, gain: float
) -> tuple[Tensor, Tensor]:
    activations, scores, width = gate.new_empty(gate.shape), gate.new_empty(gate.shape), gate.shape[2]
    _score[routing.experts.numel(), triton.cdiv(width, _BLOCK)](
        *(gate, up, *routing, base.inward[0].row_scales, base.down.row_scales, activations, scores),
        *(float(noise), float(gain), width, item_stride(gate, up), _BLOCK),
    )
    return activations, scores


def item_stride(gate: Tensor, up: Tensor) -> int:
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
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    item, i = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    weight, stored = tl.load(weights + item), tl.load(experts + item) * width
    real, held = i < width, (i < width) & (weight != 0)
    gate, up = tl.load(gates + item * stride + i, real), tl.load(ups + item * stride + i, real)
    from_gate = tl.load(gate_up_scales + 2 * stored + i, held, 0.0) * up
    from_up = tl.load(gate_up_scales + 2 * stored + width + i, held, 0.0) * gate
    product, opening = gate * up, tl.sigmoid(gate)
    error = opening * tl.sqrt(product * product + noise * (from_gate * from_gate + from_up * from_up))
    tl.store(activations + item * width + i, gain * opening * product, real)
    tl.store(scores + item * width + i, weight * tl.load(down_scales + stored + i, held, 0.0) * error, real)


def averaged_thresholds(scores: Tensor, thresholds: Tensor) -> Tensor:
    """The one operation that is left to torch's own kernels, for their sort."""
    ranked = scores.nan_to_num(0, 0, 0).sort(descending=True).values  # a failed row must not sway the others
    counts = (ranked.mean(0) >= thresholds[:, None]).sum(1)
    return ranked.gather(1, (counts[:, None] - 1).clamp_min(0))[:, 0].masked_fill(counts == 0, torch.inf)
