"""Finds out what hardware there is, and which devices to use."""

import logging
import os
import re
from pathlib import Path

import msgspec

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.topology import Device, Node, Topology

log = logging.getLogger(__name__)

_NO_CUDA = "this version of RapidMoE has no CUDA device yet"


def discover(root: Path = Path("/")) -> Topology:
    allowed = os.sched_getaffinity(0)
    meminfo = (root / "proc/meminfo").read_text()
    system = root / "sys/devices/system"
    nodes = [
        Node(
            int(folder.name.removeprefix("node")),
            _one_per_core(system, _cpu_list(folder / "cpulist") & allowed),
            _meminfo_bytes((folder / "meminfo").read_text(), "MemTotal"),
        )
        for folder in system.glob("node/node[0-9]*")
    ]
    if not any(node.cpus for node in nodes):  # a kernel or a sandbox without NUMA
        nodes = [Node(0, _one_per_core(system, allowed), _meminfo_bytes(meminfo, "MemTotal"))]
    gpus = range(len(list(root.glob("dev/nvidia[0-9]*"))))
    return Topology(
        tuple(sorted(nodes, key=lambda node: node.id)),
        _meminfo_bytes(meminfo, "MemAvailable"),
        tuple(Device(f"cuda:{index}", nodes[0].id) for index in gpus),
    )


def read_topology(path: Path) -> Topology:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=Topology)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise RapidMoEError(f"Cannot use {path} as a topology: {error}") from None


def choose_devices(topology: Topology, gpus: int | None, names: list[str] | None) -> tuple[list[Device], bool]:
    """The devices, and whether they get CPU workers. `gpus` is None for all that there are."""
    nodes = [node.id for node in topology.nodes if node.cpus]
    if names is not None:
        for name in names:
            if name != "cpu":
                why = _NO_CUDA if name.startswith("cuda") else "it is not a device"
                raise RapidMoEError(f"Cannot use {name!r}: {why}. Try --devices cpu,cpu.")
        return [Device("cpu", nodes[index * len(nodes) // len(names)]) for index in range(len(names))], True

    present = len(topology.devices)
    if gpus is not None and gpus > present:
        raise RapidMoEError(f"--gpus asks for {gpus}, but this host has {present}. --gpus 0 runs on the CPU.")
    chosen = list(topology.devices[:gpus])
    if chosen and all(device.name == "cpu" for device in chosen):
        return chosen, True
    if gpus:
        raise RapidMoEError(f"Cannot use the GPUs: {_NO_CUDA}. --gpus 0 runs on the CPU.")
    if gpus is None:
        log.info("Running on the CPU: %s.", _NO_CUDA if present else "no GPU was found")
    return [Device("cpu", node) for node in nodes], False


def _cpu_list(path: Path) -> set[int]:
    spans = re.findall(r"(\d+)(?:-(\d+))?", path.read_text())
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _one_per_core(system: Path, cpus: set[int]) -> tuple[int, ...]:
    """A core's second hardware thread adds no vector units and no bandwidth."""
    lists = {cpu: system / f"cpu/cpu{cpu}/topology/thread_siblings_list" for cpu in cpus}
    return tuple(sorted({min(_cpu_list(path) & cpus | {cpu}) if path.exists() else cpu for cpu, path in lists.items()}))


def _meminfo_bytes(text: str, key: str) -> int:
    return int(re.findall(rf"{key}:\s+(\d+)", text)[0]) * 1024
