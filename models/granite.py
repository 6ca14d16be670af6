"""Describes IBM Granite MoE: Mixtral's layers, with fixed scales on the embedding, attention, branches and logits."""

from typing import Any

from msgspec import structs

from rapidmoe.kernels.router_config import Router
from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.ffn import MixtureOfExperts
from rapidmoe.models import mixtral
from rapidmoe.models.common.family import Family, GgufFormat, Settings
from rapidmoe.models.common.settings import (
    expert_count,
    grouped_query_attention,
    model_config,
)
from rapidmoe.protocols.keys import Only, Positive
from rapidmoe.weights.gguf_model import GgufModel


def build_config(settings: Settings) -> ModelConfig:
    attention = structs.replace(grouped_query_attention(settings), scale=settings["attention_multiplier"])
    moe = MixtureOfExperts(
        num_experts=expert_count(settings),
        expert_width=settings["intermediate_size"],
        router=Router(top_k=settings["num_experts_per_tok"]),
    )
    layer = LayerConfig(attention=attention, feed_forward=moe)
    return structs.replace(
        model_config(settings, [layer] * settings["num_hidden_layers"]),
        embedding_scale=settings["embedding_multiplier"],
        branch_scale=settings["residual_multiplier"],
        logit_scale=1 / settings["logits_scaling"],
    )


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    return mixtral.gguf_settings(model) | {
        "attention_multiplier": model["attention.scale"],
        "embedding_multiplier": model["embedding_scale"],
        "residual_multiplier": model["residual_scale"],
        "logits_scaling": model["logit_scale"],
    }


FAMILY = Family(
    model_types=("granitemoe",),
    build_config=build_config,
    config_keys={
        "attention_multiplier": Positive,
        "embedding_multiplier": Positive,
        "residual_multiplier": Positive,
        "logits_scaling": Positive,
    },
    tensor_names={
        "ffn_gate_inp": ["block_sparse_moe.router.layer", "block_sparse_moe.router"],
        "ffn_gate_up_exps": ["block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"],
        "ffn_down_exps": ["block_sparse_moe.output_linear", "block_sparse_moe.experts.down_proj"],
    },
    gguf=GgufFormat(
        architecture="granitemoe",
        settings=gguf_settings,
        keys={
            "attention.scale": Positive,
            "embedding_scale": Positive,
            "residual_scale": Positive,
            "logit_scale": Positive,
            "rope.scaling.finetuned": Only(True),  # In Granite's headers, this says whether there is RoPE at all.
        },
    ),
)
