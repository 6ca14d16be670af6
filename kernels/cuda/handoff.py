"""Tells the CPU worker that a request is in the mailbox, and holds the stream until the answer is.

With flags, the stream does both by itself, so a whole step is queued or replayed with no host in between:

    select kernel, requested = 1, (other work), wait for answered == 1, answered = 0, join kernel

Eagerly, the host does: it waits for an event after the select kernel, and for the answer before it launches the join.
If the driver will not pin the mailbox, the kernels work on a mirror of it, which the host copies at those two moments.
"""

import logging
import os
import select
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from rapidmoe.kernels.cuda import driver
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.shm.mailbox import Mailbox, Tray

log = logging.getLogger(__name__)

STEP_TIMEOUT_S = 600.0  # far beyond any real step
_STUCK_S = 30.0
_REPLIES = ("activations", "outputs", "refined")


class Port:
    """A tray, as kernels see it."""

    def __init__(self, tray: Tray, mirror_on: torch.device | None) -> None:
        self.tray = tray
        self.parts = self._shared = {name: torch.from_numpy(part) for name, part in tray.parts.items()}
        if mirror_on:
            self.parts = {name: part.to(mirror_on) for name, part in self._shared.items()}

    def carry(self, rows: int, replies: bool) -> None:
        if self.parts is self._shared:
            return
        for name in (name for name in self.parts if (name in _REPLIES) == replies):
            shared, mirrored = self._shared[name][..., :rows, :], self.parts[name][..., :rows, :]
            mirrored.copy_(shared) if replies else shared.copy_(mirrored)


class Handoff:
    def __init__(
        self, gpu: Gpu, mailbox: Mailbox, eager: bool, peer_fds: Sequence[int] = (), timeout_s: float = STEP_TIMEOUT_S
    ) -> None:
        """Each of `peer_fds` is a pipe that closes when one of its CPU workers dies."""
        self.mailbox, self._stream, self._timeout_s = mailbox, gpu.stream, timeout_s
        self._address = mailbox.region.ctypes.data
        self.unpinned_because: str | None = None
        try:
            self._shift = driver.register(self._address, mailbox.region.nbytes) - self._address
        except RapidMoEError as error:
            self.unpinned_because = f"the driver would not pin host memory: {error}"
        self.eager = eager or bool(self.unpinned_because)
        self.refining, self.missing = (
            Port(tray, gpu.device if self.unpinned_because else None) for tray in (mailbox.refining, mailbox.missing)
        )
        self._muted = self._recording = False
        self._deadline: float | None = None  # of the step in flight
        self._failure: str | None = None
        self._closing = os.eventfd(0)
        self._watchdog = threading.Thread(target=self._watch, args=[peer_fds], daemon=True)
        self._watchdog.start()

    def post(self, port: Port, rows: int) -> None:
        if self._muted:
            return
        if not self._recording:
            self.begin_step()
        if self.eager:
            self._stream.record_event().synchronize()
            port.carry(rows, replies=False)
            port.tray.post()
            return
        for flag in port.tray.requested:
            driver.write_flag(self._stream.cuda_stream, flag + self._shift, 1)

    def await_answer(self, port: Port, rows: int) -> None:
        if self._muted:
            return
        if self.eager:
            port.tray.await_answer(spin=True)
            port.carry(rows, replies=True)
            return
        for flag in port.tray.answered:
            driver.await_flag(self._stream.cuda_stream, flag + self._shift, 1)
            driver.write_flag(self._stream.cuda_stream, flag + self._shift, 0)

    def begin_step(self) -> None:
        """Before a replay, never after: a replay may block until its requests are answered."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout_s
            self.mailbox.expect(True)

    def end_step(self) -> None:
        """Waits for the stream. If the watchdog released it, what it computed is wrong, and so is every later step."""
        self.abandon_step()
        if self._failure:
            raise RapidMoEError(self._failure)
        for port in (self.refining, self.missing):
            port.tray.check_refusal()

    def abandon_step(self) -> None:
        try:
            self._stream.synchronize()
        finally:
            self.mailbox.expect(False)
            self._deadline = None

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Kernels run, but nothing is asked of the CPU worker, which may still be loading."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._recording = True
        try:
            yield
        finally:
            self._recording = False

    def close(self) -> None:
        os.eventfd_write(self._closing, 1)
        self._watchdog.join()
        os.close(self._closing)
        with suppress(RapidMoEError):  # after a kernel's fault every call fails, and that fault is the one to report
            driver.unregister(self._address)

    def _watch(self, peer_fds: Sequence[int]) -> None:
        """A thread of its own, since any launch or allocation may block behind a waiting stream."""
        poll = select.poll()
        for fd in (self._closing, *peer_fds):
            poll.register(fd, select.POLLIN)
        while self._closing not in (ready := dict(poll.poll(1 if self._failure else 1000))):
            if ready:
                poll.unregister(next(iter(ready)))
                self._failure = "its CPU worker died"
            elif not self._failure and (deadline := self._deadline) and time.monotonic() > deadline:
                self._failure = f"its CPU worker did not answer within {self._timeout_s:g} s"
            if self._failure:
                self._release()

    def _release(self) -> None:
        """Every layer that is left lowers the flag and waits again."""
        step, began = self._deadline, time.monotonic()
        while step and self._deadline == step:
            for port in (self.refining, self.missing):
                port.tray.answer()
            time.sleep(1e-4)
            if time.monotonic() - began > _STUCK_S:
                log.error("The GPU's stream is stuck, and %s. RAPIDMOE_EAGER=1 does without flags.", self._failure)
                os._exit(1)
