import errno
import fcntl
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

from rapidmoe.convert import neuron
from rapidmoe.convert.codebooks import BASE
from rapidmoe.convert.pipeline import convert
from rapidmoe.convert.quantize import error_feedback, quantize
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.layers.common.spec import total_bytes
from rapidmoe.moe.recipes import NEURON, PAPER, SPLIT_RECIPES
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import Bundle

from support import published, tiny
from support.floats import convert_quietly, neurons_of, open_model, source_logits
from support.kernels import make_host
from support.launch import BIN, refused, run
from support.synthetic import config_of


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start(source, out, calibration):
    command = [BIN / "rapidmoe", "convert", source, "--out", out, "--calibration", calibration]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_base_and_residual_rebuild_the_source_as_closely_as_their_codebooks_allow(checkpoint, bundle):
    opened, reference = Bundle(bundle), ReferenceDevice()
    part = opened.part("layer-003.gguf")
    base = reference.experts.load_base(part.experts["base"]).vectors
    first, second = (reference.experts.load_base(stage).vectors for stage in opened.residuals(3))
    assert not (first + second)[base.abs().sum((2, 3)) == 0].any()
    source = neurons_of(open_model(checkpoint), 3)
    kept = base.abs().sum((2, 3)) == 0
    assert np.array_equal(source[kept], part.arrays["experts.kept_vectors"])
    assert np.array_equal(kept.nonzero()[:, 0], part.arrays["experts.kept_owners"])
    rotated = reference.experts.rotate(source, torch.tensor(part.arrays["experts.signs"]))[~kept]
    base_error, first_error, second_error = (
        (x[~kept] - rotated).square().sum((0, 2)) / rotated.square().sum((0, 2))
        for x in (base, base + first, base + first + second)
    )
    assert base_error[2] == pytest.approx(BASE.error, rel=0.03)
    assert first_error[2] < 0.01
    assert (first_error < base_error / 8).all()  # feedback leaves gate and up more error, where inputs rarely go
    assert (second_error < first_error / 4).all()


def test_the_stock_gguf_package_rebuilds_the_source_from_a_paper_bundle(checkpoint, paper_bundle):
    files = (gguf.GGUFReader(paper_bundle / f"{name}-003.gguf") for name in ("layer", "residual"))
    stored = {tensor.name: tensor for file in files for tensor in file.tensors}
    source = neurons_of(open_model(checkpoint), 3)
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


def test_at_deepseek_v3s_shape_a_neuron_base_is_under_1_8_bits_and_its_residual_smaller_than_the_papers():
    config = config_of(published.DEEPSEEK_V3, num_hidden_layers=1, first_k_dense_replace=0)
    base = total_bytes(NEURON.device_tensors(config.expert_shape))
    residual = total_bytes(NEURON.host_tensors(config.expert_shape, stage=1))
    assert 1.75 < 8 * base / config.expert_weights < 1.80
    assert residual < 0.8 * total_bytes(PAPER.host_tensors(config.expert_shape, stage=1))


@pytest.mark.parametrize("decades", [0, 1.5], ids=["white inputs", "correlated inputs"])
def test_from_two_samples_a_dimension_error_feedback_does_no_harm(decades):
    mixing = torch.linalg.qr(torch.randn(512, 512)).Q * torch.logspace(0, -decades, 512)[:, None]
    seen, vectors = torch.randn(1024, 512) @ mixing, torch.randn(400, 512)
    feedback = error_feedback(neuron.regularize(seen.T @ seen / 1024, seen), BASE)
    plain, fed = (
        ((vectors - quantize(make_host().stream, vectors, BASE, used).values) @ mixing.T).square().mean()
        for used in (None, feedback)
    )
    assert fed < (0.8 if decades else 1.005) * plain


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.sweep)])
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
        convert_quietly(other, tmp_path, calibration)
    assert contents(tmp_path) == before

    resumed = run("rapidmoe", "convert", checkpoint, "--out", tmp_path, "--calibration", calibration)
    assert "layers: 1 of" not in resumed.stderr
    assert contents(tmp_path) == contents(bundle)


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_same_command_resumes(checkpoint, calibration, bundle, tmp_path):
    command = "rapidmoe", "convert", checkpoint, "--out", tmp_path, "--calibration", calibration
    message = refused(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)))
    assert "the same command resumes" in message
    assert run(*command).returncode == 0
    assert contents(tmp_path) == contents(bundle)


def test_too_little_disk_is_refused_before_any_work(checkpoint, calibration, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(RapidMoEError, match=r"needs .* GB more"):
        convert_quietly(checkpoint, tmp_path, calibration)
    assert not list(tmp_path.glob("*.gguf"))


@pytest.mark.slow
def test_two_conversions_into_one_folder_take_turns(checkpoint, calibration, bundle, tmp_path):
    with start(checkpoint, tmp_path, calibration) as first, start(checkpoint, tmp_path, calibration) as second:
        logs = first.communicate()[1] + second.communicate()[1]
    assert (first.returncode, second.returncode) == (0, 0)
    assert logs.count("layers: 3 of") == 1
    assert contents(tmp_path) == contents(bundle)


def test_nothing_foreign_is_overwritten(checkpoint, calibration, bundle, tmp_path):
    (tmp_path / "profile.json").write_text("mine")
    with pytest.raises(RapidMoEError, match=r"other files, such as profile\.json"):
        convert_quietly(checkpoint, tmp_path, calibration)
    assert contents(tmp_path) == {"profile.json": b"mine"}
    before = contents(bundle)
    with pytest.raises(RapidMoEError, match="a bundle of another calibration text"):
        convert_quietly(checkpoint, bundle, None)
    with pytest.raises(RapidMoEError, match="a bundle of another recipe"):
        convert_quietly(checkpoint, bundle, calibration, "paper")
    assert contents(bundle) == before


@pytest.mark.parametrize("recipe", SPLIT_RECIPES)
def test_empty_and_tiny_vectors_and_an_unvisited_expert_stay_finite(calibration, tmp_path, recipe):
    def edit(tensors):
        moe = "model.layers.0.block_sparse_moe"
        tensors[f"{moe}.input_linear.weight"][0] = 0
        tensors[f"{moe}.input_linear.weight"][1] *= 1e-20
        tensors[f"{moe}.output_linear.weight"][2] *= 1e-25
        tensors[f"{moe}.router.layer.weight"][:] = 0  # every token then takes the same three experts

    convert_quietly(
        tiny.write_checkpoint(tmp_path / "odd", edit=edit, num_hidden_layers=1), tmp_path / "out", calibration, recipe
    )
    opened = Bundle(tmp_path / "out")
    for name, key in (("layer-000.gguf", "base"), ("residual-000.gguf", "residual")):
        vectors = ReferenceDevice().experts.load_base(opened.part(name).experts[key]).vectors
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
        (None, ("generation_config.json", b'{"eos_token_id": "end"}'), "eos_token_id"),
        (None, ("config.json", b"{"), "is not a JSON object"),
        (None, ("config.json", json.dumps(tiny.CONFIG | {"vocab_size": 400}).encode()), "the config implies"),
    ],
)
def test_a_damaged_source_is_named(calibration, tmp_path, edit, damage, complaint):
    source = tiny.write_checkpoint(tmp_path / "source", edit=edit, num_hidden_layers=1)
    if damage:
        (source / damage[0]).write_bytes(damage[1])
    with pytest.raises(RapidMoEError, match=complaint):
        convert_quietly(source, tmp_path / "out", calibration)


def peak_mb(*args):
    with subprocess.Popen([BIN / "rapidmoe", *args], stderr=subprocess.PIPE, text=True) as process:
        peak = 0
        for _ in process.stderr:  # a child's ru_maxrss starts from its parent's size, so ask /proc
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
    assert process.returncode == 0
    return peak / 1024


@pytest.mark.slow
def test_peak_memory_grows_with_neither_the_layers_nor_the_experts(calibration, tmp_path):
    def peaks_mb(name, evaluate=True, **shape):
        source, out = tiny.write_checkpoint(tmp_path / name, intermediate_size=1024, **shape), tmp_path / f"{name}.out"
        converting = peak_mb("convert", source, "--out", out, "--calibration", calibration)
        return np.array([converting, peak_mb("eval", out, "--text", calibration) if evaluate else 0])

    few, deep = peaks_mb("few", num_hidden_layers=2), peaks_mb("deep", num_hidden_layers=14)
    wide = peaks_mb("wide", evaluate=False, num_hidden_layers=1, num_local_experts=160)
    assert (deep < few + 100).all()  # the 12 more layers are 190 MB in float32
    assert wide[0] < few[0] + 50  # that layer is 500 MB in float32, and 70 MB as codes


def test_the_source_is_read_a_piece_at_a_time_to_the_same_result(models, calibration, tmp_path, monkeypatch):
    tokens = tiny.random_tokens(300)
    whole, expected = (
        convert_quietly(models["deepseek_v3"], tmp_path / "whole", calibration, narrow_matrices=False),
        source_logits(models["deepseek_v3"], tokens),
    )
    monkeypatch.setattr("rapidmoe.weights.lazy_tensor._CHUNK_WEIGHTS", 10_000)
    monkeypatch.setattr("rapidmoe.weights.parallel._TASK_BYTES", 9000)
    monkeypatch.setattr("rapidmoe.convert.observe._GROUP_ROWS", 50)
    torch.testing.assert_close(source_logits(models["deepseek_v3"], tokens), expected, atol=2e-4, rtol=0)
    pieces = convert_quietly(models["deepseek_v3"], tmp_path / "pieces", calibration, narrow_matrices=False)
    for name in ("embedding.gguf", "head.gguf", "layer-000.gguf"):
        assert (pieces / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.parametrize("recipe", SPLIT_RECIPES)
def test_each_expert_is_read_once(calibration, tmp_path, monkeypatch, recipe):
    model, reads = open_model(tiny.write_checkpoint(tmp_path / "source", num_hidden_layers=1)), []
    read_expert = model.read_expert
    monkeypatch.setattr(model, "read_expert", lambda *which: reads.append(which) or read_expert(*which))
    convert(model, None, tmp_path / "out", recipe, calibration, lambda *_: None)
    assert reads == [(0, expert) for expert in range(model.config.num_experts)]


def test_the_kept_neurons_are_those_with_the_largest_outputs(calibration, tmp_path):
    def edit(tensors):
        tensors["model.layers.0.block_sparse_moe.output_linear.weight"][[1, -1], :, 10:30] *= 1000

    source = tiny.write_checkpoint(tmp_path / "source", edit=edit, num_hidden_layers=1)
    arrays = Bundle(convert_quietly(source, tmp_path / "out", calibration)).part("layer-000.gguf").arrays
    strongest = neurons_of(open_model(source), 0)[[1, -1], 10:30].flatten(0, 1).numpy()
    assert {neuron.tobytes() for neuron in strongest} <= {neuron.tobytes() for neuron in arrays["experts.kept_vectors"]}


def test_a_conversion_resumes_after_a_dense_layer(models, calibration, tmp_path):
    def interrupt(stage, done, total):
        if done == 1:
            raise KeyboardInterrupt

    model, steps = open_model(models["deepseek_v2"]), []
    with pytest.raises(KeyboardInterrupt):
        convert(model, None, tmp_path / "a", "neuron", calibration, interrupt)
    convert(model, None, tmp_path / "a", "neuron", calibration, lambda _, done, __: steps.append(done))
    assert steps == [1, 2, 3]
    assert contents(tmp_path / "a") == contents(convert_quietly(models["deepseek_v2"], tmp_path / "b", calibration))


def test_a_disk_without_locks_gets_a_warning(calibration, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    Bundle(convert_quietly(tiny.write_checkpoint(tmp_path / "in", num_hidden_layers=1), tmp_path / "out", calibration))
    assert "has no locks" in caplog.text
