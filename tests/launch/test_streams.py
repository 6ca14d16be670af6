"""Whole commands on models that have several residual streams, and whose layers carry other values beside them."""

import subprocess

import pytest

from rapidmoe.store.bundle import Bundle

from support import tiny
from support.floats import convert_quietly, kl
from support.launch import BIN, Launcher, logits, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["deepseek_v4", pytest.param("qwen3_8", marks=pytest.mark.sweep)])
def source(request, models):
    return models[request.param]


@pytest.fixture(scope="module")
def converted(source, calibration, tmp_path_factory):
    folder = convert_quietly(source, tmp_path_factory.mktemp("streams"), calibration)
    config = Bundle(folder).config
    assert config.residual.streams > 1
    assert config.intermediate_widths.carried
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_killed_conversion_resumes_to_the_same_bytes(source, converted, calibration, tmp_path):
    arguments = "convert", source, "--out", tmp_path, "--calibration", calibration
    with subprocess.Popen([BIN / "rapidmoe", *arguments], stderr=subprocess.PIPE, text=True) as first:
        next(line for line in first.stderr if "layers: 1 of" in line)
        first.kill()
    assert contents(tmp_path).keys() != contents(converted).keys()
    resumed = run("rapidmoe", *arguments)
    assert resumed.returncode == 0, resumed.stderr
    assert "layers: 0 of" not in resumed.stderr
    assert contents(tmp_path) == contents(converted)


def test_streamed_prefill_over_two_workers_equals_ordinary_prefill(converted):
    tokens = tiny.random_tokens(600)  # A streamed chunk of this length runs in two pieces.
    everything = Bundle(converted).spec.full_refine
    flags = "--devices", "cpu,cpu", "--expert-cache", 0.5, "--stream-prefill", 550
    with Launcher(converted, *flags) as server, server.client() as client:
        assert client.score(tokens).usage.mean_refined == pytest.approx(everything)
        streamed = logits(client, tokens)
        # A request that says how much to refine is not streamed.
        ordinary, rough = (logits(client, tokens, refine=refine) for refine in (everything, 0))
    assert kl(ordinary, streamed) < kl(ordinary, rough) / 20
