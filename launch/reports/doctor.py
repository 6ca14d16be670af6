"""`rapidmoe doctor`: what this host has, how fast it is, and what to change."""

import logging
import os
import platform
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np
from msgspec import Struct

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.host import Host, instruction_set
from rapidmoe.launch.hardware import cgroups
from rapidmoe.launch.hardware.gpus import installed_driver
from rapidmoe.launch.hardware.preflight import check_gpus, software_lacking
from rapidmoe.launch.hardware.topology import discover
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.plan import CpuAffinity, gib
from rapidmoe.protocols.printing import table
from rapidmoe.protocols.topology import Node

log = logging.getLogger(__name__)

_READ_BYTES = 2 << 30  # beyond the caches of the largest CPUs
_SLOW_LINK_BYTES_PER_S = 8e9  # PCIe 3.0 x16 and 4.0 x8 carry about 12e9
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class NodeCheckup(Struct, frozen=True):
    id: int
    cores: int
    memory_bytes: int
    read_bytes_per_s: float | None  # by all its cores
    bound: bool  # the kernel let us bind memory to it
    gpus: list[str]


class Findings(Struct, frozen=True):
    versions: dict[str, str | None]
    instruction_set: str
    instruction_sets: list[str]
    free_bytes: int
    nodes: list[NodeCheckup]
    gpus: list[GpuCheckup]
    faults: list[str]
    advice: list[str]


def examine() -> Findings:
    host, kernels = discover(), instruction_set()
    read_bytes = min(_READ_BYTES, host.free_bytes // 4)
    nodes = [_check_node(node, read_bytes, [d.name for d in host.devices if d.node == node.id]) for node in host.nodes]
    lack = software_lacking() if host.devices else None
    gpus = [] if lack else [_check_gpu(device.name) for device in host.devices]
    faults = [f"The GPUs cannot be used: {lack}"] if lack else [gpu.fault for gpu in gpus if gpu.fault]
    versions = {name: _version(name) for name in ("rapidmoe", "torch", "triton")}
    versions |= {"Python": platform.python_version(), "Linux": platform.release()}
    versions["NVIDIA driver"] = driver.version if (driver := installed_driver()) else None
    available = _native.instruction_sets()
    return Findings(versions, kernels, available, host.free_bytes, nodes, gpus, faults, advise(kernels, nodes, gpus))


def advise(kernels: str, nodes: list[NodeCheckup], gpus: list[GpuCheckup]) -> list[str]:
    working, cards = [node for node in nodes if node.cores], [name for node in nodes for name in node.gpus]
    quota = cgroups.cpu_quota(Path("/"))
    advice = {
        "No GPU was found, so RapidMoE will run on the CPU. If there is one, does nvidia-smi list it?": not cards,
        "The portable kernels are several times slower than those for AVX2.": kernels == "portable",
        f"Huge pages are off, which slows the reading of residuals. As root: echo madvise > {_HUGE_PAGES}": (
            _HUGE_PAGES.exists() and "[never]" in _HUGE_PAGES.read_text()
        ),
        "Memory cannot be bound to NUMA nodes. In Docker, add --cap-add SYS_NICE.": (
            len(working) > 1 and not all(node.bound for node in working)
        ),
        f"A quota limits this process to {quota:g} cores.": quota < len(os.sched_getaffinity(0)),
    }
    for node in working:
        spread = (
            f"Node {node.id} has no GPU. Keep --numa auto, the default, which gives it a slice of every expert to "
            "refine; --numa local would leave it idle."
        )
        advice[spread] = bool(cards and not node.gpus and node.memory_bytes)
    for gpu in (gpu for gpu in gpus if not gpu.fault):
        advice[f"{gpu.device} will launch its kernels eagerly, which is slower: {gpu.eager_because}."] = bool(
            gpu.eager_because
        )
        advice[f"{gpu.device} has a slow PCIe link, which slows prefill. Look for a slot with more lanes."] = (
            min(gpu.upload_bytes_per_s, gpu.download_bytes_per_s) < _SLOW_LINK_BYTES_PER_S
        )
    return [text for text, applies in advice.items() if applies]


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _check_node(node: Node, size_bytes: int, gpus: list[str]) -> NodeCheckup:
    if not node.cpus or node.memory_bytes < 4 * size_bytes:
        return NodeCheckup(node.id, len(node.cpus), node.memory_bytes, None, True, gpus)
    allowed, host = os.sched_getaffinity(0), Host(CpuAffinity(node.id, node.cpus, own_cores=True))
    try:
        host.pin()
        words, rounds = host.allocate(size_bytes // 4 * 4).view(np.uint32), []
        words[:] = 1
        for _ in range(5):
            began = time.perf_counter()
            _native.read_through(host.stream, words)
            rounds.append(time.perf_counter() - began)
    finally:
        os.sched_setaffinity(0, allowed)
    return NodeCheckup(node.id, len(node.cpus), node.memory_bytes, size_bytes / min(rounds), host.binds, gpus)


def _check_gpu(device: str) -> GpuCheckup:
    """The GPUs take turns, or they would share the links whose bandwidth this measures."""
    log.info("Testing %s. The first time, this compiles its kernels.", device)
    return check_gpus([device])[0]


def as_text(found: Findings) -> str:
    def rate(bytes_per_s: float | None) -> str:
        return f"{bytes_per_s / 1e9:.1f} GB/s" if bytes_per_s else "-"

    def verdict(gpu: GpuCheckup) -> str:
        return (
            "failed"
            if gpu.fault
            else f"passed in {gpu.self_test_s:.0f} s, {'eager' if gpu.eager_because else 'graphs'}"
        )

    nodes = table(
        ["Node", "Cores", "Memory", "Read", "GPUs"],
        (
            [str(each.id), str(each.cores), gib(each.memory_bytes), rate(each.read_bytes_per_s), ", ".join(each.gpus)]
            for each in found.nodes
        ),
    )
    gpus = table(
        ["Device", "Name", "Capability", "Memory copy", "From the host", "To the host", "Self-test"],
        (
            [
                *(each.device, each.name, each.capability),
                *map(rate, (each.memory_bytes_per_s, each.upload_bytes_per_s, each.download_bytes_per_s)),
                verdict(each),
            ]
            for each in found.gpus
        ),
    )
    versions = ", ".join(f"{name} {number}" if number else f"no {name}" for name, number in found.versions.items())
    kernels = f"CPU kernels: {found.instruction_set}, of {', '.join(found.instruction_sets)}."
    notes = [*(f"Fault: {fault}" for fault in found.faults), *(f"Advice: {each}" for each in found.advice)]
    parts = [f"{versions}.\n{kernels} {gib(found.free_bytes)} of memory are free.", nodes, *[gpus] * bool(found.gpus)]
    return "\n\n".join([*parts, "\n".join(notes) or "Nothing to change."])
