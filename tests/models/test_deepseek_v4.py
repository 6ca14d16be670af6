"""DeepSeek-V4: each part of its attention counts, its published files load, and its state and experts are served."""

import json
import shutil

import numpy as np
import pytest
import torch

from rapidmoe.layers.common.lookup import TokenRun
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import pages_for
from rapidmoe.protocols.steps import NO_SLOT, Segment
from rapidmoe.store.gguf_store import open_store
from rapidmoe.store.loading import Embedding
from rapidmoe.weights.checkpoint import indexed_shards
from rapidmoe.weights.kinds import Kind

from support import ggufs, quantized, recorded_ggufs, tiny
from support.caching import cached_stage, on_cpu, typical_error
from support.families.deepseek_v4 import FLASH, PRO, QUANTIZATION, SMALL_V4, published_encoder
from support.floats import convert_quietly, open_model, reference_logits, source_logits, transformers_logits
from support.launch import Server
from support.stepping import Stepper, cpu_device, typical_kl
from support.synthetic import config_of

NAME = "deepseek_v4"
TOKENS = tiny.random_tokens(80)


def change_settings(folder, **change):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | change))
    return folder


def write_gguf(models, path, keys=None, edit=None):
    keys = {f"deepseek4.{key}": value for key, value in (keys or {}).items()}
    return recorded_ggufs.write_gguf(NAME, models[NAME], path, keys, edit)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def expected(models):
    return source_logits(models[NAME], TOKENS)


@pytest.mark.parametrize(
    ("change", "unchanged_rows"),
    [
        ({"sliding_window": 80}, SMALL_V4["sliding_window"]),
        ({"index_topk": 20}, 4 * SMALL_V4["index_topk"] + 3),
        pytest.param({"compress_rope_theta": 10000}, 1, marks=pytest.mark.sweep),
        pytest.param({"swiglu_limit": 0}, 0, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_logits_go_wrong_from_where_a_limit_would_have_applied(models, expected, tmp_path, change, unchanged_rows):
    changed = change_settings(shutil.copytree(models[NAME], tmp_path / "changed"), **change)
    errors = (source_logits(changed, TOKENS) - expected).abs().amax(1)
    assert (errors[:unchanged_rows] < 2e-4).all()
    assert errors[unchanged_rows] > 2e-3
    assert errors[unchanged_rows:].median() > 0.02


@pytest.mark.parametrize(
    ("ending", "value", "unchanged_rows"),
    [
        ("attn_sink", -1e4, 0),
        pytest.param("tid2eid", 0, 0, marks=pytest.mark.sweep),
        ("1.attn.compressor.norm.weight", 0, 3),
        ("2.attn.compressor.norm.weight", 0, 23),
    ],
)
def test_logits_go_wrong_without_the_sinks_the_table_or_the_entries(expected, tmp_path, ending, value, unchanged_rows):
    def switch_off(tensors):
        for name, tensor in tensors.items():
            if name.endswith(ending):
                tensor.fill_(value)

    changed = tiny.write_checkpoint(tmp_path / "changed", model=NAME, edit=switch_off)
    errors = (source_logits(changed, TOKENS) - expected).abs().amax(1)
    assert (errors[:unchanged_rows] < 2e-4).all()
    assert errors[unchanged_rows] > 2e-3
    assert errors[unchanged_rows:].median() > 0.02


def test_the_published_form_with_groups_of_four_pages_matches_transformers(tmp_path):
    """It has only the publisher's keys, FP8 and MXFP4, and begins with groups of 128 as Pro does."""
    settings = {"num_hidden_layers": 2, "num_hash_layers": 1, "compress_ratios": [128, 4, 0]}
    folder = tiny.write_checkpoint(tmp_path / "packed", model=NAME, layer_types=None, compress_rates=None, **settings)
    plain = shutil.copytree(folder, tmp_path / "plain")
    quantized.quantize_folder(folder, plain, published_encoder)
    change_settings(folder, quantization_config=QUANTIZATION, expert_dtype="fp4")
    assert {tensor.kind for tensor in open_model(folder).source.tensors.values()} == {
        "BF16",
        "I64",
        "F8_E4M3",
        "F4_E2M1",
    }
    tokens = tiny.random_tokens(270)
    found = reference_logits(folder, tokens, chunks=[70, 57, 1, 1, 130, 1, 10])
    assert_close(found, transformers_logits(plain, tokens))


def test_the_tensors_for_images_are_left_out(expected, tmp_path):
    def add_vision(tensors):
        names = ["vision.norm.weight", "aligner.w1.weight", "image_newline", "layers.0.ffn.gate.bias"]
        tensors |= {name: torch.randn(7) for name in [*names, "layers.2.ffn.gate.bias_vl"]}

    assert_close(source_logits(tiny.write_checkpoint(tmp_path / "m", model=NAME, edit=add_vision), TOKENS), expected)


def test_a_shard_that_has_only_those_is_not_needed(tmp_path):
    homes = {"vision.norm.weight": "a", "aligner.w1.weight": "a", "image_newline": "a", "embed.weight": "b"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert indexed_shards(tmp_path) == {"a": False, "b": True}


@pytest.mark.parametrize("expert", [-1, SMALL_V4["n_routed_experts"]])
def test_a_table_that_names_an_expert_that_does_not_exist_is_refused(models, tmp_path, expert):
    def damage(tensors):
        tensors["blk.1.ffn_gate_tid2eid.weight"][-1, -1] = expert

    with pytest.raises(RapidMoEError, match=r"ffn_gate_tid2eid.* not from 0 to 6"):
        Embedding(open_store(write_gguf(models, tmp_path / "m.gguf", edit=damage)))


def test_a_layers_window_takes_the_same_memory_at_any_context():
    window_bytes = 4 * 128 * 512
    only_window, _, indexed, pooled = config_of(FLASH).decoder_layers[:4]
    assert (only_window.page_bytes(16), only_window.slot_bytes()) == (0, window_bytes)
    # Pages hold only entries: 8 with their indexer's keys, or room for 1. Slots also hold the unfinished groups.
    assert indexed.page_bytes(16) == 8 * 2 * (512 + 128)
    assert indexed.slot_bytes() == window_bytes + 4 * 8 * 4 * (512 + 128)
    assert pooled.page_bytes(16) == 2 * 512
    assert pooled.slot_bytes() == window_bytes + 4 * 128 * 2 * 512
    assert config_of(FLASH).max_positions == config_of(PRO).max_positions == 1 << 20


def test_a_gguf_like_antirezs_is_served_as_it_is(models, tmp_path):
    """It announces a layer that it lacks, has one limit, and joins matrices of different types in `qkv`."""
    keys = {"nextn_predict_layers": 1, "swiglu_clamp_shexp": None, "attention.compress_ratios": [0, 4, 24]}
    kinds = {"blk.1.attn_q_a": Kind.Q8_0, "blk.1.attn_kv": Kind.Q8_0, "blk.1.attn_output_a": Kind.Q8_0}
    halves = ("attn_compressor_kv", "attn_compressor_gate", "attn_compressor_ape", "indexer.proj", "hc_attn_fn")
    kinds |= {f"blk.1.{role}": Kind.F16 for role in halves}
    path = write_gguf(models, tmp_path / "m.gguf", keys, ggufs.with_kinds(kinds))
    model = open_store(path)
    assert model.config.num_layers == 3
    found = Stepper(cpu_device(model, 80), model, 80).logits(TOKENS, [70] + [1] * 10)
    assert typical_kl(source_logits(path, TOKENS), found) < 0.004


def test_a_gguf_that_counts_its_mtp_layer_loses_no_other(models, tmp_path):
    def add_layer(tensors):
        tensors["blk.3.attn_norm.weight"] = np.ones(256, np.float32)
        tensors["blk.3.nextn.enorm.weight"] = np.ones(256, np.float32)

    keys = {"block_count": 4, "nextn_predict_layers": 1}
    for name, edit, mtp_tensors in (("with", add_layer, 2), ("without", None, 0)):
        model = open_model(write_gguf(models, tmp_path / f"{name}.gguf", keys, edit))
        assert (model.config.num_layers, len(model.mtp)) == (3, mtp_tensors)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"kv_source_layer_ids": [1]}, r"DeepSeek-V4\.1 .*kv_source_layer_ids"),
        ({"text_config": {"engram_layer_ids": [1]}}, r"DeepSeek-V4\.1 .*engram_layer_ids"),
        ({"compress_ratios": [0, 2, 1], "layer_types": None}, r"DeepSeek-V4\.1 .*compress_ratios"),
        (
            {"model_type": "deepseek_v41", "quantization_config": QUANTIZATION | {"weight_block_size": [32, 32]}},
            r"DeepSeek-V4\.1",
        ),
        ({"compress_ratios": [0, 4], "layer_types": None}, "has 2 compress_ratios"),
        ({"o_groups": 4}, "6 heads do not make 4 groups"),
        ({"qk_rope_head_dim": 80}, "indexer's RoPE rotates 80 of 64"),
        ({"scoring_func": "sigmoid"}, "scoring_func 'sigmoid' is not supported"),
        ({"n_shared_experts": 2}, "n_shared_experts 2 is not supported"),
        ({"num_key_value_heads": 2}, "num_key_value_heads 2 is not supported"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(change, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        config_of(SMALL_V4 | change)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"attention.kv_source_layers": [1], "expert_gating_func": "x"}, r"DeepSeek-V4\.1 .*kv_source_layers"),
        ({"attention.compress_ratios": [0, 2, 1]}, r"DeepSeek-V4\.1 .*compress_ratios"),
        ({"swiglu_clamp_shexp": [2.0, 2.0, 7.0]}, "swiglu_clamp_shexp must all be the same"),
        ({"expert_gating_func": 2}, "expert_gating_func 2 is not supported"),
    ],
)
def test_a_header_that_would_run_wrongly_is_refused(models, tmp_path, keys, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        open_model(write_gguf(models, tmp_path / "m.gguf", keys))


def test_the_expert_cache_predicts_preset_experts_exactly_and_streamed_prefill_uses_them(models, tmp_path):
    model = open_store(write_gguf(models, tmp_path / "m.gguf"))
    tokens = TOKENS[:40]
    inputs = Embedding(model)([TokenRun(tokens)])
    segment = Segment(tokens, 0, list(range(pages_for(40))), 0, 40, None, read_slot=NO_SLOT, write_slot=0)

    def hidden(output):
        return torch.from_numpy(output.intermediates.hidden.copy())

    with cached_stage(model, on_cpu, 40, 64) as harness:
        resident = hidden(harness.stage.run([segment], inputs))
    with cached_stage(model, on_cpu, 40, 64, expert_cache=0.3, stream_prefill=1) as harness:
        schedule_layer = harness.cache.allocator.schedule_layer
        calls = []

        def watch(index, loads, *, predicted, **options):
            calls.append((loads, predicted))
            return schedule_layer(index, loads, predicted=predicted, **options)

        harness.cache.allocator.schedule_layer = watch
        cached = hidden(harness.stage.run([segment], inputs))
        streamed = hidden(harness.stage.stream(segment, inputs))
    (_, predicted_by_first), (second_loads, _), _ = calls
    assert predicted_by_first[0].tolist() == second_loads.tolist()
    assert typical_error(cached, resident) < 0.01
    assert typical_error(streamed, resident) < 0.01


@pytest.mark.slow
def test_a_reused_prefix_gives_the_same_tokens_as_a_fresh_prompt(models, calibration, tmp_path):
    """The prefixes end beyond the window, and within a page, a group of 4 and a group of 24."""
    options = {"max_tokens": 20, "seed": 1, "ignore_eos": True, "logprobs": 2}
    prompt = tiny.random_tokens(59, seed=5)
    bundle = convert_quietly(models[NAME], tmp_path, calibration)
    with Server(bundle, devices="cpu,cpu", context=256) as server, server.client() as client:
        longer = prompt + client.generate(tokens=prompt, **options).tokens + [7, 8]
        for tokens, cached_tokens in ((longer, 78), (prompt[:-1] + tiny.random_tokens(30, seed=6), 58)):
            warm, cold = (client.generate(tokens=tokens, reuse=reuse, **options) for reuse in (True, False))
            assert (warm.usage.cached_tokens, cold.usage.cached_tokens) == (cached_tokens, 0)
            assert (warm.tokens, warm.logprobs) == (cold.tokens, cold.logprobs)
