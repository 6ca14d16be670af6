import os

import pytest

from rapidmoe.launch.topology import choose_devices, discover
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.topology import Node


@pytest.fixture
def topology(tmp_path, monkeypatch):
    """Two sockets with two threads a core, a node with only memory, two GPUs, and a cpuset without 0, 1 and 9."""
    files = {
        "proc/meminfo": "MemTotal: 900 kB\nMemAvailable:  700 kB\n",
        "dev/nvidia0": "",
        "dev/nvidia1": "",
        "dev/nvidiactl": "",
    }
    for node, cpus in enumerate(["0-3,8-11", "4-7,12-15", ""]):
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus + "\n"
        files[f"sys/devices/system/node/node{node}/meminfo"] = f"Node {node} MemTotal:   300 kB\n"
    for cpu in range(16):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)) - {0, 1, 9})
    return discover(tmp_path)


def test_each_node_offers_one_allowed_thread_of_each_core(topology):
    assert topology.nodes == (Node(0, (2, 3, 8), 307200), Node(1, (4, 5, 6, 7), 307200), Node(2, (), 307200))
    assert topology.free_bytes == 716800


def test_cpu_devices_are_dealt_to_the_nodes_that_have_cores(topology):
    named, cpu_workers = choose_devices(topology, None, ["cpu"] * 3)
    assert ([device.node for device in named], cpu_workers) == ([0, 0, 1], True)
    default, cpu_workers = choose_devices(topology, None, None)
    assert ([device.node for device in default], cpu_workers) == ([0, 1], False)


@pytest.mark.parametrize(("gpus", "complaint"), [(7, "asks for 7, but this host has 2"), (2, "no CUDA device yet")])
def test_gpus_that_cannot_be_had_are_refused(topology, gpus, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        choose_devices(topology, gpus, None)
