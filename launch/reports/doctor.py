"""Finds out, for `rapidmoe doctor`, what this host has, how fast it is, and what to change."""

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
from rapidmoe.launch.hardware.preflight import check_gpus, missing_gpu_software
from rapidmoe.launch.hardware.topology import discover
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.protocols.topology import Node

log = logging.getLogger(__name__)

_READ_BYTES = 2 << 30  # This exceeds the caches of the largest CPUs.
_READ_ROUNDS = 5
_SLOW_LINK_BYTES_PER_S = 8e9  # PCIe 3.0 x16 and 4.0 x8 carry about 12e9.
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


class NodeCheckup(Struct, frozen=True):
    """Describes one NUMA node."""

    id: int
    cores: int
    memory_bytes: int
    read_bytes_per_s: float | None  # All its cores read at once. It is None if the node could not be measured.
    bound: bool  # It is False if the kernel refused to bind memory to the node.
    gpus: list[str]


class Findings(Struct, frozen=True):
    """Holds what `rapidmoe doctor --json` prints."""

    versions: dict[str, str | None]
    instruction_set: str  # The CPU kernels use this one.
    instruction_sets: list[str]  # This CPU can run all of these.
    free_bytes: int
    nodes: list[NodeCheckup]
    gpus: list[GpuCheckup]
    faults: list[str]
    advice: list[str]


def examine() -> Findings:
    """Measures every NUMA node, and tests every GPU."""
    topology = discover()
    kernels = instruction_set()
    read_bytes = min(_READ_BYTES, topology.free_bytes // 4)
    nodes = []
    for node in topology.nodes:
        gpu_names = [device.name for device in topology.devices if device.node == node.id]
        nodes.append(_check_node(node, read_bytes, gpu_names))

    problem = missing_gpu_software() if topology.devices else None
    if problem:
        gpus = []
        faults = [f"The GPUs cannot be used: {problem}"]
    else:
        gpus = [_check_gpu(device.name) for device in topology.devices]
        faults = [gpu.fault for gpu in gpus if gpu.fault]

    return Findings(
        versions=_versions(),
        instruction_set=kernels,
        instruction_sets=_native.instruction_sets(),
        free_bytes=topology.free_bytes,
        nodes=nodes,
        gpus=gpus,
        faults=faults,
        advice=advise(kernels, nodes, gpus),
    )


def advise(kernels: str, nodes: list[NodeCheckup], gpus: list[GpuCheckup]) -> list[str]:
    """Returns what would make this host faster. `kernels` is the instruction set in use."""
    nodes_with_cores = [node for node in nodes if node.cores]
    has_gpu = any(node.gpus for node in nodes)
    advice = []
    if not has_gpu:
        advice.append("No GPU was found, so RapidMoE will run on the CPU. If there is one, does nvidia-smi list it?")
    if kernels == "portable":
        advice.append("The portable kernels are several times slower than those for AVX2.")
    if _HUGE_PAGES.exists() and "[never]" in _HUGE_PAGES.read_text():
        advice.append(
            f"Huge pages are off, which slows the reading of residuals. As root: echo madvise > {_HUGE_PAGES}"
        )
    if len(nodes_with_cores) > 1 and not all(node.bound for node in nodes_with_cores):
        advice.append("Memory cannot be bound to NUMA nodes. In Docker, add --cap-add SYS_NICE.")
    quota_cores = cgroups.quota_cores(Path("/"))
    if quota_cores < len(os.sched_getaffinity(0)):
        advice.append(f"A quota limits this process to {quota_cores:g} cores.")
    for node in nodes_with_cores:
        if has_gpu and not node.gpus and node.memory_bytes:
            advice.append(
                f"Node {node.id} has no GPU. Keep --numa auto, the default, which gives it a slice of every expert to "
                "refine; --numa local would leave it idle."
            )
    for gpu in gpus:
        if not gpu.fault:
            advice += _advise_on_gpu(gpu)
    return advice


def _advise_on_gpu(gpu: GpuCheckup) -> list[str]:
    advice = []
    if gpu.eager_because:
        advice.append(f"{gpu.device} will launch its kernels eagerly, which is slower: {gpu.eager_because}.")
    if min(gpu.upload_bytes_per_s, gpu.download_bytes_per_s) < _SLOW_LINK_BYTES_PER_S:
        advice.append(f"{gpu.device} has a slow PCIe link, which slows prefill. Look for a slot with more lanes.")
    return advice


def _versions() -> dict[str, str | None]:
    """Returns the version of each piece of software that matters, or None for one that is not installed."""
    versions = {name: _package_version(name) for name in ("rapidmoe", "torch", "triton")}
    versions["Python"] = platform.python_version()
    versions["Linux"] = platform.release()
    driver = installed_driver()
    versions["NVIDIA driver"] = driver.version if driver else None
    return versions


def _package_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _check_node(node: Node, read_bytes: int, gpu_names: list[str]) -> NodeCheckup:
    """Measures the node's bandwidth by reading `read_bytes`, if it has cores and four times that much memory."""
    read_bytes_per_s = None
    is_bound = True
    if node.cpus and node.memory_bytes >= 4 * read_bytes:
        host = Host(CpuAffinity(node=node.id, cpus=node.cpus, own_cores=True))
        read_bytes_per_s = _measure_read_bandwidth(host, read_bytes)
        is_bound = host.binds
    return NodeCheckup(
        id=node.id,
        cores=len(node.cpus),
        memory_bytes=node.memory_bytes,
        read_bytes_per_s=read_bytes_per_s,
        bound=is_bound,
        gpus=gpu_names,
    )


def _measure_read_bandwidth(host: Host, size_bytes: int) -> float:
    """Returns the bytes a second at which the threads of `host` read its node's memory, in the best of a few rounds.

    The calling thread is pinned for the measurement, and gets its own affinity back afterwards.
    """
    allowed_cpus = os.sched_getaffinity(0)
    times_s = []
    try:
        host.pin()
        words = host.allocate(size_bytes // 4 * 4).view(np.uint32)
        words[:] = 1  # Until they are written, all pages are the kernel's one page of zeros.
        for _ in range(_READ_ROUNDS):
            began = time.perf_counter()
            _native.read_through(host.stream, words)
            times_s.append(time.perf_counter() - began)
    finally:
        os.sched_setaffinity(0, allowed_cpus)
    return size_bytes / min(times_s)


def _check_gpu(device: str) -> GpuCheckup:
    """Tests one GPU alone, since several at once would share the links whose bandwidth this measures."""
    log.info("Testing %s. The first time, this compiles its kernels.", device)
    (checkup,) = check_gpus([device])
    return checkup
