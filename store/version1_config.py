"""Reads the config in a manifest of version 1, in which one kind of attention served all of a model's layers."""

from typing import Any

import msgspec

from rapidmoe.kernels.router_config import ScoreFunction
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.protocols.keys import LayerCount

_UNCHANGED_FIELDS = (
    "architecture",
    "vocab_size",
    "max_positions",
    "norm_eps",
    "embedding_scale",
    "branch_scale",
    "logit_scale",
    "tied_head",
)


def upgrade_config(old: dict[str, Any]) -> ModelConfig:
    """Returns the same model as today's config. The tensors of a version 1 bundle need no change."""
    attention = _attention(old)
    dense = {"type": "mlp", "width": old["dense_width"]}
    moe = {
        "type": "moe",
        "num_experts": old["experts"],
        "expert_width": old["expert_width"],
        "router": _router(old["router"]),
        "shared_expert": {"type": "mlp", "width": old["shared_width"]} if old["shared_width"] else None,
        "shared_gate": old["shared_gate"],
    }
    fields = {name: old[name] for name in _UNCHANGED_FIELDS}
    fields["hidden_size"] = old["hidden"]
    fields["decoder_layers"] = [
        {"attention": attention, "feed_forward": dense if layer < old["dense_layers"] else moe}
        for layer in range(msgspec.convert(old["layers"], LayerCount))
    ]
    return msgspec.convert(fields, ModelConfig)


def _router(old: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of today's router. Version 1 had a flag for the sigmoid, and otherwise used the softmax."""
    fields = dict(old)
    fields["score_function"] = ScoreFunction.SIGMOID if fields.pop("sigmoid") else ScoreFunction.SOFTMAX
    return fields


def _attention(old: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of today's attention block, from a whole config of version 1."""
    shape = old["attention"]
    common = {"heads": old["heads"], "scale": old["attention_scale"]}
    if shape["type"] == "latent":
        return common | {
            "type": "mla",
            "q_rank": shape["q_rank"],
            "kv_rank": shape["kv_rank"],
            "nope_dim": shape["nope_dim"],
            "value_dim": shape["value_dim"],
            "rope": old["rope"] | {"dim": shape["rope_dim"]},
        }
    return common | {
        "type": "gqa",
        "kv_heads": shape["kv_heads"],
        "head_dim": shape["head_dim"],
        "rope": old["rope"] | {"dim": shape["head_dim"]},
        "qkv_bias": shape["bias"],
        "qk_norm": shape["qk_norm"],
    }
