"""Finds out what hardware there is, and which devices to use."""

import math
import os
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import msgspec

from rapidmoe.launch.hardware import cgroups
from rapidmoe.launch.hardware.gpus import visible_gpus
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.text import read_text
from rapidmoe.protocols.topology import DeviceInfo, Node, Topology

_SHIPPED = Path(__file__).with_name("topologies")


def discover(root: Path = Path("/")) -> Topology:
    """Only what this process may use."""
    nodes = discover_nodes(root)
    free_bytes = min(_meminfo_bytes(root / "proc/meminfo", "MemAvailable"), cgroups.free_bytes(root))
    return Topology(nodes, max(int(free_bytes), 1), visible_gpus(root, [node.id for node in nodes]))


def discover_nodes(root: Path = Path("/")) -> tuple[Node, ...]:
    """Threads beyond a CPU quota would be stopped in mid-layer, so the nodes have only as many cores as it pays for."""
    nodes = allowed_nodes(root)
    dealt = [cpu for turn in zip_longest(*(node.cpus for node in nodes)) for cpu in turn if cpu is not None]
    kept = set(dealt[: max(math.floor(min(cgroups.cpu_quota(root), len(dealt))), 1)])
    return tuple(Node(node.id, tuple(cpu for cpu in node.cpus if cpu in kept), node.memory_bytes) for node in nodes)


def allowed_nodes(root: Path = Path("/")) -> tuple[Node, ...]:
    """Returns the nodes with every core that this process may run on."""
    allowed, system = os.sched_getaffinity(0), root / "sys/devices/system"
    folders = {int(folder.name.removeprefix("node")): folder for folder in system.glob("node/node[0-9]*")}
    cores = {node: _one_per_core(system, _read_list(folders[node] / "cpulist") & allowed) for node in sorted(folders)}
    memory = {node: _meminfo_bytes(folder / "meminfo", "MemTotal") for node, folder in folders.items()}
    if not any(cores.values()):  # a kernel or a sandbox without NUMA
        cores, memory = {0: _one_per_core(system, allowed)}, {0: _meminfo_bytes(root / "proc/meminfo", "MemTotal")}
    elif listed := re.search(r"Mems_allowed_list:(.*)", (root / "proc/self/status").read_text(errors="replace")):
        memory = {node: size * (node in _parse_list(listed[1])) for node, size in memory.items()}
    return tuple(Node(node, cpus, memory[node]) for node, cpus in cores.items())


def shipped_topologies() -> list[str]:
    return sorted(file.name.removesuffix(".json") for file in _SHIPPED.iterdir())


def read_topology(name: str) -> Topology:
    """A file's path, or a shipped one's name."""
    path = _SHIPPED / f"{name}.json" if name in shipped_topologies() else Path(name)
    if not path.exists():
        raise RapidMoEError(f"There is no file {name}, nor is it one of {', '.join(shipped_topologies())}.")
    try:
        return msgspec.json.decode(read_text(path), type=Topology)
    except msgspec.DecodeError as error:
        raise RapidMoEError(f"Cannot use {name} as a topology: {error}") from None


def choose_devices(topology: Topology, gpus: int | None, names: Sequence[str] | None) -> tuple[list[DeviceInfo], bool]:
    """The devices, and whether they get CPU workers. `gpus` is None for all that there are."""
    nodes = [node.id for node in topology.nodes if node.cpus]
    if names is not None:
        cards = {device.name: device for device in topology.devices if device.name != "cpu"}
        for name in names:
            if name != "cpu" and name not in cards:
                raise RapidMoEError(
                    f"Cannot use {name!r}: it is not a device. This host has {', '.join([*cards, 'cpu'])}."
                )
        shares = {name: _shared(card, workers=names.count(name)) for name, card in cards.items() if name in names}
        return [
            shares.get(name) or DeviceInfo("cpu", nodes[n * len(nodes) // len(names)]) for n, name in enumerate(names)
        ], True
    if gpus is not None and gpus > len(topology.devices):
        raise RapidMoEError(
            f"--gpus asks for {gpus}, but this host has {len(topology.devices)}. --gpus 0 runs on the CPU."
        )
    chosen = list(topology.devices[:gpus])
    return (chosen, True) if chosen else ([DeviceInfo("cpu", node) for node in nodes], False)


def _shared(card: DeviceInfo, workers: int) -> DeviceInfo:
    """The workers on one card divide its free memory evenly."""
    return msgspec.structs.replace(card, free_bytes=max((card.free_bytes or 0) // workers, 1))


def _read_list(path: Path) -> set[int]:
    return _parse_list(path.read_text())


def _parse_list(text: str) -> set[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _one_per_core(system: Path, cpus: set[int]) -> tuple[int, ...]:
    """A core's second hardware thread adds no vector units and no bandwidth."""
    lists = {cpu: system / f"cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus}
    return tuple(
        sorted({min(_read_list(path) & cpus | {cpu}) if path.exists() else cpu for cpu, path in lists.items()})
    )


def _meminfo_bytes(path: Path, key: str) -> int:
    return int(re.findall(rf"{key}:\s+(\d+)", path.read_text())[0]) * 1024
