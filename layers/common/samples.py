"""Holds small configs that together use every kind of layer, so that a GPU can be tested before a model is chosen."""

from rapidmoe.kernels.router_config import Router
from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.common.registry import kinds_of
from rapidmoe.layers.common.spec import Attention
from rapidmoe.layers.ffn import MixtureOfExperts


def _sample(router: Router, attentions: list[Attention]) -> ModelConfig:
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


_ATTENTIONS = [sample for kind in kinds_of(Attention) for sample in kind.samples()]

SAMPLE_CONFIGS = (
    _sample(Router(top_k=4, sigmoid=True, groups=4, kept_groups=2), _ATTENTIONS[0::2]),
    _sample(Router(top_k=4), _ATTENTIONS[1::2]),
)
