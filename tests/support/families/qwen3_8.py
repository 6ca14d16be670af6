"""Qwen3.8-Flash-Next, whose text model is nested in a multimodal checkpoint."""

import re

import torch

from rapidmoe.models.qwen3_8 import FAMILY

from support import published
from support.publisher import SMALL, Publisher, RealModel

FLASH_NEXT = published.QWEN3_5_35B | {
    "model_type": "qwen4_exp",
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "output_gate_type": "sigmoid",
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 2560,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 128,
    "eos_token_id": 248044,
}
_CONSTANTS = {
    "layer_multipliers": "multipliers",
    "ngram_heads_vocab_sizes": "head_sizes",
    "ngram_heads_offsets": "head_offsets",
}


def ngram_blocks(config):
    """By layer. The tests hold the constants in these to those that transformers derives."""
    layers = FAMILY.build_config(FAMILY.defaults | config).decoder_layers
    return {number: layer.injection for number, layer in enumerate(layers) if layer.injection}


def _stream_shapes(module, config, writes=True):
    streams, rank = config["hc_count"], config["hc_lowrank"]
    width = streams * config["hidden_size"]
    shapes = {"hc_norm": (width,), "input_mix_weight_down": (rank, width), "input_mix_weight_up": (width, rank)}
    if writes:
        shapes["block_inject_weight"] = (streams, width)
    return {f"{module}.{name}.weight": shape for name, shape in shapes.items()}


def _indexer_shapes(module, config):
    dim = config["indexer_head_dim"]
    projection = ((config["indexer_n_heads"] + 1) * dim, config["hidden_size"])
    shapes = {"index_qk_proj": projection, "q_layernorm": (dim,), "k_layernorm": (dim,)}
    return {f"{module}.{name}.weight": shape for name, shape in shapes.items()}


def _ngram_shapes(module, config, block):
    hidden, inputs = config["hidden_size"], config["ple_embed_dim"]
    width = config["hc_count"] * hidden
    shapes = dict.fromkeys(["norm_key", "norm_query", "norm_conv"], (width,)) | {
        "key_proj": (width, inputs),
        "value_proj": (hidden, inputs),
        "conv1d": (width, 1, config["ple_conv_kernel_size"]),
    }
    for number, rows in enumerate(torch.arange(block.table_rows).chunk(config["split_ngram_parts"])):
        shapes[f"ple_embedding.ngram_embedding.shard_{number}"] = (len(rows), block.row_width)
    constants = {name: (len(getattr(block.hashing, field)),) for name, field in _CONSTANTS.items()}
    weights = {f"{module}.{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{module}.ple_embedding.{name}": shape for name, shape in constants.items()}


class Qwen38(Publisher):
    model_types = ("qwen4_exp", "qwen4_exp_text")
    # With 13 heads in the indexer, hardly any group scores exactly 0, so no tie decides what is chosen. The n-gram
    # block is in the last layer, so that its rows have to cross from one worker to the next.
    small = {
        "qwen3_8": FLASH_NEXT
        | SMALL
        | {
            "full_attention_interval": 2,
            "num_attention_heads": 8,
            "head_dim": 96,
            "rope_parameters": FLASH_NEXT["rope_parameters"] | {"rope_theta": 1e4, "mrope_section": [4, 4, 4]},
            "linear_num_key_heads": 6,
            "linear_num_value_heads": 12,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 64,
            "linear_conv_kernel_dim": 10,
            "moe_intermediate_size": 160,
            "shared_expert_intermediate_size": 288,
            "num_experts": 7,
            "num_experts_per_tok": 5,
            "hc_lowrank": 224,
            "indexer_n_heads": 13,
            "indexer_budget": 44,
            "ple_layer_ids": [3],
            "ple_embed_dim": 768,
            "ple_conv_kernel_size": 9,
            "heads_per_ngram": 2,
            "ngram_vocab_size_base": 100,
            "make_ngram_vocab_size_divisible_by": 16,
            "split_ngram_parts": 11,
        }
    }
    real = {"Qwen3.8-Flash-Next": RealModel(FLASH_NEXT, base_gb=26)}

    def config_json(self, config):
        layers = range(config["num_hidden_layers"])
        kinds = ["linear_attention" if published.is_recurrent(config, layer) else "full_attention" for layer in layers]
        text = {"layer_types": kinds} | config | {"model_type": "qwen4_exp_text"}
        if config["model_type"] == "qwen4_exp_text":
            return text | {"architectures": ["Qwen4ExpForCausalLM"]}
        wrapper = published.multimodal_config(text)
        return wrapper | {
            "architectures": ["Qwen4ExpForConditionalGeneration"],
            "model_type": "qwen4_exp",
            "text_config": text,
            "vision_config": wrapper["vision_config"] | {"model_type": "qwen4_exp"},
        }

    def tensor_shapes(self, config):
        model = "model.language_model"
        shapes = published.tensor_shapes(config | {"model_type": "qwen3_5_moe_text"})
        replaced = re.compile(rf"(input|post_attention)_layernorm|{model}\.norm|mtp\.fc")
        shapes = {name: shape for name, shape in shapes.items() if not replaced.search(name)}
        shapes |= _stream_shapes(f"{model}.hyper_connection_mixer", config, writes=False)
        shapes |= {f"mtp.fc_{part}.weight": (config["hidden_size"],) * 2 for part in ("embedding", "hidden")}
        for layer in range(config["num_hidden_layers"]):
            shapes |= _stream_shapes(f"{model}.layers.{layer}.attn_hyper_connection", config)
            shapes |= _stream_shapes(f"{model}.layers.{layer}.mlp_hyper_connection", config)
            if not published.is_recurrent(config, layer):
                shapes |= _indexer_shapes(f"{model}.layers.{layer}.self_attn.indexer", config)
        for layer, block in ngram_blocks(config).items():
            shapes |= _ngram_shapes(f"{model}.layers.{layer}.ple", config, block)
        if config["model_type"] == "qwen4_exp":
            return shapes
        return {name.replace(model, "model"): shape for name, shape in shapes.items() if "visual" not in name}

    def random_tensor(self, name, shape, config, generator):
        if field := _CONSTANTS.get(name.rpartition(".")[2]):
            layer = int(re.search(r"layers\.(\d+)", name)[1])
            return torch.tensor(getattr(ngram_blocks(config)[layer].hashing, field))
        tensor = super().random_tensor(name, shape, config, generator)
        if "hc_norm" in name:  # The gates halve a block's input on average, and this makes up for that.
            return tensor + 1
        return 0.3 * tensor if ".ple.conv1d" in name else tensor


PUBLISHER = Qwen38()
