"""Runs the step loop: it keeps the GPU workers supplied with steps, and hands each outcome to its request."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rapidmoe.coordinator.drafting.step_cost import StepCost
from rapidmoe.coordinator.job import Job, Progress
from rapidmoe.coordinator.prefix_store.disk import Disk
from rapidmoe.coordinator.prefix_store.files import longest_stored_prefix
from rapidmoe.coordinator.scheduling.scheduler import ScheduledStep, Scheduler
from rapidmoe.coordinator.scheduling.sequence import Drafts, Sequence
from rapidmoe.coordinator.scheduling.tiers import Tiers
from rapidmoe.coordinator.step_channel import StepChannel
from rapidmoe.coordinator.usage import Work
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.protocols.api import Phase
from rapidmoe.protocols.control import PrefixStoreSettings
from rapidmoe.protocols.plan import MAX_RUNNING, HostTier, Plan
from rapidmoe.protocols.status import StepTimes
from rapidmoe.protocols.steps import Outcome, SampleRequest, Step
from rapidmoe.shm.frames import Frames

# The next step waits at most this long for grammars to compute their token masks.
_MAX_HOLD_S = 0.005
# With fewer rows than this for each expert, a step spends more on reading and decoding weights than on its rows.
_ROWS_PER_EXPERT = 32
# A step runs ahead for no longer than this, which is what it may add to any client's wait.
_RUN_AHEAD_S = 0.04
_MAX_PASSES = 8


class Engine:
    """Connects the scheduler to the GPU workers. As many steps are in flight as there are pipeline stages."""

    def __init__(
        self,
        plan: Plan,
        config: ModelConfig,
        steps_fds: list[int],
        *,
        host_tier_fd: int | None,
        store: PrefixStoreSettings | None,
    ) -> None:
        self.scheduler = Scheduler(
            kv_pages=plan.kv_pages,
            state_slots=plan.state_slots,
            step_rows=plan.step_rows,
            max_running=MAX_RUNNING,
            micro_batches=plan.micro_batches,
            efficient_rows=max(_ROWS_PER_EXPERT * config.num_experts // config.top_k, 2 * MAX_RUNNING),
            streamed_chunk_rows=plan.transfers.chunk_rows,
            tiers=_make_tiers(plan.host_tier, store),
        )
        self.times: dict[Phase, StepTimes] = {"prefill": StepTimes(), "decode": StepTimes()}
        self.work = Work()  # Like `times`, it leaves out the warm-up.
        self.step_cost = StepCost()
        self.steps_sent = 0
        self._plan = plan
        self._warming_up = True
        self._channel = StepChannel(steps_fds)
        self._jobs: dict[Sequence, Job] = {}
        self._in_flight: deque[ScheduledStep] = deque()
        self._sent_s: deque[float] = deque()  # Each step in flight was sent at this time.
        self._may_have_work = asyncio.Event()
        self._holds: list[asyncio.Future[None]] = []
        self._timed_until_s = 0.0
        self._pass_s = _RUN_AHEAD_S  # The latest pass of decoding took this long.
        self._disk: Disk | None = None
        if host_tier_fd is not None:
            frames = Frames(plan.host_tier, host_tier_fd)
            if store:
                self._disk = Disk(store, self.scheduler.tiers, frames, on_done=self._may_have_work.set)

    @property
    def is_flushed(self) -> bool:
        """Tells whether nothing runs, and the prefix store has all that was computed."""
        is_idle = not self._jobs and not self._in_flight and not self._may_have_work.is_set()
        return is_idle and (self._disk is None or self._disk.is_flushed)

    async def connect(self) -> None:
        """Connects to the GPU workers, and has them time the work of their expert caches.

        A step without segments asks for that. It is sent only now, so that no worker's loading disturbs the timing.
        """
        if self._disk:
            await self._disk.open()
        await self._channel.open()
        self._send(ScheduledStep([], streamed=False))
        await self._receive()

    def end_warm_up(self) -> None:
        """Marks later steps as real ones, which are timed and from which the expert caches learn."""
        self._warming_up = False

    async def run(self) -> None:
        """Sends steps and collects their results, until it is cancelled."""
        disk_tasks = [self._disk.run()] if self._disk else []
        await asyncio.gather(*disk_tasks, self._send_steps(), self._collect_results())

    async def _send_steps(self) -> None:
        while True:
            # This wakes after every request that is already awake has had its turn, so that they share the next step.
            await self._may_have_work.wait()
            await self._wait_for_holds()
            self._may_have_work.clear()
            self._fill_pipeline()
            if self._disk:
                self._disk.start_work()

    async def _collect_results(self) -> None:
        """Commits each step as it finishes, and hands its outcomes to the requests. Steps finish in the order sent."""
        while True:
            phase, outcomes = await self._receive()
            step = self._in_flight.popleft()
            self._commit(step, outcomes)
            self._deliver(step, outcomes)
            self._record(step, phase, outcomes)
            self._may_have_work.set()

    async def _wait_for_holds(self) -> None:
        """Waits a moment for the requests that are inside `holding_next_step`. Each hold is waited for only once."""
        holds = self._holds
        if holds:
            self._holds = []
            await asyncio.wait(holds, timeout=_MAX_HOLD_S)

    def _fill_pipeline(self) -> None:
        """Schedules and sends steps until each pipeline stage has one, or nothing more can run."""
        while len(self._in_flight) < self._plan.steps_in_flight:
            step = self.scheduler.schedule(self._most_passes())
            if step is None:
                return
            self._send(step)
            self._in_flight.append(step)
            self._sent_s.append(time.perf_counter())
            for scheduled in step.segments:
                self._jobs[scheduled.sequence].timeline.segment_sent(scheduled.sequence, scheduled.segment)

    def _most_passes(self) -> int:
        """Returns how far a step may run ahead.

        That takes a lone worker, since the tokens must go back to the embedding. An MTP head has drafts instead, and
        recurrent state could not be taken back to the end of an answer that a stop string has cut short.
        """
        plan = self._plan
        if len(plan.gpu_workers) > 1 or plan.drafts_by_mtp or plan.state_slots:
            return 1
        return min(max(int(_RUN_AHEAD_S / self._pass_s), 1), _MAX_PASSES)

    def _send(self, scheduled_step: ScheduledStep) -> None:
        """Sends one step to every GPU worker."""
        step = Step(
            id=self.steps_sent,
            segments=[scheduled.segment for scheduled in scheduled_step.segments],
            streamed=scheduled_step.streamed,
            warm_up=self._warming_up,
            copies=scheduled_step.copies,
        )
        self._channel.send(step)
        self.steps_sent += 1

    async def _receive(self) -> tuple[Phase, list[Outcome]]:
        """Waits until the last worker has finished the oldest step, and adds up every worker's times meanwhile.

        It returns the step's phase, and an outcome for each of its segments.
        """
        while True:
            result = await self._channel.receive()
            self.times[result.phase] += result.times
            if result.outcomes is not None:
                return result.phase, result.outcomes

    def _commit(self, step: ScheduledStep, outcomes: list[Outcome]) -> None:
        self.scheduler.tiers.end_copies(step.copies)
        for scheduled, outcome in zip(step.segments, outcomes, strict=True):
            if scheduled.segment.runs_ahead:
                scheduled.segment = scheduled.segment.filled(outcome)
            self.scheduler.commit(scheduled, scheduled.segment.kept_tokens(outcome))

    def _deliver(self, step: ScheduledStep, outcomes: list[Outcome]) -> None:
        """Hands each segment's outcome to its request. It is dropped if the request has ended meanwhile."""
        for scheduled, outcome in zip(step.segments, outcomes, strict=True):
            job = self._jobs.get(scheduled.sequence)
            if job:
                job.timeline.segment_finished(scheduled.sequence, scheduled.segment, outcome)
                job.report(Progress(scheduled.segment, outcome))

    def _record(self, step: ScheduledStep, phase: Phase, outcomes: list[Outcome]) -> None:
        """Counts a step's work. Its time is that since the last one ended, so that no overlap is counted twice."""
        now_s = time.perf_counter()
        sent_s = self._sent_s.popleft()
        if step.segments and not self._warming_up:
            segments = [scheduled.segment for scheduled in step.segments]
            rows = sum(len(segment.tokens) for segment in segments)
            passes = max(len(segment.tokens) if segment.runs_ahead else 1 for segment in segments)
            sampled_tokens = 0
            for segment, outcome in zip(segments, outcomes, strict=True):
                self.work.add_segment(Progress(segment, outcome))
                if isinstance(segment.output, SampleRequest):
                    sampled_tokens += len(outcome.tokens)
            total_s = now_s - self._timed_until_s
            self.times[phase] += StepTimes(steps=passes, rows=rows, total_s=total_s, sampled_tokens=sampled_tokens)
            if phase == "decode":
                self._pass_s = (now_s - sent_s) / passes
                self.step_cost.observe(rows // passes, self._pass_s)
        self._timed_until_s = now_s

    @contextmanager
    def running(self, sequence: Sequence, job: Job) -> Iterator[None]:
        """Has a sequence scheduled until the context is left. Its outcomes go to the job."""
        if not self._jobs and not self._in_flight:
            self._timed_until_s = time.perf_counter()
        self._jobs[sequence] = job
        job.timeline.sequence_added(sequence)
        self.scheduler.add(sequence)
        self._may_have_work.set()
        try:
            yield
        finally:
            del self._jobs[sequence]
            self.scheduler.remove(sequence)
            self._may_have_work.set()

    @contextmanager
    def holding_next_step(self) -> Iterator[None]:
        """Delays the next step until the block ends, but by no more than `_MAX_HOLD_S`.

        A sequence whose token mask is computed within the block can then join that step, instead of missing it.
        """
        hold = asyncio.Future[None]()
        self._holds.append(hold)
        try:
            yield
        finally:
            hold.set_result(None)

    def append_token(self, sequence: Sequence, token: int, token_mask: bytes | None, drafts: Drafts) -> None:
        """Adds a sampled token to a sequence, so that it can be scheduled again. `Sequence.append` has the details."""
        sequence.append(token, token_mask, drafts)
        self._may_have_work.set()


def _make_tiers(host_tier: HostTier, store: PrefixStoreSettings | None) -> Tiers:
    if store is None:
        return Tiers(host_pages=host_tier.pages, host_snapshots=host_tier.snapshots)
    return Tiers(
        host_pages=host_tier.pages,
        host_snapshots=host_tier.snapshots,
        store_tokens=longest_stored_prefix(host_tier, store.limit_bytes),
        root_digest=store.identity,
    )
