"""Lists the usual keys of config.json and of a GGUF header (docs/models.md). A family may add or change some.

Each maps to the type of its value, or to `Only` if the feature that it stands for is not implemented.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta

from rapidmoe.protocols.keys import KeyTable, LayerCount, Only, Positive, RopeTheta, Size, SizeOrZero

NotNegative = Annotated[float, Meta(ge=0, le=1e30)]
MtpLayers = Annotated[int, Meta(ge=0, le=64)]
Fraction = Annotated[float, Meta(gt=0, le=1)]

# Publishers have these names for the number of layers in the head for multi-token prediction.
MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

CONFIG_KEYS: KeyTable = {
    "model_type": str,
    "num_hidden_layers": LayerCount,
    **dict.fromkeys(MTP_KEYS, MtpLayers),
    "hidden_size": Size,
    "vocab_size": Size,
    "rms_norm_eps": Positive,
    "tie_word_embeddings": bool,
    "per_layer_config": Only(),
    "transformers_weights": Only(),
    # Attention.
    "num_attention_heads": Size,
    "num_key_value_heads": Size,
    "head_dim": SizeOrZero,
    "sliding_window": SizeOrZero,
    "layer_types": list[Literal["full_attention", "sliding_attention"]],
    "attention_bias": Only(False),
    "attention_chunk_size": Only(),
    "is_causal": Only(True),
    "llama_4_scaling": Only(),
    # RoPE.
    "max_position_embeddings": Size,
    "original_max_position_embeddings": Size,
    "rope_theta": RopeTheta,
    "rope_scaling": dict[str, Any],
    "rope_parameters": dict[str, Any],
    "rope_interleave": Only(False),
    "partial_rotary_factor": Only(1),
    # MLPs and experts.
    "intermediate_size": Size,
    "moe_intermediate_size": Size,
    "shared_expert_intermediate_size": SizeOrZero,
    "hidden_act": Only("silu", "swish"),
    "mlp_bias": Only(False),
    "moe_layer_freq": Only(1),
    "decoder_sparse_step": Only(1),
    "mlp_only_layers": Only(),
    # Routing.
    "n_routed_experts": Size,
    "num_local_experts": Size,
    "num_experts": Size,
    "num_experts_per_tok": Size,
    "norm_topk_prob": bool,
    # Clipping.
    "clip_qkv": Only(),
    "swiglu_limit": Only(0),
    "attn_logit_softcapping": Only(0),
    "final_logit_softcapping": Only(0),
}

# These are the keys within `rope_scaling` or `rope_parameters`.
ROPE_KEYS: KeyTable = {
    "rope_type": str,
    "type": str,
    "rope_theta": RopeTheta,
    "factor": Positive,
    "original_max_position_embeddings": Size,
    "attention_factor": Positive,
    "mscale": NotNegative,
    "mscale_all_dim": NotNegative,
    "beta_fast": NotNegative,
    "beta_slow": NotNegative,
    "truncate": bool,
    "attn_factor": Only(1),
    "extrapolation_factor": Only(1),
    "llama_4_scaling_beta": Only(0),
    "full_attention": Only(),
    "sliding_attention": Only(),
}

# Each of these follows the architecture's name. The header's widths are not among them, since the tensors show those.
GGUF_KEYS: KeyTable = {
    "block_count": LayerCount,
    "nextn_predict_layers": MtpLayers,
    "context_length": Size,
    "embedding_length": Size,
    "pooling_type": Only(0),
    "hidden_activation": Only("silu", "swish", "swiglu"),
    # Attention.
    "attention.head_count": Size,
    "attention.head_count_kv": Size,
    "attention.layer_norm_rms_epsilon": Positive,
    "attention.sliding_window": SizeOrZero,
    "attention.causal": Only(True),
    "attention.temperature_scale": Only(0),
    "attention.max_alibi_bias": Only(0),
    # RoPE.
    "rope.freq_base": RopeTheta,
    "rope.dimension_count": Size,
    "rope.scale_linear": NotNegative,
    "rope.scaling.type": str,
    "rope.scaling.factor": NotNegative,
    "rope.scaling.original_context_length": Size,
    "rope.scaling.finetuned": bool,
    "rope.scaling.yarn_attn_factor": Positive,
    "rope.scaling.yarn_beta_fast": NotNegative,
    "rope.scaling.yarn_beta_slow": NotNegative,
    "rope.scaling.yarn_truncate": bool,
    "rope.scaling.yarn_ext_factor": Only(1, -1),
    "rope.scaling.attn_factor": Only(1),
    # Routing.
    "expert_count": SizeOrZero,
    "expert_used_count": SizeOrZero,
    "expert_group_count": Only(0, 1),
    "expert_gating_func": Only(0, 1),  # These stand for unstated and softmax.
    "expert_weights_scale": Only(0, 1),
    # Clipping.
    "attention.clamp_kqv": Only(0),
    "swiglu_clamp": Only(0),
    "swiglu_clamp_exp": Only(0),
    "swiglu_clamp_shexp": Only(0),
    "attn_logit_softcapping": Only(0),
    "router_logit_softcapping": Only(0),
    "final_logit_softcapping": Only(0),
}

# These join the settings that a header stands for. They say how llama.cpp's converter has reordered a family's rows,
# and how it has stored any table of n-grams.
GGUF_LAYOUT_KEYS: KeyTable = {"rope_interleave": bool, "tiled_value_heads": bool, "ngram_table": dict[str, Any]}

# A family whose activation has a limit adds these. Each is one number, or a number for each layer.
GGUF_CLAMP_KEYS: KeyTable = dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), list[NotNegative] | NotNegative)

# With this key, the stored matrices are rotated, and llama.cpp rotates their inputs to match.
GGUF_GLOBAL_KEYS: KeyTable = {"prism.hadamard.version": Only()}
