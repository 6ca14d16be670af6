"""Describes Mixtral: GQA and a mixture of experts in every layer, with a softmax over the chosen experts."""

from typing import Any

from rapidmoe.kernels.router_config import Router
from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.ffn import MixtureOfExperts
from rapidmoe.models.common.family import Family, GgufFormat, Settings
from rapidmoe.models.common.gguf_settings import common_gguf_settings
from rapidmoe.models.common.settings import (
    expert_count,
    grouped_query_attention,
    model_config,
)
from rapidmoe.weights.gguf_model import GgufModel


def build_config(settings: Settings) -> ModelConfig:
    moe = MixtureOfExperts(
        num_experts=expert_count(settings),
        expert_width=settings["intermediate_size"],
        router=Router(top_k=settings["num_experts_per_tok"]),
    )
    layer = LayerConfig(attention=grouped_query_attention(settings), feed_forward=moe)
    return model_config(settings, [layer] * settings["num_hidden_layers"])


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    # llama.cpp's converter reorders the rows of each head's query and key, so that RoPE pairs neighbours.
    return common_gguf_settings(model) | {"rope_interleave": True}


FAMILY = Family(
    model_types=("mixtral",),
    build_config=build_config,
    tensor_names={
        "ffn_gate_inp": ["block_sparse_moe.gate", "mlp.gate"],
        "ffn_gate.{expert}": ["block_sparse_moe.experts.{expert}.w1"],
        "ffn_up.{expert}": ["block_sparse_moe.experts.{expert}.w3"],
        "ffn_down.{expert}": ["block_sparse_moe.experts.{expert}.w2"],
    },
    gguf=GgufFormat(architecture="llama", settings=gguf_settings),
)
