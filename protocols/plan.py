"""The plan: which process holds which layers, and on what hardware."""

from typing import Literal

from msgspec import Struct

PAGE_TOKENS = 32
SPARE_PAGES = 1  # after the scheduler's, for the rows that pad a step
STEP_ROWS = 512
MAX_RUNNING = 32  # The scheduler runs at most this many sequences at once.

KvBits = Literal[16, 8]
Eviction = Literal["frequency", "score", "recent", "lru", "static"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.2f} GiB"


class CpuAffinity(Struct, frozen=True):
    """Where a worker's threads and memory go."""

    node: int | None  # None: neither bind memory nor pin threads
    cpus: tuple[int, ...]  # one for each thread
    own_cores: bool  # no other thread of ours uses them, so a wait may spin without yielding


class GpuShare(Struct, frozen=True):
    device: str
    layers: tuple[int, ...]
    partial: dict[int, int]  # the layers that are not wholly resident, and how many of each one's bases are cached
    affinity: CpuAffinity
    cpu_workers: tuple[int, ...]  # in the order of their slices; none if it holds its residuals and refines them itself
    base_bytes: int  # of all its layers
    cached_bytes: int  # of those, what it holds
    other_bytes: int  # attention, routers, shared experts, dense layers and the head
    residual_bytes: int  # that it holds itself
    kv_bytes: int
    state_bytes: int
    slot_bytes: int  # spare slots, and those that residuals are streamed through
    buffer_bytes: int  # an estimate of all that it holds only during a step
    free_bytes: int  # for all of those but the residuals

    @property
    def weight_bytes(self) -> int:
        return self.cached_bytes + self.other_bytes + self.residual_bytes

    @property
    def needed_bytes(self) -> int:
        sequence_bytes = self.kv_bytes + self.state_bytes
        return self.cached_bytes + self.other_bytes + sequence_bytes + self.slot_bytes + self.buffer_bytes


class CpuShare(Struct, frozen=True):
    layers: tuple[int, ...]
    base_layers: tuple[int, ...]  # those whose bases it holds too
    slice: int
    neurons: tuple[int, int]  # of every expert: the first, and the end
    residual_bytes: int
    base_bytes: int
    affinity: CpuAffinity

    @property
    def weight_bytes(self) -> int:
        return self.residual_bytes + self.base_bytes


class Transfers(Struct, frozen=True):
    """How weights reach a device while it serves."""

    eviction: Eviction
    spare_slots: int  # in each pool of the expert cache
    staging_bytes: int  # of each of a mailbox's two staging trays
    group: int  # experts in each of the two buffers of streaming
    chunk_rows: int  # the most in a streamed step; 0 if there are none
    stream_from: int | None  # the shortest prompt to stream; None if that is to be measured


class Plan(Struct, frozen=True):
    gpu_workers: tuple[GpuShare, ...]
    cpu_workers: tuple[CpuShare, ...]
    context: int
    kv_pages: int  # The pool that all sequences share. Each paged layer holds these and `SPARE_PAGES` more.
    state_slots: int  # Each recurrent layer holds exactly these. It is 0 for a model without recurrent state.
    kv_bits: KvBits
    step_rows: int  # the most that a step holds unless it is streamed, and so the most that a mailbox does
    transfers: Transfers
    numa: str  # the mode, and why
    longest_context: int  # that fits; 0 if none does
    host_bytes: int  # what the CPU workers hold, the embedding, the processes, and devices without memory of their own
    releases_files: bool  # the host has no room to keep the model's files cached as well
    shortages: tuple[str, ...]  # why it cannot be launched

    @property
    def steps_in_flight(self) -> int:
        return len(self.gpu_workers)

    @property
    def slices(self) -> int:
        return max(len(self.gpu_workers[0].cpu_workers), 1)

    @property
    def link_rows(self) -> int:
        return max(self.step_rows, self.transfers.chunk_rows)
