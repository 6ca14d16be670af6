"""The same model on different topologies, and what /proc says of its processes."""

import json
import os
import shutil
import time
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

from rapidmoe.gpu_worker.head import Head
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.launch.hardware.topology import discover
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.protocols.steps import ScoreRequest, Segment
from rapidmoe.store.bundle import Bundle, write_manifest
from rapidmoe.store.loading import Embedding, load_head

from support import tiny
from support.floats import kl
from support.launch import Launcher, Server, logits

TOKENS = tiny.random_tokens(1300)  # three chunks, in flight at once
HOME = next(node for node in discover().nodes if node.cpus)
ABSENT_NODE = 1 + max(node.id for node in discover().nodes)


@pytest.fixture(scope="module")
def one_worker(bundle):
    with Server(bundle, gpus=0, numa="off", threads=1) as server, server.client() as client:
        return logits(client, TOKENS)


@pytest.fixture(scope="module")
def seven(bundle, tmp_path_factory):
    """Two nodes, of which the second does not exist on this host, and seven devices."""
    nodes = [(HOME.id, HOME.cpus[0]), (ABSENT_NODE, HOME.cpus[-1])]
    topology = {
        "nodes": [{"id": node, "cpus": [cpu], "memory_bytes": 2**34} for node, cpu in nodes],
        "devices": [{"name": "cpu", "node": nodes[index // 4][0], "free_bytes": 2**30} for index in range(7)],
        "free_bytes": 2**35,
    }
    (path := tmp_path_factory.mktemp("topology") / "seven.json").write_text(json.dumps(topology))
    with Launcher(bundle, "--gpus", 7, "--numa", "auto", "--topology", path) as server:
        yield server


def assert_same_logits(server, expected):
    with server.client() as client:
        np.testing.assert_array_equal(logits(client, TOKENS), expected)


def test_two_workers_give_the_logits_of_one(server, one_worker):
    assert_same_logits(server, one_worker)


def test_seven_workers_on_two_nodes_give_the_logits_and_tokens_of_one(seven, one_worker, client):
    assert_same_logits(seven, one_worker)
    request = {"tokens": TOKENS[:9], "max_tokens": 30, "seed": 0, "ignore_eos": True}
    with seven.client() as many:
        assert many.generate(**request) == client.generate(**request)
        workers = many.status().workers
    assert len({worker.pid for worker in workers}) == 9
    assert [(worker.role, worker.layers) for worker in workers] == [
        *(("gpu", [layer]) for layer in range(7)),
        ("cpu", [0, 1, 2, 3]),
        ("cpu", [4, 5, 6]),
    ]


def test_that_comparison_fails_if_the_cpu_workers_reply_is_zeroed(bundle, one_worker, tmp_path):
    """Down scales of zero make the reply's output exactly zero, and change nothing else."""
    copy = shutil.copytree(bundle, tmp_path / "copy")
    manifest = Bundle(copy).manifest
    for path in copy.glob("residual-*"):
        next(each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "residual.down_scales").data[:] = 0
    write_manifest(copy, manifest.source, manifest.source_location, manifest.origin, manifest.config, manifest.stages)
    with Server(copy, devices="cpu,cpu") as server, pytest.raises(AssertionError, match="not equal"):
        assert_same_logits(server, one_worker)


def distance_from_the_reference(bundle, client):
    opened, reference, tokens = Bundle(bundle), ReferenceDevice(), TOKENS[:200]
    for layer in range(tiny.LAYERS):
        reference.cpu.add_layer(layer, list(map(reference.experts.load_base, opened.residuals(layer))))
    segments = [Segment(tokens[:-1], 0, list(range(7)), tiny.TOP_K, 0, ScoreRequest(tokens[1:], logits=True))]
    head = load_head(reference, opened)
    states = Stage(
        reference, opened, range(tiny.LAYERS), capacity=StateCapacity(pages=7), step_rows=200, head=head
    ).run(segments, Embedding(opened)(segments))
    expected = np.frombuffer(Head(reference, head)(segments, states)[0].logits, np.float32).reshape(199, -1)
    return kl(expected, logits(client, tokens, refine=client.status().max_refine))


def test_the_processes_compute_what_the_reference_computes_from_the_bundle(bundle, client):
    assert distance_from_the_reference(bundle, client) < 0.005


@pytest.mark.slow
def test_the_paper_recipe_runs_through_the_same_workers_and_mailboxes(paper_bundle):
    request = {"tokens": TOKENS[:9], "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    with Server(paper_bundle, gpus=0, threads=1) as server, server.client() as client:
        alone, reply = logits(client, TOKENS), client.generate(**request)
    with Server(paper_bundle, devices="cpu,cpu,cpu", recipe="paper") as server, server.client() as client:
        assert [worker.role for worker in client.status().workers] == ["gpu", "gpu", "gpu", "cpu"]
        assert_same_logits(server, alone)
        assert client.generate(**request) == reply
        assert client.score(TOKENS[:9] + reply.tokens).top_tokens[8:] == reply.tokens  # a replayed step equals a pass
        assert reply.usage.mean_refined == pytest.approx(tiny.TOP_K / 4, rel=0.25)
        assert distance_from_the_reference(paper_bundle, client) < 0.005


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="this kernel has no NUMA support")
def test_residuals_are_private_memory_bound_to_their_node(server, client):
    if "cannot bind memory" in server.log:
        pytest.skip("this sandbox refuses mbind")
    worker = client.status().workers[-1]
    lines = [line.split() for line in Path(f"/proc/{worker.pid}/numa_maps").read_text().splitlines()]
    bound = [
        dict(word.split("=") for word in line if "=" in word) for line in lines if line[1] == f"bind:{worker.node}"
    ]
    pages = sum(int(region["anon"]) for region in bound)
    assert pages * os.sysconf("SC_PAGE_SIZE") > 0.98 * worker.weight_bytes
    assert sum(int(region[f"N{worker.node}"]) for region in bound) == pages
    assert not [line for line in lines if any(".gguf" in word for word in line)]


def test_each_pool_thread_is_pinned_to_one_cpu_of_its_node(client, seven):
    with seven.client() as many:
        for worker in client.status().workers + many.status().workers:
            tasks = Path(f"/proc/{worker.pid}/task").iterdir()
            pool = [worker.pid] + [int(task.name) for task in tasks if (task / "comm").read_text() == "rapidmoe-pool\n"]
            assert sorted(sorted(os.sched_getaffinity(thread)) for thread in pool) == [[cpu] for cpu in worker.cpus]
        assert [worker.cpus for worker in many.status().workers[-2:]] == [[HOME.cpus[0]], [HOME.cpus[-1]]]


def test_a_refused_binding_is_one_warning(seven):
    assert seven.log.count(f"CPU worker 1: cannot bind memory to NUMA node {ABSENT_NODE}") == 1


def test_only_gpu_workers_load_torch(client):
    status = client.status()
    pids = [worker.pid for worker in status.workers] + [status.pid]
    assert ["libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in pids] == [True, True, False, False]


def test_an_idle_runtime_sleeps(server, client):
    client.generate(tokens=[5], max_tokens=5)
    time.sleep(0.3)
    family = [server.process, *server.process.children()]
    threads = [psutil.Process(thread.id) for process in family for thread in process.threads()]
    assert all(any(time.sleep(0.01) or thread.status() == "sleeping" for _ in range(20)) for thread in threads)


@pytest.mark.skipif(len(HOME.cpus) < 2, reason="this host has one core")
def test_simultaneous_launches_take_different_cores_and_run_with_the_shortest_contexts(parrot_bundle):
    flags = "--devices", "cpu", "--threads", 1
    streaming = "--stream-prefill", "auto", "--expert-cache", 0.5
    with (
        Launcher(parrot_bundle, *flags, "--context", 2, *streaming, wait=False) as first,
        Launcher(parrot_bundle, *flags, "--context", 7, wait=False) as second,
    ):
        cores = []
        for server, context in ((first, 2), (second, 7)):
            server.wait_ready()
            with server.client() as client:
                assert len(client.generate(tokens=[5], ignore_eos=True).tokens) == context - 1
                cores.append({cpu for worker in client.status().workers for cpu in os.sched_getaffinity(worker.pid)})
    assert len(cores[0]) == len(cores[1]) == 1
    assert cores[0] != cores[1]
