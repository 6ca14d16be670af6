"""GLM-5 to 5.3 and DeepSeek-V3.2, which have MLA with an indexer."""

from support import published
from support.publisher import SMALL_DEEPSEEK, SMALL_YARN, Publisher, RealModel

DEEPSEEK_V3_2 = published.DEEPSEEK_V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
GLM_5 = {key: value for key, value in DEEPSEEK_V3_2.items() if key not in ("rope_theta", "rope_scaling")} | {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": 154880,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "rope_interleave": True,
    "indexer_rope_interleave": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
GLM_5_2 = GLM_5 | {
    "max_position_embeddings": 1048576,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "index_topk_pattern": None,
    "indexer_types": ["full", "full"] + ["full", "shared", "shared", "shared"] * 19,
}
# With this many heads no score is exactly 0, so there are no ties, which transformers breaks in no fixed order. Kernels
# round, and may choose another token at the edge of the top-k. Among 48 tokens, that changes little.
SMALL_INDEXED = SMALL_DEEPSEEK | {
    "first_k_dense_replace": 1,
    "q_lora_rank": 224,
    "n_routed_experts": 7,
    "index_n_heads": 22,
    "index_head_dim": 96,
    "index_topk": 48,
}


def indexer_shapes(config):
    hidden, heads, size = config["hidden_size"], config["index_n_heads"], config["index_head_dim"]
    return {
        "self_attn.indexer.wq_b.weight": (heads * size, config["q_lora_rank"]),
        "self_attn.indexer.wk.weight": (size, hidden),
        "self_attn.indexer.k_norm.weight": (size,),
        "self_attn.indexer.k_norm.bias": (size,),
        "self_attn.indexer.weights_proj.weight": (heads, hidden),
    }


class Glm5(Publisher):
    model_types = ("glm_moe_dsa", "deepseek_v32")
    small = {
        "deepseek_v32": DEEPSEEK_V3_2
        | SMALL_INDEXED
        | {"n_routed_experts": 18, "n_group": 6, "topk_group": 2}
        | {"rope_scaling": DEEPSEEK_V3_2["rope_scaling"] | SMALL_YARN},
        # On two workers, the selection passes from one to the other wherever the model is cut.
        "glm5": GLM_5_2 | SMALL_INDEXED | {"indexer_types": ["full", "shared", "shared"]},
    }
    real = {
        "DeepSeek-V3.2": RealModel(DEEPSEEK_V3_2, base_gb=143),
        "GLM-5": RealModel(GLM_5, base_gb=159),
        "GLM-5.2": RealModel(GLM_5_2, base_gb=159),
    }

    def tensor_shapes(self, config):
        shapes = published.tensor_shapes(config | {"model_type": "deepseek_v3"})
        shared = {layer for layer, kind in enumerate(config.get("indexer_types") or []) if kind == "shared"}
        for layer in range(config["num_hidden_layers"] + config["num_nextn_predict_layers"]):
            if layer not in shared:
                shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in indexer_shapes(config).items()}
        return shapes

    def random_tensor(self, name, shape, config, generator):
        """A bias around 1, like a norm's weight, would make all keys alike."""
        return super().random_tensor(name.replace("k_norm.bias", "bias"), shape, config, generator)


PUBLISHER = Glm5()
