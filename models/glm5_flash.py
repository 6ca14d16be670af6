"""Describes GLM-5.3-Flash: most layers have KDA, and every fourth has MLA without RoPE and with an indexer.

The indexer's keys are pooled, hyper-connections join four residual streams, and the MLPs' activations are clamped. It
is the text model of a multimodal checkpoint.
"""

from typing import Any, Literal, NotRequired, TypedDict

from msgspec import structs

from rapidmoe.kernels.activation import Activation
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.pooling import Pooling
from rapidmoe.layers.common.spec import require
from rapidmoe.layers.indexer import Indexer
from rapidmoe.layers.kda import KimiDeltaAttention
from rapidmoe.layers.mla import LatentAttention
from rapidmoe.models import glm5
from rapidmoe.models.common import mhc
from rapidmoe.models.common.family import Family, GgufFormat, Settings
from rapidmoe.models.common.gguf_settings import swiglu_limit
from rapidmoe.models.common.keys import GGUF_CLAMP_KEYS
from rapidmoe.models.common.settings import model_config, per_layer
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import Only, Positive, Size, SizeOrZero
from rapidmoe.weights.gguf_model import GgufModel

_USUAL_LOWER_BOUND = -5.0


class _LinearAttentionConfig(TypedDict):
    """Lists the keys within `linear_attn_config`. They override those that begin with `linear_`."""

    num_heads: Size
    head_dim: Size
    short_conv_kernel_size: Size
    gate_lower_bound: NotRequired[float | None]
    safe_gate: NotRequired[bool]


def build_config(settings: Settings) -> ModelConfig:
    linear_attention = _linear_attention(settings)
    sparse_attention = _sparse_attention(settings)
    attentions = [linear_attention if is_linear else sparse_attention for is_linear in _linear_layers(settings)]
    residual = mhc.hyper_connections(settings, averaging_head=True)
    config = model_config(settings, glm5.decoder_layers(settings, attentions))
    return structs.replace(config, residual=residual, activation=Activation(limit=settings.get("swiglu_limit")))


def _linear_layers(settings: Settings) -> list[bool]:
    if "layer_types" in settings:
        return [kind == "linear_attention" for kind in per_layer(settings, "layer_types")]
    return [layer % 4 != 3 for layer in range(settings["num_hidden_layers"])]


def _linear_attention(settings: Settings) -> KimiDeltaAttention:
    """Builds the KDA block. The publisher nests its keys, and transformers also has them flat."""
    nested = settings.get("linear_attn_config", {})
    lower_bound = nested.get("gate_lower_bound", settings.get("linear_lower_bound"))
    if lower_bound is None and nested and nested.get("safe_gate", True):
        lower_bound = _USUAL_LOWER_BOUND
    if lower_bound is None:
        raise RapidMoEError("A model whose KDA has no gate_lower_bound or linear_lower_bound is not supported.")
    return KimiDeltaAttention(
        heads=nested.get("num_heads") or settings["linear_num_heads"],
        head_dim=nested.get("head_dim") or settings["linear_head_dim"],
        conv_taps=nested.get("short_conv_kernel_size") or settings["linear_conv_kernel_dim"],
        lower_bound=lower_bound,
    )


def _sparse_attention(settings: Settings) -> LatentAttention:
    """Builds the MLA block, which has no RoPE, and its indexer."""
    tokens = settings["index_topk"]
    group_tokens = settings["index_kpool"]
    require(tokens % group_tokens == 0, f"its index_topk, {tokens}, is not a multiple of its index_kpool")
    indexer = Indexer(
        heads=settings["index_n_heads"],
        head_dim=settings["index_head_dim"],
        top_k=tokens // group_tokens,
        q_rank=settings["q_lora_rank"],
        layer_norm=True,
        head_weights=True,
        pooling=Pooling(group_tokens=group_tokens, gated=True),
    )
    return LatentAttention(
        heads=settings["num_attention_heads"],
        q_rank=settings["q_lora_rank"],
        kv_rank=settings["kv_lora_rank"],
        nope_dim=settings["qk_nope_head_dim"],
        value_dim=settings["v_head_dim"],
        scale=settings["qk_nope_head_dim"] ** -0.5,
        rope=None,
        latent_eps=settings["rms_norm_eps"],
        indexer=indexer,
    )


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    """Returns the config.json that a header stands for. There, a layer without KV heads has KDA."""
    settings = glm5.gguf_layer_settings(model)
    # The list goes on through the layers for multi-token prediction.
    kv_heads = model["attention.head_count_kv"][: settings["num_hidden_layers"]]
    return settings | {
        "layer_types": ["indexed_attention" if count else "linear_attention" for count in kv_heads],
        "num_key_value_heads": None,
        "v_head_dim": model["attention.value_length_mla"],
        "index_kpool": model["attention.indexer.kpool"],
        "linear_num_heads": model["attention.head_count"],
        "linear_head_dim": model["kda.head_dim"],
        "linear_conv_kernel_dim": model["ssm.conv_kernel"],
        "linear_lower_bound": model.get("kda.gate_lower_bound"),
        **mhc.gguf_settings(model),
        "swiglu_limit": swiglu_limit(model, settings["num_hidden_layers"]) or None,
    }


# antirez's converter has its own names for these keys and tensors.
_KEY_ALIASES = {
    "attention.head_count_kv": "layer_types",
    "attention.value_length_mla": "attention.value_length",
    "attention.indexer.kpool": "attention.indexer.pool_size",
    "rope.dimension_count": "attention.rope_dimension_count",
    "kda.head_dim": "linear_attention.head_dimension",
    "kda.gate_lower_bound": "linear_attention.gate_lower_bound",
    "ssm.conv_kernel": "linear_attention.conv_kernel",
    "swiglu_clamp_exp": "swiglu_limit",
}
_TENSOR_ALIASES = {
    **{f"attn_{part}": f"kda_{part}" for part in ("q", "k", "v", "output")},
    **{f"ssm_conv1d_{part}": f"kda_{part}_conv" for part in "qkv"},
    **{f"ssm_{part}": f"kda_{part}" for part in ("f_a", "f_b", "g_a", "g_b", "beta")},
    "ssm_dt.bias": "kda_dt_bias",
    "ssm_norm": "kda_o_norm",
    "indexer_compressor_ape": "indexer.pool_ape",
    "indexer_compressor_gate": "indexer.pool_gate",
}

GGUF = GgufFormat(
    architecture="glm5-next",
    aliases=("glm5next",),
    settings=gguf_settings,
    keys={
        **glm5.GGUF.keys,
        **mhc.GGUF_KEYS,
        **GGUF_CLAMP_KEYS,
        "rope.dimension_count": Only(0),
        "attention.head_count_kv": list[SizeOrZero],
        "attention.value_length_mla": Size,
        "attention.indexer.kpool": Size,
        "attention.indexer.kpool_select_tail": Only(True),
        "kda.head_dim": Size,
        "kda.gate_lower_bound": float,
        "ssm.conv_kernel": Size,
    },
    key_aliases=_KEY_ALIASES,
    tensor_names={role: [role, alias] for role, alias in _TENSOR_ALIASES.items()},
)

FAMILY = Family(
    model_types=("glm5_next", "glm5_next_text"),
    build_config=build_config,
    config_keys={
        **glm5.FAMILY.config_keys,
        **mhc.CONFIG_KEYS,
        "layer_types": list[
            Literal["linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"]
        ],
        "qk_rope_head_dim": Only(0),
        "mla_use_nope": Only(True),
        "index_kpool": Size,
        "index_kpool_compress": Only(True),
        "index_kpool_always_select_tail": Only(True),
        "linear_attn_config": _LinearAttentionConfig,
        "linear_num_heads": Size,
        "linear_head_dim": Size,
        "linear_conv_kernel_dim": Size,
        "linear_lower_bound": float,
        "mhc": Only(True),
        "swiglu_limit": Positive,
    },
    defaults={
        **glm5.FAMILY.defaults,
        "index_kpool": 16,
        "linear_lower_bound": _USUAL_LOWER_BOUND,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "swiglu_limit": 10.0,
    },
    # Where a role has two names, the first is the publisher's and the second is transformers'.
    tensor_names={
        **glm5.FAMILY.tensor_names,
        **mhc.TENSOR_NAMES,
        "indexer_compressor_gate": ["self_attn.indexer.index_kpool_compress_gate"],
        "indexer_compressor_ape": ["self_attn.indexer.index_kpool_compress_ape"],
        **{f"ssm_conv1d_{part}": [f"self_attn.{part}_conv1d"] for part in "qkv"},
        "ssm_conv1d": ["self_attn.conv1d"],
        "ssm_f_a": ["self_attn.f_a_proj", "self_attn.forget_gate.f_a_proj"],
        "ssm_f_b": ["self_attn.f_b_proj", "self_attn.forget_gate.f_b_proj"],
        "kda_a_log": ["self_attn.A_log", "self_attn.forget_gate.A_log"],
        "ssm_dt.bias": ["self_attn.dt_bias", "self_attn.forget_gate.dt_bias"],
        "ssm_beta": ["self_attn.b_proj"],
        "ssm_g_a": ["self_attn.g_a_proj"],
        "ssm_g_b": ["self_attn.g_b_proj"],
        "ssm_norm": ["self_attn.o_norm"],
    },
    ignored_prefixes=("model.visual.",),
    gguf=GGUF,
)
