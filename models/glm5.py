"""Describes GLM-5 to 5.3: DeepSeek-V3.2's layers. From 5.2 on, most reuse the selection of an earlier indexer."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from rapidmoe.layers.common.config import LayerConfig, ModelConfig
from rapidmoe.layers.common.spec import Attention, require
from rapidmoe.layers.mla import LatentAttention
from rapidmoe.models import deepseek, deepseek_v32
from rapidmoe.models.common.family import GgufFormat, Settings
from rapidmoe.models.common.settings import model_config, per_layer
from rapidmoe.protocols.keys import SizeOrZero
from rapidmoe.weights.gguf_model import GgufModel

log = logging.getLogger(__name__)

_IndexerTypes = list[Literal["full", "shared"]]
_GLM_5_2_CONTEXT = 1 << 20


def build_config(settings: Settings) -> ModelConfig:
    attentions = [deepseek_v32.indexed_attention(settings)] * settings["num_hidden_layers"]
    return model_config(settings, decoder_layers(settings, attentions))


def decoder_layers(settings: Settings, attentions: Sequence[Attention]) -> list[LayerConfig]:
    """Gives each attention block its feed-forward block, and marks the MLA blocks that reuse a selection."""
    layers = []
    has_selection = False
    for attention, shared, feed_forward in zip(
        attentions, _shared_layers(settings), deepseek.feed_forward_blocks(settings), strict=True
    ):
        block = attention
        if isinstance(attention, LatentAttention):
            require(has_selection or not shared, "by its indexer_types, a layer reuses a selection before any is made")
            has_selection = True
            block = structs.replace(attention, reuses_selection=shared)
        layers.append(LayerConfig(attention=block, feed_forward=feed_forward))
    return layers


def _shared_layers(settings: Settings) -> list[bool]:
    """Tells for each layer whether it reuses a selection. A config says so by a list, a pattern or a period."""
    for key in ("indexer_types", "index_topk_pattern"):
        if key in settings:
            return [kind in ("shared", "S") for kind in per_layer(settings, key)]
    period = max(settings.get("index_topk_freq", 1), 1)
    offset = settings.get("index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % period != 0 for layer in range(settings["num_hidden_layers"])]


def gguf_settings(model: GgufModel) -> dict[str, Any]:
    """Returns the config.json that a header stands for. As in llama.cpp, the context tells GLM-5.2's older files."""
    settings = gguf_layer_settings(model)
    if "indexer_types" not in settings and model["context_length"] >= _GLM_5_2_CONTEXT:
        message = "%s names no indexer types. It has GLM-5.2's context, so only layers 0, 1, 2, 6, 10 and so on index."
        log.warning(message, model.path.name)
        settings |= {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    return settings


def gguf_layer_settings(model: GgufModel) -> dict[str, Any]:
    """Returns the keys of MLA, the indexer and the experts, as far as the header states them."""
    settings = deepseek.gguf_latent_settings(model)
    settings |= deepseek.ungrouped_gguf_experts(model)
    settings |= deepseek_v32.gguf_indexer_settings(model)
    indexes = model.get("attention.indexer.types")
    if indexes is not None:
        # The list may go on through the layers for multi-token prediction.
        own_layers = indexes[: settings["num_hidden_layers"]]
        settings["indexer_types"] = ["full" if full else "shared" for full in own_layers]
    return settings


GGUF = GgufFormat(
    architecture="glm-dsa",
    settings=gguf_settings,
    keys={**deepseek_v32.GGUF.keys, "attention.indexer.types": list[bool]},
)

FAMILY = replace(
    deepseek_v32.FAMILY,
    model_types=("glm_moe_dsa",),
    build_config=build_config,
    config_keys={
        **deepseek_v32.FAMILY.config_keys,
        "indexer_types": _IndexerTypes,
        "index_topk_pattern": _IndexerTypes | Annotated[str, Meta(pattern="^[FS]+$")],
        "index_topk_freq": SizeOrZero,
        "index_skip_topk_offset": SizeOrZero,
    },
    defaults={
        "rope_interleave": True,
        "indexer_rope_interleave": True,
        "latent_norms_use_rms_norm_eps": True,
        "first_k_dense_replace": 3,
        "n_group": 1,
        "topk_group": 1,
    },
    gguf=GGUF,
)
