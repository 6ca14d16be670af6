"""DeepSeek-V4 Flash and Pro, whose tensors have names of the publisher's own."""

import re

import torch

from support import quantized
from support.publisher import SMALL, SMALL_YARN, Publisher, RealModel

FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_nextn_predict_layers": 1,
    "vocab_size": 129280,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "hidden_act": "silu",
    "swiglu_limit": 10.0,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
}
PRO = FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "index_topk": 1024,
    "moe_intermediate_size": 3072,
    "n_routed_experts": 384,
    "routed_scaling_factor": 2.5,
}
QUANTIZATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "scale_fmt": "ue8m0",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}

# The limit is low enough to matter. Groups of 24 stand in for those of 128, for which transformers needs its own keys.
SMALL_V4 = {
    **FLASH,
    **SMALL,
    "num_attention_heads": 6,
    "head_dim": 96,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 224,
    "o_groups": 2,
    "o_lora_rank": 192,
    "sliding_window": 19,
    "compress_ratios": [0, 4, 24, 0],
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 24},
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 9,
    "rope_scaling": FLASH["rope_scaling"] | SMALL_YARN | {"factor": 40.0},
    "swiglu_limit": 2.0,
    "moe_intermediate_size": 160,
    "n_routed_experts": 7,
    "num_experts_per_tok": 5,
    "num_hash_layers": 2,
}


def published_encoder(name):
    """Returns how the publisher quantizes a tensor, if it does."""
    if ".experts." in name:
        return quantized.mxfp4
    return quantized.fp8_e8m0 if re.search(r"attn\.w|indexer\.wq_b|shared_experts|\.[eh]_proj", name) else None


def _compressor_shapes(prefix, ratio, width, hidden):
    columns = 2 * width if ratio == 4 else width
    return {
        f"{prefix}.compressor.wkv.weight": (columns, hidden),
        f"{prefix}.compressor.wgate.weight": (columns, hidden),
        f"{prefix}.compressor.ape": (ratio, columns),
        f"{prefix}.compressor.norm.weight": (width,),
    }


def _attention_shapes(config, ratio):
    hidden = config["hidden_size"]
    head_dim = config["head_dim"]
    q_rank = config["q_lora_rank"]
    query_width = config["num_attention_heads"] * head_dim
    output_width = config["o_groups"] * config["o_lora_rank"]
    shapes = {
        "attn.wq_a.weight": (q_rank, hidden),
        "attn.q_norm.weight": (q_rank,),
        "attn.wq_b.weight": (query_width, q_rank),
        "attn.wkv.weight": (head_dim, hidden),
        "attn.kv_norm.weight": (head_dim,),
        "attn.attn_sink": (config["num_attention_heads"],),
        "attn.wo_a.weight": (output_width, query_width // config["o_groups"]),
        "attn.wo_b.weight": (hidden, output_width),
    }
    if ratio:
        shapes |= _compressor_shapes("attn", ratio, head_dim, hidden)
    if ratio == 4:
        shapes |= _compressor_shapes("attn.indexer", ratio, config["index_head_dim"], hidden)
        shapes["attn.indexer.wq_b.weight"] = (config["index_n_heads"] * config["index_head_dim"], q_rank)
        shapes["attn.indexer.weights_proj.weight"] = (config["index_n_heads"], hidden)
    return shapes


def _expert_shapes(config, preset):
    hidden = config["hidden_size"]
    width = config["moe_intermediate_size"]
    count = config["n_routed_experts"]
    shapes = {"ffn.gate.weight": (count, hidden)}
    if preset:
        shapes["ffn.gate.tid2eid"] = (config["vocab_size"], config["num_experts_per_tok"])
    else:
        shapes["ffn.gate.bias"] = (count,)
    for expert in ["shared_experts", *(f"experts.{number}" for number in range(count))]:
        for part, shape in (("w1", (width, hidden)), ("w3", (width, hidden)), ("w2", (hidden, width))):
            shapes[f"ffn.{expert}.{part}.weight"] = shape
    return shapes


def _stream_shapes(config, branch):
    streams = config["hc_mult"]
    logits, scales = (streams, 1) if branch == "head" else (streams * (2 + streams), 3)
    return {
        f"hc_{branch}_fn": (logits, streams * config["hidden_size"]),
        f"hc_{branch}_base": (logits,),
        f"hc_{branch}_scale": (scales,),
    }


class DeepseekV4(Publisher):
    model_types = ("deepseek_v4",)
    small = {"deepseek_v4": SMALL_V4}
    real = {"DeepSeek-V4-Flash": RealModel(FLASH, base_gb=61), "DeepSeek-V4-Pro": RealModel(PRO, base_gb=338)}

    def tensor_shapes(self, config):
        hidden = config["hidden_size"]
        table = (config["vocab_size"], hidden)
        shapes = {"embed.weight": table, "head.weight": table, "norm.weight": (hidden,)}
        shapes |= _stream_shapes(config, "head")
        for layer in range(config["num_hidden_layers"]):
            own = {"attn_norm.weight": (hidden,), "ffn_norm.weight": (hidden,)}
            own |= _attention_shapes(config, config["compress_ratios"][layer])
            own |= _expert_shapes(config, preset=layer < config["num_hash_layers"])
            own |= _stream_shapes(config, "attn") | _stream_shapes(config, "ffn")
            shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
        mtp = {"e_proj.weight": (hidden, hidden), "h_proj.weight": (hidden, hidden), "enorm.weight": (hidden,)}
        return shapes | {f"mtp.0.{name}": shape for name, shape in mtp.items()}

    def random_tensor(self, name, shape, config, generator):
        if name.endswith("tid2eid"):  # Most rows name an expert twice.
            return torch.randint(config["n_routed_experts"], shape, generator=generator)
        if name.endswith("_scale"):
            return torch.rand(shape, generator=generator) + 0.5
        if name.endswith(("_base", ".ape")):
            return torch.randn(shape, generator=generator)
        if name.endswith("attn_sink"):
            return torch.randn(shape, generator=generator) + 2
        # The general rules go by transformers' names.
        like = (
            name.replace("head.w", "lm_head.w").replace("gate.bias", "gate.correction_bias").replace("wo_b", "o_proj")
        )
        tensor = super().random_tensor(like, shape, config, generator)
        # The routed experts hold only values that MXFP4 has, as the published ones do.
        return quantized.mxfp4(name, tensor)[1] if ".experts." in name else tensor

    def encoder_for_llama_cpp(self, name):
        return quantized.mxfp4 if ".experts." in name else None


PUBLISHER = DeepseekV4()
