import ctypes
import json
import os
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from rapidmoe.launch.hardware.topology import choose_devices, discover, read_topology
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.topology import DeviceInfo, Node

from support.launch import nvml_stand_in

KB, GIB = 1024, 2**30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Two sockets with two threads a core, a node with only memory, and a cpuset without 0, 1 and 9."""
    files = {
        "proc/self/status": "Mems_allowed_list:\t0-2\n",
        "sys/bus/pci/devices/0000:1a:00.0/numa_node": "-1\n",
        "sys/bus/pci/devices/0000:1b:00.0/numa_node": "1\n",
    }
    for node, cpus in enumerate(["0-3,8-11", "4-7,12-15", ""]):
        files[f"sys/devices/system/node/node{node}/cpulist"] = cpus + "\n"
        files[f"sys/devices/system/node/node{node}/meminfo"] = f"Node {node} MemTotal:   300 kB\n"
    for cpu in range(16):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}\n"
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)) - {0, 1, 9})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=900 * KB, available=700 * KB))

    def discovered(more=None):
        for name, text in (files | (more or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return discover(tmp_path)

    return discovered


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    nvml_stand_in(folder := tmp_path_factory.mktemp("nvml"))
    return ctypes.CDLL(str(folder / "libnvidia-ml.so.1"))


@pytest.fixture
def _three_gpus(driver, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", driver)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_each_node_offers_one_allowed_thread_of_each_core(host):
    assert host().nodes == (Node(0, (2, 3, 8), 300 * KB), Node(1, (4, 5, 6, 7), 300 * KB), Node(2, (), 300 * KB))
    assert host().free_bytes == 700 * KB


def test_a_node_outside_the_cpuset_offers_no_memory(host):
    nodes = host({"proc/self/status": "Mems_allowed_list:\t1\n"}).nodes
    assert [node.memory_bytes for node in nodes] == [0, 300 * KB, 0]


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/outer/inner",
            {
                "outer/memory.max": "500000",
                "outer/memory.current": "300000",
                "outer/memory.stat": "anon 100000\nactive_file 50000\ninactive_file 150000",
                "outer/cpu.max": "max 100000",
                "outer/inner/memory.max": "max",
                "outer/inner/cpu.max": "350000 100000",
            },
        ),
        (
            "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/",
            {
                "memory/memory.limit_in_bytes": "500000",
                "memory/memory.usage_in_bytes": "300000",
                "memory/memory.stat": "inactive_file 1\ntotal_active_file 50000\ntotal_inactive_file 150000",
                "cpu/cpu.cfs_quota_us": "350000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 1, in a container"],
)
def test_control_groups_limit_memory_and_cores(host, groups, files):
    found = host({"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()})
    assert found.free_bytes == 400_000
    assert [node.cpus for node in found.nodes] == [(2, 3), (4,), ()]


@pytest.mark.usefixtures("_three_gpus")
def test_gpus_come_from_nvml_with_their_nodes_and_free_memory(host):
    assert host().devices == tuple(DeviceInfo(f"cuda:{n}", n % 2, (n + 1) * 8 * GIB, 1008 * 10**9) for n in range(3))


@pytest.mark.usefixtures("_three_gpus")
def test_a_gpu_that_is_too_old_is_left_out_and_the_others_keep_their_numbers(host, monkeypatch):
    monkeypatch.setenv("FIRST_CARD_IS_OLD", "1")
    assert [device.name for device in host().devices] == ["cuda:1", "cuda:2"]


@pytest.mark.usefixtures("_three_gpus")
@pytest.mark.parametrize(
    ("listed", "cards"),
    [("2,0", [3, 1]), ("GPU-a2, 0", [2, 1]), ("1,7,0", [2]), ("GPU-a", []), ("1,1", []), ("", []), ("-1", [])],
)
def test_cuda_visible_devices_chooses_and_renumbers_them(host, monkeypatch, listed, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    found = [(device.name, device.free_bytes) for device in host().devices]
    assert found == [(f"cuda:{n}", card * 8 * GIB) for n, card in enumerate(cards)]


@pytest.mark.parametrize("cards", [[{"name": "cuda:0"}], [{"name": "cuda:0", "free_bytes": 1}] * 2])
def test_a_gpu_in_a_file_is_listed_once_with_its_memory(tmp_path, cards):
    host = {"nodes": [{"id": 0, "cpus": [0], "memory_bytes": 1}], "free_bytes": 1}
    (tmp_path / "host.json").write_text(json.dumps(host | {"devices": [card | {"node": 0} for card in cards]}))
    with pytest.raises(RapidMoEError, match="must be listed once, with its free_bytes"):
        read_topology(str(tmp_path / "host.json"))


def test_cpu_devices_are_dealt_to_the_nodes_that_have_cores(host):
    named, cpu_workers = choose_devices(host(), None, ["cpu"] * 3)
    assert ([device.node for device in named], cpu_workers) == ([0, 0, 1], True)
    default, cpu_workers = choose_devices(host(), 0, None)
    assert ([device.node for device in default], cpu_workers) == ([0, 1], False)


def test_workers_on_one_card_divide_its_free_memory():
    host = read_topology("a800x2")
    devices, _ = choose_devices(host, None, ["cuda:1", "cuda:0", "cuda:1"])
    whole = host.devices[0].free_bytes
    assert [device.name for device in devices] == ["cuda:1", "cuda:0", "cuda:1"]
    assert [device.free_bytes for device in devices] == [whole // 2, whole, whole // 2]


@pytest.mark.usefixtures("_three_gpus")
@pytest.mark.parametrize(("version", "free_gib"), [("535.183.01", 7), ("550.54.14", 8)])
def test_before_driver_550_more_memory_is_left_for_graphs(host, monkeypatch, version, free_gib):
    monkeypatch.setenv("DRIVER_VERSION", version)
    assert host().devices[0].free_bytes == free_gib << 30


@pytest.mark.parametrize(
    ("gpus", "names", "complaint"),
    [
        (7, None, "asks for 7, but this host has 2"),
        (None, ["cuda:2"], "has cuda:0, cuda:1, cpu"),
    ],
)
def test_gpus_that_cannot_be_had_are_refused(gpus, names, complaint):
    with pytest.raises(RapidMoEError, match=complaint):
        choose_devices(read_topology("a800x2"), gpus, names)
