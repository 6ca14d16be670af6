"""What architectures share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from rapidmoe.kernels.device import Batch, Cache, Device, Matrix, Routing
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.config import ModelConfig

LOGIT_ROWS = 64  # the most to take through the head at a time: a row of logits is up to 600 KB

Experts = Callable[[Tensor, Routing, Batch], Tensor]
Layer = Callable[[Tensor, Batch, Cache], Tensor]


@dataclass(frozen=True)
class Weights:
    """A layer's weights apart from its routed experts, or the head's."""

    matrices: Mapping[str, Matrix]  # for `Device.linear`
    tensors: Mapping[str, Tensor]  # norms and routers, which stay float32


class Architecture(Protocol):
    def read_config(self, config: Mapping[str, Any], /) -> dict[str, Any]:
        """The fields of a `ModelConfig`, from config.json."""

    def read_layer(self, checkpoint: Checkpoint, config: ModelConfig, layer: int, /) -> Weights: ...

    def read_expert(self, checkpoint: Checkpoint, config: ModelConfig, layer: int, expert: int, /) -> Tensor:
        """[I, 3, H]: each neuron's gate row, up row and down column."""

    def build_layer(self, device: Device, config: ModelConfig, weights: Weights, experts: Experts, /) -> Layer: ...


def read_embedding(checkpoint: Checkpoint, config: ModelConfig) -> Tensor:
    return checkpoint.read("model.embed_tokens.weight", (config.vocab_size, config.hidden))


def read_head(checkpoint: Checkpoint, config: ModelConfig) -> Weights:
    """A tied head has no matrix of its own."""
    shape = (config.vocab_size, config.hidden)
    matrices = {} if config.tied_head else {"output": checkpoint.read("lm_head.weight", shape)}
    return Weights(matrices, {"norm": checkpoint.read("model.norm.weight", (config.hidden,))})


def head_logits(device: Device, config: ModelConfig, head: Weights, x: Tensor) -> Tensor:
    normed = device.rms_norm(x, head.tensors["norm"], config.norm_eps)
    return device.linear(normed, head.matrices["output"]) * config.logit_scale


class GroupedQueryAttention:
    def __init__(self, device: Device, config: ModelConfig, weights: Weights) -> None:
        self._device = device
        self._config = config
        self._matrices = weights.matrices
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        self._frequencies = device.load_array((1.0 / config.rope_theta**exponents).numpy())

    def __call__(self, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        device, config = self._device, self._config
        qkv = device.linear(x, self._matrices["qkv"]).view(len(x), -1, config.head_dim)
        turning = config.heads + config.kv_heads
        qk, v = device.rope(qkv[:, :turning], batch.positions, self._frequencies), qkv[:, turning:]
        mixed = device.attention(qk[:, : config.heads], qk[:, config.heads :], v, cache, batch, config.attention_scale)
        return device.linear(mixed.flatten(1), self._matrices["attention_output"])
