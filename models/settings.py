"""The keys of config.json that architectures share, and the same keys from a GGUF header."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from rapidmoe.models.keys import CONFIG_KEYS, GGUF_PLAIN_ROUTING, ROPE_KEYS
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import Only, read_keys
from rapidmoe.weights.gguf_model import GgufModel

log = logging.getLogger(__name__)

Settings = Mapping[str, Any]


def checked_settings(stated: Settings, where: object) -> dict[str, Any]:
    """Returns the keys that `models/keys.py` lists, each as its type, and refuses those that are not supported."""
    settings = read_keys(stated, CONFIG_KEYS, where)
    for key in ("rope_parameters", "rope_scaling"):
        if key in settings:
            settings[key] = read_keys(settings[key], ROPE_KEYS, f"the {key} of {where}")
    return settings


def require(settings: Settings, key: str, *supported: object) -> None:
    """A missing key is taken to be supported."""
    if (found := settings.get(key)) is not None and found not in supported:
        raise RapidMoEError(
            f"A model with {key} {found!r} is not supported. Supported: {', '.join(map(repr, supported))}."
        )


def decoder_fields(settings: Settings) -> dict[str, Any]:
    rope, longest = _rope_fields(rope_settings(settings)), settings["max_position_embeddings"]
    if yarn := rope.get("yarn"):  # users add YaRN to a config, and leave its length as it was
        longest = max(longest, int(yarn["factor"] * yarn["original_positions"]))
    window = settings.get("sliding_window")
    if not window and "sliding_attention" in settings.get("layer_types", ()):
        raise RapidMoEError("This model's layer_types ask for a sliding window, and it has none.")
    if window and window < longest:
        log.warning("The context is limited to this model's sliding window, %d tokens.", window)
        longest = window
    return {
        "architecture": settings["model_type"],
        "layers": settings["num_hidden_layers"],
        "hidden": settings["hidden_size"],
        "heads": settings["num_attention_heads"],
        "rope": rope,
        "experts": settings.get("n_routed_experts") or settings.get("num_local_experts") or settings["num_experts"],
        "vocab_size": settings["vocab_size"],
        "max_positions": longest,
        "norm_eps": settings["rms_norm_eps"],
        "tied_head": bool(settings.get("tie_word_embeddings")),
    }


def grouped_query_fields(settings: Settings, **options: bool) -> dict[str, Any]:
    heads = settings["num_attention_heads"]
    head_dim = settings.get("head_dim") or settings["hidden_size"] // heads
    attention = {"type": "grouped-query", "kv_heads": settings.get("num_key_value_heads", heads), "head_dim": head_dim}
    return {"attention": attention | options, "attention_scale": head_dim**-0.5}


def rope_settings(settings: Settings) -> dict[str, Any]:
    """Publishers write `rope_theta` and `rope_scaling`, and transformers 5 writes `rope_parameters`."""
    longest = settings["max_position_embeddings"]
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters", {}))
    rope.setdefault("rope_type", rope.get("type", "default"))
    if "rope_theta" not in rope:
        rope["rope_theta"] = settings.get("rope_parameters", {}).get("rope_theta") or settings["rope_theta"]
    original = "original_max_position_embeddings"
    rope[original] = settings.get(original) or rope.get(original, longest)
    rope.setdefault("factor", longest / rope[original])
    return rope


def yarn_gain(rope: Settings, strength: float) -> float:
    """YaRN sharpens attention as it stretches positions (Peng et al., 2023)."""
    return 1 + 0.1 * strength * math.log(max(rope["factor"], 1)) if rope["rope_type"] == "yarn" else 1


def _rope_fields(rope: Settings) -> dict[str, Any]:
    require(rope, "rope_type", "default", "yarn")
    require(rope, "truncate", True)
    if rope["rope_type"] != "yarn":
        return {"theta": rope["rope_theta"]}
    turned, whole = rope.get("mscale"), rope.get("mscale_all_dim")
    gain = yarn_gain(rope, turned) / yarn_gain(rope, whole) if turned and whole else yarn_gain(rope, 1)
    yarn = {
        "factor": rope["factor"],
        "original_positions": rope["original_max_position_embeddings"],
        "beta_fast": rope.get("beta_fast") or 32,
        "beta_slow": rope.get("beta_slow") or 1,
    }
    return {"theta": rope["rope_theta"], "gain": rope.get("attention_factor") or gain, "yarn": yarn}


def common_gguf_settings(model: GgufModel) -> dict[str, Any]:
    """Many keys are optional, so widths come from the tensors."""
    if not (down := model.shape("ffn_down_exps", "ffn_down.0")) or not (embedding := model.shape("token_embd")):
        raise RapidMoEError(f"{model.path} is not a Mixture-of-Experts model: it has no experts, or no embedding.")
    if not model.get("attention.kv_lora_rank"):
        model.check_keys(GGUF_PLAIN_ROUTING)
    heads = model["attention.head_count"]
    head_dim = model.columns("attn_output") // heads
    return {
        "num_hidden_layers": model["block_count"] - model.get("nextn_predict_layers", 0),
        "num_nextn_predict_layers": model.get("nextn_predict_layers"),
        "hidden_size": model["embedding_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": model.get("attention.head_count_kv"),
        "head_dim": head_dim,
        "num_experts": model["expert_count"],
        "num_experts_per_tok": model["expert_used_count"],
        "moe_intermediate_size": down[-1],
        "intermediate_size": (model.shape("ffn_down") or down)[-1],
        "vocab_size": embedding[0],
        "max_position_embeddings": model["context_length"],
        "sliding_window": model.get("attention.sliding_window"),
        "rms_norm_eps": model["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": not model.shape("output"),
        "rope_parameters": _gguf_rope(model, head_dim),
    }


def _gguf_rope(model: GgufModel, head_dim: int) -> dict[str, Any]:
    key = "rope.scaling.factor" if model.get("rope.scaling.factor") is not None else "rope.scale_linear"
    factor = model.get(key) or 1
    kind = model.get("rope.scaling.type", "linear")
    model.check_keys({"rope.scaling.type": Only("none", "linear", "yarn")})
    if factor == 1 or kind == "none":
        kind = "default"
    elif kind != "yarn":
        raise RapidMoEError(
            f"In {model.path}, {key} {factor:g} with rope.scaling.type {kind!r} is not supported. Supported: 'yarn'."
        )
    if not model.get("attention.kv_lora_rank"):
        model.check_keys({"rope.dimension_count": Only(head_dim)})
    return {
        "rope_theta": model.get("rope.freq_base", 1e4),
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": model.get("rope.scaling.original_context_length"),
        "attention_factor": model.get("rope.scaling.yarn_attn_factor"),
        "beta_fast": model.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": model.get("rope.scaling.yarn_beta_slow"),
    }
