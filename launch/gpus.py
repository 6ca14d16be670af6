"""The host's NVIDIA GPUs, from NVML, which starts no CUDA context."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pynvml

from rapidmoe.protocols.topology import Device

log = logging.getLogger(__name__)

_LEAST_CAPABILITY = (8, 0)  # for bf16 on the tensor cores


def visible_gpus(root: Path, nodes: Sequence[int]) -> tuple[Device, ...]:
    try:
        pynvml.nvmlInit()
        try:
            cards = [_reach(index) for index in range(pynvml.nvmlDeviceGetCount())]
            chosen = [cards[index][0] for index in _visible([uuid for _, uuid in cards])]
            usable = [card for card in chosen if card is not None]
            if len(usable) < len(chosen):
                log.warning("NVML cannot reach %d of the GPUs, so they are left out.", len(chosen) - len(usable))
            named = {f"cuda:{number}": card for number, card in enumerate(usable)}
            return tuple(_describe(name, card, root, nodes) for name, card in named.items() if _is_recent(name, card))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("Cannot list the GPUs: NVML says %r. Does nvidia-smi work?", str(error))
        return ()


def driver_version() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return str(pynvml.nvmlSystemGetDriverVersion())
        finally:
            pynvml.nvmlShutdown()
    return None


def software_lacking() -> str | None:
    """What the `cuda` device needs and this installation lacks, with the remedy. It does not load torch."""
    torch = find_spec("torch")
    if not (torch and torch.origin and Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").exists()):
        return "this torch was built without CUDA. Install a CUDA build, as pytorch.org describes."
    if not find_spec("triton"):
        return "Triton is not installed. Run `pip install triton`."
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none. Install gcc."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers, and there are none. Install them: on Debian, python3-dev."
    return None


def _reach(index: int) -> tuple[Any, str]:
    """A card's handle and UUID. It may have fallen off the bus, or belong to someone else."""
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        return card, pynvml.nvmlDeviceGetUUID(card)
    except pynvml.NVMLError:
        return None, ""


def _is_recent(name: str, card: Any) -> bool:
    with suppress(pynvml.NVMLError):
        if (capability := pynvml.nvmlDeviceGetCudaComputeCapability(card)) < _LEAST_CAPABILITY:
            log.warning("%s is left out: its compute capability is %d.%d, and 8.0 is needed.", name, *capability)
            return False
    return True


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


def _describe(name: str, card: Any, root: Path, nodes: Sequence[int]) -> Device:
    pci, node, bandwidth = pynvml.nvmlDeviceGetPciInfo(card), None, None
    with suppress(OSError, ValueError):
        node = int(
            (root / f"sys/bus/pci/devices/{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0/numa_node").read_text()
        )
    with suppress(pynvml.NVMLError):  # two transfers a clock
        megahertz = pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
        bandwidth = 2 * megahertz * 10**6 * pynvml.nvmlDeviceGetMemoryBusWidth(card) // 8 or None
    free_bytes = max(pynvml.nvmlDeviceGetMemoryInfo(card).free, 1)
    return Device(name, node if node is not None and node in nodes else nodes[0], free_bytes, bandwidth)
