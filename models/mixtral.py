"""Mixtral: grouped-query attention, and a softmax over the chosen experts."""

from typing import Any

from rapidmoe.models.names import Names
from rapidmoe.models.settings import Settings, common_gguf_settings, decoder_fields, grouped_query_fields
from rapidmoe.weights.gguf_model import GgufModel

MODEL_TYPES = ["mixtral"]
GGUF_NAME = "llama"
DEFAULTS: dict[str, Any] = {}
NAMES: Names = {
    "ffn_gate_inp": ["block_sparse_moe.gate", "mlp.gate"],
    "ffn_gate.{expert}": ["block_sparse_moe.experts.{expert}.w1"],
    "ffn_up.{expert}": ["block_sparse_moe.experts.{expert}.w3"],
    "ffn_down.{expert}": ["block_sparse_moe.experts.{expert}.w2"],
}


def config_fields(settings: Settings) -> dict[str, Any]:
    experts = {"router": {"top_k": settings["num_experts_per_tok"]}, "expert_width": settings["intermediate_size"]}
    return decoder_fields(settings) | grouped_query_fields(settings) | experts


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    """llama.cpp's converter reorders each head's query and key rows, so that rope turns neighbours."""
    return common_gguf_settings(model) | {"rope_interleave": True}
