"""`rapidmoe eval`, held to transformers and to a real server."""

import json
import os
import shutil
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
import torch

from rapidmoe.convert.texts import evaluation_windows
from rapidmoe.quality.policies import comparisons, server_policy
from rapidmoe.quality.sweep import Sweep
from rapidmoe.store.bundle import Bundle

from support import ggufs, tiny
from support.floats import convert_quietly, kl, source_logits, transformers_logits
from support.launch import Server, logits, refused, run

SMALL = ("--windows", 3, "--window-tokens", 101)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / os.fsdecode(b"held out \xe9 $5_$6.txt")
    path.write_text(tiny.noise(900, seed=5))
    return path


@pytest.fixture(scope="module")
def evaluation(bundle, paper_bundle, text):
    done = run(
        "rapidmoe", "eval", bundle, paper_bundle, "--text", text, *SMALL, "--refine", "0,1,3", "--policies", 2, "--json"
    )
    assert done.returncode == 0, done.stderr
    assert "is not calibrated" in done.stderr
    (found,) = json.loads(done.stdout)["evaluations"]
    return found


@pytest.fixture(scope="module")
def result(evaluation):
    def find(recipe, policy, refine=2, phase="mixed"):
        wanted = {"recipe": recipe, "policy": policy, "refine": refine, "phase": phase}
        (found,) = [each for each in evaluation["results"] if wanted.items() <= each.items()]
        return found

    return find


@pytest.mark.parametrize("recipe", ["neuron", pytest.param("paper", marks=pytest.mark.sweep)])
def test_it_reports_what_a_server_gives_against_transformers(request, checkpoint, text, evaluation, result, recipe):
    folder = request.getfixturevalue("bundle" if recipe == "neuron" else "paper_bundle")
    windows = evaluation_windows(Bundle(folder).tokenizer(), text, 3, 101)
    source = torch.cat([transformers_logits(checkpoint, window[:-1]) for window in windows])
    targets = torch.tensor([window[1:] for window in windows]).flatten()
    assert evaluation["source_perplexity"] == pytest.approx(
        float(torch.nn.functional.cross_entropy(source, targets).exp()), rel=1e-4
    )
    with Server(folder, devices="cpu,cpu") as server, server.client() as client:
        for refine in (0, 1, 3):
            served = np.concatenate([logits(client, window, refine=refine) for window in windows])
            scores = [client.score(window, refine=refine) for window in windows]
            found = result(recipe, "dial", refine, "prefill")
            assert found["kl"] == pytest.approx(kl(source, served), rel=1e-3)
            assert found["top1_agreement"] == pytest.approx((served.argmax(1) == source.numpy().argmax(1)).mean())
            assert found["perplexity"] == pytest.approx(np.exp(-np.mean([s.logprobs for s in scores])), rel=1e-4)
            assert found["mean_refined"] == pytest.approx(np.mean([s.usage.mean_refined for s in scores]), rel=1e-5)


def test_cpu_bytes_are_those_of_the_formats(result):
    width, hidden = 150, 256
    for found, an_expert in (
        (result("neuron", "dial", 3, "decode"), 3 * width * (hidden * 2.5 / 8 + 4)),
        (result("paper", "dial", 3, "decode"), 2 * width * 84 + hidden * 144),
        (result("paper", "Q4_K"), (2 * width + hidden) * 144),
    ):
        assert found["cpu_bytes_per_token"] == pytest.approx(tiny.LAYERS * found["mean_refined"] * an_expert)


@pytest.mark.parametrize("recipe", ["neuron", "paper"])
def test_the_policies_spend_alike_and_differ_as_their_names_say(result, recipe):
    static, skipped = result(recipe, "static"), result(recipe, "static, rest skipped")
    for found in (static, skipped):
        assert found["refined_by_layer"] == pytest.approx([2] * tiny.LAYERS, abs=0.001)
    for policy in ("score only", "layer only", "phase only", "phase reversed", "UMIA", "UMIA, averaged rule"):
        assert result(recipe, policy)["mean_refined"] == pytest.approx(2, rel=0.08)
    assert result(recipe, "UMIA")["kl"] != result(recipe, "UMIA, averaged rule")["kl"]


@pytest.mark.parametrize("fixture", ["bundle", "paper_bundle"])
def test_skipping_strays_further_from_full_refinement_than_preserving(request, fixture):
    opened, tokens = Bundle(request.getfixturevalue(fixture)), [tiny.random_tokens(50)]
    policies = comparisons(opened, 1 if opened.recipe.refines_whole_experts else 0.5)
    everything = server_policy(opened.arbiter(), opened.spec.max_refine)
    sweep = Sweep(opened, tokens, 0.5, [everything, policies["static"], policies["static, rest skipped"]])
    full, preserved, skipped = (lane.hidden for lane in sweep.run(lambda *_: None).lanes)
    assert (preserved - full).norm() < 0.9 * (skipped - full).norm()


def test_the_ablation_trades_quality_for_bytes(result):
    whole, split, umia, residual = (
        result("paper", name) for name in ("Q4_K", "Q4_K, static split", "Q4_K, UMIA split", "UMIA")
    )
    assert whole["kl"] < split["kl"] < result("paper", "static")["kl"]
    assert whole["kl"] < result("paper", "dial", 3, "prefill")["kl"] < result("paper", "dial", 0, "prefill")["kl"] / 5
    assert residual["cpu_bytes_per_token"] < 0.8 * umia["cpu_bytes_per_token"] < 0.6 * whole["cpu_bytes_per_token"]
    assert result("paper", "phase only")["second_half_kl"] > result("paper", "phase reversed")["second_half_kl"]


def test_it_prints_tables_and_draws(bundle, text, tmp_path, result):
    done = run("rapidmoe", "eval", bundle, "--text", text, *SMALL, "--refine", "1,3", "--plot", tmp_path / "q.SVG")
    assert f"| neuron | 1 | both  | {result('neuron', 'dial', 1, 'decode')['kl']:.4f} ±" in done.stdout
    assert f"| 6         | {result('neuron', 'dial', 1, 'decode')['refined_by_layer'][6]:.2f} " in done.stdout
    assert "$6.txt, neuron: 7 of 7" in done.stderr
    assert ElementTree.parse(tmp_path / "q.SVG").getroot().tag.endswith("svg")


@pytest.mark.slow
def test_a_converted_model_may_be_named_and_a_moved_source_is_asked_for(calibration, text, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "mon modèle %20", num_hidden_layers=1, tie_word_embeddings=True)
    assert "--recipe paper" in refused("rapidmoe", "eval", source, "--recipe", "paper", "--text", text)
    converted = run("rapidmoe", "convert", source, "--recipe", "paper", "--calibration", calibration)
    by_name = run(
        "rapidmoe", "eval", source, "--recipe", "paper", "--text", text, "--refine", 3, "--plot", tmp_path / "q.png"
    )
    assert "| paper " in by_name.stdout
    assert "±" not in by_name.stdout
    assert "long enough for only 1 of the windows" in by_name.stderr
    moved = shutil.move(source, tmp_path / "moved")
    folder = converted.stderr.rpartition("--model ")[2].strip().strip("'")
    assert "--source" in refused("rapidmoe", "eval", folder, "--text", text)
    assert run("rapidmoe", "eval", folder, "--text", text, "--refine", 3, "--source", moved).stdout == by_name.stdout


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["--refine", "1,7"], "--refine must be from 0 to 6"),
        (["--refine", "1;2"], "not a list of numbers"),
        (["--policies", "nan"], "--policies must be from 0 to 6"),
        (["--plot", "q.txt"], "must end in"),
        (["--plot", "/no/such/q.png"], "Cannot write the plot"),
        (["--text", "/dev/null"], "has 0 tokens"),
        (["--recipe", "paper"], "has the neuron recipe"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_refused_before_any_work(bundle, text, args, complaint):
    message = refused("rapidmoe", "eval", bundle, "--text", text, *args)
    assert complaint in message
    assert "of 7" not in message


def test_another_model_is_not_taken_for_the_source(bundle, text, tmp_path):
    other = tiny.write_checkpoint(tmp_path / "other", seed=1)
    assert "was not converted from" in refused("rapidmoe", "eval", bundle, "--text", text, "--source", other)


@pytest.mark.slow
def test_a_bundle_from_a_gguf_is_measured_against_the_original_beside_that_gguf(models, calibration, text, tmp_path):
    def quantize(tensors):
        kind = gguf.GGMLQuantizationType.Q4_0
        tensors |= {name: (gguf.quantize(tensor, kind), kind) for name, tensor in tensors.items() if "exps" in name}

    original = models["deepseek_v2"]
    source = ggufs.write_gguf(original, tmp_path / "m.gguf", edit=quantize)
    folder = convert_quietly(source, tmp_path / "out", calibration, "paper")
    command = (
        "rapidmoe",
        "eval",
        folder,
        "--text",
        text,
        "--windows",
        1,
        "--window-tokens",
        101,
        "--json",
        "--policies",
        2,
    )
    (found,) = json.loads(run(*command, "--reference", original).stdout)["evaluations"]
    (window,) = evaluation_windows(Bundle(folder).tokenizer(), text, 1, 101)
    expected = transformers_logits(original, window[:-1])
    assert found["source_kl"] == pytest.approx(kl(expected, source_logits(source, window[:-1])), rel=1e-2)
    with Server(folder) as server, server.client() as client:
        assert found["results"][0]["kl"] == pytest.approx(kl(expected, logits(client, window)), rel=1e-3)
    assert "is not a form of" in refused(*command, "--reference", models["qwen3"])


def test_damage_to_a_later_bundle_is_found_before_any_work(bundle, paper_bundle, text, tmp_path):
    copy = shutil.copytree(paper_bundle, tmp_path / "copy")
    (copy / "residual-006.gguf").write_bytes((copy / "residual-005.gguf").read_bytes())
    message = refused("rapidmoe", "eval", bundle, copy, "--text", text)
    assert "residual-006.gguf does not match" in message
    assert "of 7" not in message
