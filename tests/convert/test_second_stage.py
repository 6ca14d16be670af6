"""Leaving the second stage out of a bundle, and adding it later."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rapidmoe.convert import cost, workspace
from rapidmoe.convert.pipeline import convert
from rapidmoe.kernels.reference.experts import decoded_expert
from rapidmoe.launch.model.conversion import convert_model
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import Bundle, list_second_stage
from rapidmoe.weights.files import read_part

from support import tiny
from support.floats import convert_quietly, kl, open_model, source_logits
from support.launch import Server, logits, refused, run

RELEASED = Path(__file__).parents[1] / "released/v1"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its first layer is dense, and its vectors end in tails."""
    return tiny.write_checkpoint(
        tmp_path_factory.mktemp("second stage") / "source", model="deepseek_v2", hidden_size=320
    )


@pytest.fixture(scope="module")
def with_both(source, calibration, tmp_path_factory):
    return convert_quietly(source, tmp_path_factory.mktemp("both"), calibration)


@pytest.fixture(scope="module")
def with_one(source, calibration, tmp_path_factory):
    return convert_quietly(source, tmp_path_factory.mktemp("one"), calibration, stages=1)


def contents(folder):
    """The second stage is decoded, because the codes of kept neurons, whose scales are 0, may be anything."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    manifest = json.loads(files["manifest.json"])
    for path in folder.glob("residual2-*"):
        stage = read_part(path).experts["residual"]
        decoded = [
            decoded_expert(stage.format, stage.planes(expert)).vectors
            for expert in range(tiny.MODELS["deepseek_v2"]["n_routed_experts"])
        ]
        files[path.name] = (torch.cat(decoded) + 0).numpy().tobytes()  # Adding turns -0 into 0.
        del manifest["files"][path.name]["sha256"]
    return files | {"manifest.json": manifest}


def interrupt_at(layer):
    def report(title, done, total):
        if done == layer:
            raise KeyboardInterrupt

    return report


def test_adding_the_second_stage_rewrites_no_other_weights_and_equals_converting_with_it(
    source, calibration, with_one, with_both, tmp_path
):
    folder = shutil.copytree(with_one, tmp_path / "bundle")
    assert Bundle(folder).spec.second_stage_layers == ()
    stamps = {path: path.stat().st_mtime_ns for path in folder.glob("*.gguf")}
    assert contents(convert_quietly(source, folder, calibration)) == contents(with_one)
    assert contents(convert_quietly(source, folder, calibration, stages=2)) == contents(with_both)
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    assert Bundle(folder).spec.second_stage_layers == (1, 2)
    assert contents(convert_quietly(source, folder, calibration, stages=1)) == contents(with_both)


def test_an_interrupted_addition_leaves_the_bundle_as_it_was_and_resumes(
    source, calibration, with_one, with_both, tmp_path
):
    folder, layers = shutil.copytree(with_one, tmp_path / "bundle"), []
    with pytest.raises(KeyboardInterrupt):
        convert(open_model(source), None, folder, "neuron", calibration, interrupt_at(2), stages=2)
    Bundle(folder).verify()
    assert Bundle(folder).manifest == Bundle(with_one).manifest
    convert(open_model(source), None, folder, "neuron", calibration, lambda _, done, __: layers.append(done), stages=2)
    assert layers == [2, 3]
    assert contents(folder) == contents(with_both)


def test_a_conversion_that_the_first_release_began_is_finished_with_both_stages_and_new_tables(
    source, calibration, with_both, tmp_path
):
    with pytest.raises(KeyboardInterrupt):
        convert(open_model(source), None, tmp_path, "neuron", calibration, interrupt_at(2), stages=1)
    saved = workspace.load_arrays(tmp_path / "converting.npz")
    saved["scores"] = saved.pop("tables")  # That release had this name for its tables of neurons' scores.
    workspace.save_arrays(tmp_path / "converting.npz", saved)
    convert_quietly(source, tmp_path, calibration)
    found, expected = contents(tmp_path), contents(with_both)
    assert {name for name in expected if found[name] != expected[name]} == {"profile.json", "manifest.json"}
    upgraded, counted = (
        np.array(Bundle(tmp_path).profile().scores)[:, 32] / np.array(Bundle(with_both).profile().scores)[:, 32]
    )
    assert 0.5 < upgraded < 0.7
    assert counted == 1


def test_listing_the_second_stage_keeps_a_released_manifest_and_its_calibration(tmp_path):
    folder = shutil.copytree(RELEASED / "granite-neuron-calibrated", tmp_path / "bundle")
    before, manifest = Bundle(folder), json.loads((folder / "manifest.json").read_text())
    for layer in range(2):
        (folder / f"residual2-{layer:03}.gguf").write_bytes(b"only its size is read")
    list_second_stage(folder, before.config)
    after = json.loads((folder / "manifest.json").read_text())
    assert after | {"files": {name: after["files"][name] for name in manifest["files"]}} == manifest
    assert Bundle(folder).spec.second_stage_layers == (0, 1)
    assert Bundle(folder).calibration() == before.calibration() is not None


def test_a_bundle_that_lists_a_second_stage_must_have_it_in_every_layer(with_both, tmp_path):
    folder = shutil.copytree(with_both, tmp_path / "bundle")
    (folder / "residual2-002.gguf").unlink()
    with pytest.raises(RapidMoEError, match=r"residual2-002\.gguf is missing"):
        Bundle(folder)


def test_a_disk_with_room_for_only_one_stage_gets_that_unless_both_were_asked_for(
    source, calibration, with_one, tmp_path, monkeypatch, caplog
):
    free_bytes = cost.conversion_bytes(Bundle(with_one).config, "neuron", stages=1) + 1000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    options = {"out": tmp_path / "bundle", "recipe": "neuron", "calibration": calibration}
    with pytest.raises(RapidMoEError, match="GB more"):
        convert_model(str(source), stages=2, **options)
    assert contents(convert_model(str(source), **options)) == contents(with_one)
    assert "no room for the second stage" in caplog.text


@pytest.mark.slow
def test_the_commands_leave_out_add_and_load_it_and_each_stage_comes_closer_to_the_source(
    source, calibration, tmp_path
):
    command = "rapidmoe", "convert", source, "--out", tmp_path, "--calibration", calibration
    assert "has no second stage" in refused(*command, "--second-stage", "--recipe", "paper")
    assert run(*command, "--no-second-stage").returncode == 0
    assert "has no second stage" in run("rapidmoe", "plan", "-m", tmp_path).stdout
    assert "has no second stage" in refused("rapidmoe-launch", "-m", tmp_path, "--second-stage", 1)
    assert "Adding the second stage: 3 of 3" in run(*command, "--second-stage").stderr

    tokens, top_k, distances = tiny.noise(300, seed=1), Bundle(tmp_path).config.top_k, []
    tokens = Bundle(tmp_path).tokenizer().encode(tokens)[:200]
    expected = source_logits(source, tokens[:-1])
    for flag, everything in (("off", top_k), (1, 1.4 * top_k), ("auto", 1.8 * top_k)):
        with Server(tmp_path, devices="cpu,cpu", second_stage=flag) as server, server.client() as client:
            most = client.status().max_refine
            assert most == np.ceil(everything)
            assert client.score(tokens, refine=most).usage.mean_refined == pytest.approx(everything)
            assert client.score(tokens, refine=top_k / 2).usage.mean_refined == pytest.approx(top_k / 2, rel=0.07)
            distances.append(kl(expected, logits(client, tokens, refine=most)))
    assert distances[0] > distances[1] > distances[2]
