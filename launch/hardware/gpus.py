"""The host's NVIDIA GPUs, from NVML, which starts no CUDA context."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from rapidmoe.protocols.topology import DeviceInfo

log = logging.getLogger(__name__)

Version = tuple[int, int]

_LEAST_CAPABILITY = (8, 0)  # for bf16 on the tensor cores
# Before driver 550, a graph takes far more of the GPU's memory for each kernel in it. Qwen3-235B's may then take
# 1.6 GiB, where the plan allows 0.6.
_FIRST_DRIVER_WITH_SMALL_GRAPHS = 550
_LARGE_GRAPHS_BYTES = 1 << 30


class Driver(NamedTuple):
    version: str
    cuda: Version  # The driver was released with this CUDA.
    newest_capability: Version  # It is that of the newest visible GPU.


def visible_gpus(root: Path, nodes: Sequence[int]) -> tuple[DeviceInfo, ...]:
    try:
        with _nvml():
            chosen = _visible_cards()
            usable = [card for card in chosen if card is not None]
            if len(usable) < len(chosen):
                log.warning("NVML cannot reach %d of the GPUs, so they are left out.", len(chosen) - len(usable))
            named = {f"cuda:{number}": card for number, card in enumerate(usable)}
            return tuple(_describe(name, card, root, nodes) for name, card in named.items() if _is_recent(name, card))
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("Cannot list the GPUs: NVML says %r. Does nvidia-smi work?", str(error))
        return ()


def installed_driver() -> Driver | None:
    with suppress(pynvml.NVMLError), _nvml():
        # This call asks the CUDA library itself, so it knows of a forward-compatibility package.
        major, rest = divmod(pynvml.nvmlSystemGetCudaDriverVersion_v2(), 1000)
        capabilities = [_capability(card) for card in _visible_cards() if card is not None]
        return Driver(
            version=str(pynvml.nvmlSystemGetDriverVersion()),
            cuda=(major, rest // 10),
            newest_capability=max(capabilities, default=_LEAST_CAPABILITY),
        )
    return None


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _visible_cards() -> list[Any]:
    """Returns each card's handle in CUDA's order, or None for a card that NVML cannot reach."""
    cards = [_reach(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return [cards[index][0] for index in _visible([uuid for _, uuid in cards])]


def _reach(index: int) -> tuple[Any, str]:
    """A card's handle and UUID. It may have fallen off the bus, or belong to someone else."""
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        return card, pynvml.nvmlDeviceGetUUID(card)
    except pynvml.NVMLError:
        return None, ""


def _capability(card: Any) -> Version:
    """A card that does not say is given the benefit of the doubt."""
    with suppress(pynvml.NVMLError):
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
        return major, minor
    return _LEAST_CAPABILITY


def _is_recent(name: str, card: Any) -> bool:
    if (capability := _capability(card)) < _LEAST_CAPABILITY:
        log.warning("%s is left out: its compute capability is %d.%d, and 8.0 is needed.", name, *capability)
    return capability >= _LEAST_CAPABILITY


def _visible(uuids: list[str]) -> list[int]:
    """As CUDA reads the variable: indices or UUIDs' beginnings, up to the first that is wrong. A repeat hides all."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in map(str.strip, listed.split(",")):
        named = [n for n, uuid in enumerate(uuids) if entry == str(n) or (len(entry) > 4 and uuid.startswith(entry))]
        if len(named) != 1:
            if entry not in ("", "-1"):
                log.warning("%r in CUDA_VISIBLE_DEVICES is not one whole GPU, so the list ends there.", entry)
            break
        chosen += named
    return chosen if len(set(chosen)) == len(chosen) else []


def _describe(name: str, card: Any, root: Path, nodes: Sequence[int]) -> DeviceInfo:
    pci, node, bandwidth = pynvml.nvmlDeviceGetPciInfo(card), None, None
    with suppress(OSError, ValueError):
        node = int(
            (root / f"sys/bus/pci/devices/{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0/numa_node").read_text()
        )
    with suppress(pynvml.NVMLError):  # two transfers a clock
        megahertz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
        bandwidth = 2 * megahertz * 10**6 * pynvml.nvmlDeviceGetMemoryBusWidth(card) // 8 or None
    free_bytes = pynvml.nvmlDeviceGetMemoryInfo(card).free
    if int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0]) < _FIRST_DRIVER_WITH_SMALL_GRAPHS:
        free_bytes -= _LARGE_GRAPHS_BYTES
    return DeviceInfo(name, node if node is not None and node in nodes else nodes[0], max(free_bytes, 1), bandwidth)
