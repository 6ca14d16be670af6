"""`rapidmoe calibrate`, and what a server makes of its result."""

import json
import logging
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.quality import calibrate as calibrating
from rapidmoe.quality.calibrate import Goal, calibrate
from rapidmoe.quality.latency import Latency
from rapidmoe.quality.policies import Setting, in_phase, server_policy
from rapidmoe.quality.sweep import Sweep
from rapidmoe.store.bundle import Bundle

from support import ggufs, tiny
from support.floats import convert_quietly, kl
from support.launch import BIN, Server, logits, refused, run

TOKENS = tiny.random_tokens(200)


def quiet(*_):
    pass


@pytest.fixture(params=["bundle", pytest.param("paper_bundle", marks=pytest.mark.sweep)])
def either(request, tmp_path):
    return shutil.copytree(request.getfixturevalue(request.param), tmp_path / "copy")


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle, tmp_path / "copy")


@pytest.fixture(scope="module")
def calibrated(bundle, calibration, tmp_path_factory):
    folder = shutil.copytree(bundle, tmp_path_factory.mktemp("calibrated") / "copy")
    done = run("rapidmoe", "calibrate", folder, "--refine", 1.2, "--calibration", calibration)
    assert done.returncode == 0, done.stderr
    return folder


def swept_logits(bundle, policy):
    sweep = Sweep(bundle, [TOKENS[:-1]], 0.5, [policy]).run(quiet)
    return sweep.harness.head()(sweep.lanes[0].hidden).numpy()


def test_the_next_launch_refines_what_was_asked_in_both_phases(calibrated):
    tokens = Bundle(calibrated).tokenizer().encode(tiny.noise(400, seed=3))
    with Server(calibrated, gpus=0) as server, server.client() as client:
        assert client.status().refine == 1.2
        for phase in ("prefill", "decode"):
            assert client.score(tokens, phase=phase).usage.mean_refined == pytest.approx(1.2, rel=0.05)
    assert not (calibrated / "calibrating").exists()


def test_a_setting_prints_as_it_did_when_the_first_release_named_its_checkpoints():
    released = "Setting(prefill=0, decode=inf, rule='token', skip_rest=False, whole=False, all_prompt=False)"
    assert repr(Setting(prefill=0, decode=np.inf)) == released


def test_a_layers_kl_is_that_of_leaving_it_alone_at_its_base(calibrated, calibration):
    opened = Bundle(calibrated)
    tokens = opened.tokenizer().encode(calibration.read_text())
    sequences = [tokens[start : start + 256] for start in range(0, len(tokens), 512)]

    def predict(rough):
        policy = tuple(Setting(*[np.inf if layer == rough else 0] * 2) for layer in range(tiny.LAYERS))
        sweep = Sweep(opened, sequences, 1, [policy]).run(quiet)
        return sweep.harness.head()(sweep.lanes[0].hidden)

    for layer in (0, 4):
        assert opened.calibration().layer_kl[layer] == pytest.approx(kl(predict(None), predict(layer)), rel=1e-3)


@pytest.mark.parametrize("recipe", ["neuron", "paper"])
def test_refinement_moves_to_the_layer_that_matters_and_kl_falls(calibration, tmp_path, recipe):
    def edit(tensors):
        for layer in (0, 2):
            tensors[f"model.layers.{layer}.block_sparse_moe.output_linear.weight"] /= 10

    source = tiny.write_checkpoint(tmp_path / "source", edit=edit, num_hidden_layers=3)
    convert_quietly(source, tmp_path / "out", calibration, recipe)
    opened = Bundle(tmp_path / "out")
    candidates = calibrate(opened, Goal(refine=0.75), "token", calibration, quiet)
    (without_factors,) = [each for each in candidates if each.exponent == 0]
    assert candidates[0].loss < 0.7 * without_factors.loss
    assert opened.profile() == candidates[0].profile
    refined = Sweep(opened, [TOKENS], 1, [server_policy(opened.arbiter(), 0.75)]).run(quiet).refined[0].mean(1)
    assert refined[1] > 3 * max(refined[0], refined[2])


@pytest.mark.slow
def test_a_tight_tpot_makes_decode_refine_less_and_the_server_obeys(either, calibration, monkeypatch):
    machine = Latency(knee=0.5, eta=0.15, sigma=0.2, prefill_s=1e-3, decode_s=0.01)
    monkeypatch.setattr(calibrating, "measure_latency", lambda *_: machine)
    ttft_s, tpot_s = machine.ttft([1.5] * tiny.LAYERS, 512), machine.tpot([1.3] * tiny.LAYERS)
    opened = Bundle(either)
    best, *_ = calibrate(opened, Goal(ttft_s=ttft_s, tpot_s=tpot_s), "token", calibration, quiet)
    assert best.times == pytest.approx((ttft_s, tpot_s), rel=0.04)
    assert best.profile.decode_factor > 1
    with Server(either, devices="cpu") as server, server.client() as client:
        for phase, refined in (("prefill", 1.5), ("decode", 1.3)):
            assert client.score(TOKENS, phase=phase).usage.mean_refined == pytest.approx(refined, rel=0.08)
            expected = swept_logits(
                opened, in_phase(server_policy(opened.arbiter(best.profile), best.profile.default_refine), phase)
            )
            np.testing.assert_array_equal(logits(client, TOKENS, phase=phase), expected)


@pytest.mark.slow
def test_the_averaged_rule_is_served_as_it_is_evaluated(either, calibration):
    assert (
        run(
            "rapidmoe", "calibrate", either, "--refine", 1.5, "--rule", "averaged", "--calibration", calibration
        ).returncode
        == 0
    )
    opened = Bundle(either)
    policy = in_phase(server_policy(opened.arbiter(), opened.profile().default_refine), "prefill")
    refined = Sweep(opened, [TOKENS[:-1]], 0.5, [policy]).run(quiet).refined[0]
    first_stage_only = Bundle(either)  # How many of a token's vectors go on to the second stage is not averaged.
    first_stage_only.spec = opened.spec._replace(second_stage_layers=())
    passing = Sweep(first_stage_only, [TOKENS[:-1]], 0.5, [policy]).run(quiet).refined[0]
    assert (passing == passing[:, :1]).all()
    assert refined.mean() == pytest.approx(1.5, rel=0.15)
    with Server(either, devices="cpu,cpu") as server, server.client() as client:
        np.testing.assert_array_equal(logits(client, TOKENS), swept_logits(opened, policy))
        assert len(client.generate(tokens=TOKENS, max_tokens=5, ignore_eos=True).tokens) == 5


def test_a_candidate_that_overspends_is_not_kept_for_its_lower_kl(
    paper_bundle, calibration, tmp_path, caplog, monkeypatch
):
    """A few prompts under the averaged rule give tables of coarse steps, which the counts then miss."""
    monkeypatch.setattr(logging.getLogger("rapidmoe"), "propagate", True)
    opened = Bundle(shutil.copytree(paper_bundle, tmp_path / "copy"))
    kept, *others = calibrate(opened, Goal(refine=0.75), "averaged", calibration, quiet)
    assert any(other.loss < kept.loss and other.refined[0] > 0.9 for other in others)
    assert max(kept.refined) == min(max(each.refined) for each in (kept, *others))
    assert ("exceeds the target" in caplog.text) == (max(kept.refined) > 0.75 * 1.03)


def test_a_target_that_nothing_meets_is_refused_with_what_could_be_met(copy, calibration):
    before = sorted(copy.iterdir())
    message = refused(
        "rapidmoe", "calibrate", copy, "--tpot", 1e-7, "--prompt-tokens", 40, "--calibration", calibration
    )
    assert re.search(r"No setting can meet this target.* [\d.e-]+ s to the first token of a 40-token", message)
    assert sorted(copy.iterdir()) == before


@pytest.mark.slow
def test_a_loose_target_refines_everything_and_does_not_weigh_the_layers_again(calibrated, calibration, tmp_path):
    copy = shutil.copytree(calibrated, tmp_path / "copy")
    done = run("rapidmoe", "calibrate", copy, "--ttft", 1000, "--tpot", 1000, "--calibration", calibration)
    assert re.search(r"r\* [\d.]+, eta [\d.]+, sigma", done.stderr)
    assert "Weighing" not in done.stderr
    assert Bundle(copy).profile().default_refine == pytest.approx(tiny.FULL_REFINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "stage"),
    [
        pytest.param(signal.SIGKILL, "Weighing the layers", marks=pytest.mark.sweep),
        (signal.SIGINT, "Judging the candidates"),
    ],
)
def test_an_interrupted_calibration_changes_nothing_and_resumes_to_the_same_bytes(
    copy, calibrated, calibration, number, stage
):
    command = "calibrate", copy, "--refine", "1.2", "--calibration", calibration
    with subprocess.Popen([BIN / "rapidmoe", *command], stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if f"{stage}: 2 of" in line)
        first.send_signal(number)
        assert "Traceback" not in first.stderr.read()
    assert Bundle(copy).profile() == Bundle(copy).converted_profile()
    resumed = run("rapidmoe", *command)
    assert f"{stage}: 0 of" not in resumed.stderr
    assert (copy / "calibration.json").read_bytes() == (calibrated / "calibration.json").read_bytes()


def test_a_damaged_or_foreign_calibration_is_named_and_can_be_replaced(calibrated, paper_bundle, calibration, tmp_path):
    text, copy = (calibrated / "calibration.json").read_text(), shutil.copytree(calibrated, tmp_path / "copy")
    (copy / "calibration.json").write_text(json.dumps(json.loads(text)), "utf-8-sig")
    assert Bundle(copy).profile() == Bundle(calibrated).profile()
    foreign = shutil.copytree(paper_bundle, tmp_path / "foreign")
    for folder, held in (
        (foreign, text),
        (copy, text[:99]),
        (copy, text.replace('"default_refine": 1.2', '"default_refine": 1')),
    ):
        (folder / "calibration.json").write_text(held)
        with pytest.raises(RapidMoEError, match="damaged, or belongs to another bundle"):
            Bundle(folder).profile()
    calibrate(Bundle(copy), Goal(refine=1.2), "token", calibration, quiet)
    assert (copy / "calibration.json").read_text() == text


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["--refine", 7], "from 0 to 6"),
        (["--refine", 1, "--tpot", 1], "not both"),
        (["--prompt-tokens", 99], "goes with --ttft"),
        (["--ttft", 0], "not a time"),
        (["--tpot", "nan"], "not a time"),
        (["--calibration", "/dev/null"], "has 0 tokens"),
    ],
)
@pytest.mark.slow
def test_a_mistake_gets_its_cause(copy, args, complaint):
    assert complaint in refused("rapidmoe", "calibrate", copy, *args)


@pytest.mark.slow
def test_dense_layers_are_run_and_timed_but_get_no_thresholds(models, calibration, tmp_path):
    opened = Bundle(convert_quietly(models["deepseek_v3"], tmp_path, calibration))
    assert (
        min((timed := calibrating.measure_latency(opened, TOKENS[:20], quiet)).dense_prefill_s, timed.dense_decode_s)
        > 0
    )
    calibrate(opened, Goal(refine=2), "token", calibration, quiet)
    assert len(opened.calibration().layer_kl) == len(opened.profile().layer_factors) == 2
    with Server(tmp_path, devices="cpu,cpu,cpu") as server, server.client() as client:
        np.testing.assert_array_equal(
            logits(client, TOKENS), swept_logits(opened, in_phase(server_policy(opened.arbiter(), 2), "prefill"))
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "from_gguf"),
    [
        ("qwen3_5", "neuron", True),
        pytest.param("qwen3_next", "paper", False, marks=pytest.mark.sweep),
        ("deepseek_v4", "neuron", False),
        pytest.param("qwen3_8", "paper", False, marks=pytest.mark.sweep),
        *(
            pytest.param(name, "neuron", False, marks=pytest.mark.sweep)
            for name in ("glm4", "glm4_lite", "minimax", "kimi_k25", "glm5", "glm5_flash", "qwen3_8", "gpt_oss")
        ),
    ],
)
def test_each_kind_of_model_is_calibrated_and_evaluated_as_it_is_served(
    models, calibration, tmp_path, name, recipe, from_gguf
):
    source = ggufs.write_gguf(models[name], tmp_path / "model.gguf") if from_gguf else models[name]
    opened = Bundle(convert_quietly(source, tmp_path / "bundle", calibration, recipe))
    assert calibrating.measure_latency(opened, TOKENS[:20], quiet).decode_s > 0
    calibrate(opened, Goal(refine=2), "token", calibration, quiet)
    with Server(opened.folder) as server, server.client() as client:
        np.testing.assert_array_equal(
            logits(client, TOKENS), swept_logits(opened, in_phase(server_policy(opened.arbiter(), 2), "prefill"))
        )
    small = "--windows", 2, "--window-tokens", 60
    top_k = opened.config.top_k
    done = run("rapidmoe", "eval", opened.folder, "--text", calibration, *small, "--refine", f"0,{top_k}", "--json")
    assert done.returncode == 0, done.stderr
    (evaluation,) = json.loads(done.stdout)["evaluations"]
    kl_by_refine = {result["refine"]: result["kl"] for result in evaluation["results"]}
    assert 0 < kl_by_refine[top_k] < kl_by_refine[0] / 5
