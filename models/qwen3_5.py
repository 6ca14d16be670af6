"""Describes Qwen3.5 and Qwen3.6 MoE: Qwen3-Next's layers, in a multimodal checkpoint whose text model is served.

For text, their multimodal RoPE is plain RoPE.
"""

from dataclasses import replace
from typing import Any

from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.models import qwen3_next
from rapidmoe.models.common.family import Settings
from rapidmoe.weights.gguf_model import GgufModel


def build_config(settings: Settings) -> ModelConfig:
    # Their router always normalises its weights, whatever config.json says.
    return qwen3_next.build_config({**settings, "norm_topk_prob": True})


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    # llama.cpp's converter reorders the value heads of these models, and not those of Qwen3-Next.
    return qwen3_next.gguf_settings(model) | {"tiled_value_heads": True}


FAMILY = replace(
    qwen3_next.FAMILY,
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    build_config=build_config,
    tensor_names=qwen3_next.FAMILY.tensor_names
    | {
        "attn_qkv": ["linear_attn.in_proj_qkv"],
        "attn_gate": ["linear_attn.in_proj_z"],
        "ssm_beta": ["linear_attn.in_proj_b"],
        "ssm_alpha": ["linear_attn.in_proj_a"],
    },
    ignored_prefixes=("model.visual.",),
    gguf=replace(qwen3_next.GGUF, architecture="qwen35moe", settings=gguf_settings),
)
