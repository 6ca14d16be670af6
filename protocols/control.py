"""Defines the messages that the launcher and its children exchange over their lifelines (process/lifeline.py)."""

from msgspec import Struct

from rapidmoe.protocols.api import SamplingOptions
from rapidmoe.protocols.plan import Plan
from rapidmoe.protocols.status import WorkerStatus


class GpuWorkerStart(Struct, frozen=True, tag=True):
    """Tells a GPU worker what to load, and which inherited descriptors lead to its peers."""

    model: bytes  # This is the model's path, which need not be UTF-8.
    plan: Plan
    index: int  # This is its position among the plan's GPU workers.
    eager: bool  # This is set if its GPU's self-test found that stream flags or CUDA graphs do not work.
    steps_fd: int  # This socket brings the coordinator's steps, and takes their results back.
    mailbox_fd: int
    doorbell_fds: list[int]  # Each wakes one of its CPU workers. If it has none, it gets one doorbell of its own.
    inbound_fd: int | None  # This is the link from the previous GPU worker. The first worker has none.
    outbound_fd: int | None  # This is the link to the next GPU worker. The last worker has none.
    cpu_worker_fds: list[int]  # Each of these pipes closes when one of its CPU workers dies.
    host_tier_fd: int | None  # This region holds the frames of the plan's `host_tier`. It is None if there are none.


class CpuWorkerStart(Struct, frozen=True, tag=True):
    """Tells a CPU worker what to load, and which mailboxes to answer."""

    model: bytes  # This is the model's path, which need not be UTF-8.
    plan: Plan
    index: int  # This is its position among the plan's CPU workers.
    mailbox_fds: list[int]  # There is one for each GPU worker that it serves.
    doorbell_fds: list[int]  # There is one for each CPU worker that answers those mailboxes, this one included.


class WebAccess(Struct, frozen=True):
    """Lists the web origins and host names that a server without a key accepts besides its own. "*" means all."""

    origins: list[str]
    hosts: list[str]


class PrefixStoreSettings(Struct, frozen=True, kw_only=True):
    """Says where prefixes are kept on disk, and which of those there are this server's."""

    folder: bytes  # This is an absolute path, which need not be UTF-8.
    limit_bytes: int
    identity: bytes  # This is a hash of the model, and of every setting of the server that changes its state's bits.


class CoordinatorStart(Struct, frozen=True, tag=True):
    """Tells the coordinator what it serves, and on which inherited sockets."""

    model: bytes  # This is the model's path, which need not be UTF-8.
    plan: Plan
    name: str  # Clients see this as the model's name.
    workers: list[WorkerStatus]
    refine: float  # This is the R for requests that set none.
    sampling: SamplingOptions  # These defaults for requests replace the model's own.
    chat_template: str | None  # If there is one, it replaces the model's own.
    reuse: bool  # This switches the prefix cache on.
    host_tier_fd: int | None  # See `GpuWorkerStart`.
    prefix_store: PrefixStoreSettings | None
    api_key_digests: list[str]  # If it is empty, requests need no key.
    web_access: WebAccess | None  # It is None if the server has an API key, or no HTTP endpoint.
    logs_requests: bool  # It is false if the lines would write over a chat in the same terminal.
    listener_fd: int  # ZeroMQ clients connect to this socket.
    http_fd: int | None  # It is None if the server has no HTTP endpoint.
    steps_fds: list[int]  # A socket leads to each GPU worker.
    leftovers: list[str]  # The coordinator removes these paths if the launcher is no longer there to do it.


class Loading(Struct, frozen=True, tag=True):
    """Tells the launcher which share of its layers a worker has loaded, from 0 to 1."""

    share: float


class Ready(Struct, frozen=True, tag=True):
    """Tells the receiver that a child has loaded and can serve."""

    # This maps the pid of each worker that the message speaks for to the bytes of its weights, KV pages and
    # recurrent state.
    allocated_bytes: dict[int, int] = {}
    # The coordinator sets this to the length of the shortest prompt that gets streamed prefill, if any does.
    stream_from: int | None = None


class Heartbeat(Struct, frozen=True, tag=True):
    """Shows that the sender is alive.

    The launcher's watchdog expects a child that is busy to show progress. In the other direction, the launcher sets
    `trouble` to tell the coordinator what the watchdog suspects, and `loaded` to pass on the workers' `Loading`.
    """

    busy: bool = False
    progress: int = 0  # This changes with every layer or request that is done.
    steps: int = 0  # This counts the steps that the coordinator has sent, or that a GPU worker has finished.
    trouble: str | None = None
    loaded: dict[int, float] = {}  # Its keys are the workers' pids.


class Drain(Struct, frozen=True, tag=True):
    """Tells the coordinator to take no more requests. It sends this back once it has answered the last one."""


class Flush(Struct, frozen=True, tag=True):
    """Tells the coordinator to end its requests and write its prefixes to the store. It sends this back when done."""


class Stop(Struct, frozen=True, tag=True):
    """Tells the coordinator to end its requests and exit, or tells the launcher why a child is about to exit."""

    cause: str


Start = GpuWorkerStart | CpuWorkerStart | CoordinatorStart
Control = Start | Loading | Ready | Heartbeat | Drain | Flush | Stop
