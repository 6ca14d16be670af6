"""Grouped-query and latent attention, and their rotary positions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Cache, Device, Weights
from rapidmoe.layers.config import GroupedQuery, Latent, ModelConfig, Rope

Attention = Callable[[Tensor, Batch, Cache], Tensor]
_Turn = Callable[[Tensor, Batch], Tensor]

_LATENT_EPS = 1e-6  # DeepSeek's code fixes it, whatever the config says


def build_attention(device: Device, config: ModelConfig, weights: Weights) -> Attention:
    frequencies = device.load_array(rope_frequencies(config.rope, config.attention.rope_dim).numpy())

    def turn(x: Tensor, batch: Batch) -> Tensor:
        return device.dense.rope(x, batch.positions, frequencies, config.rope.gain)

    if isinstance(config.attention, Latent):
        return _latent(device, config, config.attention, weights, turn)
    return _grouped_query(device, config, config.attention, weights, turn)


def rope_frequencies(rope: Rope, dim: int) -> Tensor:
    frequencies = 1.0 / torch.pow(rope.theta, torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    if not (yarn := rope.yarn):
        return frequencies

    def pair_turning(times: float) -> float:
        return dim / 2 * math.log(yarn.original_positions / (times * math.tau), rope.theta)

    first, last = (
        max(math.floor(pair_turning(yarn.beta_fast)), 0),
        min(math.ceil(pair_turning(yarn.beta_slow)), dim - 1),
    )
    slowed = ((torch.arange(dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
    return frequencies.lerp(frequencies / yarn.factor, slowed)


def _grouped_query(
    device: Device, config: ModelConfig, shape: GroupedQuery, weights: Weights, turn: _Turn
) -> Attention:
    matrices, tensors, heads = weights.matrices, weights.tensors, config.heads

    def attention(x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        qkv = device.dense.linear(x, matrices["qkv"])
        if shape.bias:
            qkv = device.dense.add(qkv, tensors["qkv_bias"].expand_as(qkv))
        qk, v = qkv.view(len(x), -1, shape.head_dim).tensor_split([heads + shape.kv_heads], 1)
        if shape.qk_norm:
            qk = device.dense.rms_norm(qk, tensors["qk_norm"], config.norm_eps)
        q, k = turn(qk, batch).tensor_split([heads], 1)
        mixed = device.dense.attention(q, k, v, cache, batch, config.attention_scale)
        return device.dense.linear(mixed.flatten(1), matrices["attention_output"])

    return attention


def _latent(device: Device, config: ModelConfig, shape: Latent, weights: Weights, turn: _Turn) -> Attention:
    """In its absorbed form: queries go into the latent space and results come out, so the cache is never expanded."""
    matrices, tensors, heads = weights.matrices, weights.tensors, config.heads

    def attention(x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        q, latent, k_rope = device.dense.linear(x, matrices["qkv"]).tensor_split(
            [-shape.cache_width, -shape.rope_dim], 1
        )
        if shape.q_rank:
            q = device.dense.linear(device.dense.rms_norm(q, tensors["query_norm"], _LATENT_EPS), matrices["query_up"])
        q_nope, q_rope = (part.view(len(x), heads, -1) for part in q.tensor_split([heads * shape.nope_dim], 1))
        mixed = device.dense.latent_attention(
            device.dense.linear(q_nope, matrices["key_up"]),
            turn(q_rope, batch),
            device.dense.rms_norm(latent, tensors["latent_norm"], _LATENT_EPS),
            turn(k_rope[:, None], batch)[:, 0],
            cache,
            batch,
            config.attention_scale,
        )
        return device.dense.linear(
            device.dense.linear(mixed, matrices["value_up"]).flatten(1), matrices["attention_output"]
        )

    return attention
