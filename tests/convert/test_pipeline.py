import json
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from msgspec.structs import replace

from rapidmoe.convert import neuron
from rapidmoe.convert.codebooks import BASE
from rapidmoe.convert.pipeline import RECIPES, convert
from rapidmoe.convert.quantize import feedback_matrix, quantize
from rapidmoe.kernels.reference import ReferenceDevice
from rapidmoe.models import granite
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.bundle import Bundle
from rapidmoe.weights.checkpoint import Checkpoint

from support import tiny
from support.kernels import make_host
from support.launch import BIN, refused, run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def quietly(source, out, calibration, recipe="neuron"):
    convert(source, None, out, recipe, calibration, lambda *_: None)


def start(source, out, calibration):
    command = [BIN / "rapidmoe", "convert", source, "--out", out, "--calibration", calibration]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_base_and_residual_rebuild_the_source_as_closely_as_their_codebooks_allow(checkpoint, bundle):
    opened, twins = Bundle(bundle), ReferenceDevice()
    part = opened.part("layer-003.gguf")
    base = twins.load_base(part.experts["base"]).vectors
    full = base + twins.load_base(opened.residuals(3)).vectors
    source = torch.stack([granite.read_expert(Checkpoint(checkpoint), opened.config, 3, e) for e in range(5)])
    kept = base.abs().sum((2, 3)) == 0
    assert np.array_equal(source[kept], part.arrays["experts.kept_vectors"])
    assert np.array_equal(kept.nonzero()[:, 0], part.arrays["experts.kept_owners"])
    rotated = twins.rotate(source, torch.tensor(part.arrays["experts.signs"]))[~kept]
    base_error, full_error = (
        (x[~kept] - rotated).square().sum((0, 2)) / rotated.square().sum((0, 2)) for x in (base, full)
    )
    assert base_error[2] == pytest.approx(BASE.error, rel=0.03)
    assert full_error[2] < 0.01
    assert (full_error < base_error / 8).all()  # feedback leaves gate and up more error, where inputs rarely go


def test_the_stock_gguf_package_rebuilds_the_source_from_a_paper_bundle(checkpoint, paper_bundle):
    files = (gguf.GGUFReader(paper_bundle / f"{name}-003.gguf") for name in ("layer", "residual"))
    stored = {tensor.name: tensor for file in files for tensor in file.tensors}
    source = torch.stack(
        [granite.read_expert(Checkpoint(checkpoint), Bundle(paper_bundle).config, 3, e) for e in range(5)]
    )
    gate, up, down = source[:, :, 0].numpy(), source[:, :, 1].numpy(), source[:, :, 2].mT.numpy()
    for matrix, types, most in (
        (gate, {"base.gate": "IQ1_M"}, 0.22),
        (down, {"base.down": "IQ1_M"}, 0.22),
        (gate, {"base.gate": "IQ1_M", "residual.gate": "Q2_K"}, 0.016),
        (up, {"base.up": "IQ1_M", "residual.up": "Q2_K"}, 0.016),
        (down, {"residual.down": "Q4_K"}, 0.006),
    ):
        assert {name: stored[name].tensor_type.name for name in types} == types
        found = sum(gguf.dequantize(stored[name].data, stored[name].tensor_type) for name in types)
        assert np.square(found[..., : matrix.shape[-1]] - matrix).sum() < most * np.square(matrix).sum()


@pytest.mark.parametrize(("recipe", "fixture"), [("neuron", "bundle"), ("paper", "paper_bundle")])
def test_a_recipe_counts_every_byte_that_it_stores(request, recipe, fixture):
    opened = Bundle(request.getfixturevalue(fixture))
    device, host = (opened.part(f"{name}-003.gguf") for name in ("layer", "residual"))
    arrays = sum(array.nbytes for name, array in device.arrays.items() if name.startswith("experts."))
    held = host.experts["residual"].size_bytes + sum(array.nbytes for array in host.arrays.values())
    assert RECIPES[recipe].layer_bytes(opened.config) == (device.experts["base"].size_bytes + arrays, held)


def test_at_deepseek_v3s_shape_a_neuron_base_is_under_1_8_bits_and_its_residual_smaller_than_the_papers(bundle):
    config = replace(Bundle(bundle).config, layers=1, hidden=7168, experts=256, expert_width=2048)
    base, residual = RECIPES["neuron"].layer_bytes(config)
    assert 1.75 < 8 * base / config.expert_weights < 1.80
    assert residual < 0.8 * RECIPES["paper"].layer_bytes(config)[1]


@pytest.mark.parametrize("decades", [0, 1.5], ids=["white inputs", "correlated inputs"])
def test_from_two_samples_a_dimension_error_feedback_does_no_harm(decades):
    mixing = torch.linalg.qr(torch.randn(512, 512)).Q * torch.logspace(0, -decades, 512)[:, None]
    seen, vectors = torch.randn(1024, 512) @ mixing, torch.randn(400, 512)
    feedback = feedback_matrix(neuron.steadied(seen.T @ seen / 1024, seen), BASE)
    plain, fed = (
        ((vectors - quantize(make_host().stream, vectors, BASE, used).values) @ mixing.T).square().mean()
        for used in (None, feedback)
    )
    assert fed < (0.8 if decades else 1.005) * plain


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_conversion_is_never_served_and_resumes_to_the_same_bytes(
    checkpoint, calibration, bundle, tmp_path, number
):
    with start(checkpoint, tmp_path, calibration) as first:
        next(line for line in first.stderr if "layers: 2 of" in line)
        first.send_signal(number)
        assert "Traceback" not in first.stderr.read()
    assert "unfinished" in refused("rapidmoe-launch", "--model", tmp_path)
    before = contents(tmp_path)
    other = tiny.write_checkpoint(tmp_path.with_name(tmp_path.name + "-other"), seed=1)
    with pytest.raises(RapidMoEError, match="unfinished conversion of another model"):
        quietly(other, tmp_path, calibration)
    assert contents(tmp_path) == before

    resumed = run("rapidmoe", "convert", checkpoint, "--out", tmp_path, "--calibration", calibration)
    assert "layers: 1 of" not in resumed.stderr
    assert contents(tmp_path) == contents(bundle)


def test_a_full_disk_is_named_and_the_same_command_resumes(checkpoint, calibration, bundle, tmp_path):
    command = "rapidmoe", "convert", checkpoint, "--out", tmp_path, "--calibration", calibration
    message = refused(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)))
    assert "the same command resumes" in message
    assert run(*command).returncode == 0
    assert contents(tmp_path) == contents(bundle)


def test_too_little_disk_is_refused_before_any_work(checkpoint, calibration, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(RapidMoEError, match=r"needs .* GB more"):
        quietly(checkpoint, tmp_path, calibration)
    assert not list(tmp_path.glob("*.gguf"))


def test_two_conversions_into_one_folder_take_turns(checkpoint, calibration, bundle, tmp_path):
    with start(checkpoint, tmp_path, calibration) as first, start(checkpoint, tmp_path, calibration) as second:
        logs = first.communicate()[1] + second.communicate()[1]
    assert (first.returncode, second.returncode) == (0, 0)
    assert logs.count("layers: 3 of") == 1
    assert contents(tmp_path) == contents(bundle)


def test_nothing_foreign_is_overwritten(checkpoint, calibration, bundle, tmp_path):
    (tmp_path / "profile.json").write_text("mine")
    with pytest.raises(RapidMoEError, match=r"other files, such as profile\.json"):
        quietly(checkpoint, tmp_path, calibration)
    assert contents(tmp_path) == {"profile.json": b"mine"}
    before = contents(bundle)
    with pytest.raises(RapidMoEError, match="a bundle of another calibration text"):
        quietly(checkpoint, bundle, None)
    with pytest.raises(RapidMoEError, match="a bundle of another recipe"):
        quietly(checkpoint, bundle, calibration, "paper")
    assert contents(bundle) == before


@pytest.mark.parametrize("recipe", RECIPES)
def test_empty_and_tiny_vectors_and_an_unvisited_expert_stay_finite(calibration, tmp_path, recipe):
    def edit(tensors):
        moe = "model.layers.0.block_sparse_moe"
        tensors[f"{moe}.input_linear.weight"][0] = 0
        tensors[f"{moe}.input_linear.weight"][1] *= 1e-20
        tensors[f"{moe}.output_linear.weight"][2] *= 1e-25
        tensors[f"{moe}.router.layer.weight"][:] = 0  # every token then takes the same three experts

    quietly(
        tiny.write_checkpoint(tmp_path / "odd", edit=edit, num_hidden_layers=1), tmp_path / "out", calibration, recipe
    )
    opened = Bundle(tmp_path / "out")
    for name, key in (("layer-000.gguf", "base"), ("residual-000.gguf", "residual")):
        vectors = ReferenceDevice().load_base(opened.part(name).experts[key]).vectors
        assert vectors.isfinite().all()
        assert vectors[:2, :, :2].abs().max() < 1e-18
        assert (vectors[3:].abs().sum((1, 2, 3)) > 100).all()
    assert np.isfinite(opened.profile().scores).all()


def poison(tensors):
    tensors["model.layers.0.self_attn.q_proj.weight"][3, 3] = float("nan")


@pytest.mark.parametrize(
    ("edit", "damage", "complaint"),
    [
        (poison, None, "holds NaN"),
        (lambda tensors: tensors.pop("model.norm.weight"), None, "no tensor model.norm.weight"),
        (None, ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (None, ("tokenizer.json", b"{}"), "is not a tokenizer"),
        (None, ("generation_config.json", b'{"eos_token_id": "0"}'), "eos_token_id"),
        (None, ("config.json", b"{"), "is not a JSON object"),
        (None, ("config.json", json.dumps(tiny.CONFIG | {"vocab_size": 400}).encode()), "config.json implies"),
    ],
)
def test_a_damaged_source_is_named(calibration, tmp_path, edit, damage, complaint):
    source = tiny.write_checkpoint(tmp_path / "source", edit=edit, num_hidden_layers=1)
    if damage:
        (source / damage[0]).write_bytes(damage[1])
    with pytest.raises(RapidMoEError, match=complaint):
        quietly(source, tmp_path / "out", calibration)


def test_peak_memory_of_converting_and_evaluating_does_not_grow_with_the_layers(calibration, tmp_path):
    def peak_mb(*args):
        with subprocess.Popen([BIN / "rapidmoe", *args], stderr=subprocess.PIPE, text=True) as process:
            peak = 0
            for _ in process.stderr:  # a child's ru_maxrss starts from its parent's size, so ask /proc
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
        assert process.returncode == 0
        return peak / 1024

    def peaks_mb(layers):
        source = tiny.write_checkpoint(tmp_path / f"in{layers}", num_hidden_layers=layers, intermediate_size=1024)
        converting = peak_mb("convert", source, "--out", tmp_path / f"out{layers}", "--calibration", calibration)
        return np.array([converting, peak_mb("eval", tmp_path / f"out{layers}", "--text", calibration)])

    assert (peaks_mb(24) < peaks_mb(3) + 100).all()  # the 21 more layers are 330 MB in float32
