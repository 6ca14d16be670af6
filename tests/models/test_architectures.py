"""One contract for every architecture: its published files give transformers' logits, and it serves."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from msgspec import structs
from safetensors.torch import save_file

import rapidmoe.models
from rapidmoe.models.common.registry import families, recognize
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint

from support import published, tiny
from support.families import publisher_of
from support.floats import convert_quietly, kl, reference_logits, source_logits, transformers_logits, transformers_model
from support.launch import Server, logits
from support.stepping import typical_kl

TOKENS = tiny.random_tokens(80)
CHUNKS = [45, 1, 1, 30, 1, 1, 1]

every_model = pytest.mark.parametrize("name", tiny.MODELS)
# Their kinds of layer are all in other models too.
REPEATS = ("granite", "mixtral", "qwen2", "qwen3", "qwen3_next", "deepseek_v2", "deepseek_v32", "kimi_k25", "glm4_lite")


def case(*values, sweep):
    return pytest.param(*values, marks=[pytest.mark.sweep] if sweep else [])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def config_of(folder, settings):
    (folder / "config.json").write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}))
    return recognize(Checkpoint(folder)).config


def test_every_architecture_has_a_model_here_and_none_has_two_equal_dimensions(tmp_path):
    tested = {settings["model_type"] for settings in tiny.MODELS.values()}
    tested |= {name for settings in tiny.MODELS.values() for name in publisher_of(settings).model_types}
    # `qwen3_5_moe` is the multimodal wrapper of a type that is tested.
    assert tested | {"qwen3_5_moe"} == {name for family in families() for name in family.model_types}
    for settings in tiny.MODELS.values():
        config = config_of(tmp_path, settings)
        moe = config.moe
        blocks = {block for layer in config.decoder_layers for block in layer.blocks}
        # Several blocks may have the same dimension, under the same name.
        named = {(name, size) for block in blocks for name, size in structs.asdict(block).items() if type(size) is int}
        sizes = [size for _, size in named | {("vocab_size", config.vocab_size)}]
        sizes += [
            config.num_layers,
            config.hidden_size,
            config.top_k,
            moe.router.groups,
            moe.router.kept_groups,
        ]
        if moe.shared_expert and settings.get("n_shared_experts") != 1:  # A single one is like the routed experts.
            sizes.append(moe.shared_expert.width)
        sizes = [size for size in sizes if size > 1]
        assert len(set(sizes)) == len(sizes), settings["model_type"]


@every_model
def test_logits_match_transformers_in_prefill_and_cached_decode(models, name):
    expected = transformers_logits(models[name], TOKENS)
    assert_close(reference_logits(models[name], TOKENS, CHUNKS), expected)
    assert_close(source_logits(models[name], TOKENS), expected)


def test_that_comparison_fails_if_nothing_is_refined(models):
    rough = reference_logits(models["mixtral"], TOKENS, [80], threshold=float("inf"))
    assert (rough - source_logits(models["mixtral"], TOKENS)).abs().max() > 0.5


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("granite", {"tie_word_embeddings": True, "dtype": torch.float16}),
        (
            "qwen3_5",
            {"layer_types": ["full_attention", "linear_attention", "linear_attention"], "norm_topk_prob": False},
        ),
        ("qwen3_next", {"linear_num_value_heads": 6, "linear_conv_kernel_dim": 3, "norm_topk_prob": False}),
        ("kimi_k25", {"model_type": "kimi_k2", "rope_scaling": published.YARN | {"beta_fast": 1, "mscale_all_dim": 1}}),
        ("glm4", {"use_qk_norm": False}),
        ("qwen3", {"rope_scaling": None, "norm_topk_prob": False, "dtype": torch.float32}),
        ("deepseek_v3", {"rope_scaling": published.YARN | {"mscale": 1.3, "mscale_all_dim": 0.6, "beta_fast": 9}}),
        (
            "deepseek_v3",
            {"rope_scaling": None, "rope_interleave": False, "first_k_dense_replace": 0, "rms_norm_eps": 0.1},
        ),
        (
            "deepseek_v2",
            {
                "topk_method": "group_limited_greedy",
                "n_group": 6,
                "topk_group": 2,
                "q_lora_rank": 224,
                "routed_scaling_factor": 4.0,
            },
        ),
    ],
)
def test_so_do_their_variants(tmp_path, name, change):
    folder = tiny.write_checkpoint(tmp_path / "model", model=name, **change)
    assert_close(reference_logits(folder, TOKENS, CHUNKS), transformers_logits(folder, TOKENS))


@pytest.mark.parametrize(
    ("name", "original_format"),
    [case(name, original, sweep=original and name in REPEATS) for name in tiny.MODELS for original in (True, False)],
)
def test_a_model_that_transformers_saved_again_is_the_same_model(models, tmp_path, name, original_format):
    model = transformers_model(models[name])
    model.save_pretrained(tmp_path, max_shard_size="9MB", save_original_format=original_format)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    fused = any("gate_up_proj" in name for name in Checkpoint(tmp_path).tensors)
    assert fused or original_format
    assert_close(source_logits(tmp_path, TOKENS), source_logits(models[name], TOKENS))


@pytest.mark.parametrize(
    "name",
    [
        "deepseek_v3",
        "glm5",
        *(case(name, sweep=True) for name in ("qwen3", "qwen3_next", "deepseek_v32", "glm4", "minimax")),
    ],
)
def test_fp8_with_partial_blocks_and_scales_in_other_shards_matches_torchs_own(tmp_path, name):
    fp8 = tiny.write_checkpoint(tmp_path / "fp8", model=name, shards=3, quantization_config=published.FP8)
    projections = [each for each in Checkpoint(fp8).tensors.values() if each.name.endswith("_proj.weight")]
    assert projections
    assert all(each.path != each.scales.path for each in projections)
    (plain := tmp_path / "plain").mkdir()
    save_file(tiny.read_tensors(fp8), plain / "model.safetensors")
    (plain / "config.json").write_text(json.dumps(tiny.MODELS[name]))
    assert_close(source_logits(fp8, TOKENS), transformers_logits(plain, TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *(case(name, "neuron", sweep=name in REPEATS) for name in tiny.MODELS),
        ("deepseek_v3", "paper"),
        case("qwen3_5", "paper", sweep=True),
    ],
)
def test_it_converts_launches_and_generates(models, calibration, tmp_path, name, recipe):
    top_k, expected = tiny.MODELS[name]["num_experts_per_tok"], transformers_logits(models[name], TOKENS[:-1])
    convert_quietly(models[name], tmp_path, calibration, recipe, narrow_matrices=False)
    with Server(tmp_path, devices="cpu,cpu") as server, server.client() as client:
        most = client.status().max_refine
        refined, rough = (typical_kl(expected, logits(client, TOKENS, refine=refine)) for refine in (most, 0))
        reply = client.generate(tokens=TOKENS[:40], max_tokens=40, temperature=0, ignore_eos=True)
        assert client.score(TOKENS[:40] + reply.tokens).top_tokens[39:] == reply.tokens  # a replayed step equals a pass
    assert refined < min(rough / 7, 0.15)
    assert reply.usage.mean_refined == pytest.approx(top_k / 4, rel=0.3)


@pytest.mark.parametrize("recipe", ["neuron", case("paper", sweep=True)])
@pytest.mark.slow
def test_activations_far_beyond_half_precision_convert_and_serve_as_well(calibration, tmp_path, recipe):
    def enlarge(tensors):
        """Every branch, and so the hidden state, is 2^17 times as large. The final norm undoes that."""
        for name, tensor in tensors.items():
            tensor *= 2**17 if re.search(r"embed_tokens|v_proj|up_proj", name) else 1

    large = tiny.write_checkpoint(tmp_path / "large", model="qwen2", edit=enlarge)
    expected = transformers_logits(large, TOKENS[:-1])
    with Server(convert_quietly(large, tmp_path / "out", calibration, recipe)) as server, server.client() as client:
        assert kl(expected, logits(client, TOKENS, refine=4)) < 0.05


@pytest.mark.parametrize(
    ("settings", "scale"), [(published.DEEPSEEK_V3, 0.135234), (published.DEEPSEEK_V2_LITE, 0.114721)]
)
def test_the_real_deepseek_configs_give_their_published_softmax_scales(tmp_path, settings, scale):
    config = config_of(tmp_path, settings)
    layer = config.decoder_layers[0]
    assert (layer.attention.scale, layer.attention.rope.gain) == pytest.approx((scale, 1), abs=1e-6)
    assert layer.page_bytes(16) == 32 * 576 * 2


def test_the_family_that_the_docs_show_is_found_as_one_file_and_gives_mixtrals_logits(models, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/internals/layers.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    forgetful = code.replace("example_moe", "forgetful").replace('"expert_size": Size, ', "")
    (tmp_path / "example.py").write_text(code)
    (tmp_path / "forgetful.py").write_text(forgetful)
    monkeypatch.setattr("rapidmoe.models.__path__", [*rapidmoe.models.__path__, str(tmp_path)])
    monkeypatch.setattr("rapidmoe.models.common.registry.families", families.__wrapped__)

    tensors = {"audio_tower.weight": torch.ones(2)}
    for name, tensor in tiny.read_tensors(models["mixtral"]).items():
        name = name.replace("block_sparse_moe.gate", "mlp.router").replace("block_sparse_moe", "mlp")
        tensors[name.replace("w1", "gate_proj").replace("w3", "up_proj").replace("w2", "down_proj")] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    settings = tiny.MODELS["mixtral"] | {"model_type": "example_moe", "expert_size": 160, "intermediate_size": ...}
    config_of(tmp_path, settings)
    assert_close(source_logits(tmp_path, TOKENS), source_logits(models["mixtral"], TOKENS))
    with pytest.raises(RapidMoEError, match="'expert_size', which is not in its `config_keys`"):
        config_of(tmp_path, settings | {"model_type": "forgetful"})


def test_a_multimodal_config_gives_its_text_model(tmp_path):
    nested = config_of(tmp_path, published.multimodal_config(published.QWEN3_5_35B))
    assert nested == structs.replace(config_of(tmp_path, published.QWEN3_5_35B), architecture="qwen3_5_moe")
    with pytest.raises(RapidMoEError, match="text_config"):
        config_of(tmp_path, {"model_type": "qwen3_5_moe", "text_config": "none"})


def test_the_longest_context_follows_yarn_and_a_sliding_window(tmp_path, caplog):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert config_of(tmp_path, published.QWEN3_235B | {"rope_scaling": yarn}).max_positions == 131072
    assert config_of(tmp_path, published.QWEN2_57B | {"sliding_window": 4096}).max_positions == 40960
    assert not caplog.text
    assert config_of(tmp_path, published.MIXTRAL | {"sliding_window": 4096}).max_positions == 4096
    assert "sliding window, 4096" in caplog.text


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("granite", {"model_type": "llama"}, "'llama' is not supported. Supported: deepseek_v3, .*qwen3_moe"),
        ("granite", {"rope_scaling": {"type": "linear"}}, "rope_type 'linear' is not supported. Supported: .*'yarn'"),
        ("granite", {"model_type": "deepseek_v41"}, r"DeepSeek-V4\.1 .* is not supported"),
        ("granite", {"model_type": "gemma4_text"}, "Gemma-4 .* is not supported"),
        ("granite", {"rope_scaling": "linear"}, "impossible value"),
        ("granite", {"attention_bias": True}, "attention_bias True is not supported"),
        ("granite", {"hidden_size": 272, "head_dim": 32}, "272, is not a multiple of 32"),
        ("granite", {"num_experts_per_tok": 9}, "routes to 9 of 7 experts"),
        ("granite", {"num_hidden_layers": -1}, "impossible value"),
        ("granite", {"num_hidden_layers": 10**12}, "impossible value"),
        ("granite", {"num_attention_heads": 0}, "impossible value"),
        ("granite", {"rms_norm_eps": float("nan")}, "impossible value"),
        ("granite", {"vocab_size": ...}, "lacks the key 'vocab_size'"),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}, "'awq'.* Supported: F32, BF16, F16, FP8"),
        ("qwen3", {"mlp_only_layers": [1]}, r"mlp_only_layers \[1\] is not supported"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is not supported"),
        ("qwen3_5", {"linear_num_value_heads": 9}, "9 value heads do not divide among 6 key heads"),
        ("qwen3_5", {"linear_key_head_dim": 48}, "key size, 48, is not a multiple of 32"),
        ("qwen3_next", {"partial_rotary_factor": 0.01}, "impossible value"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
        ("deepseek_v3", {"n_group": 4}, "18 experts do not make 4 equal groups"),
        ("deepseek_v3", {"topk_group": 1}, "routes to 5 of 3 experts"),
        ("deepseek_v3", {"first_k_dense_replace": 3}, "none of its layers has experts"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob True is not supported"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(tmp_path, name, change, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        config_of(tmp_path, tiny.MODELS[name] | change)


@pytest.mark.parametrize(
    ("name", "change", "stray"),
    [("qwen2", {"qkv_bias": False}, "k_proj.bias"), ("deepseek_v2", {"num_hidden_layers": 2}, "model.layers.2")],
)
def test_a_tensor_that_would_be_left_out_is_refused(models, tmp_path, name, change, stray):
    folder = shutil.copytree(models[name], tmp_path / "copy")
    config_of(folder, tiny.MODELS[name] | change)
    with pytest.raises(RapidMoEError, match=f"holds .*{stray}.* no place"):
        source_logits(folder, TOKENS)
