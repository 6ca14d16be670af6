"""What only Qwen3.8 has: n-gram embeddings with their table, and an indexer in GQA."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.reports.plan_report import make_report
from rapidmoe.launch.reports.plan_text import as_text
from rapidmoe.layers.common.lookup import TokenRun
from rapidmoe.models.common.registry import recognize
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.steps import Segment
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.gguf_store import open_store
from rapidmoe.store.loading import Embedding
from rapidmoe.weights import synthetic
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.kinds import Kind

from support import recorded_ggufs, tiny
from support.caching import cached_stage, on_cpu
from support.families import publisher_of
from support.families.qwen3_8 import FLASH_NEXT
from support.floats import convert_quietly, open_model, reference_logits, source_logits, transformers_logits
from support.launch import Server
from support.synthetic import config_of

SMALL = tiny.MODELS["qwen3_8"]
TABLE = "model.language_model.layers.2.ple.ple_embedding.ngram_embedding"
TOKENS = tiny.random_tokens(80)
# The end token restarts the n-grams. It comes first, twice in a row, and on each side of a chunk's edge.
WITH_END_TOKENS = [0 if place in (0, 9, 10, 44, 47) else token for place, token in enumerate(TOKENS)]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def edited_copy(folder, out, edit=None, **settings):
    out.mkdir()
    (out / "config.json").write_text(json.dumps(publisher_of(SMALL).config_json(SMALL | settings)))
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    if edit:
        edit(tensors)
    save_file(tensors, out / "model.safetensors")
    return out


def test_the_constants_of_the_hash_are_those_of_transformers_and_of_the_published_model():
    from transformers.models.qwen4_exp import modeling_qwen4_exp as theirs

    settings = FLASH_NEXT | {"ple_layer_ids": [2, 7]}
    first, second = (layer.injection for layer in config_of(settings).decoder_layers if layer.injection)
    assert first.hashing.multipliers == (23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071)
    assert (first.hashing.head_offsets[-1], first.hashing.head_sizes[-1]) == (300_001_275, 20_000_171)

    config = theirs.Qwen4ExpTextConfig(**settings)
    with torch.device("meta"):
        module = theirs.Qwen4ExpTextNGramEmbedding(config, 2560, layer_idx=6, ple_layer_index=1)
    assert list(second.hashing.multipliers) == theirs._build_layer_multipliers(248320, 3, 1, config.seed).tolist()
    assert list(second.hashing.head_sizes) == module.head_vocab_sizes
    assert list(second.hashing.head_offsets) == module.head_offsets
    assert (second.table_rows, second.row_width) == module.ngram_embedding.weight.shape


def test_a_text_model_with_other_options_matches_transformers_across_end_tokens(tmp_path):
    changes = {
        "model_type": "qwen4_exp_text",
        "ple_layer_ids": [1, 3],
        "ngram_size": 4,
        "ple_conv_kernel_size": 4,
        "eos_token_id": [0, 2],
        "output_gate_type": None,
        "norm_topk_prob": False,
    }
    folder = tiny.write_checkpoint(tmp_path / "model", model="qwen3_8", **changes)
    expected = transformers_logits(folder, WITH_END_TOKENS)
    assert_close(reference_logits(folder, WITH_END_TOKENS, [45, 1, 1, 30, 1, 1, 1]), expected)


def test_the_logits_are_wrong_without_the_selection_and_without_the_table(models, tmp_path):
    def empty_table(tensors):
        tensors |= {name: torch.zeros_like(tensor) for name, tensor in tensors.items() if name.startswith(TABLE)}

    expected = source_logits(models["qwen3_8"], TOKENS)
    dense = source_logits(edited_copy(models["qwen3_8"], tmp_path / "dense", indexer_budget=80), TOKENS)
    first_sparse = SMALL["indexer_budget"] + SMALL["indexer_compress_ratio"] - 1
    assert_close(dense[:first_sparse], expected[:first_sparse])
    assert (dense - expected)[first_sparse:].abs().amax(1).min() > 0.01
    without_table = source_logits(edited_copy(models["qwen3_8"], tmp_path / "empty", empty_table), TOKENS)
    assert (without_table - expected).abs().amax(1).min() > 0.5


def test_shards_of_fp8_share_one_scale(models, tmp_path):
    def rounded(tensors):
        return {name: (64 * tensor).to(torch.float8_e4m3fn) for name, tensor in tensors.items() if TABLE in name}

    def as_fp8(tensors):
        tensors |= rounded(tensors) | {f"{TABLE}.weight_scale": torch.tensor([1 / 64])}

    def as_floats(tensors):
        tensors |= {name: tensor.float() / 64 for name, tensor in rounded(tensors).items()}

    fp8 = edited_copy(models["qwen3_8"], tmp_path / "fp8", as_fp8)
    floats = edited_copy(models["qwen3_8"], tmp_path / "floats", as_floats)
    assert torch.equal(source_logits(fp8, TOKENS[:20]), source_logits(floats, TOKENS[:20]))


@pytest.mark.parametrize(
    ("edit", "settings", "complaint"),
    [
        (None, {"seed": 1}, "layer_multipliers .* differs from the values that its config.json implies"),
        (lambda tensors: tensors.pop(f"{TABLE}.shard_4.weight"), {}, "shards up to .*shard_3.* Is a file missing"),
    ],
)
def test_a_table_that_is_not_the_configs_is_refused(models, tmp_path, edit, settings, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        open_model(edited_copy(models["qwen3_8"], tmp_path / "copy", edit, **settings))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"indexer_kv_heads": 2}, "indexer_kv_heads 2 is not supported"),
        ({"indexer_budget": 45}, "indexer_budget, 45, is not a multiple of 4"),
        ({"output_gate_type": "tanh"}, "output_gate_type"),
        ({"ple_layer_ids": [4]}, "ple_layer_ids name layer 4 of 3"),
        ({"ple_embed_dim": 160}, "row size, 40, is not a multiple of 32"),
        ({"ngram_size": 9}, "ngram_size"),
        ({"eos_token_id": None}, "lacks the key 'eos_token_id'"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(change, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        config_of(SMALL | change)


@pytest.fixture(scope="module")
def gguf_path(models, tmp_path_factory):
    return recorded_ggufs.write_gguf("qwen3_8", models["qwen3_8"], tmp_path_factory.mktemp("qwen3_8") / "m.gguf")


def config_with_key(path, key, value):
    model = GgufModel(path)
    model.settings[f"qwen4exp.{key}"] = value
    return recognize(model).config


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("attention.compress_ratios", [4, 4, 0], "compress_ratios .* is not supported"),
        ("ple.layers", [0, 2], "ple.layers"),
        ("ple.head_offsets", [0, 1, 2, 999], "its heads need 1,1"),
        ("ple.layer_multipliers", [3, 5], "constants do not fit"),
    ],
)
def test_so_is_such_a_header(gguf_path, key, value, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        config_with_key(gguf_path, key, value)


def test_a_ggufs_ratio_is_honoured_and_one_of_zero_is_replaced_with_a_warning(gguf_path, caplog):
    def group_tokens(ratios):
        config = config_with_key(gguf_path, "attention.compress_ratios", ratios)
        return config.decoder_layers[1].attention.indexer.group_tokens

    assert group_tokens([0, 2, 0]) == 2
    assert not caplog.text
    assert group_tokens([0, 0, 0]) == 4
    assert "gives its indexer no ratio" in caplog.text


def test_a_gguf_with_separate_tensors_is_the_same_model_as_one_that_joins_them(models, gguf_path, tmp_path):
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate", -12 * 64),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", -12),
        "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject", -4),
        "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject", -4),
    }

    def separate(tensors):
        for joined, (first, second, cut) in pairs.items():
            names = [name for name in tensors if f".{joined}." in name]
            assert names
            for name in names:
                tensor = tensors.pop(name)
                tensors[name.replace(joined, first)] = tensor[:cut]
                tensors[name.replace(joined, second)] = tensor[cut:]

    apart = recorded_ggufs.write_gguf("qwen3_8", models["qwen3_8"], tmp_path / "apart.gguf", edit=separate)
    assert_close(source_logits(apart, TOKENS[:20]), source_logits(gguf_path, TOKENS[:20]))


def test_a_streamed_prompt_carries_the_convolution_and_the_pool_through_its_pieces(gguf_path):
    model = open_store(gguf_path)
    segment = Segment(TOKENS[:60], start=0, pages=[0, 1], refine=0, decode_from=60, output=None, write_slot=0)
    inputs = Embedding(model)([segment])
    with cached_stage(model, on_cpu, step_rows=60, context=64) as harness:
        whole = harness.stage.run([segment], inputs).intermediates.hidden.copy()
    with cached_stage(model, on_cpu, step_rows=11, context=64, expert_cache=0.3, stream_prefill=1) as harness:
        streamed = harness.stage.stream(segment, inputs).intermediates.hidden
    assert np.median(np.linalg.norm(streamed - whole, axis=1) / np.linalg.norm(whole, axis=1)) < 0.01


@pytest.mark.slow
def test_a_bundle_keeps_a_ggufs_quantized_table_and_notices_damage_to_it(models, calibration, tmp_path):
    def quantize_table(tensors):
        shape = tensors["per_layer_token_embd.weight"].shape
        table = synthetic.matrix(np.random.default_rng(0), *shape, Kind.IQ4_NL)
        tensors["per_layer_token_embd.weight"] = (table.data, Kind.IQ4_NL)

    path = recorded_ggufs.write_gguf("qwen3_8", models["qwen3_8"], tmp_path / "m.gguf", edit=quantize_table)
    folder = convert_quietly(path, tmp_path / "bundle", calibration)
    assert Bundle(folder).spec.table_bytes == open_store(path).spec.table_bytes == 432 * 192 // 32 * 18
    from_bundle, from_gguf = (Embedding(open_store(each))([TokenRun(TOKENS)]).carried for each in (folder, path))
    assert from_gguf["ngrams.2"].any()
    np.testing.assert_array_equal(from_bundle["ngrams.2"], from_gguf["ngrams.2"])

    data = bytearray((folder / "table-000.gguf").read_bytes())
    data[len(data) // 2] ^= 1
    (folder / "table-000.gguf").write_bytes(data)
    with pytest.raises(RapidMoEError, match=r"table-000\.gguf does not match its checksum"):
        Embedding(Bundle(folder))


def test_the_plan_counts_the_table_as_disk_and_not_as_memory(tmp_path):
    def report(**changes):
        (tmp_path / "config.json").write_text(json.dumps(FLASH_NEXT | changes))
        return make_report(str(tmp_path), "auto", None, Hardware(topology="4090x1", context=4096))

    real = report()
    smaller = report(ngram_vocab_size_base=1000)
    assert real.table_bytes == 320_001_536 * 170
    assert (real.host_bytes, real.gpus) == (smaller.host_bytes, smaller.gpus)
    assert (
        real.estimates.conversion_bytes - smaller.estimates.conversion_bytes == real.table_bytes - smaller.table_bytes
    )
    assert "Tables of 50.66 GiB stay on disk" in as_text(real)


@pytest.mark.slow
def test_a_prompt_that_reuses_a_prefix_gives_what_it_gives_afresh(models, calibration, tmp_path):
    prompt = tiny.random_tokens(150)
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 1, "refine": 5}
    bundle = convert_quietly(models["qwen3_8"], tmp_path, calibration)
    with Server(bundle, devices="cpu,cpu") as server, server.client() as client:
        first = client.generate(tokens=prompt, **options)
        follow_up = prompt + first.tokens + TOKENS[:2]
        reused = client.generate(tokens=follow_up, **options)
        fresh = client.generate(tokens=follow_up, reuse=False, **options)
    assert reused.usage.cached_tokens > fresh.usage.cached_tokens == 0
    assert (reused.tokens, reused.logprobs) == (fresh.tokens, fresh.logprobs)
