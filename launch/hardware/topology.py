"""Discovers the host's NUMA nodes, memory and GPUs, or reads them from a file, and chooses the devices to use."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

import msgspec
import psutil
from msgspec import structs

from rapidmoe.launch.hardware import cgroups
from rapidmoe.launch.hardware.gpus import visible_gpus
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import read_text
from rapidmoe.protocols.topology import DeviceInfo, Node, Topology

_SHIPPED_FOLDER = Path(__file__).with_name("topologies")


def discover(root: Path = Path("/"), allowed: Sequence[Node] | None = None) -> Topology:
    """Returns the NUMA nodes, free memory and GPUs that this process may use.

    `root` is the folder that holds `proc` and `sys`. The host's free memory comes from psutil, whatever `root` is.
    A caller that already has the result of `allowed_nodes` passes it as `allowed`, so that it is not read again.
    """
    nodes = _within_cpu_quota(allowed or allowed_nodes(root), root)
    free_bytes = min(psutil.virtual_memory().available, cgroups.free_bytes(root))
    gpus = visible_gpus(root, [node.id for node in nodes])
    return Topology(nodes=nodes, free_bytes=max(int(free_bytes), 1), devices=gpus)


def discover_nodes(root: Path = Path("/")) -> tuple[Node, ...]:
    """Returns the nodes of `discover`, without looking for GPUs."""
    return _within_cpu_quota(allowed_nodes(root), root)


def usable_cores() -> int:
    """Counts the physical cores that this process may keep busy. Unlike psutil's count, it heeds cpusets and quotas."""
    return sum(len(node.cpus) for node in discover_nodes())


def allowed_nodes(root: Path = Path("/")) -> tuple[Node, ...]:
    """Returns the NUMA nodes, each with one CPU for every physical core that this process may run on.

    A node whose memory the process may not use has a `memory_bytes` of 0. CPU quotas are not applied here. It reads
    sysfs under `root`, because psutil knows nothing of NUMA.
    """
    allowed_cpus = os.sched_getaffinity(0)
    system = root / "sys/devices/system"
    folders = {int(folder.name.removeprefix("node")): folder for folder in system.glob("node/node[0-9]*")}
    nodes = []
    for node_id, folder in sorted(folders.items()):
        cpus = _one_cpu_per_core(system, _read_id_list(folder / "cpulist") & allowed_cpus)
        nodes.append(Node(id=node_id, cpus=cpus, memory_bytes=_node_memory_bytes(folder)))
    if not any(node.cpus for node in nodes):  # The kernel or the sandbox has no NUMA.
        return (Node(id=0, cpus=_one_cpu_per_core(system, allowed_cpus), memory_bytes=psutil.virtual_memory().total),)

    status = (root / "proc/self/status").read_text(errors="replace")
    if listed := re.search(r"Mems_allowed_list:(.*)", status):
        allowed_ids = _parse_id_list(listed[1])
        nodes = [node if node.id in allowed_ids else structs.replace(node, memory_bytes=0) for node in nodes]
    return tuple(nodes)


def _within_cpu_quota(nodes: Sequence[Node], root: Path) -> tuple[Node, ...]:
    """Keeps as many cores as the CPU quota allows. More threads would be throttled in mid-layer."""
    return _at_most(nodes, cores=cgroups.quota_cores(root))


def within_budget(topology: Topology, *, cores: int | None, memory_bytes: int | None) -> Topology:
    """Returns the part of a host that `--cores` and `--memory` leave to a launch. None sets no limit."""
    if cores is not None:
        topology = structs.replace(topology, nodes=_at_most(topology.nodes, cores=cores))
    if memory_bytes is not None:
        topology = structs.replace(topology, free_bytes=min(topology.free_bytes, max(memory_bytes, 1)))
    return topology


@contextmanager
def confined_to(cpus: Collection[int] | None) -> Iterator[None]:
    """Keeps the calling thread on these CPUs for a while, or does nothing for None.

    It then discovers no other CPUs, and the threads and processes that it starts stay on these for good.
    """
    if cpus is None:
        yield
        return
    previous_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cpus)


def _at_most(nodes: Sequence[Node], *, cores: float) -> tuple[Node, ...]:
    """Keeps so many cores, but at least one, evenly by node."""
    rounds = zip_longest(*(node.cpus for node in nodes))
    interleaved = [cpu for one_of_each_node in rounds for cpu in one_of_each_node if cpu is not None]
    count = math.floor(min(cores, len(interleaved)))
    kept = set(interleaved[: max(count, 1)])
    return tuple(structs.replace(node, cpus=tuple(cpu for cpu in node.cpus if cpu in kept)) for node in nodes)


def _one_cpu_per_core(system: Path, cpus: set[int]) -> tuple[int, ...]:
    """Keeps the first of each core's hardware threads. A second adds no vector units and no bandwidth."""
    kept = set()
    for cpu in cpus:
        siblings_file = system / f"cpu/cpu{cpu}/topology/thread_siblings_list"
        siblings = _read_id_list(siblings_file) if siblings_file.exists() else set()
        kept.add(min((siblings & cpus) | {cpu}))
    return tuple(sorted(kept))


def _node_memory_bytes(node_folder: Path) -> int:
    total_kib = re.findall(r"MemTotal:\s+(\d+)", (node_folder / "meminfo").read_text())[0]
    return int(total_kib) * 1024


def _read_id_list(path: Path) -> set[int]:
    return _parse_id_list(path.read_text())


def _parse_id_list(text: str) -> set[int]:
    """Parses the kernel's notation for a set of CPUs or nodes, such as `0-3,8`."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}


def shipped_topologies() -> list[str]:
    """Returns the names that `--topology` takes instead of a path."""
    return sorted(file.name.removesuffix(".json") for file in _SHIPPED_FOLDER.iterdir())


def read_topology(name: str) -> Topology:
    """Reads a topology, given a file's path or a shipped one's name."""
    path = _SHIPPED_FOLDER / f"{name}.json" if name in shipped_topologies() else Path(name)
    if not path.exists():
        raise RapidMoEError(f"There is no file {name}, nor is it one of {', '.join(shipped_topologies())}.")
    try:
        return msgspec.json.decode(read_text(path), type=Topology)
    except msgspec.DecodeError as error:
        raise RapidMoEError(f"Cannot use {name} as a topology: {error}") from None


def choose_devices(topology: Topology, gpus: int | None, names: Sequence[str] | None) -> tuple[list[DeviceInfo], bool]:
    """Returns a device for each GPU worker, and whether they get CPU workers.

    `names` comes from `--devices`. Without it, the first `gpus` GPUs are taken, or all of them if that is None.
    If that makes no GPU, each NUMA node with cores gets a `cpu` device, which refines for itself.
    """
    if names is not None:
        return _named_devices(topology, names), True
    available = len(topology.devices)
    if gpus is not None and gpus > available:
        raise RapidMoEError(f"--gpus asks for {gpus}, but this host has {available}. --gpus 0 runs on the CPU.")
    if chosen := list(topology.devices[:gpus]):
        return chosen, True
    return [DeviceInfo("cpu", node.id) for node in topology.nodes_with_cpus], False


def _named_devices(topology: Topology, names: Sequence[str]) -> list[DeviceInfo]:
    """Returns a device for each name in `--devices`.

    The `cpu` devices are spread over the NUMA nodes. A GPU that is named several times has its free memory divided
    evenly among those workers.
    """
    node_ids = [node.id for node in topology.nodes_with_cpus]
    gpus = {device.name: device for device in topology.devices if device.is_gpu}
    devices = []
    for index, name in enumerate(names):
        if name == "cpu":
            devices.append(DeviceInfo("cpu", node_ids[index * len(node_ids) // len(names)]))
        elif name in gpus:
            bytes_per_worker = (gpus[name].free_bytes or 0) // names.count(name)
            devices.append(structs.replace(gpus[name], free_bytes=max(bytes_per_worker, 1)))
        else:
            raise RapidMoEError(f"Cannot use {name!r}: it is not a device. This host has {', '.join([*gpus, 'cpu'])}.")
    return devices
