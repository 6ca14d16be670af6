"""Defines the `BlockManager`'s records of what each sequence holds, and of the segments that are in flight."""

from dataclasses import dataclass, field

from rapidmoe.coordinator.scheduling.prefix_cache import CachedPage, CacheEntry, Snapshot
from rapidmoe.coordinator.scheduling.restore import Restore
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.protocols.steps import NO_SLOT, Segment


@dataclass(eq=False)
class Allocation:
    """Lists what a sequence holds, from one admission until it ends or is preempted. The `BlockManager` changes it."""

    pages: list[int] = field(default_factory=list)
    last_page: CachedPage | None = None  # This is the entry of its last full page.
    read_slot: int = NO_SLOT  # It holds the state that the next segment starts from.
    write_slot: int = NO_SLOT  # No other sequence and no snapshot uses this slot.
    copy_source: int | None = None  # This shared page has the first rows of the page that the next segment starts in.
    resumed_from_streamed: int = 0  # If it resumed from a snapshot with streamed rows, this is that position.
    last_snapshot_position: int = 0
    answer_snapshots: list[Snapshot] = field(default_factory=list)  # The conversation will go on from one of these.
    awaited: list[CacheEntry] = field(default_factory=list)  # These pending entries have more of its prefix.
    restore: Restore | None = None  # It brings more of its prefix from host memory or the disk.
    last_in_flight: "ScheduledSegment | None" = None

    @property
    def prefix_id(self) -> int | None:
        return self.last_page.id if self.last_page else None

    @property
    def held_pages(self) -> list[int]:
        """Returns every page that it holds a reference to: its page table, and any page that it is about to copy."""
        return self.pages if self.copy_source is None else [*self.pages, self.copy_source]


@dataclass(eq=False, kw_only=True)
class ScheduledSegment:
    """Holds a segment that has not been committed yet, and the cache entries that are pending until it is."""

    sequence: Sequence
    segment: Segment
    allocation: Allocation
    pages: list[CachedPage] = field(default_factory=list)
    snapshot: Snapshot | None = None
