"""Describes DeepSeek-V3.2: V3's layers, each with an indexer that chooses the tokens that its attention sees."""

from dataclasses import replace
from typing import Any, Literal

from msgspec import structs

from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.indexer import Indexer
from rapidmoe.layers.mla import LatentAttention
from rapidmoe.models import deepseek
from rapidmoe.models.common.family import GgufFormat, Settings
from rapidmoe.models.common.settings import model_config
from rapidmoe.protocols.keys import Only, Size
from rapidmoe.weights.gguf_model import GgufModel


def build_config(settings: Settings) -> ModelConfig:
    attention = indexed_attention(settings)
    layers = [LayerConfig(attention=attention, feed_forward=block) for block in deepseek.feed_forward_blocks(settings)]
    return model_config(settings, layers)


def indexed_attention(settings: Settings) -> LatentAttention:
    """Builds V3's MLA block with an indexer, which has the same RoPE but may pair its elements otherwise."""
    attention = deepseek.latent_attention(settings)
    indexer = Indexer(
        heads=settings["index_n_heads"],
        head_dim=settings["index_head_dim"],
        top_k=settings["index_topk"],
        q_rank=settings["q_lora_rank"],
        layer_norm=True,
        head_weights=True,
        rope=attention.rope,
        interleaved_rope=settings["indexer_rope_interleave"],
    )
    return structs.replace(attention, indexer=indexer)


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    return deepseek.gguf_settings(model) | gguf_indexer_settings(model) | {"model_type": "deepseek_v32"}


def gguf_indexer_settings(model: GgufModel) -> dict[str, Any]:
    return {
        "index_n_heads": model["attention.indexer.head_count"],
        "index_head_dim": model["attention.indexer.key_length"],
        "index_topk": model["attention.indexer.top_k"],
    }


GGUF = GgufFormat(
    architecture="deepseek32",
    settings=gguf_settings,
    keys={
        **deepseek.GGUF.keys,
        "attention.indexer.head_count": Size,
        "attention.indexer.key_length": Size,
        "attention.indexer.top_k": Size,
        "attention.indexer.types": Only(),
    },
)

FAMILY = replace(
    deepseek.FAMILY,
    model_types=("deepseek_v32",),
    build_config=build_config,
    config_keys={
        **deepseek.FAMILY.config_keys,
        "q_lora_rank": Size,
        "layer_types": list[Literal["indexed_attention", "deepseek_sparse_attention"]],
        "mlp_layer_types": list[Literal["dense", "sparse"]],
        "index_n_heads": Size,
        "index_head_dim": Size,
        "index_topk": Size,
        "indexer_rope_interleave": bool,
        # With these, some layers would reuse another's selection.
        "indexer_types": Only(),
        "index_topk_pattern": Only(),
        "index_topk_freq": Only(1),
    },
    defaults={"rope_interleave": True, "indexer_rope_interleave": False},
    tensor_names=deepseek.FAMILY.tensor_names
    | {
        "indexer.attn_q_b": ["self_attn.indexer.wq_b"],
        "indexer.attn_k": ["self_attn.indexer.wk"],
        "indexer.k_norm": ["self_attn.indexer.k_norm"],
        "indexer.k_norm.bias": ["self_attn.indexer.k_norm.bias"],
        "indexer.proj": ["self_attn.indexer.weights_proj"],
    },
    gguf=GGUF,
)
