"""Qwen3-MoE: each head's query and key are normalised before rope."""

from typing import Any

from rapidmoe.models.names import Names
from rapidmoe.models.settings import Settings, common_gguf_settings, decoder_fields, grouped_query_fields
from rapidmoe.weights.gguf_model import GgufModel

MODEL_TYPES = ["qwen3_moe"]
GGUF_NAME = "qwen3moe"
DEFAULTS: dict[str, Any] = {"norm_topk_prob": False, "use_sliding_window": False, "sliding_window": 4096}
NAMES: Names = {"attn_q_norm": ["self_attn.q_norm"], "attn_k_norm": ["self_attn.k_norm"]}


def config_fields(settings: Settings) -> dict[str, Any]:
    if not settings["use_sliding_window"]:
        settings = {**settings, "sliding_window": None}
    router = {"top_k": settings["num_experts_per_tok"], "normalize": settings["norm_topk_prob"]}
    experts = {"router": router, "expert_width": settings["moe_intermediate_size"]}
    return decoder_fields(settings) | grouped_query_fields(settings, qk_norm=True) | experts


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    return common_gguf_settings(model) | {"norm_topk_prob": True}
