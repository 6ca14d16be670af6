"""Defines the plan, which says which process holds which layers, and on what hardware."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

PAGE_TOKENS = 32
SPARE_PAGES = 1  # They follow the scheduler's pages, and take the keys of the rows that pad a step.
STEP_ROWS = 512
CHUNK_ROWS = 8192  # A streamed step holds at most this many rows.
MAX_RUNNING = 32  # The scheduler runs at most this many sequences at once.

KvBits = Literal[16, 8]
DraftMode = Literal["auto", "off", "ngram", "mtp"]
Eviction = Literal["frequency", "score", "recent", "lru", "static"]


def embedding_is_in_head(tied_head: bool, devices: Sequence[str]) -> bool:
    """Tells whether one copy serves as both the embedding and the head. `devices` has each GPU worker's device.

    Tokens are looked up in the first worker's host memory, and the head is on the last worker's device.
    """
    return tied_head and list(devices) == ["cpu"]


def pages_for(tokens: int) -> int:
    """Returns the number of KV pages that hold so many tokens."""
    return -(-tokens // PAGE_TOKENS)


def gib(size_bytes: int) -> str:
    """Formats a size for people to read."""
    return f"{size_bytes / 2**30:.2f} GiB"


def worker_kind(device: str | None) -> str:
    """Returns what users read as the name of a worker on this device. A CPU worker's device is None."""
    if device is None:
        return "CPU worker"
    return "Model worker" if device == "cpu" else "GPU worker"


class CpuAffinity(Struct, frozen=True):
    """Says where a worker's threads and memory go.

    Attributes:
        node: The NUMA node. With None, memory is not bound and threads are not pinned.
        cpus: One CPU for each thread.
        own_cores: No other thread of this launch uses those CPUs, so a wait may spin without yielding.
    """

    node: int | None
    cpus: tuple[int, ...]
    own_cores: bool


class DeviceMemory(Struct, frozen=True, kw_only=True):
    """Accounts for one device's memory.

    Attributes:
        base_bytes: All the bases of its layers, whether it holds them or not.
        cached_bytes: The bases that it holds.
        other_bytes: Attention, routers, shared experts, dense layers and the head.
        kv_bytes: The KV pages of its layers.
        state_bytes: The slots of recurrent state of its layers.
        slot_bytes: The expert cache's spare slots, and the slots that residuals are streamed through.
        buffer_bytes: An estimate of all that it holds only during a step, with the safety margins.
        free_bytes: The memory that it has for all of that.
    """

    base_bytes: int
    cached_bytes: int
    other_bytes: int
    kv_bytes: int
    state_bytes: int
    slot_bytes: int
    buffer_bytes: int
    free_bytes: int

    @property
    def needed_bytes(self) -> int:
        weight_bytes = self.cached_bytes + self.other_bytes
        return weight_bytes + self.kv_bytes + self.state_bytes + self.slot_bytes + self.buffer_bytes

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.free_bytes


class GpuWorkerPlan(Struct, frozen=True, kw_only=True):
    """Describes one GPU worker, which runs consecutive layers on one device.

    Attributes:
        partial_layers: Maps each layer that is not wholly resident to the number of its bases that are cached.
        cpu_workers: The indices of the CPU workers that serve it, in the order of their slices. It is empty if the
            worker holds its residuals and refines them itself.
        residual_bytes: The residuals that it holds itself. They lie in the host's memory, so `memory` omits them.
    """

    device: str
    layers: tuple[int, ...]
    partial_layers: dict[int, int]
    affinity: CpuAffinity
    cpu_workers: tuple[int, ...]
    memory: DeviceMemory
    residual_bytes: int

    @property
    def weight_bytes(self) -> int:
        return self.memory.cached_bytes + self.memory.other_bytes + self.residual_bytes


class CpuWorkerPlan(Struct, frozen=True, kw_only=True):
    """Describes one CPU worker, which holds a slice of the neurons of every expert in some layers.

    Attributes:
        layers: The layers whose residuals it holds.
        base_layers: The layers whose bases it holds too, because their device caches only some.
        slice_index: Its position among the CPU workers that serve the same GPU worker.
        neurons: The first neuron of its slice, and the one after its last.
    """

    layers: tuple[int, ...]
    base_layers: tuple[int, ...]
    slice_index: int
    neurons: tuple[int, int]
    residual_bytes: int
    base_bytes: int
    affinity: CpuAffinity

    @property
    def weight_bytes(self) -> int:
        return self.residual_bytes + self.base_bytes


class Transfers(Struct, frozen=True, kw_only=True):
    """Says how weights reach a device while it serves.

    Attributes:
        eviction: The expert cache's policy.
        spare_slots: The number of spare slots in each pool of the expert cache, into which missed bases are copied.
        staging_bytes: The size of each of a mailbox's two staging trays.
        group_experts: The number of experts in each of the two buffers of streamed prefill.
        chunk_rows: The most rows in a streamed step, or 0 if no prompt is streamed.
        stream_from: The length of the shortest prompt to stream, or None if that is to be measured.
    """

    eviction: Eviction
    spare_slots: int
    staging_bytes: int
    group_experts: int
    chunk_rows: int
    stream_from: int | None


class HostTier(Struct, frozen=True, kw_only=True):
    """Sizes the host memory that keeps evicted prefixes, and through which they pass to and from the disk.

    It is divided into frames. A page's frame holds that page of every layer. A snapshot's frame holds the page in which
    the snapshot ends, and then its slot of every layer.
    """

    pages: int
    snapshots: int
    page_bytes: int
    snapshot_bytes: int

    @property
    def tokens(self) -> int:
        return self.pages * PAGE_TOKENS

    @property
    def size_bytes(self) -> int:
        return self.pages * self.page_bytes + self.snapshots * self.snapshot_bytes


class Plan(Struct, frozen=True, kw_only=True):
    """Describes a whole launch. Every process is given the same plan.

    Attributes:
        context: The most tokens in one sequence.
        kv_pages: The size of the KV pool that all sequences share, which holds the context at least. Each paged layer
            allocates these pages and `SPARE_PAGES` more.
        state_slots: Each recurrent layer allocates exactly so many slots. A running sequence needs one, and the rest
            hold the prefix cache's snapshots. It is 0 for a model without recurrent state.
        step_rows: The most rows in a step that is not streamed, and so the most in a mailbox.
        numa: The NUMA mode, followed by the reason for it.
        longest_context: The longest context that would fit, or 0 if none would.
        host_bytes: All that the host holds: the CPU workers' weights, the embedding, the processes, the shared
            regions, and the devices that have no memory of their own. Of `host_tier`, it counts only what the options
            demand, and not what that takes of spare memory.
        releases_files: The host has no room to keep the model's files in its page cache as well.
        shortages: The reasons why the plan cannot be launched. It is empty if the plan fits.
        second_stage_layers: The layers whose residuals' second stage is loaded.
        yarn: Every process extends the model's context by this factor when it opens the model.
        drafts_by_lookup: Speculative decoding drafts tokens by prompt lookup.
        drafts_by_mtp: The last GPU worker also holds the model's MTP head, and drafts tokens with it.
    """

    gpu_workers: tuple[GpuWorkerPlan, ...]
    cpu_workers: tuple[CpuWorkerPlan, ...]
    context: int
    kv_pages: int
    state_slots: int
    kv_bits: KvBits
    host_tier: HostTier
    step_rows: int
    transfers: Transfers
    numa: str
    longest_context: int
    host_bytes: int
    releases_files: bool
    shortages: tuple[str, ...]
    second_stage_layers: tuple[int, ...] = ()
    yarn: float = 1.0
    drafts_by_lookup: bool = False
    drafts_by_mtp: bool = False

    @property
    def draft_sources(self) -> list[str]:
        """Names the sources of its drafts as `--draft` does."""
        return [name for name, is_used in (("ngram", self.drafts_by_lookup), ("mtp", self.drafts_by_mtp)) if is_used]

    @property
    def kv_tokens(self) -> int:
        return self.kv_pages * PAGE_TOKENS

    @property
    def steps_in_flight(self) -> int:
        """Returns how many steps the pipeline works on at once, which is one for each GPU worker."""
        return len(self.gpu_workers)

    @property
    def micro_batches(self) -> int:
        """Returns how many steps can really run at once. Workers that share a GPU or cores only take turns."""
        return len({worker.affinity.cpus if worker.device == "cpu" else worker.device for worker in self.gpu_workers})

    @property
    def slices(self) -> int:
        """Returns the number of slices into which each expert's neurons are divided."""
        return max(len(self.gpu_workers[0].cpu_workers), 1)

    @property
    def link_rows(self) -> int:
        """Returns the most rows that one GPU worker passes to the next in a step."""
        return max(self.step_rows, self.transfers.chunk_rows)
