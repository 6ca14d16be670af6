"""The real commands and processes."""

import gc
import json
import os

import psutil
import pytest
import torch

from rapidmoe.client import RequestError

from support import tiny
from support.cuda import CHILD_ENVIRONMENT, REAL
from support.floats import convert_quietly, kl
from support.launch import Server, logits, nvml_stand_in, run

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
    request = {"tokens": tokens, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "refine": 2}
    with Server(bundle, "--gpus", 0) as server, server.client() as client:
        expected, answer = logits(client, tokens, refine=2), client.generate(**request)
    devices, environment = "cuda:0,cpu" if REAL else "cuda:0,cuda:1", with_gpus(tmp_path, "1,2")
    with Server(bundle, "--devices", devices, "--context", 16, env=environment) as server, server.client() as client:
        assert "eagerly" not in server.log
        assert kl(expected, logits(client, tokens, refine=2)) < 0.003
        assert client.generate(**request) == answer
        *gpus, cpu = client.status().workers
        assert (gpus[0].device, gpus[0].threads) == ("cuda:0", 1)
        psutil.Process(cpu.pid).kill()
        with pytest.raises(RequestError):
            client.generate(**request)
        assert server.process.wait(20) == 1
        assert "CPU worker" in server.log.splitlines()[-1]


def test_convert_uses_a_gpu_unless_told_not_to(tmp_path, calibration):
    source = tiny.write_checkpoint(tmp_path / "source", num_hidden_layers=1, **SMALL)
    environment = os.environ | with_gpus(tmp_path, "2")
    for gpus in ("auto", 0):
        arguments = source, "--out", tmp_path / str(gpus), "--calibration", calibration, "--gpus", gpus
        done = run("rapidmoe", "convert", *arguments, env=environment)
        assert done.returncode == 0, done.stderr
        assert ("Converting on cuda:" in done.stderr) == (gpus == "auto")


def test_a_launch_that_converted_on_a_gpu_starts_again_to_let_go_of_it(tmp_path):
    source = tiny.write_checkpoint(tmp_path / "source", num_hidden_layers=1, max_position_embeddings=64, **SMALL)
    with Server(source, "--gpus", 1, "--context", 8, env=with_gpus(tmp_path, "2") | {"RAPIDMOE_EAGER": "1"}) as server:
        assert [server.log.count(text) for text in ("Converting on cuda:0", "Starting again", "eagerly")] == [1, 1, 1]
        with server.client() as client:
            assert len(client.generate(tokens=[5, 6], max_tokens=3, ignore_eos=True).tokens) == 3


def test_the_doctor_measures_and_tests_a_gpu(tmp_path):
    environment = os.environ | with_gpus(tmp_path, "0") | {"CUDA_VISIBLE_DEVICES": "0"}
    done = run("rapidmoe", "doctor", "--json", env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    (gpu,) = json.loads(done.stdout)["gpus"]
    assert (gpu["fault"], gpu["eager_because"]) == (None, None)
    assert min(gpu[f"{name}_bytes_per_s"] for name in ("memory", "upload", "download")) > 0
