"""Each architecture as its publisher saves it: the keys of config.json, and the tensors' names and shapes."""

import re

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}

DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    "tie_word_embeddings": False,
}
FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}

DEEPSEEK_V2_LITE = DEEPSEEK_V3 | {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 27,
    "first_k_dense_replace": 1,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "vocab_size": 102400,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
del DEEPSEEK_V2_LITE["num_nextn_predict_layers"]

QWEN3_235B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "sliding_window": None,
    "use_sliding_window": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}

QWEN2_57B = {key: value for key, value in QWEN3_235B.items() if key != "head_dim"} | {
    "architectures": ["Qwen2MoeForCausalLM"],
    "model_type": "qwen2_moe",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "moe_intermediate_size": 2560,
    "shared_expert_intermediate_size": 20480,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_experts": 64,
    "norm_topk_prob": False,
}

QWEN3_NEXT_80B = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "max_position_embeddings": 262144,
    "use_sliding_window": False,
    "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25,
    "rope_theta": 1e7,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}

# This is the `text_config` of a multimodal checkpoint, which `multimodal_config` puts back in its place.
QWEN3_5_35B = {
    key: value
    for key, value in QWEN3_NEXT_80B.items()
    if key.startswith(("linear", "num", "moe", "shared", "h", "full"))
} | {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "mtp_num_hidden_layers": 1,
    "attn_output_gate": True,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
    "tie_word_embeddings": False,
}

MIXTRAL = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}

GRANITE = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "vocab_size": 49155,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-06,
    "rope_theta": 1500000.0,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}


def is_multimodal(config):
    return config["model_type"] == "qwen3_5_moe_text"


def multimodal_config(config):
    outer_keys = ("tie_word_embeddings", "quantization_config")
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "text_config": {key: value for key, value in config.items() if key not in outer_keys},
        "vision_config": {"model_type": "qwen3_5_moe", "hidden_size": 32, "depth": 1},
        **{key: config[key] for key in outer_keys if key in config},
    }


def is_recurrent(config, layer):
    if "layer_types" in config:
        return config["layer_types"][layer] == "linear_attention"
    return "full_attention_interval" in config and (layer + 1) % config["full_attention_interval"] != 0


def tensor_shapes(config):
    table = (config["vocab_size"], config["hidden_size"])
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table
    layers, norms = config["num_hidden_layers"], {"input_layernorm": table[1:], "post_attention_layernorm": table[1:]}
    for layer in range(layers + config.get("num_nextn_predict_layers", 0)):
        own = (
            norms
            | (_linear_attention(config) if is_recurrent(config, layer) else _attention(config))
            | _feed_forward(config, layer)
        )
        if layer >= layers:
            own |= {"enorm": table[1:], "hnorm": table[1:], "eh_proj": (table[1], 2 * table[1]), "embed_tokens": table}
        shapes |= _named(f"model.layers.{layer}", own)
    if "linear_num_key_heads" in config:
        shapes |= _named("mtp.layers.0", norms | _attention(config)) | {"mtp.fc.weight": (table[1], 2 * table[1])}
    if is_multimodal(config):
        shapes = {re.sub(r"^model\.", "model.language_model.", name): shape for name, shape in shapes.items()}
        shapes["model.visual.patch_embed.proj.weight"] = (32, 3, 2, 4, 4)
    return shapes


def _named(prefix, shapes):
    bare = ("bias", "A_log", ".experts.gate_up_proj", ".experts.down_proj")
    return {f"{prefix}.{name}" + ("" if name.endswith(bare) else ".weight"): shape for name, shape in shapes.items()}


def _linear_attention(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    qkv = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    if config["model_type"] == "qwen3_next":
        rows = {"qkvz": qkv + values, "ba": 2 * heads}
    else:
        rows = {"qkv": qkv, "z": values, "b": heads, "a": heads}
    shapes = {f"in_proj_{name}": (count, hidden) for name, count in rows.items()} | {
        "conv1d": (qkv, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm": (config["linear_value_head_dim"],),
        "out_proj": (hidden, values),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _attention(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if rank := config.get("kv_lora_rank"):
        nope, rope, value, low = (
            config[k] for k in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "q_lora_rank")
        )
        queries = heads * (nope + rope)
        shapes = {"q_a_proj": (low, hidden), "q_a_layernorm": (low,), "q_b_proj": (queries, low)}
        shapes = (shapes if low else {"q_proj": (queries, hidden)}) | {
            "kv_a_proj_with_mqa": (rank + rope, hidden),
            "kv_a_layernorm": (rank,),
            "kv_b_proj": (heads * (nope + value), rank),
            "o_proj": (hidden, heads * value),
        }
    else:
        dim = config.get("head_dim", hidden // heads)
        rows = {"q_proj": heads * dim} | dict.fromkeys(["k_proj", "v_proj"], config["num_key_value_heads"] * dim)
        shapes = {name: (count, hidden) for name, count in rows.items()} | {"o_proj": (hidden, heads * dim)}
        if config["model_type"] == "qwen2_moe":
            shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
        if config["model_type"] == "qwen3_moe":
            shapes |= {"q_norm": (dim,), "k_norm": (dim,)}
        if "linear_num_key_heads" in config:
            shapes |= {"q_proj": (2 * heads * dim, hidden), "q_norm": (dim,), "k_norm": (dim,)}
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def _feed_forward(config, layer):
    hidden, kind = config["hidden_size"], config["model_type"]
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    count = config.get("n_routed_experts") or config.get("num_experts") or config["num_local_experts"]

    def mlp(module, width, parts=("gate_proj", "up_proj", "down_proj")):
        return {
            f"{module}.{p}": shape for p, shape in zip(parts, [(width, hidden)] * 2 + [(hidden, width)], strict=True)
        }

    if kind == "granitemoe":
        return {
            "block_sparse_moe.router.layer": (count, hidden),
            "block_sparse_moe.input_linear": (count, 2 * width, hidden),
            "block_sparse_moe.output_linear": (count, hidden, width),
        }
    if layer < config.get("first_k_dense_replace", 0):
        return mlp("mlp", config["intermediate_size"])
    module, *parts = ("block_sparse_moe", ("w1", "w3", "w2")) if kind == "mixtral" else ("mlp",)
    shapes = {f"{module}.gate": (count, hidden)}
    if is_multimodal(config) and "quantization_config" not in config:
        shapes["mlp.experts.gate_up_proj"] = (count, 2 * width, hidden)
        shapes["mlp.experts.down_proj"] = (count, hidden, width)
    else:
        for expert in range(count):
            shapes |= mlp(f"{module}.experts.{expert}", width, *parts)
    if "shared_expert_intermediate_size" in config:
        shapes |= mlp("mlp.shared_expert", config["shared_expert_intermediate_size"])
        shapes["mlp.shared_expert_gate"] = (1, hidden)
    if "n_shared_experts" in config:
        shapes |= mlp("mlp.shared_experts", width * config["n_shared_experts"])
    if kind == "deepseek_v3":
        shapes["mlp.gate.e_score_correction_bias"] = (count,)
    return shapes
