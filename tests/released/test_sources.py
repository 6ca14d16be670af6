"""A bundle of the first release is still known as its source's, and gains what later releases read from sources.

Every hash here was computed by commit 6f55683, from the sources that this file writes. None may be updated.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from rapidmoe.launch.model.cache import folder_for
from rapidmoe.protocols.api import SamplingOptions
from rapidmoe.quality.evaluate import require_source
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.manifest import Checksum
from rapidmoe.weights.source import open_source

from support import ggufs, published
from support.floats import convert_quietly, open_model

RELEASED = Path(__file__).parent / "v1" / "mixtral-neuron"
CHECKPOINT_FINGERPRINT = "ac6982722b0c378a2c282012f8206ffe644e1b1dbd22542dcc05e86b951d7aa8"
GGUF_FINGERPRINT = "f0042b720c06388bc2e0abcf36c8b91981e8004fc19f2f162d3e36c7e8948d09"
CALIBRATION_SHA256 = "69f722d3a7bd0719b277745a78c1aa74be9810c3b524b6a887460c4f1dfbc39d"

CALIBRATION_TEXT = " ".join(map(str, range(100)))
SAMPLING = SamplingOptions(temperature=0.6, top_k=20)
FILES = {
    "config.json": {
        "model_type": "mixtral",
        "hidden_size": 256,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
        "vocab_size": 334,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": False,
        "eos_token_id": 1,
    },
    "generation_config.json": {"eos_token_id": [0], "temperature": 0.6, "top_k": 20},
    "tokenizer_config.json": {
        "eos_token": {"content": "<|text|>"},
        "chat_template": [{"name": "default", "template": "é\n"}, {"name": "tool_use", "template": "TOOLS"}],
    },
    "special_tokens_map.json": {"bos_token": "<|role|>"},
    "added_tokens.json": {"<think>": 333},
}
PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"]
HEADER = {
    "general.sampling.temp": 0.6,
    "general.sampling.top_k": 20,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": [*PIECES, "[PAD6]"],
    "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 1, 5],
    "tokenizer.ggml.scores": [0.0] * 7,
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
    "tokenizer.chat_template": "CHAT",
}


def write_checkpoint(folder, seed=0, files=FILES):
    """NumPy's legacy generator gives the same integers on every machine and in every version."""
    folder.mkdir(parents=True)
    random = np.random.RandomState(seed)
    shapes = sorted(published.tensor_shapes(files["config.json"]).items())
    tensors = {name: (random.randint(-64, 65, shape) / 512).astype(np.float16) for name, shape in shapes}
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(RELEASED / "tokenizer.json", folder)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_gguf(path):
    return ggufs.write(path, "llama", HEADER, {"weight": np.arange(32, dtype=np.float32)})


def released_bundle(folder, location, fingerprint="", files=None):
    """Copies a released bundle, as if it came from another source and held these files."""
    shutil.copytree(RELEASED, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["source_location"] = location
    manifest["origin"]["source_fingerprint"] = fingerprint
    for name, content in (files or {}).items():
        (folder / name).write_text(json.dumps(content))
        checksum = Checksum.of(folder / name)
        manifest["files"][name] = {"size_bytes": checksum.size_bytes, "sha256": checksum.sha256}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return Bundle(folder)


def resume(source, out, calibration_sha256, fingerprint):
    """Finishes a conversion that the first release began."""
    out.mkdir()
    origin = {"recipe": "neuron", "source_fingerprint": fingerprint, "calibration_sha256": calibration_sha256}
    (out / "converting.json").write_text(json.dumps(origin))
    text = out.with_name("calibration.txt")
    text.write_text(CALIBRATION_TEXT)
    return Bundle(convert_quietly(source, out, text))


def test_files_that_the_first_release_did_not_read_leave_a_bundles_place_in_the_cache(tmp_path):
    source = write_checkpoint(tmp_path / "source")
    place = folder_for(source, "neuron")
    (source / "special_tokens_map.json").unlink()
    (source / "added_tokens.json").unlink()
    assert folder_for(source, "neuron") == place


def test_a_released_conversion_resumes_on_its_own_tokens_though_a_bos_is_now_found(tmp_path):
    settings = FILES["tokenizer_config.json"] | {"add_bos_token": True}
    source = write_checkpoint(tmp_path / "source", files=FILES | {"tokenizer_config.json": settings})
    assert resume(source, tmp_path / "bundle", CALIBRATION_SHA256, CHECKPOINT_FINGERPRINT).tokenizer().encode("") == [1]


def test_eval_knows_the_source_of_a_released_bundle(tmp_path):
    source = write_checkpoint(tmp_path / "source")
    require_source(open_model(source), [released_bundle(tmp_path / "bundle", source.as_uri(), CHECKPOINT_FINGERPRINT)])


def test_a_released_conversion_resumes_and_then_follows_edits_to_small_files(tmp_path):
    source = write_checkpoint(tmp_path / "source")
    bundle = resume(source, tmp_path / "bundle", CALIBRATION_SHA256, CHECKPOINT_FINGERPRINT)
    assert bundle.tokenizer().config == open_source(source).tokenizer().config

    edited = source / "special_tokens_map.json"
    edited.write_text(json.dumps({"bos_token": "<|end|>"}))
    os.utime(edited, (0, (bundle.folder / "chat.json").stat().st_mtime + 1))
    assert bundle.tokenizer().config.template_tokens["bos_token"] == "<|end|>"
    shutil.rmtree(source)
    assert bundle.tokenizer().config.template_tokens["bos_token"] == "<|role|>"
    assert bundle.tokenizer().config.sampling == SAMPLING


@pytest.mark.parametrize("downloaded", [False, True], ids=["local", "downloaded"])
def test_a_released_bundle_reads_the_small_files_of_its_checkpoint(tmp_path, monkeypatch, downloaded):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshots = tmp_path / "models--owner--repo" / "snapshots"
    write_checkpoint(snapshots / "another", seed=1, files=FILES | {"special_tokens_map.json": {}})
    source = write_checkpoint(snapshots / "converted")
    location = "owner/repo" if downloaded else source.as_uri()
    bundle = released_bundle(tmp_path / "bundle", location, CHECKPOINT_FINGERPRINT)
    tokenizer = bundle.tokenizer()
    assert tokenizer.config.sampling == SAMPLING
    assert tokenizer.config.stop_tokens == [0, 1, 2]
    assert tokenizer.config.tool_template == "TOOLS"
    assert tokenizer.config.template_tokens["bos_token"] == "<|role|>"
    assert tokenizer.encode("<think>") == [333]
    Bundle(bundle.folder).verify()


@pytest.mark.parametrize("downloaded", [False, True], ids=["local", "downloaded"])
def test_a_released_bundle_reads_the_header_of_its_gguf(tmp_path, monkeypatch, downloaded):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    source = write_gguf(tmp_path / "models--owner--repo" / "snapshots" / "converted" / "m-q8_0.gguf")
    location = "owner/repo:Q8_0" if downloaded else source.as_uri()
    assert released_bundle(tmp_path / "bundle", location, GGUF_FINGERPRINT).tokenizer().config.sampling == SAMPLING


@pytest.mark.parametrize(
    ("seed", "files"),
    [(1, {}), (0, {"generation_config.json": FILES["generation_config.json"] | {"num_beams": 4}})],
    ids=["another model", "refused today"],
)
def test_a_released_bundle_opens_as_it_is_if_its_source_cannot_be_used(tmp_path, caplog, seed, files):
    source = write_checkpoint(tmp_path / "source", seed, FILES | files)
    config = released_bundle(tmp_path / "bundle", source.as_uri(), CHECKPOINT_FINGERPRINT).tokenizer().config
    assert (config.sampling, config.stop_tokens) == (SamplingOptions(), [0])
    assert ("num_beams" in caplog.text) == bool(files)


def test_without_its_source_a_released_bundle_stops_at_its_eos_token(tmp_path):
    chat = {"chat_template": None, "template_tokens": {"eos_token": "<|text|>"}, "stop_tokens": [0]}
    bundle = released_bundle(tmp_path / "bundle", (tmp_path / "gone").as_uri(), files={"chat.json": chat})
    assert bundle.tokenizer().config.stop_tokens == [0, 2]


@pytest.mark.parametrize(
    ("from_gguf", "expected"), [(True, ["<s>", "▁a", "</s>", "▁a"]), (False, ["<s>", "▁", "▁a", "</s>", "▁", "▁a"])]
)
def test_without_its_source_only_a_sentencepiece_from_a_gguf_loses_the_stray_space(tmp_path, from_gguf, expected):
    definition = json.loads(open_source(write_gguf(tmp_path / "m.gguf")).tokenizer().definition)
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    definition |= {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    definition["model"]["fuse_unk"] = not from_gguf
    bundle = released_bundle(tmp_path / "bundle", (tmp_path / "gone").as_uri(), files={"tokenizer.json": definition})
    assert [PIECES[token] for token in bundle.tokenizer().encode("<s> a</s> a", add_special_tokens=False)] == expected
