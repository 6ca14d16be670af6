"""GLM-5 and DeepSeek-V3.2 attend to what their indexers choose, and GLM's layers may share that choice."""

import json
import shutil

import pytest
import torch

from rapidmoe.protocols.errors import RapidMoEError

from support import recorded_ggufs, tiny
from support.families.glm5 import GLM_5, GLM_5_2
from support.floats import open_model, source_logits, transformers_logits, transformers_model
from support.synthetic import config_of

TOKENS = tiny.random_tokens(80)


def with_settings(folder, copy, **change):
    shutil.copytree(folder, copy)
    settings = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(settings | change))
    return copy


def indexing_layers(config):
    return [number for number, layer in enumerate(config.decoder_layers) if "indexer_keys" in layer.state()]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("glm5", {"index_topk": 80}),
        pytest.param("glm5", {"indexer_rope_interleave": False}, marks=pytest.mark.sweep),
        ("deepseek_v32", {"index_topk": 80}),
    ],
    ids=str,
)
def test_only_the_logits_beyond_the_top_k_depend_on_the_selection(models, tmp_path, name, change):
    changed = with_settings(models[name], tmp_path / "changed", **change)
    errors = (source_logits(changed, TOKENS) - source_logits(models[name], TOKENS)).abs().amax(1)
    top_k = tiny.MODELS[name]["index_topk"]
    assert errors[:top_k].max() < 2e-4
    assert errors[top_k:].median() > 0.1


def test_a_layer_reuses_the_latest_selection_and_may_hold_an_unused_indexer(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "all", model="glm5", indexer_types=["full"] * 3)
    sharing = with_settings(folder, tmp_path / "sharing", indexer_types=["full", "full", "shared"])
    found = source_logits(sharing, TOKENS)
    torch.testing.assert_close(found, transformers_logits(sharing, TOKENS), atol=2e-4, rtol=0)
    assert (found - source_logits(folder, TOKENS)).abs().max() > 0.1


@pytest.mark.parametrize(
    "change",
    [{}, {"indexer_types": None}, {"indexer_types": None, "index_topk_pattern": "FF" + "FSSS" * 19}],
    ids=["list", "period", "pattern"],
)
def test_each_way_to_name_the_indexing_layers_is_read(change):
    config = config_of(GLM_5_2 | change)
    assert indexing_layers(config) == [0, 1, *range(2, 78, 4)]
    assert config.intermediate_widths.carried == {"selection": 2048}


@pytest.mark.parametrize("name", ["glm5", "glm4_lite"])
def test_glms_latent_norms_use_the_configs_epsilon_where_transformers_has_deepseeks(models, tmp_path, name):
    folder = with_settings(models[name], tmp_path / "model", rms_norm_eps=0.1)
    model = transformers_model(folder)
    for layer in model.model.layers:
        layer.self_attn.q_a_layernorm.variance_epsilon = 0.1
        layer.self_attn.kv_a_layernorm.variance_epsilon = 0.1
    with torch.inference_mode():
        expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(source_logits(folder, TOKENS), expected, atol=2e-4, rtol=0)


def test_nothing_is_carried_if_every_layer_indexes():
    assert not config_of(GLM_5).intermediate_widths.carried


@pytest.mark.parametrize(("context", "expected"), [(202752, [0, 1, 2, 3]), (1048576, [0, 1, 2])])
def test_a_gguf_without_indexer_types_is_told_by_its_context(models, tmp_path, context, expected):
    def make_four_layers_with_indexers(tensors):
        for name in list(tensors):
            if ".nextn." in name:
                del tensors[name]
            elif name.startswith("blk.0.indexer"):
                tensors |= {name.replace("blk.0", f"blk.{layer}"): tensors[name] for layer in (1, 2)}

    keys = {
        "glm-dsa.attention.indexer.types": None,
        "glm-dsa.nextn_predict_layers": None,
        "glm-dsa.context_length": context,
    }
    path = recorded_ggufs.write_gguf("glm5", models["glm5"], tmp_path / "m.gguf", keys, make_four_layers_with_indexers)
    assert indexing_layers(open_model(path).config) == expected


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("glm5", {"indexer_types": ["shared", "full", "full"]}, "reuses a selection before any is made"),
        ("glm5", {"indexer_types": ["full"]}, "has 1 indexer_types"),
        ("glm5", {"indexer_types": None, "index_topk_pattern": "FXS"}, "index_topk_pattern"),
        ("glm5", {"index_head_dim": 48}, "indexer's head size, 48"),
        ("glm5", {"q_lora_rank": None}, "q_lora_rank"),
        ("deepseek_v32", {"index_topk_freq": 4}, "index_topk_freq 4 is not supported"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(name, change, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        config_of(tiny.MODELS[name] | change)
