"""Opens the device that the plan gives a GPU worker, and the expert cache and streamer that bring it weights."""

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
    worker: GpuWorkerPlan, model: ModelStore, host: Host, mailbox: Mailbox, peer_fds: Sequence[int], eager: bool
) -> tuple[Device, Callable[[], int]]:
    """Returns the device, and a function that counts the bytes that it holds.

    Only a GPU uses `peer_fds`, by which it notices that a CPU worker has died, and `eager`, which turns off CUDA
    graphs. A `cpu` device that has no CPU workers refines for itself.
    """
    if worker.device == "cpu":
        refiner = None if worker.cpu_workers else load_refiner(host, model, worker.layers)
        return CpuDevice(host, mailbox, refiner), lambda: host.allocated_bytes

    # These are imported here because a host without a GPU need not have Triton.
    from rapidmoe.kernels.cuda.device import CudaDevice
    from rapidmoe.kernels.cuda.handoff import Handoff

    gpu = Gpu(worker.device)
    host.bind(mailbox.region)
    handoff = Handoff(gpu, mailbox, eager, peer_fds)
    if handoff.unpinned_because and not eager:
        log.warning("launching each kernel eagerly, which is slower, because %s", handoff.unpinned_because)
    return CudaDevice(gpu, handoff), torch.cuda.memory_allocated


def open_transfers(
    device: Device, mailbox: Mailbox, model: ModelStore, worker: GpuWorkerPlan, transfers: Transfers, step_rows: int
) -> tuple[ExpertCache | None, Streamer | None]:
    """Returns the expert cache and the streamer, or None for either if the plan has no use for it."""
    if not (worker.partial_layers or transfers.chunk_rows):
        return None, None
    copy_thread = CopyThread(device, mailbox.staging)
    cache = None
    if worker.partial_layers:
        cache = ExpertCache(
            device=device,
            copy_thread=copy_thread,
            model=model,
            partial_layers=worker.partial_layers,
            transfers=transfers,
            step_rows=step_rows,
        )
    streamer = None
    if transfers.chunk_rows:
        streamer = Streamer(
            device, copy_thread, model, layers=worker.layers, group_experts=transfers.group_experts, step_rows=step_rows
        )
    return cache, streamer
