"""MiniMax-M2.x."""

from support import published
from support.publisher import SMALL, Publisher, RealModel

M2 = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "model_type": "minimax_m2",
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    "use_mtp": True,
    "num_mtp_modules": 3,
    "vocab_size": 200064,
    "max_position_embeddings": 196608,
    "sliding_window": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000000,
    "tie_word_embeddings": False,
}


class MiniMax(Publisher):
    model_types = ("minimax_m2",)
    small = {
        "minimax": M2
        | SMALL
        | {"intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 96}
        | {"rotary_dim": 48, "num_local_experts": 7, "num_experts_per_tok": 4, "bos_token_id": None}
    }
    real = {"MiniMax-M2": RealModel(M2, base_gb=49)}

    def tensor_shapes(self, config):
        shapes = published.tensor_shapes(config | {"model_type": "mixtral"})
        for name, shape in list(shapes.items()):
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                shapes[name.replace("proj", "norm")] = shape[:1]
            if name.endswith("gate.weight"):
                shapes[name.replace("gate.weight", "e_score_correction_bias")] = shape[:1]
        return shapes


PUBLISHER = MiniMax()
