"""Turns a plan into running processes, joined by shared regions."""

import logging
import os
import tempfile
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from rapidmoe.launch.supervision.listener import Listener
from rapidmoe.launch.supervision.supervisor import Supervisor
from rapidmoe.process.lifeline import remove_leftovers
from rapidmoe.protocols.api import Worker
from rapidmoe.protocols.control import CoordinatorStart, CpuWorkerStart, GpuWorkerStart, WebAccess
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import CpuWorkerPlan, GpuWorkerPlan, Plan
from rapidmoe.shm.link import create_link
from rapidmoe.shm.mailbox import create_doorbell, create_mailbox
from rapidmoe.store.model_store import ModelStore

log = logging.getLogger(__name__)

_MAX_SOCKET_FOLDER = 70  # a socket's whole path has at most 107 bytes


@dataclass(frozen=True)
class Serving:
    listener: Listener
    http: Listener | None
    refine: float
    reuse: bool
    api_key: str | None
    web_access: WebAccess
    hang_s: float


@contextmanager
def running(model: ModelStore, plan: Plan, serving: Serving, eager_devices: Container[str]) -> Iterator[Supervisor]:
    """Enters once the runtime is ready. However it is left, no child remains."""
    supervisor, cause, listener = Supervisor(serving.hang_s), "the server is shutting down", serving.listener
    folder = tempfile.mkdtemp(
        prefix="rapidmoe-", dir="/tmp" if len(tempfile.gettempdir()) > _MAX_SOCKET_FOLDER else None
    )
    steps = [f"{folder}/steps", folder]
    try:
        workers = _start_workers(supervisor, model, plan, f"ipc://{steps[0]}", eager_devices)
        start = CoordinatorStart(
            model=os.fsencode(model.path),
            plan=plan,
            name=model.name,
            workers=workers,
            refine=serving.refine,
            reuse=serving.reuse,
            api_key=serving.api_key,
            web_access=serving.web_access,
            listener_fd=listener.socket.fileno(),
            http_fd=serving.http.socket.fileno() if serving.http else None,
            steps_endpoint=f"ipc://{steps[0]}",
            leftovers=steps + listener.leftovers,
        )
        supervisor.start_coordinator(start, [start.listener_fd, start.http_fd])
        _announce_streaming(plan, supervisor.await_ready().stream_from)
        remove_leftovers(steps)  # everyone is connected
        yield supervisor
    except RapidMoEError as error:
        cause = str(error)
        raise
    finally:
        supervisor.stop(cause)
        remove_leftovers(steps)


def _start_workers(
    supervisor: Supervisor, model: ModelStore, plan: Plan, steps_endpoint: str, eager_devices: Container[str]
) -> list[Worker]:
    config, path, gpus = model.config, os.fsencode(model.path), plan.gpu_workers
    mailboxes = [create_mailbox(config.planned_mailbox(plan)) for _ in gpus]
    doorbells = [create_doorbell() for _ in plan.cpu_workers or gpus]
    links = [create_link(config.link_shape(plan.steps_in_flight, plan.link_rows)) for _ in gpus[1:]]
    pipes = [os.pipe() for _ in plan.cpu_workers]  # each only holds its end open
    workers = []
    try:
        for index, (gpu, inbound, outbound) in enumerate(zip(gpus, [None, *links], [*links, None], strict=True)):
            bells, peers = [doorbells[n] for n in gpu.cpu_workers or [index]], [pipes[n][0] for n in gpu.cpu_workers]
            start = GpuWorkerStart(
                model=path,
                plan=plan,
                index=index,
                eager=gpu.device in eager_devices,
                steps_endpoint=steps_endpoint,
                mailbox_fd=mailboxes[index],
                doorbell_fds=bells,
                inbound_fd=inbound,
                outbound_fd=outbound,
                cpu_worker_fds=peers,
            )
            fds = [mailboxes[index], *bells, inbound, outbound, *peers]
            workers.append(_describe(gpu, supervisor.start_worker("gpu_worker", f"GPU worker {index}", start, fds)))
        for index, cpu in enumerate(plan.cpu_workers):
            served = [n for n, gpu in enumerate(gpus) if index in gpu.cpu_workers]
            boxes, bells = [mailboxes[n] for n in served], [doorbells[n] for n in gpus[served[0]].cpu_workers]
            cpu_start, fds = CpuWorkerStart(path, plan, index, boxes, bells), [*boxes, *bells, pipes[index][1]]
            workers.append(_describe(cpu, supervisor.start_worker("cpu_worker", f"CPU worker {index}", cpu_start, fds)))
    finally:
        for fd in chain(mailboxes, doorbells, links, *pipes):
            os.close(fd)
    return workers


def _announce_streaming(plan: Plan, stream_from: int | None) -> None:
    if stream_from:
        log.info("Prompts of %d tokens or more are streamed, with every neuron refined.", stream_from)
    elif plan.transfers.chunk_rows:
        log.info("No prompt is streamed, as that measured slower at every length.")


def _describe(share: GpuWorkerPlan | CpuWorkerPlan, pid: int) -> Worker:
    return Worker(
        role="gpu" if isinstance(share, GpuWorkerPlan) else "cpu",
        pid=pid,
        layers=list(share.layers),
        device=share.device if isinstance(share, GpuWorkerPlan) else None,
        node=share.affinity.node,
        cpus=sorted(set(share.affinity.cpus)),
        threads=len(share.affinity.cpus),
        weight_bytes=share.weight_bytes,
    )
