"""Gives sequences their KV pages and their slots of recurrent state, and fills the prefix cache from both."""

from rapidmoe.coordinator.scheduling.allocation import Allocation, ScheduledSegment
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
    page_name,
    page_start,
    snapshot_name,
)
from rapidmoe.coordinator.scheduling.restore import Restore, find_longest_prefix
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.coordinator.scheduling.tiers import Tiers
from rapidmoe.protocols.plan import PAGE_TOKENS, pages_for
from rapidmoe.protocols.steps import MAX_PRECEDING_TOKENS, NO_SLOT, PageCopy, Segment


class BlockManager:
    """Keeps account of the memory of all running sequences.

    Every worker runs the steps in order. So even with steps in flight, a page or a slot can be given to another
    sequence as soon as it is released. What a step reads is released only in `close_step`, once no further
    segment can join that step and overwrite it.

    A snapshot is never copied. The slot that a segment has written becomes the snapshot, and the sequence's next
    segment reads it and writes a new slot. A sequence that resumes from a snapshot starts in the same way.
    """

    def __init__(self, *, kv_pages: int, state_slots: int, min_snapshot_interval_tokens: int, tiers: Tiers) -> None:
        self._tiers = tiers
        self.pages = PagePool(kv_pages)
        self.slots = SlotPool(state_slots)
        self._recurrent = state_slots > 0
        self.cache = PrefixCache(recurrent=self._recurrent, kv_pages=kv_pages, on_evict=tiers.save)
        # The periodic snapshots of a long prompt are at least this far apart.
        self._min_snapshot_interval_tokens = min_snapshot_interval_tokens
        self._allocations: dict[Sequence, Allocation] = {}

    @property
    def has_slots_to_admit(self) -> bool:
        """Tells whether there is a slot for one more sequence's state, and one for a snapshot to resume from."""
        return not self._recurrent or self.slots.free >= 2

    def waits_for_cache(self, sequence: Sequence) -> bool:
        """Tells whether a step in flight is computing more of a sequence's prefix, or the disk is reading it."""
        allocation = self._allocations[sequence]
        return bool(allocation.awaited) or allocation.restore is not None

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
        if allocation.restore:
            return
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
            allocation.last_page = entry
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

    def begin_restore(self, sequence: Sequence) -> None:
        """Looks in host memory and on disk for more of the prefix of a sequence that is being admitted.

        It is called after `reuse_prefix` and before `reserve`, which might evict what it finds.
        """
        if not self._tiers.enabled or not sequence.prefix_caching or sequence.cache_is_private:
            return
        allocation = self._allocations[sequence]
        in_use = [entry.name for entry in self.cache.entries_in(allocation.pages, allocation.read_slot)]
        last = find_longest_prefix(
            sequence, allocation.last_page, cache=self.cache, tiers=self._tiers, recurrent=self._recurrent
        )
        if last and all(last.end > entry.end for entry in allocation.awaited):
            allocation.restore = Restore(self._tiers, last)
            for found in allocation.restore.pages:
                if found.on_device:
                    self._share_page(allocation, found.on_device)
                    allocation.last_page = found.on_device
            in_use += [found.name for found in (*allocation.restore.pages, last)]
        self._tiers.renew(in_use)

    def advance_restore(self, sequence: Sequence) -> bool:
        """Goes on with a sequence's restore, if it has one, and lets it skip the prefix once all of that is there.

        Returns False if the restore has failed. The sequence must then be freed, as it may hold shared pages beyond
        the position from which it can run.
        """
        allocation = self._allocations[sequence]
        restore = allocation.restore
        if restore is None:
            return True
        restore.advance(allocation.pages, allocation.write_slot)
        if not restore.has_ended:
            return True
        if restore.failed:
            return False
        allocation.restore = None
        self._adopt_restored(allocation, restore)
        self._tiers.count_restored(restore.last.end - sequence.scheduled_tokens)
        sequence.continue_from(restore.last.end)
        self.reuse_prefix(sequence)
        return True

    def _adopt_restored(self, allocation: Allocation, restore: Restore) -> None:
        """Enters restored pages into the prefix cache, and makes a restored snapshot the sequence's own state.

        The pages are not pending, since their copies cannot fail and precede every segment that is yet to be scheduled.
        """
        for found in restore.pages:
            if found.on_device:
                continue
            own_page = allocation.pages[found.end // PAGE_TOKENS - 1]
            key = found.key._replace(parent_id=allocation.prefix_id)
            entry = self.cache.add_page(key, name=found.name, end=found.end, page=own_page, private=False)
            if entry.page == own_page:
                entry.commit()
            else:  # Another sequence has restored or computed it meanwhile.
                self._share_page(allocation, entry)
            allocation.last_page = entry
        if self._recurrent:
            self._release_copy_source(allocation)
            self._adopt_written_state(allocation)
            allocation.last_snapshot_position = restore.last.end
            allocation.resumed_from_streamed = restore.last.end if restore.last.key.streamed else 0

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

    def reserve_for_drafts(self, sequence: Sequence, count: int) -> bool:
        """Makes room for a sequence's draft tokens. Returns False if too few pages or slots are free for that.

        A rejected draft cannot be taken out of recurrent state, so the segment must leave the slot that it reads alone.
        """
        allocation = self._allocations[sequence]
        needs_slot = self._recurrent and allocation.read_slot == allocation.write_slot
        if needs_slot and not self.slots.free:
            return False
        if not self.reserve(sequence, extra_tokens=count):
            return False
        if needs_slot:
            allocation.write_slot = self._allocate_slot()
        return True

    def schedule(self, sequence: Sequence, count: int, drafts: list[int], runs_ahead: bool = False) -> ScheduledSegment:
        """Makes a segment of a sequence's next `count` tokens, followed by the speculative tokens in `drafts`.

        It advances the sequence, and lists what the segment will add to the prefix cache as pending.
        """
        allocation = self._allocations[sequence]
        start = sequence.scheduled_tokens
        end = start + count
        phase = sequence.phase
        prompt_scores = sequence.prompt_scores(count)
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
            prompt_scores=prompt_scores,
            preceding_tokens=sequence.tokens[max(start - MAX_PRECEDING_TOKENS, 0) : start],
            draft_count=len(drafts),
            runs_ahead=runs_ahead,
            next_token=sequence.tokens[end] if end < len(sequence.tokens) else None,
        )
        scheduled = ScheduledSegment(sequence=sequence, segment=segment, allocation=allocation)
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
            if not scheduled.segment.draft_count:
                self._adopt_written_state(scheduled.allocation)
        for scheduled in step:
            if scheduled.snapshot is None:
                continue
            if self.slots.free:
                scheduled.allocation.write_slot = self._allocate_slot()
            else:  # The sequence has to go on writing this slot.
                self.cache.withdraw(scheduled.snapshot)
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
        if (scheduled.segment.draft_count or scheduled.segment.runs_ahead) and still_running:
            self._settle_drafts(scheduled, kept_tokens)

        for entry in scheduled.pages:
            self._commit_entry(entry)
            if still_running:
                self._drop_duplicate_page(allocation, entry)
        if scheduled.snapshot:
            self._commit_entry(scheduled.snapshot)

    def _commit_entry(self, entry: CacheEntry) -> None:
        """Makes a computed entry usable, and has it written to the disk. If it was evicted, it was saved then."""
        entry.commit()
        if self.cache.is_listed(entry):
            self._tiers.write_behind(entry)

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
        if allocation.restore:
            allocation.restore.abandon()
        if self._tiers.has_store and sequence.prefix_caching and sequence.started_since_admission:
            self._tiers.keep_on_disk(self.cache.entries_in(allocation.pages, NO_SLOT))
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
            self._commit_entry(snapshot)

    def _add_full_pages(self, sequence: Sequence, first_token: int) -> list[CachedPage]:
        """Adds a pending cache entry for each page that the tokens from `first_token` on complete, and returns them."""
        allocation = self._allocations[sequence]
        entries = []
        for start in range(page_start(first_token), page_start(sequence.scheduled_tokens), PAGE_TOKENS):
            end = start + PAGE_TOKENS
            key = self._key(sequence, start, end)
            entry = self.cache.add_page(
                key,
                name=page_name(key, self._prefix_digest(allocation)),
                end=end,
                page=allocation.pages[start // PAGE_TOKENS],
                private=sequence.cache_is_private,
            )
            allocation.last_page = entry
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
        key = self._key(sequence, page_start(end), end)
        snapshot = Snapshot(
            key=key,
            name=snapshot_name(key, self._prefix_digest(allocation)),
            end=end,
            page=allocation.pages[(end - 1) // PAGE_TOKENS],
            private=sequence.cache_is_private,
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

    def _prefix_digest(self, allocation: Allocation) -> bytes:
        return allocation.last_page.name.digest if allocation.last_page else self._tiers.root_digest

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
