"""Opens the device that the plan gives a GPU worker, and what brings weights to it."""

import logging
from collections.abc import Callable, Sequence

import torch

from rapidmoe.cpu_worker.loader import load_refiner
from rapidmoe.gpu_worker.cache.copy_thread import CopyThread
from rapidmoe.gpu_worker.cache.experts import ExpertCache
from rapidmoe.gpu_worker.streaming import Streamer
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.device import Device
from rapidmoe.protocols.plan import GpuWorkerPlan, Transfers
from rapidmoe.shm.mailbox import Mailbox
from rapidmoe.store.model_store import ModelStore

log = logging.getLogger(__name__)


def open_device(
    share: GpuWorkerPlan, model: ModelStore, host: Host, mailbox: Mailbox, peer_fds: Sequence[int], eager: bool
) -> tuple[Device, Callable[[], int]]:
    """The device, and a count of the bytes that it holds."""
    if share.device == "cpu":
        refiner = None if share.cpu_workers else load_refiner(host, model, share.layers)
        return CpuDevice(host, mailbox, refiner), lambda: host.allocated_bytes

    # Only now, as a host without a GPU need not have Triton.
    from rapidmoe.kernels.cuda.device import CudaDevice
    from rapidmoe.kernels.cuda.handoff import Handoff

    gpu = Gpu(share.device)
    host.bind(mailbox.region)
    handoff = Handoff(gpu, mailbox, eager, peer_fds)
    if handoff.unpinned_because and not eager:
        log.warning("launching each kernel eagerly, which is slower, because %s", handoff.unpinned_because)
    return CudaDevice(gpu, handoff), torch.cuda.memory_allocated


def open_transfers(
    device: Device, mailbox: Mailbox, model: ModelStore, share: GpuWorkerPlan, transfers: Transfers, step_rows: int
) -> tuple[ExpertCache | None, Streamer | None]:
    if not (share.partial_layers or transfers.chunk_rows):
        return None, None
    copy_thread = CopyThread(device, mailbox.staging)
    cache = (
        ExpertCache(device, copy_thread, model, share.partial_layers, transfers, step_rows)
        if share.partial_layers
        else None
    )
    streamer = (
        Streamer(device, copy_thread, model, share.layers, transfers.group_experts, step_rows)
        if transfers.chunk_rows
        else None
    )
    return cache, streamer
