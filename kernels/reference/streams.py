"""Implements the reference operations on residual streams. `DenseOps` says what each one returns."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from rapidmoe.kernels.streams import BlockInput, HyperWeights


def hyper_connect(streams: Tensor, weights: HyperWeights) -> BlockInput:
    count = streams.shape[1]
    projected = _normalized(streams.flatten(1), weights.norm_eps) @ weights.projection.T
    group_sizes = [count, count, count * count][: len(weights.scales)]
    groups = zip(projected.split_with_sizes(group_sizes, 1), weights.bias.split_with_sizes(group_sizes), strict=True)
    logits = [values * weights.scales[index] + bias for index, (values, bias) in enumerate(groups)]

    read_weights = logits[0].sigmoid() + weights.eps
    x = _normalized((read_weights[:, :, None] * streams).sum(1), weights.norm_eps) * weights.norm
    if len(logits) == 1:
        return BlockInput(x)
    mix = _sinkhorn(logits[2].view(-1, count, count), weights.sinkhorn_rounds, weights.eps)
    return BlockInput(x, write_weights=2 * logits[1].sigmoid(), mix=mix)


def _normalized(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _sinkhorn(logits: Tensor, rounds: int, eps: float) -> Tensor:
    """Brings the sums of each matrix's rows and columns near 1. A softmax stands for the first step on the rows."""
    mix = logits.softmax(2) + eps
    mix = mix / (mix.sum(1, keepdim=True) + eps)
    for _ in range(rounds - 1):
        mix = mix / (mix.sum(2, keepdim=True) + eps)
        mix = mix / (mix.sum(1, keepdim=True) + eps)
    return mix


def stream_gates(x: Tensor, rank: int, scale: float) -> tuple[Tensor, Tensor]:
    return silu(scale * x[:, :rank]), 2 * (scale * x[:, rank:]).sigmoid()


def average_streams(streams: Tensor, gates: Tensor | None = None) -> Tensor:
    return (streams if gates is None else gates.sigmoid() * streams).mean(1)


def write_streams(streams: Tensor, y: Tensor, weights: Tensor, mix: Tensor | None, scale: float) -> Tensor:
    mixed = streams if mix is None else mix.transpose(1, 2) @ streams
    return mixed.addcmul(weights[:, :, None], y[:, None], value=scale)
