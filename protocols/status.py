"""Defines what a server reports about itself, in reply to a `Status` request.

The names of the fields are the names on the wire. docs/protocol.md explains each of them.
"""

from operator import add, sub
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import astuple

from rapidmoe.protocols.api import Phase


class WorkerStatus(Struct, frozen=True):
    """Describes one worker process, as part of a `ServerStatus`."""

    role: Literal["gpu", "cpu"]
    pid: int
    layers: list[int]
    device: str | None  # It is None for a CPU worker.
    node: int | None  # This is its NUMA node, or None if it is not bound to one.
    cpus: list[int]
    threads: int
    weight_bytes: int  # This is the plan's figure.
    allocated_bytes: int | None = None  # This is what the worker holds once it has loaded.
    loaded: float = 0  # This is the share of its layers that it has loaded, from 0 to 1.


class ExpertCounts(Struct, frozen=True):
    """Counts how the expert cache has done since the server was ready."""

    routed: int
    missed: int  # Of the routed experts, these were not in the cache.
    copied: int  # Of the missed experts, these were copied to the device when their layer came.
    prefetched: int  # Of the missed experts, these were copied earlier.


class StepTimes(Struct, frozen=True):
    """Adds up where the time of some steps went.

    Workers that are busy at once all count, so the parts may add up to more than `total_s`.
    """

    steps: int = 0
    rows: int = 0
    total_s: float = 0
    layers_s: float = 0
    refining_s: float = 0  # This is the CPU workers' time, which is a part of `layers_s`.
    head_s: float = 0
    sampling_s: float = 0
    sampled_tokens: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*map(sub, astuple(self), astuple(other)))

    @property
    def parts_s(self) -> dict[str, float]:
        """Splits the time into parts that do not overlap. What no worker accounts for is called coordination."""
        return {
            "layers": max(self.layers_s - self.refining_s, 0),
            "refining": self.refining_s,
            "head": self.head_s,
            "sampling": self.sampling_s,
            "coordination": max(self.total_s - self.layers_s - self.head_s - self.sampling_s, 0),
        }


class TierStatus(Struct, frozen=True, kw_only=True):
    """Describes the prefix cache in host memory and on disk. An entry is a KV page or a snapshot."""

    host_frames: int = 0  # Host memory has room for this many entries.
    host_entries: int = 0
    disk_entries: int = 0
    unwritten_entries: int = 0  # These are on their way to the disk.
    restored_tokens: int = 0  # This and the following count from the server's start.
    disk_reads: int = 0
    disk_writes: int = 0
    failed_reads: int = 0
    failed_writes: int = 0


class ServerStatus(Struct, frozen=True, tag="done"):
    """Answers a `Status` request."""

    ready: bool
    trouble: str | None  # This says why the server is not ready, or what the watchdog suspects.
    model: str
    workers: list[WorkerStatus]
    pid: int  # This is the coordinator's.
    context: int  # This counts tokens.
    vocab_size: int
    refine: float  # This is the default R, and the next is the highest that a request may ask for.
    max_refine: int
    running: int
    waiting: int
    kv_pages: int
    free_kv_pages: int  # No request holds these, though the prefix cache may.
    reusable_kv_pages: int  # The prefix cache holds these, whether or not a request does too.
    preemptions: int
    recipe: str
    stream_from: int | None  # A prompt of at least this many tokens gets streamed prefill. With None, none does.
    experts: ExpertCounts
    times: dict[Phase, StepTimes]
    state_slots: int = 0  # Each holds one sequence's recurrent state. A model without such state has none.
    free_state_slots: int = 0  # No request holds these, though they may contain snapshots.
    state_snapshots: int = 0  # This many slots contain a snapshot that the prefix cache can resume from.
    tiers: TierStatus = TierStatus()
    prefilled_tokens: int = 0  # This counts the prompts' tokens that were computed, and so none that were reused.
