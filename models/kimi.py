"""Describes Kimi K2.x: DeepSeek-V3's layers. From K2.5 on, they are the text model of a multimodal checkpoint.

Its GGUFs have DeepSeek's architecture, so that family reads them.
"""

from dataclasses import replace

from rapidmoe.models import deepseek
from rapidmoe.models.common.names import USUAL_NAMES

FAMILY = replace(
    deepseek.FAMILY,
    model_types=("kimi_k2", "kimi_k25"),
    layer_prefixes=(*deepseek.FAMILY.layer_prefixes, "language_model.model.layers."),
    tensor_names=deepseek.FAMILY.tensor_names
    | {
        "token_embd": [*USUAL_NAMES["token_embd"], "language_model.model.embed_tokens"],
        "output_norm": [*USUAL_NAMES["output_norm"], "language_model.model.norm"],
        "output": [*USUAL_NAMES["output"], "language_model.lm_head"],
    },
    ignored_prefixes=("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."),
    gguf=None,
)
