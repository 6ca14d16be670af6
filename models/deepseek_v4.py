"""Describes DeepSeek-V4 Flash and Pro: compressed attention, four residual streams, and experts in every layer.

The first layers take their experts from a table, by the token's id.
"""

from typing import Any, Literal

from msgspec import structs

from rapidmoe.kernels.activation import Activation
from rapidmoe.kernels.router_config import Router, ScoreFunction
from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.common.pooling import Pooling
from rapidmoe.layers.common.rope import Rope
from rapidmoe.layers.compressed_attention import CompressedAttention
from rapidmoe.layers.ffn import MixtureOfExperts, Mlp
from rapidmoe.layers.indexer import Indexer
from rapidmoe.models.common import mhc
from rapidmoe.models.common.family import Family, GgufFormat, Settings, TensorNames
from rapidmoe.models.common.gguf_settings import common_gguf_settings, swiglu_limit
from rapidmoe.models.common.keys import GGUF_CLAMP_KEYS, ROPE_KEYS, Fraction, NotNegative
from rapidmoe.models.common.settings import expert_count, model_config, per_layer, rope
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import Only, Positive, RopeTheta, Size, SizeOrZero, read_keys
from rapidmoe.weights.gguf_model import GgufModel

_V4_1 = "DeepSeek-V4.1"
_V4_1_RATIOS = {1, 2}
_GGUF_SQRT_SOFTPLUS = 4  # This is a value of `expert_gating_func`.

# transformers has these names for the kinds of layer. The publisher tells them by their numbers of tokens to a group.
_WINDOW = "sliding_attention"
_INDEXED = "compressed_sparse_attention"
_POOLED = "heavily_compressed_attention"
_INDEXED_RATIO = 4
_POOLED_RATIO = 128


def build_config(settings: Settings) -> ModelConfig:
    attentions = [_attention(settings, kind, group_tokens) for kind, group_tokens in _layer_kinds(settings)]
    layers = [
        LayerConfig(attention=attention, feed_forward=_experts(settings, preset))
        for attention, preset in zip(attentions, _preset_layers(settings), strict=True)
    ]
    # The blocks implement the window, so it does not limit the context.
    whole_context = {**_with_rope(settings, "compress"), "sliding_window": 0, "layer_types": []}
    return structs.replace(
        model_config(whole_context, layers),
        activation=Activation(limit=settings["swiglu_limit"] or None),
        residual=mhc.hyper_connections(settings),
    )


def _layer_kinds(settings: Settings) -> list[tuple[str, int]]:
    """Returns each layer's kind, and the number of tokens that it pools into an entry, which is 0 if it has none."""
    if "layer_types" in settings:
        kinds = per_layer(settings, "layer_types")
        ratios = [{_WINDOW: 0, _INDEXED: _INDEXED_RATIO, _POOLED: _POOLED_RATIO}[kind] for kind in kinds]
    else:
        count = settings["num_hidden_layers"]
        ratios = settings["compress_ratios"][:count]  # The rest are those of the head for multi-token prediction.
        if len(ratios) < count:
            raise RapidMoEError(f"This model has {len(ratios)} compress_ratios, but its num_hidden_layers is {count}.")
        if _V4_1_RATIOS.intersection(ratios):
            raise RapidMoEError(f"{_V4_1} (compress_ratios of 1 or 2) is not supported.")
        kinds = [{0: _WINDOW, _INDEXED_RATIO: _INDEXED}.get(ratio, _POOLED) for ratio in ratios]

    stated = dict(settings.get("compress_rates", {}))
    for kind, key in ((_INDEXED, "compress_rate_csa"), (_POOLED, "compress_rate_hca")):
        if key in settings:
            stated[kind] = settings[key]
    return [(kind, stated.get(kind, ratio)) for kind, ratio in zip(kinds, ratios, strict=True)]


def _attention(settings: Settings, kind: str, group_tokens: int) -> CompressedAttention:
    layer_rope = _rope(settings, "main" if kind == _WINDOW else "compress")
    pooling = None
    indexer = None
    if kind != _WINDOW:
        pooling = Pooling(group_tokens=group_tokens, gated=True, overlapping=kind == _INDEXED)
    if kind == _INDEXED:
        indexer = Indexer(
            heads=settings["index_n_heads"],
            head_dim=settings["index_head_dim"],
            top_k=settings["index_topk"],
            q_rank=settings["q_lora_rank"],
            layer_norm=False,
            head_weights=True,
            rope=layer_rope,
            pooling=pooling,
        )
    return CompressedAttention(
        heads=settings["num_attention_heads"],
        head_dim=settings["head_dim"],
        q_rank=settings["q_lora_rank"],
        window=settings["sliding_window"],
        output_groups=settings["o_groups"],
        output_rank=settings["o_lora_rank"],
        rope=layer_rope,
        pooling=pooling,
        indexer=indexer,
    )


def _rope(settings: Settings, name: str) -> Rope:
    """Builds the "main" RoPE, of the layers that have only a window, or the "compress" one of the others."""
    flat = _with_rope(settings, name)
    fraction = flat["rope_parameters"].get("partial_rotary_factor") or settings.get("partial_rotary_factor")
    # The 1e-9 keeps rounding from losing an element.
    dim = int(settings["head_dim"] * fraction + 1e-9) if fraction else settings["qk_rope_head_dim"]
    return structs.replace(rope(flat, dim), trailing_neighbours=True)


def _with_rope(settings: Settings, name: str) -> Settings:
    """Returns the settings as they would be if the model had only the RoPE of this name.

    transformers saves the two apart. In the publisher's config, YaRN applies only to "compress", and has no gain.
    """
    stated = settings.get("rope_scaling") or settings.get("rope_parameters", {})
    if "main" in stated and "compress" in stated:
        parameters = read_keys(stated[name], {**ROPE_KEYS, "partial_rotary_factor": Fraction}, f"the {name} RoPE")
    elif name == "compress":
        parameters = {"attention_factor": 1.0, **stated, "rope_theta": settings["compress_rope_theta"]}
    else:
        parameters = {"rope_theta": settings["rope_theta"]}
    return {**settings, "rope_scaling": {}, "rope_parameters": parameters}


def _preset_layers(settings: Settings) -> list[bool]:
    """Tells for each layer whether a table gives its experts. The publisher calls those hash layers."""
    if "mlp_layer_types" in settings:
        return [kind == "hash_moe" for kind in per_layer(settings, "mlp_layer_types")]
    return [layer < settings["num_hash_layers"] for layer in range(settings["num_hidden_layers"])]


def _experts(settings: Settings, preset: bool) -> MixtureOfExperts:
    router = Router(
        top_k=settings["num_experts_per_tok"],
        score_function=ScoreFunction.SQRT_SOFTPLUS,
        scale=settings["routed_scaling_factor"],
        preset=preset,
    )
    return MixtureOfExperts(
        num_experts=expert_count(settings),
        expert_width=settings["moe_intermediate_size"],
        router=router,
        shared_expert=Mlp(width=settings["moe_intermediate_size"]),
        vocab_size=settings["vocab_size"],
    )


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    common = common_gguf_settings(model, partial_rope=True, head_dim=model["attention.key_length"])
    # antirez's files announce a layer for multi-token prediction, but neither hold it nor count it among their blocks.
    last_block = f"blk.{model['block_count'] - 1}"
    if f"{last_block}.attn_norm.weight" in model.tensors and not model.shape("nextn.eh_proj", "nextn.enorm"):
        common |= {"num_hidden_layers": model["block_count"], "num_nextn_predict_layers": 0}
    return common | {
        "rope_theta": common["rope_parameters"]["rope_theta"],
        "compress_rope_theta": model["attention.compress_rope_freq_base"],
        "qk_rope_head_dim": model["rope.dimension_count"],
        "q_lora_rank": model["attention.q_lora_rank"],
        "o_groups": model["attention.output_group_count"],
        "o_lora_rank": model["attention.output_lora_rank"],
        "compress_ratios": model["attention.compress_ratios"],
        "index_n_heads": model["attention.indexer.head_count"],
        "index_head_dim": model["attention.indexer.key_length"],
        "index_topk": model["attention.indexer.top_k"],
        **mhc.gguf_settings(model),
        "num_hash_layers": model["hash_layer_count"],
        "routed_scaling_factor": model["expert_weights_scale"],
        "swiglu_limit": swiglu_limit(model, common["num_hidden_layers"]),
    }


def _in_attention(published: str, renamed: str) -> list[str]:
    return [f"attn.{published}", f"self_attn.{renamed}"]


def _in_indexer(published: str, renamed: str) -> list[str]:
    return _in_attention(f"indexer.{published}", f"compressor.indexer.{renamed}")


def _expert_names(part: str, published: str) -> TensorNames:
    """Returns the names of gate, up or down in the shared expert and in the routed ones."""
    return {
        f"ffn_{part}_shexp": [f"ffn.shared_experts.{published}", f"mlp.shared_experts.{part}_proj"],
        f"ffn_{part}.{{expert}}": [f"ffn.experts.{{expert}}.{published}", f"mlp.experts.{{expert}}.{part}_proj"],
    }


# Each tensor has the publisher's name first, and then that of transformers.
_TENSOR_NAMES: TensorNames = {
    "token_embd": ["embed", "model.embed_tokens"],
    "output_norm": ["norm", "model.norm"],
    "output": ["head", "lm_head"],
    "attn_norm": ["attn_norm", "input_layernorm"],
    "ffn_norm": ["ffn_norm", "post_attention_layernorm"],
    "attn_q_a": _in_attention("wq_a", "q_a_proj"),
    "attn_q_a_norm": _in_attention("q_norm", "q_a_norm"),
    "attn_q_b": _in_attention("wq_b", "q_b_proj"),
    "attn_kv": _in_attention("wkv", "kv_proj"),
    "attn_kv_a_norm": [*_in_attention("kv_norm", "kv_norm"), "attn.norm"],  # transformers also saves it under the last.
    "attn_sinks": _in_attention("attn_sink", "sinks"),
    "attn_output_a": _in_attention("wo_a", "o_a_proj"),
    "attn_output_b": _in_attention("wo_b", "o_b_proj"),
    "attn_compressor_kv": _in_attention("compressor.wkv", "compressor.kv_proj"),
    "attn_compressor_gate": _in_attention("compressor.wgate", "compressor.gate_proj"),
    "attn_compressor_ape": _in_attention("compressor.ape", "compressor.position_bias"),
    "attn_compressor_norm": _in_attention("compressor.norm", "compressor.kv_norm"),
    "indexer.attn_q_b": _in_indexer("wq_b", "q_b_proj"),
    "indexer.proj": _in_indexer("weights_proj", "scorer.weights_proj"),
    "indexer.attn_k": _in_indexer("compressor.wkv", "kv_proj"),
    "indexer.k_norm": _in_indexer("compressor.norm", "kv_norm"),
    "indexer_compressor_gate": _in_indexer("compressor.wgate", "gate_proj"),
    "indexer_compressor_ape": _in_indexer("compressor.ape", "position_bias"),
    "ffn_gate_inp": ["ffn.gate", "mlp.gate"],
    "ffn_gate_tid2eid": ["ffn.gate.tid2eid", "mlp.gate.tid2eid"],
    "exp_probs_b.bias": ["ffn.gate.bias", "mlp.gate.e_score_correction_bias"],
    "exp_probs_b_vl.bias": ["ffn.gate.bias_vl"],
    **_expert_names("gate", "w1"),
    **_expert_names("up", "w3"),
    **_expert_names("down", "w2"),
    **mhc.TENSOR_NAMES,
}

GGUF = GgufFormat(
    architecture="deepseek4",
    settings=gguf_settings,
    keys={
        "attention.head_count_kv": Only(1),
        "attention.key_length": Size,
        "attention.q_lora_rank": Size,
        "attention.output_group_count": Size,
        "attention.output_lora_rank": Size,
        "attention.compress_ratios": list[SizeOrZero],
        "attention.compress_rope_freq_base": RopeTheta,
        "attention.indexer.head_count": Size,
        "attention.indexer.key_length": Size,
        "attention.indexer.top_k": Size,
        **mhc.GGUF_KEYS,
        "hash_layer_count": SizeOrZero,
        "expert_shared_count": Only(1),
        "expert_gating_func": Only(_GGUF_SQRT_SOFTPLUS),
        "expert_weights_norm": Only(True),
        "expert_weights_scale": Positive,
        **GGUF_CLAMP_KEYS,
    },
    tensor_names={"indexer.attn_k": ["indexer_compressor_kv"], "indexer.k_norm": ["indexer_compressor_norm"]},
    variant_keys=dict.fromkeys(
        ("attention.kv_source_layers", "attention.indexer.source_layers", "hyper_connection.single_pass", "ple.layers"),
        _V4_1,
    ),
)

FAMILY = Family(
    model_types=("deepseek_v4",),
    build_config=build_config,
    config_keys={
        "num_key_value_heads": Only(1),
        "head_dim": Size,
        "q_lora_rank": Size,
        "o_groups": Size,
        "o_lora_rank": Size,
        "sliding_window": Size,
        "layer_types": list[
            Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
        ],
        "compress_ratios": list[SizeOrZero],
        "compress_rates": dict[Literal["compressed_sparse_attention", "heavily_compressed_attention"], Size],
        "compress_rate_csa": Size,
        "compress_rate_hca": Size,
        "index_n_heads": Size,
        "index_head_dim": Size,
        "index_topk": Size,
        "qk_rope_head_dim": Size,
        "partial_rotary_factor": Fraction,
        "rope_interleave": Only(True),
        "compress_rope_theta": RopeTheta,
        **mhc.CONFIG_KEYS,
        "num_hash_layers": SizeOrZero,
        "mlp_layer_types": list[Literal["hash_moe", "moe"]],
        "first_k_dense_replace": Only(0),
        "n_shared_experts": Only(1),
        "scoring_func": Only("sqrtsoftplus"),
        "topk_method": Only("noaux_tc"),
        "n_group": Only(1),
        "norm_topk_prob": Only(True),
        "gate_temp": Only(1),
        "routed_scaling_factor": Positive,
        "swiglu_limit": NotNegative,
    },
    rope_keys={"main": dict[str, Any], "compress": dict[str, Any]},
    variant_keys=dict.fromkeys(("kv_source_layer_ids", "index_source_layer_ids", "engram_layer_ids"), _V4_1),
    layer_prefixes=("layers.", "model.layers."),
    tensor_names=_TENSOR_NAMES,
    # The model with vision routes images by a bias of their own, and stores V3's bias even in its preset layers.
    ignored_roles=("exp_probs_b_vl.bias", "exp_probs_b.bias"),
    ignored_prefixes=("vision.", "aligner.", "image_"),
    gguf=GGUF,
)
