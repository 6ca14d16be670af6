"""Implements the reference causal convolution and gated delta rule.

The converter runs these on thousands of tokens, so the delta rule takes the chunkwise-parallel form of Yang, Kautz and
Hatamizadeh, "Gated Delta Networks: Improving Mamba2 with Delta Rule" (2024). kernels/cuda/gated_delta.py gives its
equations.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.delta_weights import DeltaWeights
from rapidmoe.kernels.reference.state import each_sequence

_CHUNK_ROWS = 64
_NORM_EPS = 1e-6
_LEAST_LOG_DECAY = -40.0


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, batch: Batch, dilation: int = 1) -> Tensor:
    """Returns silu of the depthwise causal convolution of x [T, C] with `weight` [taps, C].

    `state` [slots, (taps - 1) x dilation, C] holds each sequence's earlier inputs, and is updated.
    """
    out = x.new_empty(x.shape)
    for rows, history, write_slot in each_sequence(state, batch):
        inputs = torch.cat([history, x[rows]])
        length = rows.stop - rows.start
        total = x.new_zeros(length, x.shape[1])
        for tap, factors in enumerate(weight):
            total.addcmul_(inputs[tap * dilation : tap * dilation + length], factors)
        out[rows] = silu(total)
        if write_slot >= 0:
            state[write_slot] = inputs[length:]
    return out


def gated_delta(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, weights: DeltaWeights, state: Tensor, batch: Batch
) -> Tensor:
    """Runs the gated delta rule of `DenseOps.gated_delta`, updates `state`, and returns [T, Hv, Dv].

    q and k are [T, Hk, Dk], and v is [T, Hv, Dv]. a, [T, Hv] or [T, Hv, Dk], sets how fast the state decays, and
    b [T, Hv] how strongly a row is written to it.
    """
    _, key_heads, key_dim = k.shape
    heads = torch.arange(v.shape[1], device=v.device)
    key_head = heads % key_heads if weights.tiled_heads else heads // (len(heads) // key_heads)
    beta = b.sigmoid()

    out = v.new_empty(v.shape)
    for rows, memory, write_slot in each_sequence(state, batch):
        for first in range(rows.start, rows.stop, _CHUNK_ROWS):
            chunk = slice(first, min(first + _CHUNK_ROWS, rows.stop))
            mixed, memory = _delta_chunk(
                q=_l2_norm(q[chunk]).transpose(0, 1)[key_head] * key_dim**-0.5,
                k=_l2_norm(k[chunk]).transpose(0, 1)[key_head],
                v=v[chunk].transpose(0, 1),
                log_decay=_log_decay(a[chunk], weights).transpose(0, 1),
                beta=beta[chunk].T[..., None],
                memory=memory,
            )
            out[chunk] = mixed.transpose(0, 1)
        if write_slot >= 0:
            state[write_slot] = memory
    return out


def _log_decay(a: Tensor, weights: DeltaWeights) -> Tensor:
    """Returns the logarithm of each row's decay, as [T, Hv, 1] or, for each key channel, as [T, Hv, Dk]."""
    biased = a + weights.dt_bias
    if weights.lower_bound is None:
        return (weights.decay_rate * softplus(biased))[..., None]
    return weights.lower_bound * (-weights.decay_rate[:, None] * biased).sigmoid()


def _delta_chunk(
    *, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns one chunk's output and the state after it. `memory` is [heads, Dk, Dv], and the rest [heads, rows, n]."""
    # In float32, the difference of two large sums would lose a weak decay that follows a strong one.
    log_total = log_decay.double().clamp_min(2 * _LEAST_LOG_DECAY).cumsum(1)
    since_start = _exp_or_zero(log_total)
    until_end = _exp_or_zero(log_total[:, -1:] - log_total)
    key_products, query_products = _decayed_products(torch.stack([k, q]), k, log_total)

    errors = beta * (v - (since_start * k) @ memory)
    corrections = torch.linalg.solve_triangular(beta * key_products, errors, upper=False, unitriangular=True)
    mixed = (since_start * q) @ memory + query_products @ corrections
    return mixed, since_start[:, -1:].mT * memory + (until_end * k).mT @ corrections


def _decayed_products(x: Tensor, k: Tensor, log_total: Tensor) -> Tensor:
    """Returns the product of each row of x with each key up to its own, as far as that key has decayed by then."""
    if log_total.shape[-1] == 1:
        return _exp_or_zero(log_total - log_total.mT).tril() * (x @ k.mT)
    # A channel's decay is bounded, so float64 can hold its inverse over a whole chunk.
    decay = log_total.exp()
    products = ((x * decay) @ (k / decay).mT).tril()
    return products.masked_fill(products.abs() < math.exp(_LEAST_LOG_DECAY), 0).float()


def _l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _NORM_EPS)


def _exp_or_zero(log_decay: Tensor) -> Tensor:
    """Returns the decay in float32. A negligible one becomes 0, because subnormal products are slow."""
    return log_decay.float().masked_fill(log_decay < _LEAST_LOG_DECAY, -torch.inf).exp()
