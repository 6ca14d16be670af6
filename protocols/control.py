"""The messages between the launcher and its children."""

from msgspec import Struct

from rapidmoe.protocols.api import Worker
from rapidmoe.protocols.plan import Plan


class GpuWorkerStart(Struct, frozen=True, tag=True):
    model: bytes  # its path
    plan: Plan
    index: int
    eager: bool  # Its GPU's self-test found that stream flags or graphs do not work.
    steps_endpoint: str
    mailbox_fd: int
    doorbell_fds: list[int]
    inbound_fd: int | None
    outbound_fd: int | None
    cpu_worker_fds: list[int]  # pipes that close when its CPU workers die


class CpuWorkerStart(Struct, frozen=True, tag=True):
    model: bytes  # its path
    plan: Plan
    index: int
    mailbox_fds: list[int]
    doorbell_fds: list[int]


class WebAccess(Struct, frozen=True):
    """The web pages and host names that a server without a key accepts besides its own. "*" stands for all."""

    origins: list[str]
    hosts: list[str]


class CoordinatorStart(Struct, frozen=True, tag=True):
    model: bytes  # its path
    plan: Plan
    name: str
    workers: list[Worker]
    refine: float
    reuse: bool
    api_key: str | None
    web_access: WebAccess
    listener_fd: int
    http_fd: int | None
    steps_endpoint: str
    leftovers: list[str]  # paths to remove if the launcher is no longer there to do it


class Ready(Struct, frozen=True, tag=True):
    allocated_bytes: dict[int, int] = {}  # for weights and KV pages, by the pid of each worker that it speaks for
    stream_from: int | None = None  # the coordinator's


class Pulse(Struct, frozen=True, tag=True):
    """A child that is busy must show progress. The launcher's tells the coordinator what it suspects."""

    busy: bool = False
    progress: int = 0  # changes with every layer or request that is done
    steps: int = 0  # that the coordinator has sent, or a GPU worker has ended
    trouble: str | None = None


class Drain(Struct, frozen=True, tag=True):
    """To the coordinator: take no more requests. From it: the last one has been answered."""


class Stop(Struct, frozen=True, tag=True):
    cause: str


Start = GpuWorkerStart | CpuWorkerStart | CoordinatorStart
Control = Start | Ready | Pulse | Drain | Stop
