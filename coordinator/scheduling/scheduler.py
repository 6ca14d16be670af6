"""Decides what each step holds: continuous batching with chunked prefill. It has no tensors, sockets or clocks."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

from rapidmoe.coordinator.scheduling.allocation import ScheduledSegment
from rapidmoe.coordinator.scheduling.block_manager import BlockManager
from rapidmoe.coordinator.scheduling.prefill_plan import MIN_SNAPSHOT_INTERVAL_TOKENS
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.coordinator.scheduling.tiers import Tiers
from rapidmoe.protocols.plan import STEP_ROWS, pages_for
from rapidmoe.protocols.steps import HostCopy

# A step copies at most so many entries that are on their way to the disk, and fewer if that delays a token.
_WRITTEN_BEHIND_PER_STEP = 32
_WRITTEN_BEHIND_WHILE_DECODING = 2


class ScheduledStep(NamedTuple):
    """Holds the segments that run together in one step, and whether that step is streamed prefill.

    Its `copies` to and from host memory are made first. A step may have only those, and no segments.
    """

    segments: list[ScheduledSegment]
    streamed: bool
    copies: tuple[HostCopy, ...] = ()


class Scheduler:
    """Admits sequences, preempts them when the KV pages run out, and cuts their tokens into steps.

    The caller sends each step from `schedule` to the workers. When its result is back, the caller commits each of its
    segments, even those of sequences that have been removed. Several steps may be in flight. They commit in order.
    It also reports the step's copies to `tiers`, and runs the disk's work that `tiers` lists.

    No sequence may need more than `kv_pages`, so the oldest can always finish. A sequence keeps its slot of recurrent
    state while it runs, so a shortage of slots delays admission but never causes a preemption.

    The decoding sequences are dealt into `micro_batches` steps, so that each stage of a pipeline has one to work on.
    So are the prompts, as long as that leaves a step `efficient_rows`.
    """

    def __init__(
        self,
        *,
        kv_pages: int,
        step_rows: int,
        max_running: int,
        micro_batches: int = 1,
        efficient_rows: int = STEP_ROWS,
        state_slots: int = 0,
        streamed_chunk_rows: int = 0,
        min_snapshot_interval_tokens: int = MIN_SNAPSHOT_INTERVAL_TOKENS,
        tiers: Tiers | None = None,
    ) -> None:
        self.tiers = tiers or Tiers()
        self.blocks = BlockManager(
            kv_pages=kv_pages,
            state_slots=state_slots,
            min_snapshot_interval_tokens=min_snapshot_interval_tokens,
            tiers=self.tiers,
        )
        self.running: list[Sequence] = []  # The last one is the first to be preempted.
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._step_rows = step_rows
        self._streamed_chunk_rows = streamed_chunk_rows
        self._max_running = max_running
        self._micro_batches = micro_batches
        self._efficient_rows = efficient_rows
        self._step_count = 0
        self._last_step_streamed = False
        self._arrival_counter = itertools.count()
        self._arrivals: dict[Sequence, int] = {}
        # These sequences were last admitted while another one, whose turn it was, waited for pages.
        self._out_of_turn: set[Sequence] = set()

    @property
    def decodes_per_step(self) -> int:
        """Returns the most decoding sequences that one step takes."""
        decoding = sum(sequence.phase == "decode" for sequence in self.running)
        return math.ceil(decoding / self._micro_batches)

    def add(self, sequence: Sequence) -> None:
        self._arrivals[sequence] = next(self._arrival_counter)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes out a sequence that has finished or was cancelled. It may still have segments in flight."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.blocks.free(sequence, will_resume=False)
        else:
            self.waiting.remove(sequence)
        del self._arrivals[sequence]
        self._out_of_turn.discard(sequence)

    def schedule(self, most_passes: int = 1) -> ScheduledStep | None:
        """Returns the next step, or None if nothing can run until a step or the disk is done or a sequence is added.

        If there is nothing to do but plain decoding, the step may run ahead for up to `most_passes` passes.
        """
        self._advance_restores()
        self._reuse_new_prefixes()
        self._grow_or_preempt()
        self._admit()
        decodes = any(sequence.phase == "decode" for sequence in self.running)
        step = self._run_ahead(most_passes) or self._fill_step()
        if step:
            self.blocks.close_step(step.segments)
            self._last_step_streamed = step.streamed
        copies = self.tiers.take_copies(_WRITTEN_BEHIND_WHILE_DECODING if decodes else _WRITTEN_BEHIND_PER_STEP)
        if not copies:
            return step
        return (step or ScheduledStep([], streamed=False))._replace(copies=tuple(copies))

    def commit(self, scheduled: ScheduledSegment, kept_tokens: int | None = None) -> None:
        """Makes the first `kept_tokens` of a finished segment final, or all of them. Only drafts can be dropped."""
        tokens = scheduled.segment.tokens
        certain_tokens = len(tokens) - scheduled.segment.draft_count
        if kept_tokens is None:
            kept_tokens = len(tokens)
        if not certain_tokens <= kept_tokens <= len(tokens):
            raise ValueError(f"this segment keeps from {certain_tokens} to {len(tokens)} tokens, not {kept_tokens}")
        scheduled.sequence.accept_drafts(tokens[certain_tokens:kept_tokens])
        self.blocks.commit(scheduled, kept_tokens)

    def _advance_restores(self) -> None:
        """Loads what the disk has read. A sequence whose restore failed is admitted anew, without the lost entries."""
        for sequence in list(self.running):
            if not self.blocks.advance_restore(sequence):
                self._send_back(sequence)

    def _reuse_new_prefixes(self) -> None:
        """Looks in the prefix cache again for sequences that have not started, since others may have added to it."""
        for sequence in self.running:
            if not sequence.started_since_admission:
                self.blocks.reuse_prefix(sequence)

    def _grow_or_preempt(self) -> None:
        """Finds pages for new tokens. If there are none, the youngest sequence gives its own up and waits again."""
        for sequence in list(self.running):
            while sequence in self.running and not self.blocks.reserve(sequence):
                self._preempt(self.running[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self._send_back(sequence)
        self.preemptions += 1

    def _send_back(self, sequence: Sequence) -> None:
        """Takes a running sequence's pages and slots away, and sends it back to the queue."""
        self.running.remove(sequence)
        self.blocks.free(sequence, will_resume=True)
        self.waiting.append(sequence)

    def _admit(self) -> None:
        """Admits sequences in turn. While the next one waits for pages, smaller ones may use those that are free."""
        while self.waiting and self._has_room_to_admit():
            sequence = self._next_in_turn(self.waiting)
            if not self._try_admit(sequence):
                self._admit_out_of_turn()
                return
            self._out_of_turn.discard(sequence)

    def _admit_out_of_turn(self) -> None:
        """Admits waiting sequences that fit the free pages, ahead of the one whose turn it is but which does not fit.

        They are remembered, so that `_try_admit` can take their pages back for an older sequence.
        """
        while self._has_room_to_admit():
            free_pages = self.blocks.pages.free
            fitting = [sequence for sequence in self.waiting if pages_for(len(sequence.tokens)) <= free_pages]
            if not fitting:
                return
            sequence = self._next_in_turn(fitting)
            if not self._try_admit(sequence):
                return
            self._out_of_turn.add(sequence)

    def _has_room_to_admit(self) -> bool:
        return len(self.running) < self._max_running and self.blocks.has_slots_to_admit

    def _next_in_turn(self, sequences: list[Sequence]) -> Sequence:
        """Returns the sequence to admit next.

        Preempted sequences come first, unless they had been admitted out of turn. Then come those of the client that
        has the fewest running, and among equals the oldest.
        """
        running_of_client = Counter(sequence.client for sequence in self.running)

        def rank(sequence: Sequence) -> tuple[bool, int, int]:
            preempted_in_turn = sequence.started and sequence not in self._out_of_turn
            return not preempted_in_turn, running_of_client[sequence.client], self._arrivals[sequence]

        return min(sequences, key=rank)

    def _try_admit(self, sequence: Sequence) -> bool:
        """Admits a sequence if there are pages for it, and tells whether it did.

        Younger sequences that were admitted out of turn are preempted for it, but only if that yields enough pages.
        """
        overtakers = [
            other
            for other in self.running
            if other in self._out_of_turn and self._arrivals[other] > self._arrivals[sequence]
        ]
        self.blocks.reuse_prefix(sequence)
        available_pages = self.blocks.pages.free + self.blocks.pages_freed_by(overtakers)
        if self.blocks.missing_pages(sequence) > available_pages or self.blocks.could_evict_awaited(sequence):
            self.blocks.free(sequence, will_resume=True)
            return False
        self.blocks.begin_restore(sequence)
        while not self.blocks.reserve(sequence):
            self._preempt(overtakers.pop())
        self.blocks.advance_restore(sequence)  # It cannot have failed, since the disk has not been asked yet.
        self.waiting.remove(sequence)
        # It goes before the remaining overtakers, so that they are preempted before it.
        index = self.running.index(overtakers[0]) if overtakers else len(self.running)
        self.running.insert(index, sequence)
        return True

    def _run_ahead(self, most_passes: int) -> ScheduledStep | None:
        """Returns a step whose drafts are blanks for the worker to fill, or None if a sequence cannot wait for one."""
        if most_passes == 1 or self.waiting or not self.running:
            return None
        blanks = min(most_passes - 1, *(sequence.blanks_allowed for sequence in self.running))
        if not blanks or not all(self.blocks.reserve_for_drafts(sequence, blanks) for sequence in self.running):
            return None
        segments = [self.blocks.schedule(sequence, 1, [0] * blanks, runs_ahead=True) for sequence in self.running]
        return ScheduledStep(segments, streamed=False)

    def _fill_step(self) -> ScheduledStep | None:
        """Returns an ordinary batch or one chunk of streamed prefill, or None if no sequence is ready.

        A streamed chunk has a step to itself. While both kinds of work are ready, they take turns.
        """
        ready = [
            sequence
            for sequence in self.running
            if sequence.unscheduled_tokens and not self.blocks.waits_for_cache(sequence)
        ]
        to_stream = [sequence for sequence in ready if sequence.tokens_to_stream]
        to_batch = [sequence for sequence in ready if not sequence.tokens_to_stream]
        if to_stream and not (to_batch and self._last_step_streamed):
            return ScheduledStep([self._streamed_chunk(to_stream[0])], streamed=True)
        if to_batch:
            return ScheduledStep(self._batch(self._one_micro_batch(to_batch)), streamed=False)
        return None

    def _one_micro_batch(self, ready: list[Sequence]) -> list[Sequence]:
        """Leaves out the decoding sequences beyond one step's share. Those that have waited longest stay."""
        decoding = [sequence for sequence in ready if sequence.phase == "decode"]
        postponed = sorted(decoding, key=lambda sequence: sequence.last_step)[self.decodes_per_step :]
        return [sequence for sequence in ready if sequence not in postponed]

    def _streamed_chunk(self, sequence: Sequence) -> ScheduledSegment:
        """Schedules a sequence's next chunk of streamed prefill.

        Each chunk costs a whole pass over the experts' weights, so there are as few as possible, of equal length.
        """
        tokens = min(sequence.tokens_to_stream, sequence.tokens_to_next_cut)
        chunks = math.ceil(tokens / self._streamed_chunk_rows)
        return self.blocks.schedule(sequence, math.ceil(tokens / chunks), drafts=[])

    def _batch(self, sequences: list[Sequence]) -> list[ScheduledSegment]:
        """Takes each of these sequences that can decode, and then prefill chunks in the rows that are left."""
        segments: list[ScheduledSegment] = []
        ready_rows = sum(sequence.unscheduled_tokens for sequence in sequences)
        free_rows = min(max(math.ceil(ready_rows / self._micro_batches), self._efficient_rows), self._step_rows)
        ordered = self._shortest_first(sequences, free_rows)
        self._step_count += 1
        for sequence in ordered:
            if free_rows == 0:
                break
            if segments and not sequence.started_since_admission:
                self.blocks.reuse_prefix(sequence)  # An earlier segment of this step may have the same tokens.
                if self.blocks.waits_for_cache(sequence) or sequence.tokens_to_stream:
                    continue
            count = min(sequence.tokens_to_next_cut, free_rows)
            drafts = self._drafts_that_fit(sequence, free_rows - count)
            segments.append(self.blocks.schedule(sequence, count, drafts))
            sequence.last_step = self._step_count
            free_rows -= count + len(drafts)
        return segments

    def _shortest_first(self, sequences: list[Sequence], step_rows: int) -> list[Sequence]:
        """Orders sequences for a step: first those with the fewest tokens left, and then the others by age.

        The first group has every sequence with one token left, and as many more as end within half a step. The other
        half of the step is thus left to the oldest, so that a long prompt cannot starve.
        """
        first = []
        free_rows = step_rows // 2
        for sequence in sorted(sequences, key=lambda sequence: sequence.unscheduled_tokens):
            free_rows -= sequence.unscheduled_tokens
            if free_rows >= 0 or sequence.unscheduled_tokens == 1:
                first.append(sequence)
        return first + [sequence for sequence in sequences if sequence not in first]

    def _drafts_that_fit(self, sequence: Sequence, free_rows: int) -> list[int]:
        """Returns a decoding sequence's draft tokens, or none if rows, pages or slots are short.

        A sequence that has to run kept tokens again gets none, or repeated rejections would make its segment grow.
        """
        drafts = list(sequence.drafts.tokens)
        fit = sequence.decodes_one_token and 0 < len(drafts) <= free_rows
        return drafts if fit and self.blocks.reserve_for_drafts(sequence, len(drafts)) else []
