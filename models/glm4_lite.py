"""Describes GLM-4.7-Flash: DeepSeek-V3's layers, with a router that has no groups.

Its GGUFs have DeepSeek's architecture, so that family reads them.
"""

from dataclasses import replace
from typing import Literal

from rapidmoe.models import deepseek

FAMILY = replace(
    deepseek.FAMILY,
    model_types=("glm4_moe_lite",),
    config_keys={
        **deepseek.FAMILY.config_keys,
        "mlp_layer_types": list[Literal["dense", "sparse"]],
    },
    defaults={
        "rope_interleave": True,
        "latent_norms_use_rms_norm_eps": True,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
    },
    gguf=None,
)
