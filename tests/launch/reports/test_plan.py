import json
import math
import re

import pytest
import torch
from msgspec import structs
from transformers import AutoConfig, AutoModelForCausalLM

from rapidmoe.coordinator.planner.make_plan import make_plan
from rapidmoe.launch.hardware.topology import read_topology
from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.launch.planning import Hardware, plan_inputs
from rapidmoe.launch.reports.plan_report import make_report
from rapidmoe.launch.reports.plan_text import as_text
from rapidmoe.moe.recipes import NEURON, PAPER
from rapidmoe.protocols.plan import PAGE_TOKENS, SPARE_PAGES, pages_for
from rapidmoe.store.layout import bundle_tensors

from support import published, tiny
from support.floats import convert_quietly
from support.launch import Launcher, refused, run
from support.mtp import write_with_head

GIB = 2**30


def config_only(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def v3(tmp_path):
    return config_only(tmp_path, published.DEEPSEEK_V3 | {"quantization_config": published.FP8})


def planned(*args):
    done = run("rapidmoe", "plan", *args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_v3_on_two_a800s_has_the_expert_memory_of_the_papers_table_10(v3):
    plan = planned("--model", v3, "--topology", "a800x2", "--recipe", "paper")
    assert plan["fits"]
    assert sum(gpu["base_bytes"] for gpu in plan["gpus"]) / GIB == pytest.approx(3 * 44, rel=0.08)
    assert sum(node["residual_bytes"] for node in plan["nodes"]) / GIB == pytest.approx(63 + 63 + 113, rel=0.08)
    shape = resolve_model(v3).spec.config.expert_shape
    base, residual = PAPER.device_tensors(shape), PAPER.host_tensors(shape, stage=1)
    by_matrix = [
        58 * slot.size_bytes / GIB for name, slot in (base | residual).items() if name.startswith(("base", "residual"))
    ]
    assert by_matrix == pytest.approx([44, 44, 44, 63, 63, 113], rel=0.08)


def test_v3_on_seven_4090s_has_one_owner_a_layer_local_residuals_and_says_what_fits(v3):
    plan, cards = planned("--model", v3, "--topology", "4090x7", "--gpus", 7), read_topology("4090x7").devices
    assert [layer for gpu in plan["gpus"] for layer in gpu["layers"]] == list(range(61))
    homes = [(layer, node["node"]) for node in plan["nodes"] for layer in node["layers"]]
    assert homes == [
        (n, card.node) for gpu, card in zip(plan["gpus"], cards, strict=True) for n in gpu["layers"] if n >= 3
    ]
    assert sorted(len(gpu["layers"]) for gpu in plan["gpus"]) == [8, 8, 8, 8, 9, 9, 11]
    assert (plan["fits"], plan["context"], plan["streams"]) == (True, 32768, True)
    assert all(gpu["partial_layers"] for gpu in plan["gpus"] if len(gpu["layers"]) > 8)
    partial = sum(len(gpu["partial_layers"]) for gpu in plan["gpus"])
    assert sum(node["base_bytes"] for node in plan["nodes"]) / GIB == pytest.approx(partial * 2.3, rel=0.01)
    text = run("rapidmoe", "plan", "--model", v3, "--topology", "4090x7").stdout
    assert re.search(r"9\d% of the bases are cached. Layers .* have misses", text)
    assert re.search(r"Estimates, not measurements.*With --numa local.*With --numa spread", text, re.DOTALL)


def test_qwen3_235b_fits_one_4090_with_32k_and_an_eight_bit_kv_cache_leaves_room_for_more_bases(tmp_path):
    qwen = config_only(tmp_path, published.QWEN3_235B)
    wide, narrow = (make_report(qwen, "auto", None, Hardware(topology="4090x1", kv_bits=bits)) for bits in (16, 8))
    wide_page, narrow_page = (
        each.gpus[0].kv_bytes / (pages_for(each.kv_tokens) + SPARE_PAGES) for each in (wide, narrow)
    )
    assert (wide.fits, wide.context, narrow_page / wide_page) == (True, 32768, 17 / 32)
    assert 0.15 < wide.cached_share < narrow.cached_share - 0.05
    short = make_report(qwen, "paper", None, Hardware(topology="4090x1", context=32768))
    assert re.fullmatch(r"the host needs 12\d\.\d\d GiB and has 120.00 GiB free", *short.shortages)
    assert f"add {(short.host_bytes - short.host_free_bytes) / GIB:.2f} GiB of host memory" in short.remedies[-1]


@pytest.mark.parametrize(
    "config",
    [
        published.DEEPSEEK_V3,
        published.DEEPSEEK_V2_LITE,
        published.QWEN3_235B,
        published.QWEN2_57B,
        published.MIXTRAL,
        published.QWEN3_5_35B,
        published.QWEN3_NEXT_80B,
    ],
)
def test_the_layout_has_as_many_weights_as_transformers_gives_the_real_model(tmp_path, config):
    ours = resolve_model(config_only(tmp_path, config)).spec.config
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).num_parameters()
    slots = [
        slot
        for name in ("embedding.gguf", "head.gguf")
        for slot in bundle_tensors(ours, NEURON, stages=1)[name].values()
    ]
    slots += [slot for layer in range(ours.num_layers) for slot in ours.layer_tensors(layer).values()]
    assert ours.expert_weights + sum(math.prod(slot.shape) for slot in slots) == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    ("hardware", "recipe", "remedy"),
    [
        (Hardware(topology="a800x2", context=160_000, expert_cache=1), "neuron", r"Give --context \d+: then it fits"),
        (Hardware(topology="a800x2", context=140_000, expert_cache=1), "neuron", "Give --kv-bits 8: then it fits"),
        (
            Hardware(topology="a800x2", kv_tokens=200_000, expert_cache=1),
            "neuron",
            r"Give --kv-tokens \d+: then it fits",
        ),
        (Hardware(topology="a800x2", kv_tokens=4_000_000), "neuron", "Leave out --kv-tokens: then it fits"),
        (
            Hardware(topology="a800x2", context=160_000, kv_tokens=160_000, expert_cache=1),
            "neuron",
            "Leave out --kv-tokens and --context: then it fits",
        ),
        (Hardware(topology="a800x2", gpus=1, expert_cache=1), "neuron", "Give --gpus 2: then it fits"),
        (Hardware(topology="4090x7", gpus=2, expert_cache=0.5), "neuron", "Leave out --expert-cache: then it fits"),
        (Hardware(topology="4090x7", gpus=4, numa="local"), "paper", "Give --numa auto: then it fits"),
        (Hardware(topology="4090x1"), "neuron", r"Free or add (19|20)\d\.\d\d GiB of host memory: then"),
        (Hardware(topology="4090x1", gpus=0), "neuron", r"Free or add 2[12]\d\.\d\d GiB of host memory: then"),
    ],
)
def test_what_does_not_fit_says_what_to_change(v3, hardware, recipe, remedy):
    report = make_report(v3, recipe, None, hardware)
    assert not report.fits
    assert re.search(remedy, as_text(report))


def test_a_card_that_is_in_use_gets_fewer_layers_or_the_advice_to_leave_it_out(tmp_path):
    def report(free_gib):
        cards = [
            {"name": f"cuda:{n}", "node": 0, "free_bytes": int(size * GIB)} for n, size in enumerate((24, free_gib))
        ]
        host = {"nodes": [{"id": 0, "cpus": [0], "memory_bytes": 64 * GIB}], "free_bytes": 60 * GIB, "devices": cards}
        (tmp_path / "host.json").write_text(json.dumps(host))
        model = config_only(tmp_path, published.DEEPSEEK_V2_LITE)
        return make_report(model, "auto", None, Hardware(topology=str(tmp_path / "host.json")))

    assert [len(gpu.layers) for gpu in report(6).gpus] == [23, 4]
    assert report(0.3).remedies[0].startswith("Give --devices cuda:0: then it fits")


def test_the_report_shows_the_kv_pool_which_kv_tokens_sets(tmp_path):
    model = config_only(tmp_path, published.DEEPSEEK_V2_LITE)
    plan = planned("--model", model, "--topology", "4090x1", "--kv-tokens", "64k")
    assert (plan["context"], plan["kv_tokens"], plan["state_slots"]) == (32768, 65536, 0)
    report = make_report(model, "auto", None, Hardware(topology="4090x1"))
    assert report.kv_tokens > 65536
    assert f"All sequences share a KV pool of {report.kv_tokens:,} tokens." in as_text(report)
    assert "| State " not in as_text(report)
    recurrent = as_text(structs.replace(report, state_slots=40))
    assert "| State " in recurrent
    assert "tokens and 40 slots of recurrent state." in recurrent


def test_spread_is_advised_where_it_is_faster_and_auto_stays_local(v3):
    auto, spread, one_node = (
        make_report(v3, "auto", None, Hardware(topology=topology, numa=numa))
        for topology, numa in (("4090x7", "auto"), ("4090x7", "spread"), ("a800x2", "auto"))
    )
    assert auto.numa.startswith("local")
    assert [each.estimates.advised_numa for each in (auto, spread, one_node)] == ["spread", None, None]
    assert "Try --numa spread" in as_text(auto)


def test_the_estimate_counts_launches_the_host_pcie_and_the_context(v3):
    estimates = make_report(v3, "auto", None, Hardware(topology="a800x2")).estimates
    short, long = estimates.decode, estimates.decode_at_context
    assert min(short.seconds[name] for name in ("kernel launches", "the host's work", "PCIe")) > 0
    attention_s = 61 * 32768 * 128 * (576 + 512) / 30e12
    assert 1 / long.tokens_per_s - 1 / short.tokens_per_s == pytest.approx(attention_s)


def test_cpu_devices_with_cores_of_their_own_refine_for_themselves(v3):
    def cores(threads):
        hardware = Hardware(topology="a800x2", devices=["cpu", "cpu"], threads=threads)
        plan = make_plan(plan_inputs(resolve_model(v3).spec, hardware, hardware.host()))
        return len({cpu for worker in plan.gpu_workers for cpu in worker.affinity.cpus}), len(plan.cpu_workers)

    assert [cores(4), cores(16), cores(17)] == [(8, 0), (32, 0), (17, 1)]


def test_the_estimate_follows_the_resource_that_limits_it(tmp_path):
    qwen = config_only(tmp_path, published.QWEN3_235B)
    rough, fine = (make_report(qwen, "auto", refine, Hardware(topology="4090x7")).estimates.decode for refine in (0, 8))
    assert (rough.limit, fine.limit) == ("GPU memory bandwidth", "CPU memory bandwidth")
    residuals = 94 * 8 * 3 * 1536 * 4096 * 2.5 / 8
    assert fine.seconds[fine.limit] == pytest.approx(residuals / (0.7 * 110e9), rel=0.01)
    assert fine.tokens_per_s < 1 / fine.seconds[fine.limit] < rough.tokens_per_s


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe", "flags"),
    [
        (
            "deepseek_v3",
            "neuron",
            ["--devices", "cpu,cpu", "--expert-cache", "40%", "--stream-prefill", 600, "--kv-bits", 8],
        ),
        pytest.param("qwen2", "paper", ["--gpus", 0, "--context", 100], marks=pytest.mark.sweep),
        ("qwen3_5", "neuron", ["--devices", "cpu,cpu,cpu", "--context", 500]),
    ],
)
def test_a_launch_allocates_what_the_plan_of_its_source_said(calibration, tmp_path, name, recipe, flags):
    source = write_with_head(tmp_path / "source", name)
    plan = planned("--model", source, "--recipe", recipe, *flags)
    with (
        Launcher(
            convert_quietly(source, tmp_path / "bundle", calibration, recipe), *flags, "--draft", "auto"
        ) as server,
        server.client() as client,
    ):
        status = client.status()
    expected = [
        sum(gpu[f"{part}_bytes"] for part in ("cached", "other", "kv", "state", "slot")) for gpu in plan["gpus"]
    ]
    residuals = [node["residual_bytes"] + node["base_bytes"] for node in plan["nodes"]]
    expected = (
        expected + residuals if "--devices" in flags else [sum(pair) for pair in zip(expected, residuals, strict=True)]
    )
    assert [worker.allocated_bytes for worker in status.workers] == pytest.approx(expected, rel=0.01)
    assert [w.layers for w in status.workers if w.role == "gpu"] == [gpu["layers"] for gpu in plan["gpus"]]
    assert status.context == plan["context"]
    assert status.kv_pages * PAGE_TOKENS == plan["kv_tokens"] > plan["context"]


def test_the_launcher_refuses_what_the_plan_says_does_not_fit(bundle, tmp_path):
    topology = {"nodes": [{"id": 0, "cpus": [0], "memory_bytes": GIB}], "free_bytes": GIB}
    (path := tmp_path / "small.json").write_text(
        json.dumps(topology | {"devices": [{"name": "cpu", "node": 0, "free_bytes": 2**24}]})
    )
    flags = "--model", bundle, "--topology", path, "--context", tiny.CONTEXT
    plan, message = planned(*flags), refused("rapidmoe-launch", *flags)
    assert plan["shortages"][0] in message
    assert f"Give --context {plan['longest_context']}" in message
