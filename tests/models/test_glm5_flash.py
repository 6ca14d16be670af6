"""GLM-5.3-Flash depends on its selection and its clamp, and its variants load or are refused by name."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from rapidmoe.protocols.errors import RapidMoEError

from support import recorded_ggufs, tiny
from support.floats import open_model, reference_logits, source_logits, transformers_logits
from support.synthetic import config_of

TOKENS = tiny.random_tokens(80)
SETTINGS = tiny.MODELS["glm5_flash"]
LINEAR = SETTINGS["linear_attn_config"]


def errors_with(folder, copy, **change):
    """Returns how far each token's logits move if the text model's settings change."""
    shutil.copytree(folder, copy)
    settings = json.loads((copy / "config.json").read_text())
    settings["text_config"] |= change
    (copy / "config.json").write_text(json.dumps(settings))
    return (source_logits(copy, TOKENS) - source_logits(folder, TOKENS)).abs().amax(1)


def test_the_selection_matters_once_more_groups_have_ended_than_it_keeps(models, tmp_path):
    errors = errors_with(models["glm5_flash"], tmp_path / "dense", index_topk=80)
    first_sparse = SETTINGS["index_topk"] + SETTINGS["index_kpool"] - 1
    assert errors[:first_sparse].max() < 2e-4
    assert errors[first_sparse:].min() > 0.02


def test_the_clamp_matters(models, tmp_path):
    assert errors_with(models["glm5_flash"], tmp_path / "unclamped", swiglu_limit=100.0).median() > 0.1


def test_a_variant_with_a_shared_selection_and_other_sizes_matches_transformers(tmp_path):
    folder = tiny.write_checkpoint(
        tmp_path / "model",
        model="glm5_flash",
        layer_types=["linear_attention", "deepseek_sparse_attention", "deepseek_sparse_attention"],
        indexer_types=["full", "full", "shared"],
        linear_attn_config={"num_heads": 2, "head_dim": 96, "short_conv_kernel_size": 3, "gate_lower_bound": -3.5},
        index_kpool=8,
        index_topk=16,
        rms_norm_eps=0.1,
    )
    found = reference_logits(folder, TOKENS, [21, 1, 1, 1, 50, 6])
    torch.testing.assert_close(found, transformers_logits(folder, TOKENS), atol=2e-4, rtol=0)


def test_transformers_flat_keys_stand_for_the_nested_ones():
    flat = {"linear_attn_config": None, "linear_num_heads": 6, "linear_head_dim": 32, "linear_conv_kernel_dim": 4}
    assert config_of(SETTINGS | flat) == config_of(SETTINGS)


def test_a_gguf_may_have_the_other_name_of_the_architecture(models, tmp_path):
    usual = recorded_ggufs.write_gguf("glm5_flash", models["glm5_flash"], tmp_path / "usual.gguf")
    keys = {"general.architecture": "glm5next"}
    for key, value in open_model(usual).source.settings.items():
        if key.startswith("glm5-next."):
            keys |= {key: None, key.replace("glm5-next", "glm5next"): value}
    other = recorded_ggufs.write_gguf("glm5_flash", models["glm5_flash"], tmp_path / "other.gguf", keys)
    assert open_model(other).config == open_model(usual).config


def test_a_gguf_with_antirezs_keys_and_names_is_the_same_model(models, tmp_path):
    def rename(tensors):
        replacements = {
            r"(blk\.[02])\.attn_(q|k|v|output)\.": r"\1.kda_\2.",
            r"ssm_conv1d_(.)": r"kda_\1_conv",
            r"ssm_dt\.bias": "kda_dt_bias.weight",
            r"ssm_a$": "kda_a_log.weight",
            "ssm_norm": "kda_o_norm",
            "ssm_": "kda_",
            "indexer_compressor_": "indexer.pool_",
        }
        for name in list(tensors):
            tensor = np.log(-tensors.pop(name)) if name.endswith("ssm_a") else tensors.pop(name)
            new_name = name
            for pattern, replacement in replacements.items():
                new_name = re.sub(pattern, replacement, new_name)
            tensors[new_name] = tensor

    absent = [
        *("attention.head_count_kv", "attention.key_length_mla", "attention.value_length_mla", "rope.dimension_count"),
        *("attention.indexer.kpool", "attention.indexer.kpool_select_tail", "attention.indexer.types"),
        *("kda.head_dim", "kda.gate_lower_bound", "ssm.conv_kernel", "swiglu_clamp_exp", "swiglu_clamp_shexp"),
        *("expert_gating_func", "expert_group_count", "expert_group_used_count"),
    ]
    header = dict.fromkeys(absent) | {
        "layer_types": [0, 1, 0, 1],
        "swiglu_limit": SETTINGS["swiglu_limit"],
        "attention.key_length": SETTINGS["qk_nope_head_dim"],
        "attention.value_length": SETTINGS["v_head_dim"],
        "attention.rope_dimension_count": 0,
        "attention.indexer.pool_size": SETTINGS["index_kpool"],
        "linear_attention.head_dimension": LINEAR["head_dim"],
        "linear_attention.conv_kernel": LINEAR["short_conv_kernel_size"],
        "linear_attention.gate_lower_bound": LINEAR["gate_lower_bound"],
    }
    keys = {f"glm5-next.{key}": value for key, value in header.items()}
    usual = recorded_ggufs.write_gguf("glm5_flash", models["glm5_flash"], tmp_path / "usual.gguf")
    other = recorded_ggufs.write_gguf("glm5_flash", models["glm5_flash"], tmp_path / "other.gguf", keys, rename)
    assert open_model(other).config == open_model(usual).config
    torch.testing.assert_close(source_logits(other, TOKENS), source_logits(usual, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("key", "value"),
    [("swiglu_clamp_shexp", [7.0] * 4), ("kda.gate_lower_bound", None), ("attention.indexer.kpool_select_tail", False)],
)
def test_a_header_that_would_run_wrongly_is_refused(models, tmp_path, key, value):
    keys = {f"glm5-next.{key}": value}
    path = recorded_ggufs.write_gguf("glm5_flash", models["glm5_flash"], tmp_path / "m.gguf", keys)
    with pytest.raises(RapidMoEError, match=key.split(".")[-1]):
        open_model(path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"qk_rope_head_dim": 32}, "qk_rope_head_dim 32 is not supported"),
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail False is not supported"),
        ({"index_topk": 50}, "index_topk, 50, is not a multiple"),
        ({"linear_attn_config": LINEAR | {"gate_lower_bound": -9.0}}, "lower bound, -9,"),
        ({"linear_attn_config": LINEAR | {"gate_lower_bound": None, "safe_gate": False}}, "no gate_lower_bound"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(change, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        config_of(SETTINGS | change)
