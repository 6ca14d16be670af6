"""IBM Granite MoE: Mixtral with constant scales on its embeddings, attention, branches and logits."""

from typing import Any

from rapidmoe.models import mixtral
from rapidmoe.models.names import Names
from rapidmoe.models.settings import Settings
from rapidmoe.protocols.keys import Only
from rapidmoe.weights.gguf_model import GgufModel

MODEL_TYPES = ["granitemoe"]
GGUF_NAME = "granitemoe"
DEFAULTS: dict[str, Any] = {}
NAMES: Names = {
    "ffn_gate_inp": ["block_sparse_moe.router.layer", "block_sparse_moe.router"],
    "ffn_gate_up_exps": ["block_sparse_moe.input_linear", "block_sparse_moe.experts.gate_up_proj"],
    "ffn_down_exps": ["block_sparse_moe.output_linear", "block_sparse_moe.experts.down_proj"],
}


def config_fields(settings: Settings) -> dict[str, Any]:
    return mixtral.config_fields(settings) | {
        "attention_scale": settings["attention_multiplier"],
        "embedding_scale": settings["embedding_multiplier"],
        "branch_scale": settings["residual_multiplier"],
        "logit_scale": 1 / settings["logits_scaling"],
    }


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    # In Granite's headers, this key says whether the model has RoPE at all.
    model.check_keys({"rope.scaling.finetuned": Only(True)})
    return mixtral.gguf_settings(model) | {
        "attention_multiplier": model["attention.scale"],
        "embedding_multiplier": model["embedding_scale"],
        "residual_multiplier": model["residual_scale"],
        "logits_scaling": model["logit_scale"],
    }
