"""Tells the CPU worker that a request is in the mailbox, and holds the stream until the answer is.

With flags, the stream does both by itself, so a whole step is queued or replayed with no host in between:

    select kernel, requested = 1, (other work), wait for answered == 1, answered = 0, join kernel

Eagerly, the host does: it waits for an event after the select kernel, and for the answer before it launches the join.
"""

import logging
import os
import select
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from rapidmoe.kernels.cuda import driver
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.shm.mailbox import Mailbox

log = logging.getLogger(__name__)

STEP_TIMEOUT_S = 600.0  # far beyond any real step
_STUCK_S = 30.0


class Handoff:
    def __init__(
        self, gpu: Gpu, mailbox: Mailbox, eager: bool, peer_fd: int | None = None, timeout_s: float = STEP_TIMEOUT_S
    ) -> None:
        """`peer_fd` is a pipe that closes when the CPU worker dies."""
        self.mailbox, self.eager = mailbox, eager
        self.parts = {name: torch.from_numpy(part) for name, part in mailbox.parts.items()}
        self._stream, self._timeout_s = gpu.stream, timeout_s
        self._address = mailbox.region.ctypes.data
        mapped = driver.register(self._address, mailbox.region.nbytes)
        self._requested, self._answered = (
            mapped + self.parts[name].data_ptr() - self._address for name in ("requested", "answered")
        )
        self._muted = self._recording = False
        self._deadline: float | None = None  # of the step in flight
        self._failure: str | None = None
        self._closing = os.eventfd(0)
        self._watchdog = threading.Thread(target=self._watch, args=[peer_fd], daemon=True)
        self._watchdog.start()

    def post(self) -> None:
        if self._muted:
            return
        if not self._recording:
            self.begin_step()
        if self.eager:
            self._stream.record_event().synchronize()
            self.mailbox.post()
        else:
            driver.write_flag(self._stream.cuda_stream, self._requested, 1)

    def await_answer(self) -> None:
        if self._muted:
            return
        if self.eager:
            self.mailbox.await_answer()
        else:
            driver.await_flag(self._stream.cuda_stream, self._answered, 1)
            driver.write_flag(self._stream.cuda_stream, self._answered, 0)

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
        self.mailbox.check_refusal()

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

    def _watch(self, peer_fd: int | None) -> None:
        """A thread of its own, since any launch or allocation may block behind a waiting stream."""
        poll = select.poll()
        poll.register(self._closing, select.POLLIN)
        if peer_fd is not None:
            poll.register(peer_fd, select.POLLIN)
        while self._closing not in (ready := dict(poll.poll(1 if self._failure else 1000))):
            if peer_fd in ready:
                poll.unregister(peer_fd)
                self._failure = "its CPU worker died"
            elif not self._failure and (deadline := self._deadline) and time.monotonic() > deadline:
                self._failure = f"its CPU worker did not answer within {self._timeout_s:g} s"
            if self._failure:
                self._release()

    def _release(self) -> None:
        """Every layer that is left lowers the flag and waits again."""
        step, began = self._deadline, time.monotonic()
        while step and self._deadline == step:
            self.mailbox.answer()
            time.sleep(1e-4)
            if time.monotonic() - began > _STUCK_S:
                log.error("The GPU's stream is stuck, and %s. RAPIDMOE_EAGER=1 does without flags.", self._failure)
                os._exit(1)
