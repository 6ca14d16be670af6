"""Defines what the tests need to know of a family, and gives the answers that hold for most."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from support import published

VOCAB = 333
# Every small model has these settings. YaRN starts from 48 positions, so that tests pass its original length.
SMALL = {
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "vocab_size": VOCAB,
    "max_position_embeddings": 1920,
    "eos_token_id": 0,
}
SMALL_YARN = {"original_max_position_embeddings": 48}
SMALL_DEEPSEEK = SMALL | {
    "intermediate_size": 352,
    "moe_intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 416,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 128,
    "n_routed_experts": 18,
    "num_experts_per_tok": 5,
}


class RealModel(NamedTuple):
    """Holds a published model's settings, and the publicly known size of its routed experts at 1.75 bits."""

    config: dict
    base_gb: float


class Publisher:
    """Describes how a family is saved. A `config` is always the text model's settings, without any wrapper.

    Attributes:
        model_types: The values of `model_type` that it answers for, those of multimodal wrappers among them.
        small: By name, small models in which no two dimensions are equal.
        real: By name, the published models.
    """

    model_types: tuple[str, ...] = ()
    small: Mapping[str, dict] = {}
    real: Mapping[str, RealModel] = {}

    def config_json(self, config):
        """Returns the contents of config.json."""
        return published.multimodal_config(config) if published.is_multimodal(config) else config

    def tensor_shapes(self, config):
        """Returns each tensor's name and shape, before any quantization."""
        return published.tensor_shapes(config)

    def random_tensor(self, name, shape, config, generator):
        if "norm" in name:
            adds_one = "linear_num_key_heads" in config and "linear_attn" not in name
            return torch.rand(shape, generator=generator) + (-0.5 if adds_one else 0.5)
        if name.endswith("A_log"):  # Some heads forget within a token, and some remember for hundreds.
            return torch.rand(shape, generator=generator) * 7 - 6
        if name.endswith("bias"):
            return torch.randn(shape, generator=generator) * (0.2 if "correction" in name else 0.7)
        gain = 5 if "embed" in name or "lm_head" in name else 2 if "router" in name or ".gate." in name else 1
        if "residual_multiplier" not in config and re.search(r"o_proj|out_proj|down_proj|w2", name):
            gain = 0.15  # As in a trained model, a layer adds less than the hidden state holds, so errors stay small.
        return torch.randn(shape, generator=generator) * gain / shape[-1] ** 0.5

    def encoder_for_llama_cpp(self, name):
        """Returns an encoder from `support.quantized`, if llama.cpp's converter takes the tensor only in that form."""
        return

    def transformers_config(self, folder):
        from transformers import AutoConfig  # It takes seconds to import, and most tests do without.

        return AutoConfig.from_pretrained(folder)

    def transformers_class(self, config):
        """Returns the class that loads a checkpoint, given its `transformers_config`."""
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM
