"""Opens the device that the plan gives a GPU worker."""

import logging
from collections.abc import Callable

import torch

from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.device import Device
from rapidmoe.moe.residuals import load_refiner
from rapidmoe.protocols.plan import GpuShare
from rapidmoe.shm.mailbox import Mailbox
from rapidmoe.weights.bundle import Bundle

log = logging.getLogger(__name__)


def open_device(
    share: GpuShare, bundle: Bundle, host: Host, mailbox: Mailbox, peer_fd: int | None
) -> tuple[Device, Callable[[], int]]:
    """The device, and a count of the bytes that it holds."""
    if share.device == "cpu":
        refiner = load_refiner(host, bundle, share.layers) if share.cpu_worker is None else None
        return CpuDevice(host, mailbox, refiner), lambda: host.allocated_bytes

    # Only now, as a host without a GPU need not have Triton.
    from rapidmoe.gpu_worker.selftest import self_test
    from rapidmoe.kernels.cuda.device import CudaDevice
    from rapidmoe.kernels.cuda.handoff import Handoff

    gpu = Gpu(share.device)
    if reason := self_test(gpu, bundle.config, bundle.recipe):
        log.warning("launching each kernel eagerly, which is slower, because %s", reason)
    torch.cuda.empty_cache()
    host.bind(mailbox.region)
    return CudaDevice(gpu, Handoff(gpu, mailbox, reason is not None, peer_fd)), torch.cuda.memory_allocated
