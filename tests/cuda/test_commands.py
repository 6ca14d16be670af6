"""The real commands and processes."""

import gc
import json
import os
import re

import psutil
import pytest
import torch

from rapidmoe.client import RequestError
from rapidmoe.launch.hardware.preflight import check_gpus
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.blocks import Q4_K

from support import tiny
from support.cuda import CHILD_ENVIRONMENT, REAL, only_simulated
from support.floats import convert_quietly, kl
from support.hub import serving
from support.launch import Launcher, logits, nvml_stand_in, refused, run
from support.synthetic import config_of

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(900)]
SMALL = {"intermediate_size": 16, "num_local_experts": 3, "num_experts_per_tok": 2}


def with_gpus(folder, count):
    """The environment for a command. A real GPU stands alone, and this process first lets go of its memory."""
    gc.collect()
    torch.cuda.empty_cache()
    return {} if REAL else CHILD_ENVIRONMENT | nvml_stand_in(folder) | {"CUDA_VISIBLE_DEVICES": count}


def test_a_launch_on_gpus_answers_as_one_on_the_cpu_and_names_a_dead_cpu_worker(tmp_path, calibration):
    source = tiny.write_checkpoint(tmp_path / "source", num_hidden_layers=3, **SMALL)
    bundle, tokens = convert_quietly(source, tmp_path / "bundle", calibration), tiny.random_tokens(12)
    request = {
        "tokens": tokens,
        "max_tokens": 4,
        "temperature": 0,
        "ignore_eos": True,
        "refine": 4,
    }  # It reads everything.
    with Launcher(bundle, "--gpus", 0) as server, server.client() as client:
        expected, answer = logits(client, tokens, refine=4), client.generate(**request)
    devices, environment = "cuda:0,cuda:0" if REAL else "cuda:0,cuda:1", with_gpus(tmp_path, "1,2")
    with Launcher(bundle, "--devices", devices, "--context", 16, env=environment) as server, server.client() as client:
        assert "eagerly" not in server.log
        assert kl(expected, logits(client, tokens, refine=4)) < 0.003
        assert client.generate(**request) == answer
        *gpus, cpu = client.status().workers
        assert (gpus[0].device, gpus[0].threads) == ("cuda:0", 1)
        psutil.Process(cpu.pid).kill()
        with pytest.raises(RequestError):
            client.generate(**request)
        assert server.process.wait(20) == 1
        assert "CPU worker" in server.log.splitlines()[-1]


@pytest.mark.parametrize("gpus", [0, pytest.param("auto", marks=pytest.mark.sweep)])
def test_convert_uses_a_gpu_unless_told_not_to(tmp_path, calibration, gpus):
    source = tiny.write_checkpoint(tmp_path / "source", num_hidden_layers=1, **SMALL)
    arguments = source, "--out", tmp_path / "out", "--calibration", calibration, "--gpus", gpus
    done = run("rapidmoe", "convert", *arguments, env=os.environ | with_gpus(tmp_path, "2"))
    assert done.returncode == 0, done.stderr
    assert ("Converting on cuda:" in done.stderr) == (gpus == "auto")


def test_a_launch_tests_its_gpu_converts_on_it_lets_go_of_it_and_serves_though_graphs_fail(tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", num_hidden_layers=1, **SMALL)
    no_graphs = {"RAPIDMOE_EAGER": "1"} if REAL else {"SIMULATED_FAULTS": "capture"}
    with Launcher(source, "--gpus", 1, "--context", 8, env=with_gpus(tmp_path, "2") | no_graphs) as server:
        assert re.search("(?s)Testing cuda:0.*eagerly.*Converting on cuda:0", server.log)
        assert server.log.count("Testing cuda:0") == 1
        assert not [mapping for mapping in server.process.memory_maps() if "libtorch" in mapping.path]
        with server.client() as client:
            assert len(client.generate(tokens=[5, 6], max_tokens=3, ignore_eos=True).tokens) == 3


@only_simulated
def test_a_gpu_that_fails_its_self_test_is_refused_before_a_weight_is_fetched(tmp_path):
    with serving(tmp_path) as hub:
        tiny.write_checkpoint(hub.root / "a/b", num_hidden_layers=1, **SMALL)
        environment = hub.env | with_gpus(tmp_path, "2") | {"SIMULATED_FAULTS": "no kernels"}
        message = refused("rapidmoe-launch", "--model", "a/b", env=environment)
        assert "config.json" in hub.sent
        assert "model.safetensors" not in hub.sent
    assert re.search("cuda:0 failed its self-test .* no kernel image .* --gpus 0", message)


@only_simulated
def test_a_gpu_whose_graphs_crash_the_self_test_is_tested_again_without_them(monkeypatch):
    for name, value in (CHILD_ENVIRONMENT | {"SIMULATED_FAULTS": "crash"}).items():
        monkeypatch.setenv(name, value)
    (checkup,) = check_gpus(
        ["cuda:0"], ModelSpec(config_of(tiny.CONFIG | SMALL), "exact", ((Q4_K,) * 3,) * tiny.LAYERS)
    )
    assert (checkup.fault, checkup.eager_because) == (None, "stream flags or graphs crashed the self-test")


@pytest.mark.sweep  # Its self-test takes over a minute on a simulated GPU, and test_selftest.py runs that too.
def test_the_doctor_measures_and_tests_a_gpu(tmp_path):
    environment = os.environ | with_gpus(tmp_path, "0") | {"CUDA_VISIBLE_DEVICES": "0"}
    done = run("rapidmoe", "doctor", "--json", env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    (gpu,) = json.loads(done.stdout)["gpus"]
    assert (gpu["fault"], gpu["eager_because"]) == (None, None)
    assert min(gpu[f"{name}_bytes_per_s"] for name in ("memory", "upload", "download")) > 0
