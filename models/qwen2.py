"""Qwen2-MoE: biases on queries, keys and values, and a shared expert behind a gate of its own."""

from typing import Any

from rapidmoe.models import qwen3
from rapidmoe.models.names import Names, mlp_names
from rapidmoe.models.settings import Settings, common_gguf_settings, grouped_query_fields
from rapidmoe.weights.gguf_model import GgufModel

MODEL_TYPES = ["qwen2_moe"]
GGUF_NAME = "qwen2moe"
DEFAULTS: dict[str, Any] = qwen3.DEFAULTS | {"qkv_bias": True}
NAMES: Names = {
    **{f"attn_{part}.bias": [f"self_attn.{part}_proj.bias"] for part in "qkv"},
    **mlp_names("ffn_{}_shexp", "mlp.shared_expert"),
    "ffn_gate_inp_shexp": ["mlp.shared_expert_gate"],
}


def config_fields(settings: Settings) -> dict[str, Any]:
    shared = {"shared_width": settings["shared_expert_intermediate_size"], "shared_gate": True}
    return qwen3.config_fields(settings) | grouped_query_fields(settings, bias=settings["qkv_bias"]) | shared


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    return common_gguf_settings(model) | {
        "shared_expert_intermediate_size": model.columns("ffn_down_shexp"),
        "qkv_bias": bool(model.shape("attn_q.bias")),
    }
