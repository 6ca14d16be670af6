import os
import random
import shutil

import gguf
import numpy as np
import pytest
import torch

from rapidmoe.models.common.registry import recognize
from rapidmoe.protocols.api import Message
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.gguf_header import read_header
from rapidmoe.weights.gguf_model import GgufModel
from rapidmoe.weights.source import open_source

from support import ggufs, tiny
from support.floats import open_model, source_logits
from support.launch import run

TOKENS = tiny.random_tokens(80)
Kind = gguf.GGMLQuantizationType


def assert_same_model(path, folder):
    torch.testing.assert_close(source_logits(path, TOKENS), source_logits(folder, TOKENS), atol=1e-4, rtol=0)


@pytest.fixture
def shards(models, tmp_path):
    """Three, the first with metadata only."""
    ggufs.write_gguf(
        models["mixtral"], tmp_path / "mon modèle" / "m.gguf", split_max_tensors=17, small_first_shard=True
    )
    paths = sorted((tmp_path / "mon modèle").iterdir())
    assert [len(gguf.GGUFReader(path).tensors) > 0 for path in paths] == [False, True, True]
    return paths


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, {}) for name in tiny.WRITTEN_AS_GGUF),
        *(
            ("deepseek_v3", {"mla": mla, "experts": experts})
            for mla in ("joined", "both")
            for experts in ("stacked", "fused")
        ),
        ("deepseek_v3", {"experts": "fused"}),
        ("deepseek_v2", {"mla": "joined"}),
        ("mixtral", {"experts": "single"}),
        ("qwen3_next", {"delta": "joined"}),
    ],
    ids=str,
)
def test_every_layout_gives_the_checkpoints_logits(models, tmp_path, name, layout):
    assert_same_model(ggufs.write_gguf(models[name], tmp_path / "m.gguf", **layout), models[name])


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5", "mixtral"])
def test_queries_keys_and_values_may_be_one_tensor(models, tmp_path, name):
    def fuse(tensors):
        for query in [key for key in tensors if ".attn_q." in key]:
            parts = [tensors.pop(query.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            tensors[query.replace("attn_q", "attn_qkv")] = np.concatenate(parts)

    assert_same_model(ggufs.write_gguf(models[name], tmp_path / "m.gguf", edit=fuse), models[name])


def test_a_layer_for_multi_token_prediction_is_skipped(models, tmp_path):
    keys = {"deepseek2.block_count": 4, "deepseek2.nextn_predict_layers": 1}
    extra = {"blk.3.nextn.enorm.weight": np.ones(256, np.float32)}
    path = ggufs.write_gguf(models["deepseek_v3"], tmp_path / "m.gguf", keys=keys, edit=lambda t: t.update(extra))
    assert_same_model(path, models["deepseek_v3"])


def test_every_type_that_the_gguf_package_dequantizes_is_read_as_it_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr("rapidmoe.weights.parallel._TASK_BYTES", 5000)
    rng, tensors, expected = np.random.default_rng(0), {}, {}
    for kind in Kind:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = rng.integers(0, 256, (2 * 3 * 7 * 512 // weights, size), np.uint8)
        try:
            with np.errstate(all="ignore"):
                finite = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
        except NotImplementedError:
            continue
        data = blocks[finite][: len(blocks) // 2].reshape(3, 7, -1)
        tensors[kind.name], expected[kind.name] = (data, kind), gguf.dequantize(data, kind).reshape(21, 512)
    model = GgufModel(ggufs.write(tmp_path / "m.gguf", "llama", {"general.name": "x"}, tensors))
    assert {"F16", "BF16", "Q4_K", "Q6_K", "Q5_0", "IQ1_S", "IQ2_XXS", "IQ4_NL"} < expected.keys()
    for name, floats in expected.items():
        np.testing.assert_array_equal(model.tensors[name].read(7, 13), floats[7:20], name)


def test_any_shard_or_the_folder_opens_the_model(models, shards):
    assert {open_source(path).path for path in (*shards, *shards[0].parents[:2])} == {shards[0]}
    assert_same_model(shards[1], models["mixtral"])


def test_shards_may_be_links_to_files_of_other_names(models, shards, tmp_path):
    for number, path in enumerate(shards):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert_same_model(shards[2], models["mixtral"])


def test_a_folder_of_several_models_lists_them(shards):
    for name in ("mmproj-f16.gguf", "other.gguf"):
        shutil.copy(shards[0], shards[0].with_name(name))
    with pytest.raises(RapidMoEError, match=r"Name one: m-00001-of-00003\.gguf, other\.gguf\.$"):
        open_source(shards[0].parent)


def overwrite(place, data):
    return lambda path: path.write_bytes((old := path.read_bytes())[:place] + data + old[place + len(data) :])


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (os.remove, "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 40), "is truncated or damaged: it has .* bytes"),
        (lambda path: os.truncate(path, 500), "is truncated or damaged"),
        (lambda path: os.truncate(path, 0), "is not a GGUF file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "is a Git LFS pointer"),
        (lambda path: shutil.copy(path.with_name("m-00002-of-00003.gguf"), path), "is part 1 .* of 3"),
        (overwrite(4, b"\0\0\0\3"), "is GGUF version .* little-endian"),
        (overwrite(8, b"\xff" * 7), "is truncated or damaged: .* claims [0-9,]+ tensors"),
        (overwrite(16, b"\xff" * 7), "is truncated or damaged: .* claims [0-9,]+ keys"),
        (overwrite(24, b"\xff" * 7), "is truncated or damaged: .* claims [0-9,]+ bytes of text"),
    ],
)
def test_a_bad_shard_is_named_on_opening(shards, damage, complaint):
    damage(shards[2])
    with pytest.raises(RapidMoEError, match=rf"m-00003-of-00003\.gguf {complaint}"):
        open_source(shards[0])


def test_a_header_with_any_bytes_changed_opens_or_is_refused(models, tmp_path):
    path, rng, refusals = ggufs.write_gguf(models["deepseek_v3"], tmp_path / "m.gguf"), random.Random(0), 0
    with path.open("r+b", buffering=0) as file:
        start = min(tensor.offset for tensor in read_header(file, path).tensors)
        header = os.pread(file.fileno(), start, 0)
        for _ in range(500):
            place = rng.choice([rng.randrange(1300), rng.randrange(start)])
            os.pwrite(file.fileno(), rng.choice([b"\0", b"\xff", b"\x7f" * 4, rng.randbytes(1)]), place)
            try:
                open_model(path).source.tokenizer()
            except RapidMoEError:
                refusals += 1
            os.pwrite(file.fileno(), header, 0)
    assert 100 < refusals < 500


def test_a_type_of_ik_llama_cpp_is_refused_with_those_that_work(tmp_path):
    path = ggufs.write(tmp_path / "m.gguf", "llama", {}, {"w.weight": np.ones(64, np.float32)})
    overwrite(path.read_bytes().index(b"w.weight") + 8 + 4 + 8, bytes([229]))(path)
    with pytest.raises(RapidMoEError, match=r"w\.weight .* type IQ1_M_R4 of ik_llama\.cpp.* Supported: .*Q4_K"):
        open_source(path)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"keys": {"general.architecture": "gemma"}}, "'gemma' is not supported. Supported: deepseek2, .*qwen3moe"),
        ({"edit": lambda t: [t.pop(name) for name in list(t) if "exps" in name]}, "not a Mixture-of-Experts model"),
        ({"edit": lambda t: t.pop("blk.2.ffn_norm.weight")}, "no tensor blk.2.ffn_norm.weight"),
        ({"edit": lambda t: t.update({"rope_freqs.weight": np.ones(16, np.float32)})}, "holds rope_freqs.weight"),
        ({"keys": {"llama.rope.scaling.factor": 2.0}}, "factor 2 with rope.scaling.type 'linear' is not supported"),
        ({"keys": {"llama.rope.dimension_count": 16}}, "llama.rope.dimension_count 16 is not supported"),
        ({"keys": {"llama.expert_count": 1 << 20}}, "the config implies"),
        ({"keys": {"llama.block_count": None}}, "lacks the key 'llama.block_count'"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "is None, so how it cuts text is unknown. Supported: deepseek-v3"),
        ({"keys": {"tokenizer.ggml.model": "t5"}}, "model 't5' is not supported"),
        ({"keys": {"tokenizer.ggml.merges": None}}, "lacks the key 'tokenizer.ggml.merges'"),
    ],
)
def test_what_is_not_supported_is_refused_before_any_weight_is_read(models, tmp_path, options, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        open_model(ggufs.write_gguf(models["mixtral"], tmp_path / "m.gguf", **options)).source.tokenizer()


@pytest.mark.parametrize(
    ("name", "said"), [("deepseek_v3", "V3's sigmoid, with weights normalised"), ("deepseek_v2", "V2's softmax")]
)
def test_a_missing_gating_function_is_inferred_from_the_bias_and_said(models, tmp_path, caplog, name, said):
    keys = {"deepseek2.expert_gating_func": None, "deepseek2.expert_weights_norm": None}
    assert_same_model(ggufs.write_gguf(models[name], tmp_path / "m.gguf", keys=keys), models[name])
    assert said in caplog.text


def test_missing_groups_are_inferred_for_a_known_model_and_refused_for_another(models, tmp_path, caplog):
    keys = {"deepseek2.expert_group_count": None, "deepseek2.expert_group_used_count": None}
    with pytest.raises(RapidMoEError, match="lacks expert_group_count"):
        open_model(ggufs.write_gguf(models["deepseek_v3"], tmp_path / "other.gguf", keys=keys))
    shape = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    folder = tiny.write_checkpoint(
        tmp_path / "v3", model="deepseek_v3", moe_intermediate_size=32, num_hidden_layers=2, **shape
    )
    path = ggufs.write_gguf(folder, tmp_path / "v3.gguf", mla="joined", keys=keys)
    assert recognize(open_source(path)).config.moe.router == recognize(Checkpoint(folder)).config.moe.router
    assert "DeepSeek-V3's, so it keeps 4 of 8 groups" in caplog.text


def test_its_tokenizer_and_template_are_the_checkpoints(models, shards):
    ours, theirs = (open_source(path).tokenizer() for path in (shards[0], models["mixtral"]))
    text = tiny.words(300) + "  7 <|end|>🦙\n\n" + tiny.noise(200)
    assert ours.encode(text) == theirs.encode(text)
    assert ours.encode_chat([Message("user", text)]) == theirs.encode_chat([Message("user", text)])
    assert ours.decode(list(range(tiny.VOCAB))) == theirs.decode(list(range(tiny.VOCAB)))


@pytest.mark.slow
def test_a_gguf_alone_is_enough_to_chat(tmp_path):
    # It is converted on the whole of the shipped calibration text, so it is made narrow.
    narrow = {"kv_lora_rank": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "moe_intermediate_size": 32}
    folder = tiny.write_checkpoint(
        tmp_path / "in", model="deepseek_v3", num_hidden_layers=2, n_routed_experts=6, n_group=1, topk_group=1, **narrow
    )
    path = ggufs.write_gguf(
        folder, tmp_path / os.fsdecode(b"caf\xe9.gguf"), keys={"deepseek2.expert_gating_func": None}
    )
    shutil.rmtree(folder)
    flags = "--model", path, "--recipe", "neuron", "--chat", "--context", 60
    done = run("rapidmoe-launch", *flags, input="the river\n/stats\n")
    assert "Last answer:" in done.stdout, done.stderr
    assert done.stderr.count("names no gating function") == 1


@pytest.mark.parametrize("read_bytes", [1, 13, 1000])
def test_strings_are_read_whole_wherever_a_read_of_the_header_ends(tmp_path, monkeypatch, read_bytes):
    texts = ["\u00e9" * (number % 17 + 1) for number in range(200)]
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_array("texts", texts)
    writer.add_uint32("after", 7)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    monkeypatch.setattr("rapidmoe.weights.gguf_header._READ_BYTES", read_bytes)
    with (tmp_path / "m.gguf").open("rb") as file:
        values = read_header(file, tmp_path / "m.gguf").values
    assert (values["texts"], values["after"]) == (texts, 7)
