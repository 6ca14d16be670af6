"""Brings weights from the CPU workers into a device's slots, on a thread of its own.

To *stage* weights is to put them into one of the mailbox's two staging trays, which are in shared memory. While one
tray is copied to the device, the CPU workers fill the other.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from rapidmoe.kernels.device import Base, Device
from rapidmoe.shm.mailbox import STAGED_EXPERTS, Tray
from rapidmoe.weights.planes import ExpertFormat, expert_bytes, laid_out


@dataclass(frozen=True, kw_only=True)
class CopyPath:
    """Says where some experts' weights come from, and where they go.

    Attributes:
        layer: Their layer's index among the MoE layers.
        stage: The stage of the residuals that is copied, or 0 for the bases.
        slots: The pool on the device that receives them.
    """

    layer: int
    stage: int
    format: ExpertFormat
    slots: Base


class _CopyRequest(NamedTuple):
    """Asks for one expert's weights. `arrival` completes when they are in the slot."""

    path: CopyPath
    expert: int
    slot: int
    arrival: Future[None]


class _StagedBatch(NamedTuple):
    """Holds copies of one path that the CPU workers have been asked to put into a tray."""

    tray: Tray
    requests: list[_CopyRequest]


class CopyThread:
    """Copies weights in the order in which they were asked for. After one failure, every copy fails."""

    def __init__(self, device: Device, trays: Sequence[Tray]) -> None:
        self._device = device
        self._trays = trays
        self._idle_trays = list(trays)  # Only the thread uses these two.
        self._staged: deque[_StagedBatch] = deque()
        self._has_work = threading.Condition()  # It guards the two below.
        self._queued: deque[_CopyRequest] = deque()
        self._failure: Exception | None = None
        threading.Thread(target=self._run, name="copy", daemon=True).start()

    def send(self, path: CopyPath, expert: int, slot: int) -> Future[None]:
        """Queues a copy of one expert into a slot, and returns a future that completes once it is there.

        A copy that has not begun can be cancelled through the future, and then leaves its slot alone.
        """
        arrival: Future[None] = Future()
        with self._has_work:
            if self._failure:
                raise self._failure
            self._queued.append(_CopyRequest(path=path, expert=expert, slot=slot, arrival=arrival))
            self._has_work.notify()
        return arrival

    def time_staging(self, path: CopyPath, expert: int) -> float:
        """Returns the seconds that the CPU workers take to put one expert into a tray. No copy may be in flight."""
        tray = self._trays[0]
        began = time.perf_counter()
        tray.ask_for_weights(path.layer, [expert], path.stage)
        tray.await_answer(spin=True)
        return time.perf_counter() - began

    def _run(self) -> None:
        """Runs the thread: it keeps the CPU workers filling idle trays, and copies the oldest tray to the device."""
        try:
            while True:
                with self._has_work:
                    self._has_work.wait_for(lambda: self._staged or self._queued)
                    self._start_staging()
                if self._staged:
                    self._deliver(self._staged[0])  # It stays listed meanwhile, so that a failure reaches its requests.
                    self._idle_trays.append(self._staged.popleft().tray)
        except Exception as error:
            self._fail_all(error)

    def _start_staging(self) -> None:
        """Asks the CPU workers to fill each idle tray with queued copies."""
        while self._idle_trays:
            requests = self._take_batch()
            if not requests:
                return
            tray = self._idle_trays.pop()
            self._staged.append(_StagedBatch(tray=tray, requests=requests))
            path = requests[0].path
            tray.ask_for_weights(path.layer, [request.expert for request in requests], path.stage)

    def _take_batch(self) -> list[_CopyRequest]:
        """Takes from the queue as many copies of one path as a tray holds, and skips those that were cancelled."""
        requests: list[_CopyRequest] = []
        while self._queued:
            path = self._queued[0].path
            capacity = min(len(self._trays[0].staged) // expert_bytes(path.format), STAGED_EXPERTS)
            if requests and (path is not requests[0].path or len(requests) >= capacity):
                break
            request = self._queued.popleft()
            if request.arrival.set_running_or_notify_cancel():
                requests.append(request)
        return requests

    def _deliver(self, batch: _StagedBatch) -> None:
        """Waits until the batch is in its tray, and copies each expert from there into its slot."""
        batch.tray.await_answer(spin=False)
        path = batch.requests[0].path
        planes = laid_out(path.format, batch.tray.staged, len(batch.requests))
        for index, request in enumerate(batch.requests):
            self._device.experts.fill_base(path.slots, request.slot, [plane[index] for plane in planes])
            request.arrival.set_result(None)

    def _fail_all(self, error: Exception) -> None:
        """Passes the error to every copy that has neither landed nor been cancelled, and to all later calls."""
        with self._has_work:
            self._failure = error
            for batch in self._staged:
                for request in batch.requests:
                    if request.arrival.running():
                        request.arrival.set_exception(error)
            for request in self._queued:
                if not request.arrival.done() and request.arrival.set_running_or_notify_cancel():
                    request.arrival.set_exception(error)
