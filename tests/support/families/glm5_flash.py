"""GLM-5.3-Flash, whose text model is nested in a multimodal checkpoint."""

import re

import torch

from support import published
from support.families.glm5 import GLM_5, SMALL_INDEXED, Glm5, indexer_shapes
from support.publisher import RealModel

FLASH = {key: value for key, value in GLM_5.items() if key not in ("architectures", "rope_parameters")} | {
    "model_type": "glm5_next_text",
    "hidden_size": 4096,
    "num_hidden_layers": 45,
    "layer_types": (["linear_attention"] * 3 + ["deepseek_sparse_attention"]) * 11 + ["linear_attention"],
    "mlp_layer_types": ["dense"] * 3 + ["sparse"] * 42,
    "indexer_types": ["full"] * 45,
    "linear_attn_config": {"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
    "head_dim": 0,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "mla_use_nope": True,
    "index_kpool": 4,
    "index_kpool_compress": True,
    "index_kpool_always_select_tail": True,
    "n_routed_experts": 288,
    "swiglu_limit": 10.0,
    "mhc": True,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "max_position_embeddings": 1048576,
}


def _linear_attention_shapes(config):
    hidden, linear = config["hidden_size"], config["linear_attn_config"]
    heads, size = linear["num_heads"], linear["head_dim"]
    width = heads * size
    weights = {"b_proj": (heads, hidden), "o_norm": (size,), "o_proj": (hidden, width)}
    for part in "qkv":
        weights |= {f"{part}_proj": (width, hidden), f"{part}_conv1d": (width, 1, linear["short_conv_kernel_size"])}
    for part in "fg":
        weights |= {f"{part}_a_proj": (size, hidden), f"{part}_b_proj": (width, size)}
    shapes = {f"self_attn.{name}.weight": shape for name, shape in weights.items()}
    return shapes | {"self_attn.A_log": (heads,), "self_attn.dt_bias": (width,)}


def _pooled_indexer_shapes(config):
    return indexer_shapes(config) | {
        "self_attn.indexer.index_kpool_compress_gate": (config["index_head_dim"], config["hidden_size"]),
        "self_attn.indexer.index_kpool_compress_ape": (config["index_kpool"], config["index_head_dim"]),
    }


def _hyper_connection_shapes(config):
    streams = config["hc_mult"]
    logits = (2 + streams) * streams
    parts = {"fn": (logits, streams * config["hidden_size"]), "base": (logits,), "scale": (3,)}
    return {f"hc_{block}_{part}": shape for block in ("attn", "ffn") for part, shape in parts.items()}


class Glm5Flash(Glm5):
    model_types = ("glm5_next", "glm5_next_text")
    small = {
        "glm5_flash": FLASH
        | SMALL_INDEXED
        | {
            "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "indexer_types": ["full"] * 3,
            # llama.cpp's converter requires the same number of heads in both kinds of layer.
            "num_attention_heads": 6,
            "num_key_value_heads": 6,
            "linear_attn_config": FLASH["linear_attn_config"] | {"num_heads": 6, "head_dim": 32},
            "qk_rope_head_dim": 0,
            "swiglu_limit": 1.5,
            "pad_token_id": None,
        }
    }
    real = {"GLM-5.3-Flash": RealModel(FLASH, base_gb=67)}

    def config_json(self, config):
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        return {
            "architectures": ["Glm5NextForConditionalGeneration"],
            "model_type": "glm5_next",
            "tie_word_embeddings": False,
            "text_config": config,
            "vision_config": vision | {"out_hidden_size": 32, "projection_intermediate_size": 32},
        }

    def tensor_shapes(self, config):
        without_layer_types = {key: value for key, value in config.items() if key != "layer_types"}
        shapes = published.tensor_shapes(without_layer_types | {"model_type": "deepseek_v3"})
        layers = config["num_hidden_layers"]
        for layer in range(layers + config["num_nextn_predict_layers"]):
            prefix = f"model.layers.{layer}."
            own = _hyper_connection_shapes(config) if layer < layers else {}
            if layer < layers and config["layer_types"][layer] == "linear_attention":
                shapes = {name: shape for name, shape in shapes.items() if not name.startswith(f"{prefix}self_attn")}
                own |= _linear_attention_shapes(config)
            elif layer >= layers or config["indexer_types"][layer] == "full":
                own |= _pooled_indexer_shapes(config)
            shapes |= {prefix + name: shape for name, shape in own.items()}
        shapes = {re.sub(r"^model\.", "model.language_model.", name): shape for name, shape in shapes.items()}
        return shapes | {"model.visual.patch_embed.proj.weight": (32, 3, 2, 14, 14)}

    def random_tensor(self, name, shape, config, generator):
        if name.endswith("A_log"):
            return torch.randn(shape, generator=generator) * 0.3
        if name.endswith("dt_bias"):  # Some channels forget within a token, and some remember for hundreds.
            return torch.rand(shape, generator=generator) * 10 - 8
        if name.endswith("correction_bias"):  # Wide biases leave few near ties, where rounding changes the experts.
            return torch.randn(shape, generator=generator) * 0.5
        if name.endswith(("_ape", "_base")):
            return torch.randn(shape, generator=generator) * 0.7
        return super().random_tensor(name, shape, config, generator)

    def transformers_class(self, config):
        from transformers import AutoModelForImageTextToText

        return AutoModelForImageTextToText


PUBLISHER = Glm5Flash()
