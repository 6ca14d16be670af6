"""gpt-oss."""

import torch

from support.publisher import SMALL, SMALL_YARN, Publisher, RealModel


def layers(count):
    kinds = ["sliding_attention", "full_attention"] * count
    return {"num_hidden_layers": count, "layer_types": kinds[:count]}


GPT_OSS_120B = layers(36) | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "hidden_act": "silu",
    "swiglu_limit": 7.0,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "experts_per_token": 4,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "initial_context_length": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "tie_word_embeddings": False,
}
GPT_OSS_20B = GPT_OSS_120B | layers(24) | {"num_local_experts": 32}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}


class GptOss(Publisher):
    """The small model has the layout of the BF16 copies. Like the real ones, it is 64 wider than a multiple of 256."""

    model_types = ("gpt_oss",)
    small = {
        "gpt_oss": GPT_OSS_120B
        | SMALL
        | layers(3)
        | {"hidden_size": 320, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
        | {"sliding_window": 24, "num_local_experts": 7}
        | {"rope_scaling": GPT_OSS_120B["rope_scaling"] | SMALL_YARN | {"factor": 40.0}}
    }
    real = {"gpt-oss-120b": RealModel(GPT_OSS_120B, base_gb=25), "gpt-oss-20b": RealModel(GPT_OSS_20B, base_gb=4.2)}

    def tensor_shapes(self, config):
        hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
        queries, keys = (config[key] * config["head_dim"] for key in ("num_attention_heads", "num_key_value_heads"))
        layer = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "self_attn.sinks": (config["num_attention_heads"],),
            "mlp.router.weight": (experts, hidden),
            "mlp.router.bias": (experts,),
            "mlp.experts.gate_up_proj": (experts, hidden, 2 * width),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * width),
            "mlp.experts.down_proj": (experts, width, hidden),
            "mlp.experts.down_proj_bias": (experts, hidden),
        }
        projections = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        for part, shape in projections.items():
            layer[f"self_attn.{part}_proj.weight"] = shape
            if config["attention_bias"]:
                layer[f"self_attn.{part}_proj.bias"] = shape[:1]
        table = (config["vocab_size"], hidden)
        shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,), "lm_head.weight": table}
        for index in range(config["num_hidden_layers"]):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        return shapes

    def random_tensor(self, name, shape, config, generator):
        if name.endswith("sinks"):  # They take a large part of a softmax over a window.
            return torch.randn(shape, generator=generator) + 3
        if name.endswith("gate_up_proj"):  # Some neurons pass the limit of 7.
            return torch.randn(shape, generator=generator) * 3 / shape[1] ** 0.5
        if name.endswith("down_proj"):
            return torch.randn(shape, generator=generator) * 0.03 / shape[1] ** 0.5
        gain = 0.1 if name.endswith(("o_proj.bias", "down_proj_bias")) else 1  # A bias must not drown the tokens.
        return gain * super().random_tensor(name, shape, config, generator)


PUBLISHER = GptOss()
