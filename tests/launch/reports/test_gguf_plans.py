"""Plans of GGUFs of DeepSeek-R1's size, as they are and against their conversions."""

import json

import pytest

from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.launch.planning import Hardware, plan_for

from support.r1_headers import TWO_BIT_MIXES, write_r1

GIB = 2**30


def workstation(folder, free_bytes, card_gib=23.5, cards=1):
    """Returns the flags for a host with 16 cores, so much free memory, and cards like an RTX 4090."""
    node = {"id": 0, "cpus": list(range(16)), "memory_bytes": free_bytes, "read_bytes_per_s": 83 * 10**9}
    devices = [{"name": f"cuda:{n}", "node": 0, "free_bytes": int(card_gib * GIB)} for n in range(cards)]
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
