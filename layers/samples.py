"""Holds small configs that together use every kind of layer, so that a GPU can be tested before a model is chosen."""

from rapidmoe.kernels.router_config import Router
from rapidmoe.layers.config import Attention, LayerConfig, ModelConfig
from rapidmoe.layers.ffn import MixtureOfExperts
from rapidmoe.layers.gated_delta import GatedDeltaNet
from rapidmoe.layers.gqa import GroupedQueryAttention
from rapidmoe.layers.mla import LatentAttention
from rapidmoe.layers.rope import Rope


def _sample(router: Router, *attentions: Attention) -> ModelConfig:
    """Returns a config with one MoE layer for each of `attentions`. It has no real vocabulary or context."""
    moe = MixtureOfExperts(num_experts=16, expert_width=256, router=router)
    return ModelConfig(
        architecture="sample",
        hidden_size=1024,
        vocab_size=1,
        max_positions=1,
        norm_eps=1e-6,
        decoder_layers=tuple(LayerConfig(attention=attention, feed_forward=moe) for attention in attentions),
    )


_ROPE = Rope(dim=64, theta=1e4)

SAMPLE_CONFIGS = (
    _sample(
        Router(top_k=4, sigmoid=True, groups=4, kept_groups=2),
        LatentAttention(heads=16, q_rank=0, kv_rank=512, nope_dim=128, value_dim=128, scale=1, rope=_ROPE),
    ),
    _sample(
        Router(top_k=4),
        GatedDeltaNet(key_heads=1, value_heads=2, key_dim=128, value_dim=128, conv_taps=4),
        GroupedQueryAttention(heads=16, kv_heads=1, head_dim=128, scale=1, rope=_ROPE, output_gate=True),
    ),
)
