"""GLM-4.5 to 4.7, GLM-4.5-Air and GLM-4.7-Flash."""

from support import published
from support.publisher import SMALL, SMALL_DEEPSEEK, Publisher, RealModel

GLM_4_7 = {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 92,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "attention_bias": True,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 160,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "vocab_size": 151552,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}
AIR = GLM_4_7 | {
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "first_k_dense_replace": 1,
    "use_qk_norm": False,
    "n_routed_experts": 128,
    "routed_scaling_factor": 1.0,
    "max_position_embeddings": 131072,
}
FLASH = {key: value for key, value in GLM_4_7.items() if key not in ("head_dim", "use_qk_norm")} | {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "first_k_dense_replace": 1,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "attention_bias": False,
    "partial_rotary_factor": 1.0,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.8,
    "vocab_size": 154880,
}


class Glm4(Publisher):
    model_types = ("glm4_moe", "glm4_moe_lite")
    small = {
        "glm4": GLM_4_7
        | SMALL
        | {"first_k_dense_replace": 1, "intermediate_size": 352, "moe_intermediate_size": 160, "head_dim": 96}
        | {"num_attention_heads": 6, "num_key_value_heads": 2, "n_routed_experts": 7, "num_experts_per_tok": 4},
        "glm4_lite": FLASH | SMALL_DEEPSEEK | {"q_lora_rank": 224, "n_routed_experts": 7},
    }
    real = {
        "GLM-4.7": RealModel(GLM_4_7, base_gb=73),
        "GLM-4.5-Air": RealModel(AIR, base_gb=22),
        "GLM-4.7-Flash": RealModel(FLASH, base_gb=6),
    }

    def tensor_shapes(self, config):
        shapes = published.tensor_shapes(config | {"model_type": "deepseek_v3"})
        for name, shape in list(shapes.items()):
            if config["attention_bias"] and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
                shapes[name.replace("weight", "bias")] = shape[:1]
            if config.get("use_qk_norm") and name.endswith(("q_proj.weight", "k_proj.weight")):
                shapes[name.replace("proj", "norm")] = (config["head_dim"],)
        return shapes


PUBLISHER = Glm4()
