"""Lists the host's NVIDIA GPUs through NVML, which starts no CUDA context."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from rapidmoe.protocols.topology import DeviceInfo

log = logging.getLogger(__name__)

Version = tuple[int, int]
_Handle = Any  # It is NVML's opaque reference to a GPU.

_MIN_CAPABILITY = (8, 0)  # Earlier tensor cores have no bf16.
# Before driver 550, a CUDA graph takes far more of the GPU's memory for each kernel in it. A graph of 94 layers
# may then take 1.6 GiB, where the plan allows 0.6.
_FIRST_DRIVER_WITH_SMALL_GRAPHS = 550
_LARGE_GRAPHS_BYTES = 1 << 30
_UUID_PREFIX = "GPU-"


class Driver(NamedTuple):
    """Describes the installed NVIDIA driver."""

    version: str
    cuda: Version  # The driver was released with this CUDA.
    newest_capability: Version  # It is that of the newest visible GPU.


def visible_gpus(root: Path, node_ids: Sequence[int]) -> tuple[DeviceInfo, ...]:
    """Returns the GPUs that can serve, under the names that CUDA gives them.

    `root` is the folder that holds `sys`. Each GPU is assigned to the nearest of the NUMA nodes in `node_ids`.
    """
    try:
        with _nvml():
            return tuple(_usable_gpus(root, node_ids))
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("Cannot list the GPUs: NVML says %r. Does nvidia-smi work?", str(error))
        return ()


def installed_driver() -> Driver | None:
    """Describes the NVIDIA driver, or returns None if there is none or NVML fails."""
    try:
        with _nvml():
            # This call asks the CUDA library itself, so it knows of a forward-compatibility package.
            # Its result is 1000 x major + 10 x minor.
            cuda_major, remainder = divmod(pynvml.nvmlSystemGetCudaDriverVersion_v2(), 1000)
            capabilities = [_capability(handle) for handle in _visible_handles() if handle is not None]
            return Driver(
                version=str(pynvml.nvmlSystemGetDriverVersion()),
                cuda=(cuda_major, remainder // 10),
                newest_capability=max(capabilities, default=_MIN_CAPABILITY),
            )
    except pynvml.NVMLError:
        return None


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _usable_gpus(root: Path, node_ids: Sequence[int]) -> Iterator[DeviceInfo]:
    """Yields each visible GPU that is reachable and recent enough, and warns of the others. NVML must be open."""
    handles = _visible_handles()
    reachable = [handle for handle in handles if handle is not None]
    if len(reachable) < len(handles):
        log.warning("NVML cannot reach %d of the GPUs, so they are left out.", len(handles) - len(reachable))
    for index, handle in enumerate(reachable):
        name = f"cuda:{index}"
        major, minor = _capability(handle)
        if (major, minor) < _MIN_CAPABILITY:
            log.warning("%s is left out: its compute capability is %d.%d, and 8.0 is needed.", name, major, minor)
            continue
        yield DeviceInfo(
            name=name,
            node=_nearest_node(handle, root, node_ids),
            free_bytes=_free_bytes(handle),
            read_bytes_per_s=_memory_bytes_per_s(handle),
        )


def _visible_handles() -> list[_Handle | None]:
    """Returns each GPU's handle in CUDA's order, or None for one that NVML cannot reach."""
    handles = []
    uuids = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
        except pynvml.NVMLError:  # It may have fallen off the bus, or belong to someone else.
            handle = None
            uuid = ""
        handles.append(handle)
        uuids.append(uuid)
    return [handles[index] for index in _visible_indices(uuids)]


def _visible_indices(uuids: Sequence[str]) -> list[int]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does, and returns the visible GPUs' indices in `uuids`, which lists all.

    Its entries are indices or the beginnings of UUIDs. The first wrong entry ends the list, and a repeat hides all.
    """
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    if variable is None:
        return list(range(len(uuids)))
    indices: list[int] = []
    for entry in map(str.strip, variable.split(",")):
        may_be_uuid = len(entry) > len(_UUID_PREFIX)
        matches = [
            index for index, uuid in enumerate(uuids) if entry == str(index) or (may_be_uuid and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            if entry not in ("", "-1"):
                log.warning("%r in CUDA_VISIBLE_DEVICES is not one whole GPU, so the list ends there.", entry)
            break
        indices += matches
    has_repeats = len(set(indices)) < len(indices)
    return [] if has_repeats else indices


def _capability(handle: _Handle) -> Version:
    """Returns the compute capability. A GPU that does not report one is assumed to be recent enough."""
    try:
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError:
        return _MIN_CAPABILITY
    return major, minor


def _nearest_node(handle: _Handle, root: Path, node_ids: Sequence[int]) -> int:
    """Returns the NUMA node of the GPU's PCIe slot, or the first node if the kernel names none."""
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
    try:
        node_id = int((root / "sys/bus/pci/devices" / address / "numa_node").read_text())
    except (OSError, ValueError):
        return node_ids[0]
    return node_id if node_id in node_ids else node_ids[0]


def _free_bytes(handle: _Handle) -> int:
    """Returns the GPU's free memory, less what an old driver's larger CUDA graphs will take.

    It is at least 1, because a topology must give each GPU a positive amount.
    """
    free_bytes: int = pynvml.nvmlDeviceGetMemoryInfo(handle).free
    driver_major = int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0])
    if driver_major < _FIRST_DRIVER_WITH_SMALL_GRAPHS:
        free_bytes -= _LARGE_GRAPHS_BYTES
    return max(free_bytes, 1)


def _memory_bytes_per_s(handle: _Handle) -> int | None:
    """Returns the peak bandwidth of the GPU's memory, if NVML knows its clock and bus."""
    try:
        clock_mhz: int = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
        bus_bits: int = pynvml.nvmlDeviceGetMemoryBusWidth(handle)
    except pynvml.NVMLError:
        return None
    transfers_per_s = 2 * clock_mhz * 1_000_000  # There are two in each clock cycle.
    return transfers_per_s * bus_bits // 8 or None
