"""DeepSeek-V2, V3 and R1: latent attention, dense first layers, shared experts, and routing by groups."""

import logging
from typing import Any

from rapidmoe.models.names import Names, mlp_names
from rapidmoe.models.settings import Settings, common_gguf_settings, decoder_fields, require, rope_settings, yarn_gain
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.gguf_model import GgufModel

log = logging.getLogger(__name__)

MODEL_TYPES = ["deepseek_v3", "deepseek_v2"]
GGUF_NAME = "deepseek2"
DEFAULTS: dict[str, Any] = {"rope_interleave": True}
NAMES: Names = {
    **{f"attn_{part}": [f"self_attn.{part}_proj"] for part in ("q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": [f"self_attn.{part}_layernorm"] for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": ["self_attn.kv_a_proj_with_mqa"],
    **mlp_names("ffn_{}", "mlp"),
    **mlp_names("ffn_{}_shexp", "mlp.shared_experts"),
    "exp_probs_b.bias": ["mlp.gate.e_score_correction_bias"],
}

# Older GGUF files do not state their groups. By sigmoid, experts and top-k: the model, its groups, and those it keeps.
_KNOWN_GROUPS = {(True, 256, 8): ("V3", 8, 4), (False, 160, 6): ("V2", 8, 3), (False, 64, 6): ("V2-Lite", 1, 1)}


def config_fields(settings: Settings) -> dict[str, Any]:
    v3, rope = settings["model_type"] == "deepseek_v3", rope_settings(settings)
    require(settings, "scoring_func", "sigmoid" if v3 else "softmax")
    require(settings, "topk_method", *(["noaux_tc"] if v3 else ["greedy", "group_limited_greedy"]))
    if not v3:
        require(settings, "norm_topk_prob", False)  # the publisher's code and transformers disagree on its meaning
    router = {"top_k": settings["num_experts_per_tok"], "sigmoid": v3, "normalize": v3 and settings["norm_topk_prob"]}
    if v3 or settings.get("topk_method") == "group_limited_greedy":
        router |= {"groups": settings["n_group"], "kept_groups": settings["topk_group"]}
    nope, turned = settings["qk_nope_head_dim"], settings["qk_rope_head_dim"]
    return decoder_fields(settings) | {
        "attention": {
            "type": "latent",
            "q_rank": settings.get("q_lora_rank", 0),
            "kv_rank": settings["kv_lora_rank"],
            "nope_dim": nope,
            "rope_dim": turned,
            "value_dim": settings["v_head_dim"],
        },
        "attention_scale": yarn_gain(rope, rope.get("mscale_all_dim") or 0) ** 2 / (nope + turned) ** 0.5,
        "router": router | {"scale": settings["routed_scaling_factor"]},
        "expert_width": settings["moe_intermediate_size"],
        "shared_width": settings["moe_intermediate_size"] * settings.get("n_shared_experts", 0),
        "dense_layers": settings["first_k_dense_replace"],
        "dense_width": settings["intermediate_size"] if settings["first_k_dense_replace"] else 0,
    }


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    common, turned = common_gguf_settings(model), model["rope.dimension_count"]
    strength = 10 * model.get("rope.scaling.yarn_log_multiplier", 0)
    return {
        **common,
        **_gguf_router(model),
        "rope_parameters": common["rope_parameters"] | {"mscale": strength, "mscale_all_dim": strength},
        "q_lora_rank": model.get("attention.q_lora_rank"),
        "kv_lora_rank": model["attention.kv_lora_rank"],
        "qk_nope_head_dim": (model.get("attention.key_length_mla") or model["attention.key_length"]) - turned,
        "qk_rope_head_dim": turned,
        "v_head_dim": common["head_dim"],
        "n_shared_experts": model.get("expert_shared_count"),
        "first_k_dense_replace": model.get("leading_dense_block_count", 0),
    }


def _gguf_router(model: GgufModel) -> dict[str, Any]:
    gating, normalized = model.get("expert_gating_func"), model.get("expert_weights_norm")
    sigmoid = gating == 2 if gating else bool(model.shape("exp_probs_b.bias"))
    if not gating:
        normalized = sigmoid if normalized is None else normalized
        evidence = "a routing bias, so it is V3's sigmoid" if sigmoid else "no routing bias, so it is V2's softmax"
        weights = "normalised" if normalized else "not normalised"
        log.warning("%s names no gating function. It has %s, with weights %s.", model.path.name, evidence, weights)

    groups, kept = model.get("expert_group_count"), model.get("expert_group_used_count")
    if not (groups and kept):
        if not (known := _KNOWN_GROUPS.get((sigmoid, model["expert_count"], model["expert_used_count"]))):
            raise RapidMoEError(
                f"{model.path} lacks expert_group_count or expert_group_used_count, and its experts are not those of a "
                "known model. Use a newer GGUF of it, or its safetensors."
            )
        name, groups, kept = known
        message = "%s names no expert groups. Its experts are DeepSeek-%s's, so it keeps %d of %d groups."
        log.warning(message, model.path.name, name, kept, groups)
    return {
        "model_type": "deepseek_v3" if sigmoid else "deepseek_v2",
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy",
        "norm_topk_prob": bool(normalized),
        "routed_scaling_factor": model.get("expert_weights_scale") or 1.0,
        "n_group": groups,
        "topk_group": kept,
    }
