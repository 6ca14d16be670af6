"""Turns a plan into running processes, joined by shared memory."""

import logging
import os
import socket
from collections.abc import Container, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from rapidmoe.launch.supervision.listener import Listener
from rapidmoe.launch.supervision.supervisor import Supervisor
from rapidmoe.protocols.api import SamplingOptions
from rapidmoe.protocols.control import CoordinatorStart, CpuWorkerStart, GpuWorkerStart, PrefixStoreSettings, WebAccess
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import CpuWorkerPlan, GpuWorkerPlan, Plan, worker_kind
from rapidmoe.protocols.status import WorkerStatus
from rapidmoe.shm.frames import create_frames
from rapidmoe.shm.link import create_link
from rapidmoe.shm.mailbox import create_doorbell, create_mailbox
from rapidmoe.store.model_store import ModelStore

log = logging.getLogger(__name__)

_FLUSH_TIMEOUT_S = 10.0


@dataclass(frozen=True, kw_only=True)
class ServingSettings:
    """Holds what the processes need besides the model and the plan."""

    listener: Listener
    http: Listener | None
    refine: float
    sampling: SamplingOptions
    chat_template: str | None
    reuse_prefixes: bool
    prefix_store: PrefixStoreSettings | None
    api_key_digests: list[str]
    web_access: WebAccess | None
    hang_timeout_s: float
    log_level: str
    logs_requests: bool


class _LivenessPipe(NamedTuple):
    """A CPU worker holds the writing end and never writes, so its GPU workers see the pipe close when it dies."""

    read_fd: int
    write_fd: int


class _Channels:
    """Holds the descriptors that join the workers, until each worker has inherited its own."""

    def __init__(self, model: ModelStore, plan: Plan) -> None:
        config = model.config
        # A doorbell is the shared memory through which a request wakes the worker that answers a mailbox.
        self.mailbox_fds = [create_mailbox(config.planned_mailbox(plan)) for _ in plan.gpu_workers]
        # Without CPU workers, each GPU worker answers its own mailbox and so has a doorbell of its own.
        self.doorbell_fds = [create_doorbell() for _ in plan.cpu_workers or plan.gpu_workers]
        # Link i leads from GPU worker i to the next.
        self.link_fds = [create_link(config.link_shape(plan)) for _ in plan.gpu_workers[1:]]
        self.liveness_pipes = [_LivenessPipe(*os.pipe()) for _ in plan.cpu_workers]

    def close(self) -> None:
        for fd in self.mailbox_fds + self.doorbell_fds + self.link_fds:
            os.close(fd)
        for pipe in self.liveness_pipes:
            os.close(pipe.read_fd)
            os.close(pipe.write_fd)


@contextmanager
def running(
    model: ModelStore, plan: Plan, settings: ServingSettings, eager_devices: Container[str]
) -> Iterator[Supervisor]:
    """Starts the workers and the coordinator, and yields their supervisor once every process is ready.

    The GPUs in `eager_devices` run without CUDA graphs. However the context is left, no child remains. Unless a
    process has failed, the prefix store is first given a moment to catch up.
    """
    supervisor = Supervisor(settings.hang_timeout_s, settings.log_level)
    stop_cause = "the server is shutting down"
    needs_flush = False
    host_tier_fd = create_frames(plan.host_tier)
    coordinator_ends, worker_ends = zip(*(socket.socketpair() for _ in plan.gpu_workers), strict=True)
    try:
        workers = _start_workers(
            supervisor,
            model,
            plan,
            steps_fds=[end.fileno() for end in worker_ends],
            host_tier_fd=host_tier_fd,
            eager_devices=eager_devices,
        )
        start = CoordinatorStart(
            model=os.fsencode(model.path),
            plan=plan,
            name=model.name,
            workers=workers,
            refine=settings.refine,
            sampling=settings.sampling,
            chat_template=settings.chat_template,
            reuse=settings.reuse_prefixes,
            host_tier_fd=host_tier_fd,
            prefix_store=settings.prefix_store,
            api_key_digests=settings.api_key_digests,
            web_access=settings.web_access,
            logs_requests=settings.logs_requests,
            listener_fd=settings.listener.socket.fileno(),
            http_fd=settings.http.socket.fileno() if settings.http else None,
            steps_fds=[end.fileno() for end in coordinator_ends],
            leftovers=settings.listener.leftovers + (settings.http.leftovers if settings.http else []),
        )
        supervisor.start_coordinator(start, [start.listener_fd, start.http_fd, host_tier_fd, *start.steps_fds])
        ready = supervisor.await_ready()
        _log_streaming(plan, ready.stream_from)
        needs_flush = settings.prefix_store is not None
        yield supervisor
    except RapidMoEError as error:
        needs_flush = False
        stop_cause = str(error)
        raise
    finally:
        try:
            if needs_flush:
                supervisor.flush(_FLUSH_TIMEOUT_S)
        finally:
            supervisor.stop(stop_cause)
            # They were kept open so that no child would fail, and be blamed, because another had died.
            for end in (*coordinator_ends, *worker_ends):
                end.close()
            if host_tier_fd is not None:
                os.close(host_tier_fd)


def _start_workers(
    supervisor: Supervisor,
    model: ModelStore,
    plan: Plan,
    *,
    steps_fds: list[int],
    host_tier_fd: int | None,
    eager_devices: Container[str],
) -> list[WorkerStatus]:
    """Starts the GPU workers and then the CPU workers, and describes them for the server's status."""
    model_path = os.fsencode(model.path)
    workers = []
    with closing(_Channels(model, plan)) as channels:
        for index, gpu_worker in enumerate(plan.gpu_workers):
            start = GpuWorkerStart(
                model=model_path,
                plan=plan,
                index=index,
                eager=gpu_worker.device in eager_devices,
                steps_fd=steps_fds[index],
                mailbox_fd=channels.mailbox_fds[index],
                doorbell_fds=[channels.doorbell_fds[refiner] for refiner in gpu_worker.cpu_workers or [index]],
                inbound_fd=channels.link_fds[index - 1] if index > 0 else None,
                outbound_fd=channels.link_fds[index] if index < len(channels.link_fds) else None,
                cpu_worker_fds=[channels.liveness_pipes[refiner].read_fd for refiner in gpu_worker.cpu_workers],
                host_tier_fd=host_tier_fd,
            )
            fds = [start.mailbox_fd, *start.doorbell_fds, start.inbound_fd, start.outbound_fd, *start.cpu_worker_fds]
            name = f"{worker_kind(gpu_worker.device)} {index}"
            pid = supervisor.start_worker("gpu_worker", name, start, [*fds, start.steps_fd, host_tier_fd])
            workers.append(describe_worker(gpu_worker, pid))
        for index, cpu_worker in enumerate(plan.cpu_workers):
            pid = _start_cpu_worker(supervisor, model_path=model_path, plan=plan, index=index, channels=channels)
            workers.append(describe_worker(cpu_worker, pid))
    return workers


def _start_cpu_worker(supervisor: Supervisor, *, model_path: bytes, plan: Plan, index: int, channels: _Channels) -> int:
    """Starts the plan's CPU worker number `index` with the mailboxes that it answers, and returns its pid."""
    served_gpu_workers = [number for number, worker in enumerate(plan.gpu_workers) if index in worker.cpu_workers]
    # All of those have the same CPU workers, one for each slice of the experts.
    slice_workers = plan.gpu_workers[served_gpu_workers[0]].cpu_workers
    start = CpuWorkerStart(
        model=model_path,
        plan=plan,
        index=index,
        mailbox_fds=[channels.mailbox_fds[number] for number in served_gpu_workers],
        doorbell_fds=[channels.doorbell_fds[number] for number in slice_workers],
    )
    fds = [*start.mailbox_fds, *start.doorbell_fds, channels.liveness_pipes[index].write_fd]
    return supervisor.start_worker("cpu_worker", f"CPU worker {index}", start, fds)


def _log_streaming(plan: Plan, stream_from: int | None) -> None:
    """Logs the length from which prompts get streamed prefill. A `stream_from` of None means that none does."""
    if stream_from:
        log.info("Prompts of %d tokens or more are streamed, with every neuron refined.", stream_from)
    elif plan.transfers.chunk_rows:
        log.info("No prompt is streamed, as that measured slower at every length.")


def describe_worker(planned: GpuWorkerPlan | CpuWorkerPlan, pid: int) -> WorkerStatus:
    return WorkerStatus(
        role="gpu" if isinstance(planned, GpuWorkerPlan) else "cpu",
        pid=pid,
        layers=list(planned.layers),
        device=planned.device if isinstance(planned, GpuWorkerPlan) else None,
        node=planned.affinity.node,
        cpus=sorted(set(planned.affinity.cpus)),
        threads=len(planned.affinity.cpus),
        weight_bytes=planned.weight_bytes,
    )
