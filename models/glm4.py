"""Describes GLM-4.5 to 4.7 and GLM-4.5-Air: GQA with partial RoPE, and DeepSeek-V3's feed-forward blocks."""

from typing import Any

from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.models import deepseek
from rapidmoe.models.common.family import Family, GgufFormat, Settings
from rapidmoe.models.common.gguf_settings import common_gguf_settings, rotated_fraction
from rapidmoe.models.common.keys import Fraction
from rapidmoe.models.common.settings import grouped_query_attention, model_config
from rapidmoe.weights.gguf_model import GgufModel


def build_config(settings: Settings) -> ModelConfig:
    attention = grouped_query_attention(settings, qkv_bias=settings["attention_bias"], qk_norm=settings["use_qk_norm"])
    layers = [LayerConfig(attention=attention, feed_forward=block) for block in deepseek.feed_forward_blocks(settings)]
    return model_config(settings, layers)


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    common = common_gguf_settings(model, partial_rope=True)
    return {
        **common,
        **deepseek.ungrouped_gguf_experts(model),
        "partial_rotary_factor": rotated_fraction(model, common["head_dim"]),
        "attention_bias": bool(model.shape("attn_q.bias", "attn_qkv.bias")),
        "use_qk_norm": bool(model.shape("attn_q_norm")),
    }


FAMILY = Family(
    model_types=("glm4_moe",),
    build_config=build_config,
    config_keys={
        **deepseek.EXPERT_KEYS,
        "attention_bias": bool,
        "use_qk_norm": bool,
        "partial_rotary_factor": Fraction,
    },
    defaults={
        "attention_bias": False,
        "use_qk_norm": False,
        "partial_rotary_factor": 0.5,
        "n_group": 1,
        "topk_group": 1,
    },
    tensor_names=deepseek.EXPERT_NAMES,
    gguf=GgufFormat(
        architecture="glm4moe",
        settings=gguf_settings,
        keys=deepseek.EXPERT_GGUF_KEYS,
        tensor_names={"ffn_norm": ["post_attention_norm"]},
    ),
)
