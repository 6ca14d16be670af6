"""Turns the usual keys of a GGUF header into those of config.json."""

from typing import Any

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import Only
from rapidmoe.weights.gguf_model import GgufModel


def common_gguf_settings(
    model: GgufModel, *, partial_rope: bool = False, head_dim: int | None = None
) -> dict[str, Any]:
    """Returns the keys that every family has. Headers may leave out widths, so those come from the tensors' shapes.

    Unless the family has `partial_rope`, a header whose RoPE covers only part of a head is refused. A family
    without a plain output matrix gives its `head_dim`.
    """
    expert_down_shape = model.shape("ffn_down_exps", "ffn_down.0")
    embedding_shape = model.shape("token_embd")
    if not expert_down_shape or not embedding_shape:
        raise RapidMoEError(f"{model.path} is not a Mixture-of-Experts model: it has no experts, or no embedding.")
    heads = model["attention.head_count"]
    head_dim = head_dim or model.columns("attn_output") // heads
    if not partial_rope:
        model.check_keys({"rope.dimension_count": Only(head_dim)})
    return {
        "num_hidden_layers": model["block_count"] - model.get("nextn_predict_layers", 0),
        "num_nextn_predict_layers": model.get("nextn_predict_layers"),
        "hidden_size": model["embedding_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": model.get("attention.head_count_kv"),
        "head_dim": head_dim,
        "num_experts": model["expert_count"],
        "num_experts_per_tok": model["expert_used_count"],
        "moe_intermediate_size": expert_down_shape[-1],
        "intermediate_size": (model.shape("ffn_down") or expert_down_shape)[-1],
        "vocab_size": embedding_shape[0],
        "max_position_embeddings": model["context_length"],
        "sliding_window": model.get("attention.sliding_window"),
        "rms_norm_eps": model["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": not model.shape("output"),
        "rope_parameters": _rope_parameters(model),
    }


def rotated_fraction(model: GgufModel, head_dim: int) -> float:
    """Returns config.json's `partial_rotary_factor`."""
    rope_dim: int = model.get("rope.dimension_count", head_dim)
    return rope_dim / head_dim


def swiglu_limit(model: GgufModel, layers: int) -> float:
    """Returns the one limit of the routed and the shared experts in the first `layers` layers, or 0 for none."""
    routed = model["swiglu_clamp_exp"]
    limits: set[float] = set()
    for stated in (routed, model.get("swiglu_clamp_shexp", routed)):
        limits.update(stated[:layers] if isinstance(stated, list) else [stated])
    if len(limits) != 1:
        raise RapidMoEError(f"In {model.path}, swiglu_clamp_exp and swiglu_clamp_shexp must all be the same number.")
    return limits.pop()


def _rope_parameters(model: GgufModel) -> dict[str, Any]:
    """Returns the header's RoPE settings as config.json's `rope_parameters`. Refuses any scaling but YaRN.

    A value of None stands for a key that the header leaves out.
    """
    model.check_keys({"rope.scaling.type": Only("none", "linear", "yarn")})
    factor_key = "rope.scaling.factor" if model.get("rope.scaling.factor") is not None else "rope.scale_linear"
    factor = model.get(factor_key) or 1
    scaling = model.get("rope.scaling.type", "linear")
    if factor == 1 or scaling == "none":
        scaling = "default"
    elif scaling != "yarn":
        raise RapidMoEError(
            f"In {model.path}, {factor_key} {factor:g} with rope.scaling.type {scaling!r} is not supported. "
            "Supported: 'yarn'."
        )
    return {
        "rope_theta": model.get("rope.freq_base", 1e4),
        "rope_type": scaling,
        "factor": factor,
        "original_max_position_embeddings": model.get("rope.scaling.original_context_length"),
        "attention_factor": model.get("rope.scaling.yarn_attn_factor"),
        "beta_fast": model.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": model.get("rope.scaling.yarn_beta_slow"),
        "truncate": model.get("rope.scaling.yarn_truncate", True),
    }
