"""The plan: which process holds which layers, and on what hardware."""

from msgspec import Struct

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Seat(Struct, frozen=True):
    """Where a worker's threads and memory go."""

    node: int | None  # None: neither bind memory nor pin threads
    cpus: tuple[int, ...]  # one for each thread
    own_cores: bool  # no other thread of ours uses them, so a wait may spin without yielding


class GpuShare(Struct, frozen=True):
    device: str
    layers: tuple[int, ...]
    weight_bytes: int
    seat: Seat
    cpu_worker: int | None  # None: this worker holds its residuals and refines them itself


class CpuShare(Struct, frozen=True):
    layers: tuple[int, ...]
    weight_bytes: int
    seat: Seat


class Plan(Struct, frozen=True):
    gpu_workers: tuple[GpuShare, ...]
    cpu_workers: tuple[CpuShare, ...]
    context: int
    step_rows: int  # the most that a step, and so a mailbox or a link's slot, holds
    numa: str  # the mode, and why

    @property
    def kv_pages(self) -> int:
        return pages_for(self.context)

    @property
    def steps_in_flight(self) -> int:
        return len(self.gpu_workers)
