"""Describes Qwen3-Next: most layers have Gated DeltaNet, and every fourth has gated GQA with partial RoPE.

Every layer has the mixture of experts of Qwen2-MoE.
"""

from typing import Any, Literal

import numpy as np

from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.common.spec import Attention
from rapidmoe.layers.gated_delta import GatedDeltaNet
from rapidmoe.models import qwen2
from rapidmoe.models.common.family import Family, GgufFormat, Settings
from rapidmoe.models.common.gguf_settings import common_gguf_settings, rotated_fraction
from rapidmoe.models.common.keys import Fraction
from rapidmoe.models.common.settings import (
    grouped_query_attention,
    model_config,
    per_layer,
)
from rapidmoe.protocols.keys import Only, Size
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.tensors import Floats


def build_config(settings: Settings) -> ModelConfig:
    full_attention = grouped_query_attention(settings, qk_norm=True, output_gate=True)
    linear_attention = GatedDeltaNet(
        key_heads=settings["linear_num_key_heads"],
        value_heads=settings["linear_num_value_heads"],
        key_dim=settings["linear_key_head_dim"],
        value_dim=settings["linear_value_head_dim"],
        conv_taps=settings["linear_conv_kernel_dim"],
        tiled_heads=settings.get("tiled_value_heads", False),
    )
    attentions: dict[str, Attention] = {"full_attention": full_attention, "linear_attention": linear_attention}
    moe = qwen2.moe_block(settings)
    layers = [LayerConfig(attention=attentions[name], feed_forward=moe) for name in layer_types(settings)]
    return model_config(settings, layers)


def layer_types(settings: Settings) -> list[str]:
    """Returns each layer's kind of attention, from the config's list or else from its interval of full attention."""
    if "layer_types" in settings:
        return per_layer(settings, "layer_types")
    interval = settings["full_attention_interval"]
    layers = range(settings["num_hidden_layers"])
    return ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in layers]


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    """Returns the config.json that a header stands for. GGUF reuses Mamba's `ssm` keys for Gated DeltaNet's sizes."""
    settings = common_gguf_settings(model, partial_rope=True) | {
        "linear_num_key_heads": model["ssm.group_count"],
        "linear_num_value_heads": model["ssm.time_step_rank"],
        "linear_key_head_dim": model["ssm.state_size"],
        "linear_value_head_dim": model["ssm.inner_size"] // model["ssm.time_step_rank"],
        "linear_conv_kernel_dim": model["ssm.conv_kernel"],
        "full_attention_interval": model.get("full_attention_interval", 4),
        "shared_expert_intermediate_size": model.columns("ffn_down_shexp"),
    }
    settings["partial_rotary_factor"] = rotated_fraction(model, settings["head_dim"])
    recurrent_layers = model.get("attention.recurrent_layers")
    if recurrent_layers is not None:
        # The list goes on through the layers for multi-token prediction.
        own_layers = recurrent_layers[: settings["num_hidden_layers"]]
        settings["layer_types"] = ["linear_attention" if recurrent else "full_attention" for recurrent in own_layers]
    return settings


def add_one(weight: Floats) -> Floats:
    """Adds 1, because these norms multiply by 1 + weight. In a GGUF, llama.cpp's converter has already done so."""
    return weight + np.float32(1)


def _decay_rate(a_log: Floats) -> Floats:
    """Turns a checkpoint's `A_log` into the negative rate at which the state decays. A GGUF holds the rate itself."""
    return -np.exp(a_log)


GGUF = GgufFormat(
    architecture="qwen3next",
    settings=gguf_settings,
    keys={
        "ssm.group_count": Size,
        "ssm.time_step_rank": Size,
        "ssm.state_size": Size,
        "ssm.inner_size": Size,
        "ssm.conv_kernel": Size,
        "full_attention_interval": Size,
        "attention.recurrent_layers": list[bool],
    },
    tensor_names={"ffn_norm": ["post_attention_norm"]},
)

FAMILY = Family(
    model_types=("qwen3_next",),
    build_config=build_config,
    config_keys={
        "layer_types": list[Literal["full_attention", "linear_attention"]],
        "full_attention_interval": Size,
        "partial_rotary_factor": Fraction,
        "linear_num_key_heads": Size,
        "linear_num_value_heads": Size,
        "linear_key_head_dim": Size,
        "linear_value_head_dim": Size,
        "linear_conv_kernel_dim": Size,
        "use_sliding_window": bool,
        "attn_output_gate": Only(True),
        "output_gate_type": Only("silu", "swish"),
    },
    defaults={
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "norm_topk_prob": True,
        "use_sliding_window": False,
    },
    tensor_names=qwen2.FAMILY.tensor_names
    | {
        "ssm_in": ["linear_attn.in_proj_qkvz"],
        "ssm_ba": ["linear_attn.in_proj_ba"],
        "ssm_conv1d": ["linear_attn.conv1d"],
        "ssm_a": ["linear_attn.A_log"],
        "ssm_dt.bias": ["linear_attn.dt_bias"],
        "ssm_norm": ["linear_attn.norm"],
        "ssm_out": ["linear_attn.out_proj"],
    },
    transforms={
        "attn_norm": add_one,
        "ffn_norm": add_one,
        "attn_q_norm": add_one,
        "attn_k_norm": add_one,
        "output_norm": add_one,
        "nextn.enorm": add_one,
        "nextn.hnorm": add_one,
        "ssm_a": _decay_rate,
    },
    gguf=GGUF,
    trained_positions=qwen2.FAMILY.trained_positions,
)
