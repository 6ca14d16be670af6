"""Kimi K2, and K2.5, whose text model is nested in a multimodal checkpoint."""

import json

from support import published
from support.publisher import SMALL_DEEPSEEK, SMALL_YARN, Publisher, RealModel

K2 = published.DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "vocab_size": 163840,
    "max_position_embeddings": 131072,
    "rope_theta": 50000.0,
    "rope_scaling": published.DEEPSEEK_V3["rope_scaling"] | {"factor": 32.0, "beta_fast": 1.0},
}
K2_5 = K2 | {
    "model_type": "kimi_k25",
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_scaling": K2["rope_scaling"] | {"factor": 64.0, "beta_fast": 32.0},
}


class Kimi(Publisher):
    model_types = ("kimi_k2", "kimi_k25")
    small = {
        "kimi_k25": K2_5
        | SMALL_DEEPSEEK
        | {"q_lora_rank": 224, "rope_scaling": K2_5["rope_scaling"] | SMALL_YARN | {"factor": 40.0}}
    }
    real = {"Kimi-K2": RealModel(K2, base_gb=222), "Kimi-K2.5": RealModel(K2_5, base_gb=222)}

    def config_json(self, config):
        if config["model_type"] == "kimi_k2":
            return config
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        return {
            "architectures": ["KimiK25ForConditionalGeneration"],
            "model_type": "kimi_k25",
            "tie_word_embeddings": False,
            "text_config": config | {"model_type": "kimi_k2"},
            "vision_config": vision,
            "projection_hidden_size": 32,
        }

    def tensor_shapes(self, config):
        shapes = published.tensor_shapes(config | {"model_type": "deepseek_v3"})
        if config["model_type"] == "kimi_k2":
            return shapes
        vision = {"vision_tower.patch_embed.proj.weight": (32, 3, 14, 14), "mm_projector.pre_norm.weight": (32,)}
        return {f"language_model.{name}": shape for name, shape in shapes.items()} | vision

    def transformers_config(self, folder):
        """transformers has no class for K2 itself, whose checkpoints name DeepSeek-V3's."""
        from transformers import DeepseekV3Config

        settings = json.loads((folder / "config.json").read_text())
        if settings.pop("model_type") == "kimi_k2":
            return DeepseekV3Config(**settings)
        return super().transformers_config(folder)

    def transformers_class(self, config):
        from transformers import AutoModelForImageTextToText

        return AutoModelForImageTextToText if config.model_type == "kimi_k25" else super().transformers_class(config)


PUBLISHER = Kimi()
