import json
import os
from importlib.metadata import version

import pytest
import torch

from rapidmoe.launch.reports.doctor import NodeCheckup, advise
from rapidmoe.protocols.checkup import GpuCheckup

from support.launch import Launcher, nvml_stand_in, refused, run

without_cuda = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="this torch has CUDA")


def test_a_host_without_a_gpu_is_described_and_has_no_fault():
    done = run(
        "rapidmoe", "doctor", "--json", env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "RAPIDMOE_ISA": "portable"}
    )
    found = json.loads(done.stdout)
    assert (done.returncode, found["faults"], found["gpus"]) == (0, [], [])
    assert (found["versions"]["torch"], found["instruction_set"]) == (version("torch"), "portable")
    assert any(node["read_bytes_per_s"] for node in found["nodes"])
    assert all(text in " ".join(found["advice"]) for text in ("No GPU was found", "portable kernels"))


@without_cuda
def test_gpus_that_this_torch_cannot_use_are_a_fault_and_a_launch_avoids_or_refuses_them(bundle, tmp_path):
    environment = os.environ | nvml_stand_in(tmp_path) | {"CUDA_VISIBLE_DEVICES": "0,1"}
    done = run("rapidmoe", "doctor", env=environment)
    assert done.returncode == 1
    assert all(text in done.stdout for text in ("driver 580.1", "cuda:0, cuda:1", "Fault: ", "built without CUDA"))
    assert "built without CUDA" in refused("rapidmoe-launch", "--model", bundle, "--gpus", 2, env=environment)
    with Launcher(bundle, env=environment) as server:
        assert "Running on the CPU: this torch was built without CUDA" in server.log


def test_advice_names_a_slow_link_an_eager_gpu_an_idle_node_and_a_refused_binding():
    nodes = [NodeCheckup(0, 8, 1, 1e11, True, ["cuda:0", "cuda:1"]), NodeCheckup(1, 8, 1, 1e11, False, [])]
    gpus = [
        GpuCheckup("cuda:0", "", "", 1e12, 2e10, 3e9),
        GpuCheckup("cuda:1", "", "", 1e12, 2e10, 2e10, 1, "no flags"),
    ]
    advice = " ".join(advise("avx2", nodes, gpus))
    assert all(text in advice for text in ("cuda:0 has a slow", "cuda:1 will launch", "Node 1 has no GPU", "SYS_NICE"))
    assert not any(text in advice for text in ("cuda:1 has a slow", "cuda:0 will launch", "Node 0", "No GPU was"))
    assert "Keep --numa auto" in advice
    assert "--numa off" not in advice
