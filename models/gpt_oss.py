"""Describes gpt-oss: GQA with sinks, a sliding window in every other layer, and biases on every projection."""

from typing import Any

from msgspec import structs

from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.router_config import Router
from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.ffn import MixtureOfExperts
from rapidmoe.models.common.family import Family, GgufFormat, Settings
from rapidmoe.models.common.gguf_settings import common_gguf_settings
from rapidmoe.models.common.settings import expert_count, grouped_query_attention, model_config, per_layer
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import Only, Positive
from rapidmoe.weights.gguf_model import GgufModel


def build_config(settings: Settings) -> ModelConfig:
    has_bias = settings["attention_bias"]
    attention = structs.replace(grouped_query_attention(settings, qkv_bias=has_bias), output_bias=has_bias, sinks=True)
    moe = MixtureOfExperts(
        num_experts=expert_count(settings),
        expert_width=settings["intermediate_size"],
        # A softmax over the best logits is the same as the softmax over all of them, renormalised over the best.
        router=Router(top_k=settings["num_experts_per_tok"], logit_bias=True),
        expert_bias=True,
    )
    layers = [
        LayerConfig(attention=structs.replace(attention, window=window), feed_forward=moe)
        for window in _windows(settings)
    ]
    # The blocks implement their windows, so those do not limit the context.
    without_windows = {key: value for key, value in settings.items() if key not in ("sliding_window", "layer_types")}
    activation = Activation(limit=settings["swiglu_limit"], alpha=settings["swiglu_alpha"], up_offset=1.0)
    return structs.replace(model_config(without_windows, layers), activation=activation)


def _windows(settings: Settings) -> list[int | None]:
    """Returns each layer's window, or None where it sees the whole context. By default the even layers have one."""
    if "layer_types" in settings:
        slides = [kind == "sliding_attention" for kind in per_layer(settings, "layer_types")]
    else:
        slides = [layer % 2 == 0 for layer in range(settings["num_hidden_layers"])]
    window = settings.get("sliding_window")
    if any(slides) and not window:
        raise RapidMoEError("This model has layers with a sliding window, and its sliding_window gives no size.")
    return [window if has_window else None for has_window in slides]


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    """Reads a header, which does not state the activation. Most do not state either that YaRN's ramp is unrounded."""
    common = common_gguf_settings(model)
    return common | {
        "rope_parameters": common["rope_parameters"] | {"truncate": model.get("rope.scaling.yarn_truncate", False)},
        "attention_bias": bool(model.shape("attn_output.bias")),
    }


FAMILY = Family(
    model_types=("gpt_oss",),
    build_config=build_config,
    config_keys={"attention_bias": bool, "swiglu_limit": Positive, "swiglu_alpha": Positive},
    defaults={
        "attention_bias": True,
        "head_dim": 64,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    },
    tensor_names={
        "attn_output.bias": ["self_attn.o_proj.bias"],
        "attn_sinks": ["self_attn.sinks"],
        "ffn_gate_inp": ["mlp.router"],
        "ffn_gate_inp.bias": ["mlp.router.bias"],
        "ffn_interleaved_exps": ["mlp.experts.gate_up_proj"],
        "ffn_interleaved_exps.bias": ["mlp.experts.gate_up_proj_bias"],
        "ffn_down_exps.bias": ["mlp.experts.down_proj_bias"],
    },
    gguf=GgufFormat(
        architecture="gpt-oss",
        settings=gguf_settings,
        keys={"attention.sliding_window_pattern": Only(2), "rope.freq_base_swa": Only()},
        tensor_names={"ffn_norm": ["post_attention_norm"]},
    ),
)
