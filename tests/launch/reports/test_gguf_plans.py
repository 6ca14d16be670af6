"""Plans of GGUFs of DeepSeek-R1's size, as they are and against their conversions."""

import json
import re
import shutil

import pytest

from rapidmoe.launch.model import cache
from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.launch.planning import Hardware, launchable_plan, plan_for
from rapidmoe.launch.reports.plan_report import make_report
from rapidmoe.launch.reports.plan_text import as_text
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.model_store import ModelSpec
from rapidmoe.weights.kinds import Kind

from support import ggufs, tiny
from support.launch import run
from support.r1_headers import TWO_BIT_MIXES, uniform, write_r1

GIB = 2**30


@pytest.fixture
def q4_k(tmp_path):
    write_r1(tmp_path / "q4.gguf", uniform(Kind.Q4_K))
    return str(tmp_path / "q4.gguf")


@pytest.fixture
def two_bit(tmp_path):
    write_r1(tmp_path / "q2.gguf", TWO_BIT_MIXES["IQ2_XXS"])
    return str(tmp_path / "q2.gguf")


def workstation(folder, free_bytes):
    """Returns the flags for a host with 16 cores, so much free memory, and a card like an RTX 4090."""
    node = {"id": 0, "cpus": list(range(16)), "memory_bytes": free_bytes, "read_bytes_per_s": 83 * 10**9}
    devices = [{"name": "cuda:0", "node": 0, "free_bytes": int(23.5 * GIB)}]
    path = folder / "host.json"
    path.write_text(json.dumps({"nodes": [node], "free_bytes": free_bytes, "devices": devices}))
    return Hardware(topology=str(path))


@pytest.mark.parametrize("mix", TWO_BIT_MIXES)
def test_a_two_bit_r1_fits_one_24_gb_card_and_256_gb_of_ram_at_its_files_size(tmp_path, mix):
    sizes = write_r1(tmp_path / "r1.gguf", TWO_BIT_MIXES[mix])
    hardware = workstation(tmp_path, free_bytes=250 * 10**9)  # The rest is the system's.
    spec = resolve_model(str(tmp_path / "r1.gguf")).spec
    plan = plan_for(spec, hardware, hardware.host())
    memory = plan.gpu_workers[0].memory
    assert not plan.shortages
    assert (spec.recipe_name, plan.context, plan.releases_files) == ("exact", 32768, True)
    assert plan.transfers.chunk_rows > 0

    expert_bytes = sum(size for name, size in sizes.items() if "_exps" in name)
    other_bytes = sum(sizes.values()) - expert_bytes - sizes["token_embd.weight"]
    # Half of a joined attn_kv_b has to be transposed, so it is held in float32.
    transposed = [size for name, size in sizes.items() if "attn_kv_b" in name]
    other_bytes += sum(128 * 128 * 512 * 4 - size // 2 for size in transposed)
    assert memory.base_bytes == expert_bytes
    assert memory.other_bytes == other_bytes
    assert plan.host_bytes < expert_bytes + 2 * GIB
    assert memory.slot_bytes < 1.1 * GIB


def test_a_file_that_is_larger_than_the_hosts_memory_fits_with_whole_layers_on_the_card(tmp_path):
    sizes = write_r1(tmp_path / "r1.gguf", TWO_BIT_MIXES["IQ2_XXS"])
    expert_bytes = sum(size for name, size in sizes.items() if "_exps" in name)
    hardware = workstation(tmp_path, free_bytes=expert_bytes - 4 * GIB)
    plan = plan_for(resolve_model(str(tmp_path / "r1.gguf")).spec, hardware, hardware.host())
    on_the_card_alone = set(range(3, 61)) - set(plan.cpu_workers[0].base_layers)
    assert not plan.shortages
    assert on_the_card_alone == {3, 4}
    assert on_the_card_alone.isdisjoint(plan.gpu_workers[0].partial_layers)


def test_the_estimate_reads_a_ggufs_own_bytes_and_a_grid_type_waits_for_the_cores_instead(tmp_path):
    def decode(kind):
        sizes = write_r1(tmp_path / "r1.gguf", uniform(kind))
        del sizes["token_embd.weight"]
        read_bytes = sum(size * 8 / 256 if "_exps" in name else size for name, size in sizes.items())
        hardware = Hardware(topology="a800x2", gpus=0, threads=2)
        return read_bytes, make_report(str(tmp_path / "r1.gguf"), "auto", None, hardware).estimates.decode

    read_bytes, six_bits = decode(Kind.Q6_K)
    assert six_bits.seconds["CPU memory bandwidth"] == pytest.approx(read_bytes / (2 * 12.5e9))
    _, plain = decode(Kind.Q2_K)
    _, grid = decode(Kind.IQ2_XXS)
    assert grid.limit == "CPU arithmetic"
    assert grid.tokens_per_s < plain.tokens_per_s


def test_a_gguf_that_fits_only_converted_is_told_so_and_one_that_is_smaller_than_its_bundle_is_not(
    tmp_path, q4_k, two_bit
):
    hardware = workstation(tmp_path, free_bytes=330 * GIB)
    with pytest.raises(RapidMoEError, match="Give --recipe neuron, to serve a conversion of the GGUF: then it fits"):
        launchable_plan(q4_k, resolve_model(q4_k).spec, hardware, hardware.host())
    report = make_report(two_bit, "auto", None, workstation(tmp_path, free_bytes=128 * GIB))
    assert not report.fits
    assert "neuron" not in as_text(report)


def test_a_bundle_that_does_not_fit_where_its_gguf_does_is_told_so(tmp_path, two_bit):
    hardware = workstation(tmp_path, free_bytes=240 * GIB)
    bundle_spec = ModelSpec(resolve_model(two_bit).config, "neuron")
    with pytest.raises(RapidMoEError, match="Give --recipe exact, to serve the GGUF as it is: then it fits"):
        launchable_plan(two_bit, bundle_spec, hardware, hardware.host())


def test_the_gain_of_a_conversion_is_what_the_plans_of_both_recipes_say(q4_k):
    done = run("rapidmoe", "plan", "--model", q4_k, "--topology", "a800x2", "--recipe", "auto", "--refine", 3, "--json")
    as_it_is = json.loads(done.stdout)
    converted = make_report(q4_k, "neuron", 3, Hardware(topology="a800x2"))
    assert as_it_is["conversion_gain"] == {
        "as_it_is": {
            "decode": as_it_is["estimates"]["decode"]["tokens_per_s"],
            "prefill": as_it_is["estimates"]["prefill"]["tokens_per_s"],
            "host_bytes": as_it_is["host_bytes"],
        },
        "converted": {
            "decode": converted.estimates.decode.tokens_per_s,
            "prefill": converted.estimates.prefill.tokens_per_s,
            "host_bytes": converted.host_bytes,
        },
        "refine": 3,
        "conversion_s": converted.estimates.conversion_s,
        "conversion_bytes": converted.estimates.conversion_bytes,
        "command": f"rapidmoe convert {q4_k} --recipe neuron",
    }
    assert converted.conversion_gain is None


def test_the_text_ends_with_the_gain_unless_the_bundle_is_in_the_cache_already(q4_k, bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("RAPIDMOE_HOME", str(tmp_path))
    lines = as_text(make_report(q4_k, "exact", None, Hardware(topology="a800x2"))).splitlines()
    assert "served as it is" in lines[0]
    assert re.search(r"estimates.* from \d+ to \d+ tokens a second.*quality.*minutes.*GB of disk", lines[-1])
    shutil.copytree(bundle, cache.folder_for(tmp_path / "q4.gguf", "neuron"))
    assert make_report(q4_k, "exact", None, Hardware(topology="a800x2")).conversion_gain is None


def test_a_conversion_that_would_not_be_clearly_faster_is_not_offered(two_bit):
    assert make_report(two_bit, "auto", None, Hardware(topology="a800x2")).conversion_gain is None


def test_a_faster_conversion_that_would_not_fit_is_not_offered(tmp_path):
    write_r1(tmp_path / "q3.gguf", uniform(Kind.Q3_K))
    roomy, tight = (
        make_report(str(tmp_path / "q3.gguf"), "auto", 0, workstation(tmp_path, free_bytes=size * GIB))
        for size in (400, 290)
    )
    assert roomy.conversion_gain
    assert (tight.fits, tight.conversion_gain) == (True, None)


def test_a_model_that_cannot_be_converted_gets_neither_the_offer_nor_the_remedy(tmp_path, monkeypatch):
    def write(hidden_size):
        folder = tmp_path / str(hidden_size)
        source = tiny.write_checkpoint(folder, model="mixtral", hidden_size=hidden_size, head_dim=32)
        return str(ggufs.write_gguf(source, folder.with_suffix(".gguf")))

    for fixed_cost in ("_STEP_S", "_STAGE_S"):  # They are nearly all of so small a model's time.
        monkeypatch.setattr(f"rapidmoe.coordinator.planner.speed.{fixed_cost}", 0)
    convertible, odd = write(256), write(288)
    on_the_cpu = Hardware(topology="4090x1", gpus=0)
    assert make_report(convertible, "auto", None, on_the_cpu).conversion_gain
    assert make_report(odd, "auto", None, on_the_cpu).conversion_gain is None
    (remedy,) = make_report(odd, "auto", None, workstation(tmp_path, free_bytes=1 << 20)).remedies
    assert remedy.startswith("Free or add")
