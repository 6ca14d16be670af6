"""Describes DeepSeek-V2, V3 and R1: MLA, dense first layers, and then experts routed by groups, with a shared one."""

import logging
from typing import Any, Literal, NamedTuple

from msgspec import structs

from rapidmoe.kernels.router_config import Router, ScoreFunction
from rapidmoe.layers.common.config import FeedForward, LayerConfig, ModelConfig
from rapidmoe.layers.ffn import MixtureOfExperts, Mlp
from rapidmoe.layers.mla import LatentAttention
from rapidmoe.models.common.family import Family, GgufFormat, Settings, TensorNames
from rapidmoe.models.common.gguf_settings import common_gguf_settings
from rapidmoe.models.common.keys import NotNegative
from rapidmoe.models.common.names import mlp_names
from rapidmoe.models.common.settings import (
    expert_count,
    model_config,
    per_layer,
    require_setting,
    rope,
    rope_settings,
    yarn_gain,
)
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import KeyTable, Only, Positive, Size, SizeOrZero
from rapidmoe.weights.gguf_model import GgufModel

log = logging.getLogger(__name__)

_GGUF_SIGMOID = 2  # This value of `expert_gating_func` stands for the sigmoid, 1 for the softmax, and 0 for neither.
# Kimi and GLM-4.7-Flash have this family's architecture in GGUF. Their RoPE tells them apart, even if they are pruned.
_KIMI_ROPE_THETA = 50000
_GLM_ROPE_THETA = 1000000


def build_config(settings: Settings) -> ModelConfig:
    attention = latent_attention(settings)
    layers = [LayerConfig(attention=attention, feed_forward=block) for block in feed_forward_blocks(settings)]
    return model_config(settings, layers)


def feed_forward_blocks(settings: Settings) -> list[FeedForward]:
    """Returns each layer's dense MLP or mixture of experts. Every model but V2 routes as V3 does."""
    shared_width = settings["moe_intermediate_size"] * settings.get("n_shared_experts", 0)
    moe = MixtureOfExperts(
        num_experts=expert_count(settings),
        expert_width=settings["moe_intermediate_size"],
        router=_v2_router(settings) if settings["model_type"] == "deepseek_v2" else _v3_router(settings),
        shared_expert=Mlp(width=shared_width) if shared_width else None,
    )
    if "mlp_layer_types" in settings:
        dense = [kind == "dense" for kind in per_layer(settings, "mlp_layer_types")]
    else:
        dense = [layer < settings["first_k_dense_replace"] for layer in range(settings["num_hidden_layers"])]
    return [Mlp(width=settings["intermediate_size"]) if is_dense else moe for is_dense in dense]


def latent_attention(settings: Settings) -> LatentAttention:
    """Builds the MLA block. Under YaRN, DeepSeek's code multiplies the scores by the square of a gain."""
    if settings["model_type"] == "deepseek_v2":
        require_setting(settings, "rope_interleave", True)  # For V2, transformers has no other order.
    stated_rope = rope_settings(settings)
    gain = yarn_gain(stated_rope, stated_rope.get("mscale_all_dim") or 0)
    attention = LatentAttention(
        heads=settings["num_attention_heads"],
        q_rank=settings.get("q_lora_rank", 0),
        kv_rank=settings["kv_lora_rank"],
        nope_dim=settings["qk_nope_head_dim"],
        value_dim=settings["v_head_dim"],
        scale=gain**2 / (settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"]) ** 0.5,
        rope=rope(settings, settings["qk_rope_head_dim"]),
    )
    if settings.get("latent_norms_use_rms_norm_eps"):
        return structs.replace(attention, latent_eps=settings["rms_norm_eps"])
    return attention


def _v3_router(settings: Settings) -> Router:
    """Builds V3's router, which scores by a sigmoid and chooses within the best groups of experts."""
    require_setting(settings, "scoring_func", "sigmoid")
    require_setting(settings, "topk_method", "noaux_tc")
    return Router(
        top_k=settings["num_experts_per_tok"],
        score_function=ScoreFunction.SIGMOID,
        normalize=settings["norm_topk_prob"],
        scale=settings["routed_scaling_factor"],
        groups=settings["n_group"],
        kept_groups=settings["topk_group"],
    )


def _v2_router(settings: Settings) -> Router:
    """Builds V2's router, which scores by a softmax and may choose within the best groups of experts."""
    require_setting(settings, "scoring_func", "softmax")
    require_setting(settings, "topk_method", "greedy", "group_limited_greedy")
    # The publisher's code and transformers disagree on what this key means for V2.
    require_setting(settings, "norm_topk_prob", False)
    router = Router(top_k=settings["num_experts_per_tok"], normalize=False, scale=settings["routed_scaling_factor"])
    if settings.get("topk_method") == "group_limited_greedy":
        return structs.replace(router, groups=settings["n_group"], kept_groups=settings["topk_group"])
    return router


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    settings = gguf_latent_settings(model) | _gguf_mlp_settings(model) | _gguf_router_settings(model)
    if _is_early_kimi(settings["rope_parameters"]):
        log.warning("%s names no YaRN betas. It has Kimi K2's RoPE, so its beta_fast is 1.", model.path.name)
        settings["rope_parameters"]["beta_fast"] = 1.0
    settings["latent_norms_use_rms_norm_eps"] = settings["rope_parameters"]["rope_theta"] == _GLM_ROPE_THETA
    return settings


def _is_early_kimi(stated_rope: Settings) -> bool:
    """Tells whether the file is a Kimi K2 from before llama.cpp's converter wrote YaRN's betas.

    Those releases have a `beta_fast` of 1. K2.5 has the usual 32, but it came later, so its files say so.
    """
    is_kimi = stated_rope["rope_type"] == "yarn" and stated_rope["rope_theta"] == _KIMI_ROPE_THETA
    return bool(is_kimi) and stated_rope["beta_fast"] is None


def gguf_latent_settings(model: GgufModel) -> dict[str, Any]:
    """Returns the keys that every family has, and those of MLA."""
    common = common_gguf_settings(model, partial_rope=True)
    rope_dim = model["rope.dimension_count"]
    key_dim = model.get("attention.key_length_mla") or model["attention.key_length"]
    # llama.cpp's converter stores 0.1 times `mscale_all_dim` under this key.
    yarn_strength = 10 * model.get("rope.scaling.yarn_log_multiplier", 0)
    return {
        **common,
        "rope_parameters": common["rope_parameters"] | {"mscale": yarn_strength, "mscale_all_dim": yarn_strength},
        "q_lora_rank": model.get("attention.q_lora_rank"),
        "kv_lora_rank": model["attention.kv_lora_rank"],
        "qk_nope_head_dim": key_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": common["head_dim"],
    }


def ungrouped_gguf_experts(model: GgufModel) -> dict[str, Any]:
    """Returns the feed-forward keys of a later architecture that has V3's router, without groups unless it says so."""
    model.check_keys({"expert_gating_func": Only(0, _GGUF_SIGMOID)})
    return _gguf_mlp_settings(model) | {
        "norm_topk_prob": model.get("expert_weights_norm", False),
        "n_group": model.get("expert_group_count") or 1,
        "topk_group": model.get("expert_group_used_count") or 1,
    }


def _gguf_mlp_settings(model: GgufModel) -> dict[str, Any]:
    return {
        "routed_scaling_factor": model.get("expert_weights_scale") or 1.0,
        "n_shared_experts": model.get("expert_shared_count"),
        "first_k_dense_replace": model.get("leading_dense_block_count", 0),
    }


def _gguf_router_settings(model: GgufModel) -> dict[str, Any]:
    """Reads the router's settings. Older files leave some out, and what is inferred for those is logged."""
    normalized = model.get("expert_weights_norm")
    if model.get("expert_gating_func"):
        sigmoid = model["expert_gating_func"] == _GGUF_SIGMOID
    else:
        sigmoid = bool(model.shape("exp_probs_b.bias"))
        if normalized is None:
            normalized = sigmoid
        evidence = "a routing bias, so it is V3's sigmoid" if sigmoid else "no routing bias, so it is V2's softmax"
        weights = "normalised" if normalized else "not normalised"
        log.warning("%s names no gating function. It has %s, with weights %s.", model.path.name, evidence, weights)

    groups = model.get("expert_group_count")
    kept_groups = model.get("expert_group_used_count")
    if not groups or not kept_groups:
        groups, kept_groups = _infer_groups(model, sigmoid)
    return {
        "model_type": "deepseek_v3" if sigmoid else "deepseek_v2",
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy",
        "norm_topk_prob": bool(normalized),
        "n_group": groups,
        "topk_group": kept_groups,
    }


class _PublishedRouting(NamedTuple):
    """Describes a published model's router, for a GGUF whose header leaves out its groups."""

    name: str
    sigmoid: bool
    experts: int
    top_k: int
    groups: int
    kept_groups: int


_PUBLISHED_ROUTINGS = (
    _PublishedRouting("DeepSeek-V3", sigmoid=True, experts=256, top_k=8, groups=8, kept_groups=4),
    _PublishedRouting("DeepSeek-V2", sigmoid=False, experts=160, top_k=6, groups=8, kept_groups=3),
    _PublishedRouting("DeepSeek-V2-Lite", sigmoid=False, experts=64, top_k=6, groups=1, kept_groups=1),
    _PublishedRouting("Kimi K2", sigmoid=True, experts=384, top_k=8, groups=1, kept_groups=1),
    _PublishedRouting("GLM-4.7-Flash", sigmoid=True, experts=64, top_k=4, groups=1, kept_groups=1),
)


def _infer_groups(model: GgufModel, sigmoid: bool) -> tuple[int, int]:
    """Returns the groups, and how many of them are kept, of the published model that has the same experts."""
    for known in _PUBLISHED_ROUTINGS:
        if (known.sigmoid, known.experts, known.top_k) == (sigmoid, model["expert_count"], model["expert_used_count"]):
            message = "%s names no expert groups. Its experts are %s's, so it keeps %d of %d groups."
            log.warning(message, model.path.name, known.name, known.kept_groups, known.groups)
            return known.groups, known.kept_groups
    raise RapidMoEError(
        f"{model.path} lacks expert_group_count or expert_group_used_count, and its experts are not those of a "
        "known model. Use a newer GGUF of it, or its safetensors."
    )


# Later families reuse these three for their own feed-forward blocks.
EXPERT_KEYS: KeyTable = {
    "first_k_dense_replace": SizeOrZero,
    "n_shared_experts": SizeOrZero,
    "scoring_func": str,
    "topk_method": str,
    "n_group": Size,
    "topk_group": Size,
    "routed_scaling_factor": Positive,
}
EXPERT_NAMES: TensorNames = {
    **mlp_names("ffn_*_shexp", "mlp.shared_experts"),
    "exp_probs_b.bias": ["mlp.gate.e_score_correction_bias"],
}
EXPERT_GGUF_KEYS: KeyTable = {
    "leading_dense_block_count": SizeOrZero,
    "expert_shared_count": SizeOrZero,
    "expert_group_count": SizeOrZero,
    "expert_group_used_count": SizeOrZero,
    "expert_gating_func": Literal[0, 1, 2],
    "expert_weights_norm": bool,
    "expert_weights_scale": NotNegative,
}

GGUF = GgufFormat(
    architecture="deepseek2",
    settings=gguf_settings,
    keys={
        **EXPERT_GGUF_KEYS,
        "attention.key_length": Size,
        "attention.key_length_mla": SizeOrZero,
        "attention.q_lora_rank": SizeOrZero,
        "attention.kv_lora_rank": Size,
        "rope.scaling.yarn_log_multiplier": NotNegative,
    },
)

FAMILY = Family(
    model_types=("deepseek_v3", "deepseek_v2"),
    build_config=build_config,
    config_keys={
        **EXPERT_KEYS,
        "q_lora_rank": SizeOrZero,
        "kv_lora_rank": Size,
        "qk_nope_head_dim": Size,
        "qk_rope_head_dim": Size,
        "v_head_dim": Size,
        "rope_interleave": bool,
        # No publisher writes this key. GLM's families set it, because their publisher's training code, vLLM, SGLang and
        # llama.cpp all use the config's epsilon there. transformers gives them DeepSeek's 1e-6.
        "latent_norms_use_rms_norm_eps": bool,
    },
    defaults={"rope_interleave": True},
    tensor_names={
        **EXPERT_NAMES,
        "attn_q_a": ["self_attn.q_a_proj"],
        "attn_q_a_norm": ["self_attn.q_a_layernorm"],
        "attn_q_b": ["self_attn.q_b_proj"],
        "attn_kv_a_mqa": ["self_attn.kv_a_proj_with_mqa"],
        "attn_kv_a_norm": ["self_attn.kv_a_layernorm"],
        "attn_kv_b": ["self_attn.kv_b_proj"],
    },
    gguf=GGUF,
)
