"""IBM Granite MoE: a Mixtral-like decoder with constant scales on its embeddings, attention, branches and logits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rapidmoe.kernels.device import Batch, Cache, Device
from rapidmoe.models.common import Experts, GroupedQueryAttention, Layer, Weights
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.config import ModelConfig


def build_layer(device: Device, config: ModelConfig, weights: Weights, experts: Experts) -> Layer:
    attention = GroupedQueryAttention(device, config, weights)

    def layer(x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        normed = device.rms_norm(x, weights.tensors["attention_norm"], config.norm_eps)
        x = device.add(x, attention(normed, batch, cache), config.branch_scale)
        normed = device.rms_norm(x, weights.tensors["experts_norm"], config.norm_eps)
        routing = device.route(normed, weights.tensors["router"], config.top_k)
        return device.add(x, experts(normed, routing, batch), config.branch_scale)

    return layer


def read_config(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for setting, found, supported in (
        ("rope type", rope.get("rope_type", rope.get("type", "default")), "default"),
        ("attention_bias", config.get("attention_bias", False), False),
        ("hidden_act", config.get("hidden_act", "silu"), "silu"),
    ):
        if found != supported:
            raise RapidMoEError(f"Granite with {setting} {found!r} is not supported; only {supported!r} is.")
    return {
        "architecture": "granitemoe",
        "layers": config["num_hidden_layers"],
        "hidden": config["hidden_size"],
        "heads": config["num_attention_heads"],
        "kv_heads": config["num_key_value_heads"],
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "experts": config["num_local_experts"],
        "top_k": config["num_experts_per_tok"],
        "expert_width": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "max_positions": config["max_position_embeddings"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": rope.get("rope_theta") or config["rope_theta"],
        "attention_scale": config["attention_multiplier"],
        "embedding_scale": config["embedding_multiplier"],
        "branch_scale": config["residual_multiplier"],
        "logit_scale": 1 / config["logits_scaling"],
        "tied_head": config.get("tie_word_embeddings", False),
    }


def read_layer(checkpoint: Checkpoint, config: ModelConfig, layer: int) -> Weights:
    def read(name: str, *shape: int) -> Tensor:
        return checkpoint.read(f"model.layers.{layer}.{name}.weight", shape)

    hidden, queries, keys = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv = [read(f"self_attn.{name}_proj", rows, hidden) for name, rows in (("q", queries), ("k", keys), ("v", keys))]
    return Weights(
        matrices={"qkv": torch.cat(qkv), "attention_output": read("self_attn.o_proj", hidden, queries)},
        tensors={
            "attention_norm": read("input_layernorm", hidden),
            "experts_norm": read("post_attention_layernorm", hidden),
            "router": read("block_sparse_moe.router.layer", config.experts, hidden),
        },
    )


def read_expert(checkpoint: Checkpoint, config: ModelConfig, layer: int, expert: int) -> Tensor:
    prefix, width = f"model.layers.{layer}.block_sparse_moe", config.expert_width
    gate_up = checkpoint.read(f"{prefix}.input_linear.weight", (config.experts, 2 * width, config.hidden), expert)
    down = checkpoint.read(f"{prefix}.output_linear.weight", (config.experts, config.hidden, width), expert)
    return torch.stack([*gate_up.chunk(2), down.T], 1)
