"""Describes MiniMax-M2.x: GQA with partial RoPE and norms that span all heads, and experts routed by a sigmoid."""

from typing import Any

from msgspec import structs

from rapidmoe.kernels.router_config import Router, ScoreFunction
from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.ffn import MixtureOfExperts
from rapidmoe.models import mixtral
from rapidmoe.models.common.family import Family, GgufFormat, Settings
from rapidmoe.models.common.gguf_settings import common_gguf_settings
from rapidmoe.models.common.keys import Fraction
from rapidmoe.models.common.settings import expert_count, grouped_query_attention, model_config
from rapidmoe.protocols.keys import Only, Size
from rapidmoe.weights.gguf_model import GgufModel


def build_config(settings: Settings) -> ModelConfig:
    if "rotary_dim" in settings:
        settings = {"partial_rotary_factor": settings["rotary_dim"] / settings["head_dim"], **settings}
    attention = structs.replace(grouped_query_attention(settings), joint_qk_norm=True)
    moe = MixtureOfExperts(
        num_experts=expert_count(settings),
        expert_width=settings["intermediate_size"],
        router=Router(top_k=settings["num_experts_per_tok"], score_function=ScoreFunction.SIGMOID),
    )
    return model_config(settings, [LayerConfig(attention=attention, feed_forward=moe)] * settings["num_hidden_layers"])


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    return common_gguf_settings(model, partial_rope=True) | {"rotary_dim": model["rope.dimension_count"]}


FAMILY = Family(
    model_types=("minimax_m2",),
    build_config=build_config,
    config_keys={
        "rotary_dim": Size,
        "partial_rotary_factor": Fraction,
        "scoring_func": Only("sigmoid"),
        "use_routing_bias": Only(True),
        "use_qk_norm": Only(True),
        "qk_norm_type": Only("per_layer"),
        "shared_intermediate_size": Only(0),
    },
    defaults={"head_dim": 128, "rope_theta": 5e6},
    tensor_names=mixtral.FAMILY.tensor_names
    | {"exp_probs_b.bias": ["block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"]},
    gguf=GgufFormat(architecture="minimax-m2", settings=gguf_settings, keys={"expert_gating_func": Only(0, 2)}),
)
