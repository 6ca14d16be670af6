"""Holds small configs that together use every kind of layer, so that a GPU can be tested before a model is chosen."""

from itertools import cycle

from rapidmoe.kernels.router_config import Router, ScoreFunction
from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.common.registry import kinds_of
from rapidmoe.layers.common.spec import Attention, Injection
from rapidmoe.layers.common.streams import ResidualStreams
from rapidmoe.layers.ffn import MixtureOfExperts

_HIDDEN_SIZE = 1024


def _sample(routers: list[Router], attentions: list[Attention], residual: ResidualStreams) -> ModelConfig:
    """Returns a config with one MoE layer for each of `attentions`. It has no real vocabulary or context.

    The layers take the `routers` in turn, and also the kinds of injection.
    """
    moes = cycle(MixtureOfExperts(num_experts=16, expert_width=256, router=router) for router in routers)
    injections = cycle(kind.sample(residual.streams, _HIDDEN_SIZE) for kind in kinds_of(Injection))
    return ModelConfig(
        architecture="sample",
        hidden_size=_HIDDEN_SIZE,
        vocab_size=1,
        max_positions=1,
        norm_eps=1e-6,
        residual=residual,
        decoder_layers=tuple(
            LayerConfig(injection=next(injections), attention=attention, feed_forward=next(moes))
            for attention in attentions
        ),
    )


_ATTENTIONS = [sample for kind in kinds_of(Attention) for sample in kind.samples()]

_ROUTERS = [
    Router(top_k=4, score_function=ScoreFunction.SIGMOID, groups=4, kept_groups=2),
    Router(top_k=4, logit_bias=True),
    Router(top_k=4, score_function=ScoreFunction.SQRT_SOFTPLUS, preset=True),
]

_RESIDUALS = [sample for kind in kinds_of(ResidualStreams) for sample in kind.samples()]

# A config has only one kind of residual connection. The configs take turns at the two halves of the other lists.
SAMPLE_CONFIGS = tuple(
    _sample(_ROUTERS[index % 2 :: 2], _ATTENTIONS[index % 2 :: 2], residual)
    for index, residual in enumerate(_RESIDUALS)
)
