"""The layer that every architecture is a case of, and the head."""

from collections.abc import Callable

from torch import Tensor

from rapidmoe.kernels.batch import Batch
from rapidmoe.kernels.device import Cache, Device, Gating, OverlapCallback, Weights
from rapidmoe.layers.config import ModelConfig
from rapidmoe.models.attention import build_attention

LOGIT_ROWS = 64  # the most to take through the head at a time: a row of logits is up to 600 KB

Experts = Callable[[Tensor, Gating, Batch, OverlapCallback], Tensor]
Layer = Callable[[Tensor, Batch, Cache], Tensor]


def gating_of(config: ModelConfig, weights: Weights) -> Gating:
    return Gating(weights.tensors["router"], weights.tensors["router_bias"], config.router)


def build_layer(device: Device, config: ModelConfig, weights: Weights, experts: Experts | None) -> Layer:
    """A dense layer has no `experts`."""
    attention, matrices, tensors = build_attention(device, config, weights), weights.matrices, weights.tensors

    def mlp(x: Tensor) -> Tensor:
        gate, up = device.dense.linear(x, matrices["mlp_gate_up"]).chunk(2, 1)
        return device.dense.linear(device.dense.activate(gate, up, 1.0), matrices["mlp_down"])

    def shared_expert(x: Tensor) -> Tensor:
        return device.dense.gate(mlp(x), x, tensors["shared_gate"]) if config.shared_gate else mlp(x)

    def feed_forward(x: Tensor, batch: Batch) -> Tensor:
        if experts is None:
            return mlp(x)
        gating = gating_of(config, weights)
        return experts(
            x, gating, batch, lambda out: device.dense.add(out, shared_expert(x)) if config.shared_width else out
        )

    def layer(x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        normed = device.dense.rms_norm(x, tensors["attention_norm"], config.norm_eps)
        x = device.dense.add(x, attention(normed, batch, cache), config.branch_scale)
        normed = device.dense.rms_norm(x, tensors["mlp_norm"], config.norm_eps)
        return device.dense.add(x, feed_forward(normed, batch), config.branch_scale)

    return layer


def unscaled_logits(device: Device, config: ModelConfig, head: Weights, x: Tensor) -> Tensor:
    return device.dense.linear(device.dense.rms_norm(x, head.tensors["norm"], config.norm_eps), head.matrices["output"])


def head_logits(device: Device, config: ModelConfig, head: Weights, x: Tensor) -> Tensor:
    """From the host, and back to it."""
    return device.download(unscaled_logits(device, config, head, device.upload(x))) * config.logit_scale
