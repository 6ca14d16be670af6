"""Gives sequences their KV pages and their slots of recurrent state, and fills the prefix cache from both."""

from dataclasses import dataclass, field

from rapidmoe.coordinator.scheduling.pools import PagePool, SlotPool
from rapidmoe.coordinator.scheduling.prefill_plan import answer_snapshot_positions, plan_prefill, snapshot_interval
from rapidmoe.coordinator.scheduling.prefix_cache import (
    CachedPage,
    CacheEntry,
    PageKey,
    PrefixCache,
    PrefixMatch,
    Snapshot,
    SnapshotKind,
    page_key,
    page_start,
)
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.protocols.plan import PAGE_TOKENS, pages_for
from rapidmoe.protocols.steps import MAX_PRECEDING_TOKENS, NO_SLOT, PageCopy, Segment


@dataclass(eq=False)
class Allocation:
    """Lists what a sequence holds, from one admission until it ends or is preempted. The `BlockManager` changes it."""

    pages: list[int] = field(default_factory=list)
    prefix_id: int | None = None  # It names the `CachedPage` of its last full page.
    read_slot: int = NO_SLOT  # It holds the state that the next segment starts from.
    write_slot: int = NO_SLOT  # No other sequence and no snapshot uses this slot.
    copy_source: int | None = None  # This shared page has the first rows of the page that the next segment starts in.
    resumed_from_streamed: int = 0  # If it resumed from a snapshot with streamed rows, this is that position.
    last_snapshot_position: int = 0
    answer_snapshots: list[Snapshot] = field(default_factory=list)  # The conversation will go on from one of these.
    awaited: list[CacheEntry] = field(default_factory=list)  # These pending entries have more of its prefix.
    last_in_flight: "ScheduledSegment | None" = None

    @property
    def held_pages(self) -> list[int]:
        """Returns every page that it holds a reference to: its page table, and any page that it is about to copy."""
        return self.pages if self.copy_source is None else [*self.pages, self.copy_source]


@dataclass(eq=False, kw_only=True)
class ScheduledSegment:
    """Holds a segment that has not been committed yet, and the cache entries that are pending until it is."""

    sequence: Sequence
    segment: Segment
    draft_count: int  # This many of the segment's last tokens are drafts.
    allocation: Allocation
    pages: list[CachedPage] = field(default_factory=list)
    snapshot: Snapshot | None = None


class BlockManager:
    """Keeps account of the memory of all running sequences.

    Every worker runs the steps in order. So even with steps in flight, a page or a slot can be given to another
    sequence as soon as it is released. What a step reads is released only in `close_step`, once no further
    segment can join that step and overwrite it.

    A snapshot is never copied. The slot that a segment has written becomes the snapshot, and the sequence's next
    segment reads it and writes a new slot. A sequence that resumes from a snapshot starts in the same way.
    """

    def __init__(self, *, kv_pages: int, state_slots: int, min_snapshot_interval_tokens: int) -> None:
        self.pages = PagePool(kv_pages)
        self.slots = SlotPool(state_slots)
        self._recurrent = state_slots > 0
        self.cache = PrefixCache(recurrent=self._recurrent, kv_pages=kv_pages)
        # The periodic snapshots of a long prompt are at least this far apart.
        self._min_snapshot_interval_tokens = min_snapshot_interval_tokens
        self._allocations: dict[Sequence, Allocation] = {}

    @property
    def has_slots_to_admit(self) -> bool:
        """Tells whether there is a slot for one more sequence's state, and one for a snapshot to resume from."""
        return not self._recurrent or self.slots.free >= 2

    def waits_for_cache(self, sequence: Sequence) -> bool:
        """Tells whether a step in flight is computing more of a sequence's prefix."""
        return bool(self._allocations[sequence].awaited)

    def could_evict_awaited(self, sequence: Sequence) -> bool:
        """Tells whether giving a sequence new pages could evict a pending cache entry that it waits for.

        That happens when a cancelled request is sent again: its step is still in flight, but nothing holds its pages.
        """
        return any(self.pages.is_idle(entry.page) for entry in self._allocations[sequence].awaited)

    def missing_pages(self, sequence: Sequence) -> int:
        """Returns how many more pages a sequence needs for all the tokens that it has so far."""
        return pages_for(len(sequence.tokens)) - len(self._allocations[sequence].pages)

    def pages_freed_by(self, sequences: list[Sequence]) -> int:
        """Returns how many pages only these sequences hold, which preempting them all would make available."""
        return self.pages.freed_by(page for sequence in sequences for page in self._allocations[sequence].held_pages)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Lets a sequence skip what the prefix cache has, and plans the rest of its prefill.

        It may be called again until the sequence's first segment is scheduled, since the cache may have grown.
        """
        allocation = self._allocations.setdefault(sequence, Allocation())
        start = sequence.scheduled_tokens
        answer_positions: set[int] = set()
        matched_until = 0
        if sequence.prefix_caching:
            match = self.cache.match(sequence, allocation.prefix_id)
            self._share(allocation, match)
            start = match.end
            if self._recurrent:
                answer_positions = answer_snapshot_positions(sequence.decode_from, sequence.follow_up_positions)
                self._renew_snapshots(allocation, match, answer_positions)
                if not sequence.started:  # A preempted sequence matches its own pages, which shows no branch.
                    matched_until = match.pages_match_until
        plan = plan_prefill(
            start=start,
            prompt_tokens=sequence.decode_from,
            answer_positions=answer_positions,
            matched_until=matched_until,
            stream_from=sequence.stream_from,
        )
        sequence.resume_at(start, plan)

    def _share(self, allocation: Allocation, match: PrefixMatch) -> None:
        """Gives an allocation references to the cached pages and the snapshot of a match.

        The snapshot's slot becomes the one to read. If the snapshot lies in the middle of a page, that page is held as
        the source of a copy, because the sequence must not write into a shared page.
        """
        allocation.awaited = match.pending
        for entry in match.pages:
            self._share_page(allocation, entry)
            allocation.prefix_id = entry.id
        snapshot = match.snapshot
        if snapshot is None:
            return

        self.slots.hold(snapshot.slot)
        self._release_read_slot(allocation)
        allocation.read_slot = snapshot.slot
        allocation.last_snapshot_position = snapshot.end
        allocation.resumed_from_streamed = snapshot.end if snapshot.key.streamed else 0
        self._release_copy_source(allocation)
        if snapshot.end % PAGE_TOKENS:
            self.pages.hold(snapshot.page)
            allocation.copy_source = snapshot.page

    def _share_page(self, allocation: Allocation, entry: CachedPage) -> None:
        """Puts a cached page into a page table, instead of any page that is at its index."""
        index = entry.end // PAGE_TOKENS - 1
        self.pages.hold(entry.page)
        if index < len(allocation.pages):
            self._release_page(allocation.pages[index])
            allocation.pages[index] = entry.page
        else:
            allocation.pages.append(entry.page)

    def _renew_snapshots(self, allocation: Allocation, match: PrefixMatch, answer_positions: set[int]) -> None:
        """Marks the matching snapshots that this sequence depends on as recently used, which delays their eviction.

        They are the ones at its `answer_positions`, which it would have taken itself, and a branch that it resumes
        from.
        """
        for snapshot in match.snapshots_passed:
            resumes_from_branch = snapshot is match.snapshot and snapshot.kind is SnapshotKind.BRANCH
            if resumes_from_branch or snapshot.end in answer_positions:
                self.cache.renew(snapshot)
                self.pages.touch(snapshot.page)
            if snapshot.end in answer_positions:
                allocation.answer_snapshots.append(snapshot)

    def reserve(self, sequence: Sequence, extra_tokens: int = 0) -> bool:
        """Gives a sequence pages for all its tokens and `extra_tokens` more, and a state slot if it needs one.

        If too few pages are free, it changes nothing and returns False.
        """
        allocation = self._allocations[sequence]
        missing = pages_for(len(sequence.tokens) + extra_tokens) - len(allocation.pages)
        if missing > self.pages.free:
            return False
        for _ in range(missing):
            page = self.pages.allocate()
            self.cache.evict_page(page)
            allocation.pages.append(page)
        if self._recurrent and allocation.write_slot == NO_SLOT:
            allocation.write_slot = self._allocate_slot()
        return True

    def reserve_for_drafts(self, sequence: Sequence) -> bool:
        """Makes room for a sequence's draft tokens. Returns False if too few pages or slots are free for that.

        A rejected draft cannot be taken out of recurrent state, so the segment must leave the slot that it reads alone.
        """
        allocation = self._allocations[sequence]
        needs_slot = self._recurrent and allocation.read_slot == allocation.write_slot
        if needs_slot and not self.slots.free:
            return False
        if not self.reserve(sequence, extra_tokens=len(sequence.draft_tokens)):
            return False
        if needs_slot:
            allocation.write_slot = self._allocate_slot()
        return True

    def schedule(self, sequence: Sequence, count: int, drafts: list[int]) -> ScheduledSegment:
        """Makes a segment of a sequence's next `count` tokens, followed by the speculative tokens in `drafts`.

        It advances the sequence, and lists what the segment will add to the prefix cache as pending.
        """
        allocation = self._allocations[sequence]
        start = sequence.scheduled_tokens
        end = start + count
        phase = sequence.phase
        page_copy = None
        if allocation.copy_source is not None:
            page_copy = PageCopy(source=allocation.copy_source, target=allocation.pages[start // PAGE_TOKENS])
        segment = Segment(
            tokens=sequence.tokens[start:end] + drafts,
            start=start,
            pages=allocation.pages[: pages_for(end + len(drafts))],
            refine=sequence.refine,
            decode_from=sequence.decode_from,
            output=sequence.advance(count),
            read_slot=allocation.read_slot,
            write_slot=allocation.write_slot,
            page_copy=page_copy,
            phase=phase,
            preceding_tokens=sequence.tokens[max(start - MAX_PRECEDING_TOKENS, 0) : start],
        )
        scheduled = ScheduledSegment(sequence=sequence, segment=segment, draft_count=len(drafts), allocation=allocation)
        allocation.last_in_flight = scheduled
        if sequence.prefix_caching and not drafts:
            scheduled.pages = self._add_full_pages(sequence, start)
            if self._recurrent and phase == "prefill":
                scheduled.snapshot = self._add_snapshot_if_due(sequence)
        return scheduled

    def close_step(self, step: list[ScheduledSegment]) -> None:
        """Releases what a step only reads, and finds new slots for the sequences whose state has become a snapshot.

        It is called once the step has all its segments, before the step is sent. If no slot is free for such a
        sequence, its snapshot is given up.
        """
        for scheduled in step:
            self._release_copy_source(scheduled.allocation)
            if not scheduled.draft_count:
                self._adopt_written_state(scheduled.allocation)
        for scheduled in step:
            if scheduled.snapshot is None:
                continue
            if self.slots.free:
                scheduled.allocation.write_slot = self._allocate_slot()
            else:  # The sequence has to go on writing this slot.
                self.cache.evict_slot(scheduled.snapshot.slot)
                scheduled.snapshot = None

    def commit(self, scheduled: ScheduledSegment, kept_tokens: int) -> None:
        """Enters a finished segment's pages and snapshot into the prefix cache.

        `kept_tokens` is the segment's length without any draft tokens that were rejected.
        """
        sequence = scheduled.sequence
        allocation = scheduled.allocation
        if allocation.last_in_flight is scheduled:
            allocation.last_in_flight = None
        still_running = self._allocations.get(sequence) is allocation
        if scheduled.draft_count and still_running:
            self._settle_drafts(scheduled, kept_tokens)

        if scheduled.snapshot:
            scheduled.snapshot.commit()
        for entry in scheduled.pages:
            entry.commit()
            if still_running:
                self._drop_duplicate_page(allocation, entry)

    def _settle_drafts(self, scheduled: ScheduledSegment, kept_tokens: int) -> None:
        """Moves a sequence past the first `kept_tokens` of a segment with drafts, and caches the pages that they fill.

        A recurrent model that rejected a draft goes back to the segment's start instead.
        """
        sequence = scheduled.sequence
        start = scheduled.segment.start
        if self._recurrent and kept_tokens < len(scheduled.segment.tokens):
            sequence.continue_from(start)  # The kept tokens run again, from the state that was left alone.
            return
        sequence.continue_from(start + kept_tokens)
        self._adopt_written_state(scheduled.allocation)
        if sequence.prefix_caching:
            scheduled.pages = self._add_full_pages(sequence, start)

    def _drop_duplicate_page(self, allocation: Allocation, entry: CachedPage) -> None:
        """Swaps a sequence's own page for the cached `entry`, if another sequence computed the same page first.

        Otherwise nothing might hold the cached page, and its eviction would make this sequence's later pages
        unfindable.
        """
        own_page = allocation.pages[entry.end // PAGE_TOKENS - 1]
        if own_page != entry.page and self.cache.is_listed(entry):
            self.cache.move_snapshots(from_page=own_page, to_page=entry.page)
            self._share_page(allocation, entry)

    def free(self, sequence: Sequence, *, will_resume: bool) -> None:
        """Releases all that a sequence holds. Its recurrent state stays as a snapshot, if a request could use it.

        `will_resume` says that the sequence goes back to the queue, rather than having ended.
        """
        allocation = self._allocations[sequence]
        has_own_state = allocation.read_slot == allocation.write_slot != NO_SLOT
        if sequence.prefix_caching and has_own_state:
            self._keep_last_state(sequence, will_resume=will_resume)

        self._release_read_slot(allocation)
        if allocation.write_slot != NO_SLOT:
            self.slots.release(allocation.write_slot)
        # The last page is released first, and so is the first to be overwritten: it is of no use without the others.
        for page in reversed(allocation.held_pages):
            self._release_page(page)
        del self._allocations[sequence]
        sequence.restart()

    def _keep_last_state(self, sequence: Sequence, *, will_resume: bool) -> None:
        """Keeps the recurrent state of a sequence that is being freed as a snapshot, unless nothing could match it.

        If a segment in flight is still writing that state, the snapshot stays pending until the segment is committed.
        """
        if will_resume or sequence.scheduled_tokens < sequence.decode_from:
            kind = SnapshotKind.CHECKPOINT
        elif sequence.phases_differ and sequence.scheduled_tokens > sequence.decode_from:
            return  # The next turn has the answer in its prompt, and so computes it with other thresholds.
        else:
            kind = SnapshotKind.AFTER_ANSWER
        snapshot = self._add_snapshot(sequence, kind)
        if snapshot is None:
            return
        in_flight = self._allocations[sequence].last_in_flight
        if in_flight:
            in_flight.snapshot = snapshot
        else:
            snapshot.commit()

    def _add_full_pages(self, sequence: Sequence, first_token: int) -> list[CachedPage]:
        """Adds a pending cache entry for each page that the tokens from `first_token` on complete, and returns them."""
        allocation = self._allocations[sequence]
        entries = []
        for start in range(page_start(first_token), page_start(sequence.scheduled_tokens), PAGE_TOKENS):
            end = start + PAGE_TOKENS
            key = self._key(sequence, start, end)
            entry = self.cache.add_page(key, end=end, page=allocation.pages[start // PAGE_TOKENS])
            allocation.prefix_id = entry.id
            entries.append(entry)
        return entries

    def _add_snapshot_if_due(self, sequence: Sequence) -> Snapshot | None:
        """Takes a snapshot after the chunk that was just scheduled, if one is due. Returns None if it adds none.

        One is due where the prefill plan says, and wherever the last snapshot lies a whole interval back.
        """
        allocation = self._allocations[sequence]
        position = sequence.scheduled_tokens
        plan = sequence.prefill_plan
        if position == plan.branch_position:
            return self._add_snapshot_in_passing(sequence, SnapshotKind.BRANCH)
        if position in plan.snapshot_positions:
            snapshot = self._add_snapshot(sequence, SnapshotKind.CHECKPOINT)
            if snapshot:
                allocation.answer_snapshots.append(snapshot)
            return snapshot
        interval = snapshot_interval(len(sequence.tokens), self.slots.size, self._min_snapshot_interval_tokens)
        if position - allocation.last_snapshot_position >= interval:
            return self._add_snapshot_in_passing(sequence, SnapshotKind.CHECKPOINT)
        return None

    def _add_snapshot_in_passing(self, sequence: Sequence, kind: SnapshotKind) -> Snapshot | None:
        """Adds a snapshot that the conversation's next turn does not need, as `_add_snapshot` does.

        It then renews those that the next turn does need, so that the new one is evicted before them.
        """
        snapshot = self._add_snapshot(sequence, kind)
        for needed in self._allocations[sequence].answer_snapshots:
            self.cache.renew(needed)
        return snapshot

    def _add_snapshot(self, sequence: Sequence, kind: SnapshotKind) -> Snapshot | None:
        """Lists the state after a sequence's scheduled tokens as pending. Returns None if the cache has it already."""
        allocation = self._allocations[sequence]
        end = sequence.scheduled_tokens
        allocation.last_snapshot_position = end
        snapshot = Snapshot(
            key=self._key(sequence, page_start(end), end),
            end=end,
            page=allocation.pages[(end - 1) // PAGE_TOKENS],
            slot=allocation.write_slot,
            kind=kind,
        )
        return snapshot if self.cache.add_snapshot(snapshot) else None

    def _key(self, sequence: Sequence, start: int, end: int) -> PageKey:
        """Returns the cache key of a sequence's tokens from `start` to `end`, which follow its last full page."""
        allocation = self._allocations[sequence]
        streamed_until = max(sequence.prefill_plan.stream_until, allocation.resumed_from_streamed)
        streamed = start < min(end, streamed_until)
        return page_key(sequence, start=start, end=end, parent_id=allocation.prefix_id, streamed=streamed)

    def _allocate_slot(self) -> int:
        """Takes a slot that no sequence holds. It may still contain a snapshot, which then leaves the prefix cache."""
        slot = self.cache.cheapest_slot(self.slots.free_slots())
        self.cache.evict_slot(slot)
        self.slots.hold(slot)
        return slot

    def _adopt_written_state(self, allocation: Allocation) -> None:
        """Makes a sequence's next segment read the slot that its last one wrote."""
        self._release_read_slot(allocation)
        allocation.read_slot = allocation.write_slot

    def _release_read_slot(self, allocation: Allocation) -> None:
        """Drops the reference to the slot that is read. If that is also the slot that is written, it stays held."""
        if allocation.read_slot not in (NO_SLOT, allocation.write_slot):
            self.slots.release(allocation.read_slot)
        allocation.read_slot = NO_SLOT

    def _release_copy_source(self, allocation: Allocation) -> None:
        if allocation.copy_source is not None:
            self._release_page(allocation.copy_source)
            allocation.copy_source = None

    def _release_page(self, page: int) -> None:
        """Drops one reference to a page. The page keeps its contents if the prefix cache still lists it."""
        self.pages.release(page, cached=self.cache.needs_page(page))
