"""The plan: which process holds which layers, and on what hardware."""

from msgspec import Struct

PAGE_TOKENS = 32
SPARE_PAGES = 1  # after the scheduler's, for the rows that pad a step
STEP_ROWS = 512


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
    seat: Seat
    cpu_worker: int | None  # None: this worker holds its residuals and refines them itself
    base_bytes: int
    other_bytes: int  # attention, routers, shared experts, dense layers and the head
    residual_bytes: int  # that it holds itself
    kv_bytes: int
    buffer_bytes: int
    free_bytes: int  # for all of those but the residuals

    @property
    def weight_bytes(self) -> int:
        return self.base_bytes + self.other_bytes + self.residual_bytes

    @property
    def needed_bytes(self) -> int:
        return self.base_bytes + self.other_bytes + self.kv_bytes + self.buffer_bytes

    @property
    def fitting_base_bytes(self) -> int:
        """Bases come last."""
        return max(self.base_bytes - max(self.needed_bytes - self.free_bytes, 0), 0)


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
    longest_context: int  # that fits beside every base; 0 if none does
    host_bytes: int  # residuals, the embedding, the processes, and any device that has no memory of its own
    shortages: tuple[str, ...]  # why it cannot be launched

    @property
    def kv_pages(self) -> int:
        return pages_for(self.context)

    @property
    def steps_in_flight(self) -> int:
        return len(self.gpu_workers)
