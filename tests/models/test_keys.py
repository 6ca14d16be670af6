"""Each key of config.json and of a GGUF header is honoured, has no effect, or is refused by name."""

import dataclasses
import json

import pytest
import torch

from rapidmoe.models.common.keys import CONFIG_KEYS
from rapidmoe.models.common.registry import families, recognize
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.keys import Only
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.gguf_model import GgufModel

from support import ggufs, published, tiny
from support.floats import open_model

NO_EFFECT = {
    "split_ngram_parts",  # The shards are counted as they are found.
    *("initializer_range", "attention_dropout", "router_aux_loss_coef", "router_jitter_noise", "pretraining_tp"),
    *("use_cache", "output_router_logits", "bos_token_id", "pad_token_id"),
    "max_window_layers",  # The context never passes the window.
    "eos_token_id",  # It is read with the tokenizer.
}
WRONG_TYPES = ["many", [[1]], {"a": 1}]


def config_of(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return recognize(Checkpoint(folder)).config


def family_of(settings):
    return next(family for family in families() if settings["model_type"] in family.model_types)


def outcome(read):
    try:
        return read()
    except RapidMoEError as error:
        return str(error)


@pytest.fixture(scope="module")
def headers(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    names = ("mixtral", "granite", "deepseek_v3", "qwen3_5")
    return {name: ggufs.write_gguf(models[name], folder / f"{name}.gguf") for name in names}


def recognized_with(path, keys):
    model = GgufModel(path)
    model.settings |= keys
    return recognize(model).config


@pytest.mark.parametrize("name", tiny.MODELS)
def test_every_field_of_transformers_config_has_been_decided_on(name):
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    own = CONFIG_MAPPING[tiny.MODELS[name]["model_type"]]
    if "text_config" in own.sub_configs:
        own = type(own().text_config)
    fields = {each.name for each in dataclasses.fields(own)} - {
        each.name for each in dataclasses.fields(PreTrainedConfig)
    }
    family = family_of(tiny.MODELS[name])
    assert {*fields, *own.attribute_map} - NO_EFFECT - CONFIG_KEYS.keys() - family.config_keys.keys() == set()


@pytest.mark.parametrize("name", tiny.MODELS)
def test_numbers_and_booleans_may_be_written_as_strings(tmp_path, name):
    def quoted(value):
        if isinstance(value, dict):
            return {key: quoted(each) for key, each in value.items()}
        return json.dumps(value) if isinstance(value, int | float) else value

    settings = tiny.MODELS[name]
    table = CONFIG_KEYS | family_of(settings).config_keys
    # A key that is not implemented accepts only its harmless value as it is.
    as_it_is = {key: settings[key] for key in settings if isinstance(table.get(key), Only)}
    assert config_of(tmp_path, quoted(settings) | as_it_is) == config_of(tmp_path, settings)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_wrong_type_in_config_json_changes_nothing_or_is_named(tmp_path, name):
    settings = tiny.MODELS[name]
    expected = config_of(tmp_path, settings)
    yarn = settings.get("rope_scaling") or {}
    parameters = settings.get("rope_parameters", {})
    for wrong in WRONG_TYPES:
        changes = {key: {key: wrong} for key in settings.keys() - {"rope_scaling", "rope_parameters"}}
        changes |= {key: {"rope_parameters": parameters | {key: wrong}} for key in parameters}
        changes |= {key: {"rope_scaling": yarn | {key: wrong}} for key in yarn}
        for key, change in changes.items():
            found = outcome(lambda change=change: config_of(tmp_path, settings | change))
            assert found == expected or key in str(found), (key, wrong)


def test_a_wrong_type_in_a_header_changes_nothing_or_is_named(headers):
    for path in headers.values():
        model = GgufModel(path)
        expected = recognize(model).config
        stated = model.settings
        for key in [key for key in stated if key.startswith(model.architecture)]:
            for wrong in ("4096", [1, 2]):
                model.settings = stated | {key: wrong}
                found = outcome(lambda model=model: recognize(model).config)
                assert found == expected or key in str(found), (key, wrong)


@pytest.mark.parametrize("key", ["split.no", "split.count", "split.tensors.count"])
def test_a_wrong_type_among_a_shards_keys_is_named(tmp_path, key):
    with pytest.raises(RapidMoEError, match=key):
        GgufModel(ggufs.write(tmp_path / "m.gguf", "llama", {key: "1"}, {}))


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": published.YARN, "original_max_position_embeddings": 512},
        {"rope_scaling": published.YARN | {"factor": None}},
        {"rope_scaling": published.YARN | {"type": "default", "rope_type": "yarn"}},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "rope_parameters": published.YARN | {"beta_fast": 4}},
    ],
)
def test_yarn_in_its_rarer_spellings_is_transformers(tmp_path, change):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    ours = config_of(tmp_path, published.QWEN3_235B | change).decoder_layers[0].attention.rope
    frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](AutoConfig.from_pretrained(tmp_path))
    torch.testing.assert_close(ours.frequencies(), frequencies, atol=0, rtol=1e-5)
    assert ours.gain == pytest.approx(gain)


@pytest.mark.parametrize(
    "settings",
    [
        published.MIXTRAL | {"sliding_window": 2048, "use_sliding_window": False},
        {key: value for key, value in published.QWEN3_235B.items() if key != "sliding_window"}
        | {"use_sliding_window": True},
    ],
)
def test_the_context_ends_at_the_window_that_transformers_applies(tmp_path, settings):
    from transformers import AutoConfig

    assert config_of(tmp_path, settings).max_positions == AutoConfig.from_pretrained(tmp_path).sliding_window


@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("mixtral", "is_causal", {"is_causal": False}),
        ("mixtral", "clip_qkv", {"clip_qkv": 8.0}),
        ("mixtral", "per_layer_config", {"per_layer_config": {"1": {"sliding_window": 8}}}),
        ("qwen2", "layer_types", {"layer_types": ["sliding_attention"] * 3}),
        ("qwen2", "full_attention", {"rope_parameters": {"full_attention": published.YARN}}),
        ("qwen3", "rope_interleave", {"rope_interleave": True}),
        ("qwen3", "attn_factor", {"rope_scaling": published.YARN | {"attn_factor": 0.88}}),
        ("qwen3", "partial_rotary_factor", {"rope_scaling": published.YARN | {"partial_rotary_factor": 0.5}}),
        ("qwen3", "layer_types", {"layer_types": ["linear_attention"] * 3}),
        ("qwen3_5", "layer_types", {"layer_types": ["linear_attention", "full_attention"]}),
        ("qwen3_5", "attn_output_gate", {"attn_output_gate": False}),
        ("qwen3_5", "output_gate_type", {"output_gate_type": "sigmoid"}),
        ("deepseek_v2", "rope_interleave", {"rope_interleave": False}),
    ],
)
def test_a_key_of_config_json_that_is_not_implemented_is_refused_by_name(tmp_path, name, key, change):
    with pytest.raises(RapidMoEError, match=key):
        config_of(tmp_path, tiny.MODELS[name] | change)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mixtral", "llama.attention.causal", False),
        ("mixtral", "llama.rope.scale_linear", 4.0),
        ("mixtral", "llama.rope.scaling.attn_factor", 1.2),
        ("mixtral", "llama.expert_group_count", 5),
        ("mixtral", "prism.hadamard.version", 1),
        ("granite", "granitemoe.rope.scaling.finetuned", False),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.1),
        ("deepseek_v3", "deepseek2.rope.scaling.yarn_ext_factor", 0.5),
        ("deepseek_v3", "deepseek2.expert_gating_func", 3),
    ],
)
def test_a_key_of_a_header_that_is_not_implemented_is_refused_by_name(headers, name, key, value):
    with pytest.raises(RapidMoEError, match=key.partition(".")[2]):
        recognized_with(headers[name], {key: value})


def test_a_stored_head_is_ignored_only_if_it_repeats_the_embedding(tmp_path):
    def write(name, scale):
        def add_head(tensors):
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale

        return tiny.write_checkpoint(tmp_path / name, edit=add_head, num_hidden_layers=1, tie_word_embeddings=True)

    assert open_model(write("same", 1)).config.tied_head
    with pytest.raises(RapidMoEError, match=r"lm_head\.weight .* tie_word_embeddings"):
        open_model(write("other", 2))
