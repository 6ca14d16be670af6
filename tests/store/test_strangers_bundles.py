"""A bundle's author also wrote its checksums, so they prove nothing about what it holds or says."""

import json
import os
import shutil
import struct

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

from rapidmoe.launch.model import sources
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store import refresh
from rapidmoe.store.bundle import Bundle, is_bundle, write_json

from support.forgery import RELEASED, forge


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED / "mixtral-neuron", tmp_path / "bundle")


def read_everything(folder):
    bundle = Bundle(folder)
    bundle.profile()
    bundle.tokenizer()
    bundle.residual_formats(0)
    for path in folder.glob("*.gguf"):
        bundle.part(path.name)


def replace_bytes(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


@pytest.mark.parametrize(
    "config", [{"vocab_size": 400}, {"experts": 4}, {"expert_width": 128}, {"tied_head": True, "heads": 16}], ids=str
)
def test_tensors_that_are_smaller_than_the_config_says_never_reach_a_kernel(folder, config):
    forge(folder, lambda manifest: manifest["config"].update(config))
    with pytest.raises(RapidMoEError, match=r"does not hold the tensors that the model's config calls for|more bytes"):
        read_everything(folder)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("residual-000.gguf", b"rapidmoe.neuron-codes", b"rapidmoe.neuron-nodes"),
        ("layer-001.gguf", b"router_bias", b"router_bios"),
        ("head.gguf", struct.pack("<4sIQ", b"GGUF", 3, 2), struct.pack("<4sIQ", b"GGUF", 3, 1 << 60)),
    ],
    ids=["format", "name", "count"],
)
def test_a_header_must_be_the_one_that_the_converter_writes(folder, name, old, new):
    replace_bytes(folder / name, old, new)
    forge(folder)
    with pytest.raises(RapidMoEError, match=f"{name} does not hold the tensors"):
        read_everything(folder)


def test_an_infinite_router_bias_is_refused(folder):
    tensors = gguf.GGUFReader(folder / "layer-001.gguf", "r+").tensors
    next(tensor for tensor in tensors if tensor.name == "router_bias").data[:] = -np.inf
    forge(folder)
    with pytest.raises(RapidMoEError, match=r"layer-001\.gguf holds NaN or infinity"):
        read_everything(folder)


@pytest.mark.parametrize(
    "change",
    [{"layer_factors": [1.0]}, {"scores": [[0.0], [0.0]]}, {"default_refine": 5}, {"rule": 1}, {"decode_factor": 0.0}],
    ids=str,
)
def test_a_profile_must_fit_the_model(folder, change):
    write_json(folder / "profile.json", json.loads((folder / "profile.json").read_text()) | change)
    forge(folder)
    with pytest.raises(RapidMoEError, match=r"profile\.json is not a profile of this model"):
        read_everything(folder)


def test_a_calibration_must_fit_the_model_even_if_its_checksum_matches(tmp_path):
    bundle = Bundle(shutil.copytree(RELEASED / "granite-neuron-calibrated", tmp_path / "bundle"))
    calibration = bundle.calibration()
    descending = replace(calibration.profile, refine_grid=calibration.profile.refine_grid[::-1])
    bundle.store_calibration(replace(calibration, profile=descending))
    with pytest.raises(RapidMoEError, match=r"calibration\.json is damaged"):
        bundle.profile()


@pytest.mark.parametrize("name", ["tokenizer.json", "chat.json"])
def test_a_tokenizer_that_cannot_be_read_is_named(folder, name):
    (folder / name).write_text("[]")
    forge(folder)
    with pytest.raises(RapidMoEError, match="its tokenizer cannot be read"):
        read_everything(folder)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [("[" * 100_000, "cannot be read"), (" " * (5 << 20), "at most 4 MiB")],
    ids=["deep", "big"],
)
def test_a_manifest_cannot_exhaust_the_stack_or_memory(folder, content, complaint):
    (folder / "manifest.json").write_text(content)
    with pytest.raises(RapidMoEError, match=complaint):
        Bundle(folder)


def test_a_calibration_that_is_no_file_is_not_read(folder):
    os.mkfifo(folder / "calibration.json")
    with pytest.raises(RapidMoEError, match=r"calibration\.json is damaged"):
        Bundle(folder).profile()


def test_a_manifests_words_cannot_control_the_terminal(folder):
    def add_escapes(manifest):
        manifest["source"] = "é\x1b[2J\n" + "x" * 9999
        manifest["config"]["architecture"] = "a\x9bb"

    forge(folder, add_escapes)
    bundle = Bundle(folder)
    assert bundle.name.startswith(r"é\x1b[2J\nxx")
    assert len(bundle.name) < 400
    assert bundle.config.architecture == r"a\x9bb"


@pytest.mark.parametrize("mark", [".git", ".cache/huggingface/download"])
def test_a_path_in_a_downloaded_manifest_is_never_looked_at(folder, checkpoint, monkeypatch, mark):
    forge(folder, lambda manifest: manifest.update(source_location=checkpoint.as_uri()))
    assert sources.source_of(Bundle(folder)) == str(checkpoint)
    (folder / mark).mkdir(parents=True)
    monkeypatch.setattr(refresh, "open_source", pytest.fail)
    Bundle(folder).tokenizer()
    with pytest.raises(RapidMoEError, match="Say where with --source"):
        sources.source_of(Bundle(folder))


@pytest.mark.parametrize("location", ["/etc", "../x", "local:../../x", "a/b\x1b"])
def test_any_other_location_is_unknown(folder, location):
    forge(folder, lambda manifest: manifest.update(source_location=location))
    assert Bundle(folder).source is None


def test_a_new_bundle_tells_only_its_converter_where_its_source_is(bundle, checkpoint, tmp_path, monkeypatch):
    for path in bundle.iterdir():
        assert checkpoint.parent.name.encode() not in path.read_bytes()
    assert Bundle(bundle).source == str(checkpoint)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert Bundle(bundle).source is None


def test_nothing_is_written_through_a_link_that_came_with_a_bundle(folder, tmp_path):
    precious = tmp_path / "precious"
    precious.write_text("mine")
    for name in ("calibration.json", "calibration.json.part"):
        (folder / name).symlink_to(precious)
    write_json(folder / "calibration.json", {})
    assert precious.read_text() == "mine"


@pytest.mark.parametrize("name", ["embedding.gguf", "manifest.json"])
def test_a_clone_without_git_lfs_is_told_to_pull(folder, name):
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90816\n")
    with pytest.raises(RapidMoEError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        sources.find_bundle(str(folder))


def test_only_weights_make_a_folder_with_a_manifest_another_kind_of_model(folder, tmp_path):
    (folder / "config.json").write_text("{}")
    assert is_bundle(folder)
    with pytest.raises(RapidMoEError, match="only a part of a model"):
        sources.locate(str(folder / "layer-000.gguf"))
    (folder / "model.safetensors").touch()
    assert not is_bundle(folder)
    for name in ("manifest.json", "head.gguf"):
        (tmp_path / name).touch()
    assert sources.locate(str(tmp_path)) == tmp_path / "head.gguf"


def test_a_copy_without_its_manifest_is_not_taken_for_gguf_models(folder):
    (folder / "manifest.json").unlink()
    with pytest.raises(RapidMoEError, match="Finish copying or downloading it"):
        sources.locate(str(folder))
