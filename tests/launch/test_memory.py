"""Real launches with little memory, and on hosts that refuse things."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from msgspec import structs

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.launch.hardware.topology import discover
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.reports.plan_report import make_report
from rapidmoe.moe.profile import Calibration
from rapidmoe.store.bundle import Bundle
from rapidmoe.weights.kinds import Kind

from support import ggufs, published, tiny
from support.floats import convert_quietly, kl
from support.launch import Launcher, logits, refused

GIB = 2**30
HOME = next(node for node in discover().nodes if node.cpus)
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 12}


def topology_file(folder, devices=(), nodes=2, free_bytes=64 * GIB):
    """Its second node does not exist."""
    places = [(HOME.id, HOME.cpus[0]), (4000, HOME.cpus[-1])][:nodes]
    host = {
        "nodes": [{"id": node, "cpus": [cpu], "memory_bytes": 32 * GIB} for node, cpu in places],
        "devices": [{"name": "cpu", "node": places[node][0], "free_bytes": size} for node, size in devices],
        "free_bytes": free_bytes,
    }
    (path := folder / "host.json").write_text(json.dumps(host))
    return path


@pytest.mark.slow
def test_two_devices_with_a_quarter_cached_spread_and_streaming_answer_as_resident_ones_do(bundle, client, tmp_path):
    flags = "--expert-cache", 0.25, "--numa", "spread", "--stream-prefill", 600, "--eviction", "lru"
    short, long = tiny.random_tokens(500), tiny.random_tokens(1300)
    with Launcher(bundle, "--topology", topology_file(tmp_path), *flags) as server, server.client() as small:
        rough = kl(logits(client, short), logits(client, short, refine=0))
        assert kl(logits(client, short), logits(small, short)) < rough / 20
        assert kl(logits(client, long, refine=tiny.MAX_REFINE), logits(small, long)) < rough / 20
        reply, streamed = small.generate(tokens=short[:20], **GREEDY), small.generate(tokens=long, max_tokens=1)
        status = small.status()
        assert "Prompts of 600 tokens or more are streamed" in server.log
        assert small.score(long[:700], refine=0).usage.mean_refined == 0
    assert 0.1 < reply.usage.expert_hit_rate < 0.5
    assert (reply.usage.mean_refined, streamed.usage.mean_refined) == (
        pytest.approx(0.75, rel=0.3),
        pytest.approx(tiny.FULL_REFINE),
    )
    assert ([worker.role for worker in status.workers], status.stream_from) == (["gpu", "gpu", "cpu", "cpu"], 600)
    assert 0 < status.experts.copied < status.experts.missed < status.experts.routed


@pytest.mark.parametrize(
    ("config", "small", "shipped", "changes"),
    [
        (
            published.DEEPSEEK_V3,
            "deepseek_v3",
            "4090x7",
            {
                "first_k_dense_replace": 3,
                "kv_lora_rank": 32,
                "q_lora_rank": 32,
                "v_head_dim": 32,
                "intermediate_size": 32,
            },
        ),
        pytest.param(
            published.QWEN3_235B, "qwen3", "4090x1", {"num_experts": 16, "head_dim": 32}, marks=pytest.mark.sweep
        ),
    ],
    ids=["DeepSeek-R1", "Qwen3-235B"],
)
@pytest.mark.slow
def test_a_small_model_with_the_same_layers_and_shares_of_bases_launches_and_generates(
    tmp_path, config, small, shipped, changes
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    real = make_report(str(tmp_path), "auto", None, Hardware(topology=shipped))
    changes = changes | {"num_hidden_layers": config["num_hidden_layers"], "moe_intermediate_size": 32}
    (text := tmp_path / "text").write_text(tiny.noise(300))
    bundle = convert_quietly(tiny.write_checkpoint(tmp_path / "source", model=small, **changes), tmp_path / "out", text)

    # Each card gets what the small model needs there beside its bases, and room for the real card's share of those.
    model = Footprint.of(Bundle(bundle).spec)
    cards = [
        (
            gpu.node,
            sum(model.other_bytes[n] + 3 * model.page_bytes[n] for n in gpu.layers)
            + model.step_bytes
            + model.spare_slots * model.base_bytes[-1] * bool(gpu.partial_layers)
            + model.total_base_bytes(gpu.layers) * gpu.cached_bytes // gpu.base_bytes,
        )
        for gpu in real.gpus
    ]
    flags = "--topology", topology_file(tmp_path, cards, len(real.nodes)), "--context", 64
    scaled = make_report(str(bundle), "auto", None, Hardware(topology=str(flags[1]), context=64))
    assert [gpu.layers for gpu in scaled.gpus] == [gpu.layers for gpu in real.gpus]
    assert scaled.cached_share == pytest.approx(real.cached_share, abs=0.01)
    with Launcher(bundle, *flags) as server, server.client() as client:
        reply = client.generate(tokens=[5, 6, 7], **GREEDY)
    assert len(reply.tokens) == 12
    assert 0.8 * real.cached_share < reply.usage.expert_hit_rate < 1


@pytest.fixture(scope="module")
def large_gguf(tmp_path_factory):
    """Its experts take 140 MB."""
    folder, kinds = tmp_path_factory.mktemp("large"), [(Kind.Q8_0, Kind.Q6_K, Kind.Q4_K)] * 12
    source = tiny.write_checkpoint(folder / "source", model="mixtral", num_hidden_layers=12, intermediate_size=3072)
    path = ggufs.write_gguf(source, folder / "model.gguf", edit=ggufs.with_expert_kinds(kinds))
    shutil.rmtree(source)
    with path.open("rb") as file:
        os.fsync(file.fileno())  # only pages that are on the disk can leave the cache
    return path


def cached_bytes(path):
    return int(subprocess.run(["fincore", "-nbo", "RES", path], capture_output=True, check=True).stdout)


def memory_of(pid, key):
    return 1024 * int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.slow
def test_loading_with_no_room_for_a_second_copy_releases_the_files_pages_as_it_goes(large_gguf, tmp_path):
    flags = {"devices": ["cpu"], "expert_cache": 0, "context": 64}
    needed = make_report(str(large_gguf), "exact", None, Hardware(**flags)).host_bytes
    size = large_gguf.stat().st_size
    topology = topology_file(tmp_path, nodes=1, free_bytes=needed + size // 5)
    large_gguf.read_bytes()
    arguments = "--recipe", "exact", "--devices", "cpu", "--expert-cache", 0, "--context", 64, "--topology", topology
    with Launcher(large_gguf, *arguments) as server, server.client() as client:
        worker, reply = client.status().workers[-1], client.generate(tokens=[5, 6], **GREEDY)
        assert memory_of(worker.pid, "VmHWM") - memory_of(worker.pid, "VmRSS") < size / 5
        assert memory_of(worker.pid, "VmRSS") < 1.2 * size + 70e6  # an idle Python with numpy
        assert (reply.usage.mean_refined, reply.usage.expert_hit_rate) == (2, 0)
    if subprocess.run(["stat", "-fc%T", large_gguf], capture_output=True, check=True).stdout != b"tmpfs\n":
        assert cached_bytes(large_gguf) < size / 5


REFUSING = """
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#define REFUSE(call) BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM)
__attribute__((constructor)) static void refuse(void) {
  struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), REFUSE(SYS_mbind), REFUSE(SYS_sched_setaffinity),
                                BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
  struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}
"""


def test_where_binding_and_pinning_are_refused_each_is_one_warning_and_nothing_lies_in_dev_shm(
    bundle, client, tmp_path
):
    """The kernel refuses them as it does under Docker's default profile. What is not in /dev/shm cannot outgrow it."""
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "refusing.so", "-"], input=REFUSING.encode(), check=True
    )
    flags = "--devices", "cpu", "--numa", "local", "--stream-prefill", "auto", "--context", 128
    with (
        Launcher(bundle, *flags, env={"LD_PRELOAD": str(tmp_path / "refusing.so")}) as server,
        server.client() as confined,
    ):
        request = {"tokens": [5, 6, 7]} | GREEDY
        assert confined.generate(**request) == client.generate(**request)
        for name in ("Model worker 0", "CPU worker 0"):
            assert [server.log.count(f"{name}: cannot {what}") for what in ("bind memory", "pin threads")] == [1, 1]
        assert re.search("Prompts of .* are streamed|No prompt is streamed", server.log)
        maps = "".join(Path(f"/proc/{child.pid}/maps").read_text() for child in server.process.children())
    assert "memfd:rapidmoe-mailbox" in maps
    assert "/dev/shm" not in maps


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--expert-cache", "25"], "not a share from 0 to 1"),
        (["--expert-cache", "nan"], "not a share from 0 to 1"),
        (["--stream-prefill", "0"], "not auto, off or a number"),
        (["--recipe", "exact"], "has the neuron recipe. For exact, name its source"),
    ],
)
def test_a_wrong_flag_is_refused(bundle, flags, complaint):
    assert complaint in refused("rapidmoe", "plan", "--model", bundle, *flags)


def test_the_averaged_rule_is_refused_where_it_would_lack_the_scores_of_misses(bundle, tmp_path):
    copy = Bundle(shutil.copytree(bundle, tmp_path / "copy"))
    copy.store_calibration(Calibration(structs.replace(copy.profile(), rule="averaged"), [], ""))
    assert "--rule averaged" in refused("rapidmoe-launch", "--model", copy.folder, "--expert-cache", 0.5)
