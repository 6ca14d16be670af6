"""Keeps the GPU workers supplied with steps, and hands each outcome to the request that it belongs to."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import zmq
import zmq.asyncio

from rapidmoe.coordinator.job import Job, Progress
from rapidmoe.coordinator.scheduling.scheduler import Scheduler, Sequence
from rapidmoe.protocols.api import Phase, Times
from rapidmoe.protocols.plan import MAX_RUNNING, Plan
from rapidmoe.protocols.steps import Outcome, Segment, Step, StepResult

_MAX_HOLD_S = 0.005


class Engine:
    def __init__(self, plan: Plan, endpoint: str) -> None:
        self.scheduler = Scheduler(plan.kv_pages, plan.step_rows, MAX_RUNNING, plan.transfers.chunk_rows)
        self.warming_up = True  # until it serves
        self.times: dict[Phase, Times] = {"prefill": Times(), "decode": Times()}
        self._plan = plan
        self._socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        self._socket.bind(endpoint)
        self._workers: list[bytes] = []
        self._jobs: dict[Sequence, Job] = {}
        self._in_flight: deque[list[tuple[Sequence, Segment]]] = deque()
        self.steps_sent = 0
        self._stirred = asyncio.Event()
        self._holds: list[asyncio.Future[None]] = []
        self._results = msgspec.msgpack.Decoder(StepResult)
        self._counted_until = 0.0

    async def connect(self) -> None:
        """And lets the workers measure their costs, now that none is loading."""
        while len(self._workers) < len(self._plan.gpu_workers):
            self._workers.append((await self._socket.recv_multipart())[0])
        self._send([], streamed=False)
        await self._receive()

    async def run(self) -> None:
        await asyncio.gather(self._dispatch(), self._collect())

    async def _dispatch(self) -> None:
        """It wakes after every request that is already awake has had its turn, so that they share the next step."""
        while await self._stirred.wait():
            if self._holds:
                holds, self._holds = self._holds, []
                await asyncio.wait(holds, timeout=_MAX_HOLD_S)
            self._stirred.clear()
            while len(self._in_flight) < self._plan.steps_in_flight and (work := self.scheduler.next_step()):
                self._send([segment for _, segment in work], self.scheduler.streaming)
                self._in_flight.append(work)

    async def _collect(self) -> None:
        while True:
            phase, outcomes = await self._receive()
            work, now = self._in_flight.popleft(), time.perf_counter()
            for (sequence, segment), outcome in zip(work, outcomes, strict=True):
                if job := self._jobs.get(sequence):
                    job.inbox.put_nowait(Progress(segment, outcome))
            if not self.warming_up:
                self.times[phase] += Times(1, sum(len(s.tokens) for _, s in work), now - self._counted_until)
            self._counted_until = now
            self._stirred.set()

    async def _receive(self) -> tuple[Phase, list[Outcome]]:
        """The end of the oldest step."""
        while True:
            result = self._results.decode((await self._socket.recv_multipart())[1])
            self.times[result.phase] += result.times
            if result.outcomes is not None:
                return result.phase, result.outcomes

    @contextmanager
    def running(self, sequence: Sequence, job: Job) -> Iterator[None]:
        if not self._jobs and not self._in_flight:
            self._counted_until = time.perf_counter()
        self._jobs[sequence] = job
        self.scheduler.add(sequence)
        self._stirred.set()
        try:
            yield
        finally:
            del self._jobs[sequence]
            self.scheduler.remove(sequence)
            self._stirred.set()

    @contextmanager
    def holding_next_step(self) -> Iterator[None]:
        """Lets a sequence that waits for its mask catch the next step, unless that takes more than a moment."""
        hold = asyncio.Future[None]()
        self._holds.append(hold)
        try:
            yield
        finally:
            hold.set_result(None)

    def extend(self, sequence: Sequence, token: int, allowed: bytes | None) -> None:
        sequence.extend(token, allowed)
        self._stirred.set()

    def _send(self, segments: list[Segment], streamed: bool) -> None:
        frame = msgspec.msgpack.encode(Step(self.steps_sent, segments, streamed, self.warming_up))
        for worker in self._workers:
            self._socket.send_multipart([worker, frame])  # a ROUTER never blocks
        self.steps_sent += 1
