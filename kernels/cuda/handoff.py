"""Tells the CPU worker that a request is in the mailbox, and holds the stream until the answer is there.

With flags, the stream does both by itself, so a whole step is queued or replayed with no host in between:

    select kernel, answered = 0, requested = 1, (other work), wait for answered == 1, join kernel

In eager mode the host does both. It waits for an event after the select kernel, and for the answer before it launches
the join. If the driver will not pin the mailbox, the kernels work on a mirror of it in the GPU's memory, which the host
copies at those two moments.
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

STEP_TIMEOUT_S = 600.0  # This is far beyond any real step.
_STUCK_S = 30.0  # A stream that is being released but has not drained after this long ignores its flags.
_REPLY_PARTS = ("activations", "outputs", "refined")


class Port:
    """Shows a tray of the mailbox to the kernels, as the tensors in `parts`."""

    def __init__(self, tray: Tray, mirror_on: torch.device | None) -> None:
        """With `mirror_on`, the parts are copies on that device, and not the shared memory itself."""
        self.tray = tray
        self._shared = {name: torch.from_numpy(part) for name, part in tray.parts.items()}
        self._mirrors = {name: part.to(mirror_on) for name, part in self._shared.items()} if mirror_on else {}
        self.parts = self._mirrors or self._shared

    def flush_request(self, rows: int) -> None:
        """Copies the request from the mirror, if there is one, to the shared memory."""
        for name, mirror in self._mirrors.items():
            if name not in _REPLY_PARTS:
                self._shared[name][..., :rows, :].copy_(mirror[..., :rows, :])

    def fetch_reply(self, rows: int) -> None:
        """Copies the reply from the shared memory to the mirror, if there is one."""
        for name, mirror in self._mirrors.items():
            if name in _REPLY_PARTS:
                mirror[..., :rows, :].copy_(self._shared[name][..., :rows, :])


class Handoff:
    """Synchronizes one GPU's stream with its CPU workers.

    A stream's wait has no timeout, so a watchdog thread releases the stream if a CPU worker dies or is too slow.

    Attributes:
        unpinned_because: Says why the mailbox could not be pinned, if it could not.
        eager: The host does the waiting, so steps cannot be captured.
    """

    def __init__(
        self, gpu: Gpu, mailbox: Mailbox, eager: bool, peer_fds: Sequence[int] = (), timeout_s: float = STEP_TIMEOUT_S
    ) -> None:
        """Each of `peer_fds` is a pipe that closes when one of its CPU workers dies."""
        self.mailbox = mailbox
        self._stream = gpu.stream
        self._timeout_s = timeout_s
        self._address = mailbox.region.ctypes.data
        self.unpinned_because: str | None = None
        try:
            self._gpu_address_offset = driver.register(self._address, mailbox.region.nbytes) - self._address
        except RapidMoEError as error:
            self.unpinned_because = f"the driver would not pin host memory: {error}"
        self.eager = eager or bool(self.unpinned_because)
        mirror_on = gpu.device if self.unpinned_because else None
        self.refining = Port(mailbox.refining, mirror_on)
        self.missing = Port(mailbox.missing, mirror_on)
        self._muted = False
        self._recording = False
        self._deadline: float | None = None  # It is set while a step is in flight.
        self._failure: str | None = None
        self._closing = os.eventfd(0)
        self._watchdog = threading.Thread(target=self._watch, args=[peer_fds], daemon=True)
        self._watchdog.start()

    def post(self, port: Port, rows: int) -> None:
        """Tells the CPU workers of the request of `rows` rows that the last queued kernel writes into the port."""
        if self._muted:
            return
        if not self._recording:
            self.begin_step()
        if self.eager:
            self._stream.record_event().synchronize()
            port.flush_request(rows)
            port.tray.post()
            return
        for flag in port.tray.answered:
            driver.write_flag(self._stream.cuda_stream, flag + self._gpu_address_offset, 0)
        for flag in port.tray.requested:
            driver.write_flag(self._stream.cuda_stream, flag + self._gpu_address_offset, 1)

    def await_answer(self, port: Port, rows: int) -> None:
        """Keeps the next kernels from running until every CPU worker has answered.

        In eager mode the host waits here. Otherwise it only queues a wait on the stream, and returns at once.
        """
        if self._muted:
            return
        if self.eager:
            port.tray.await_answer(spin=True)
            port.fetch_reply(rows)
            return
        for flag in port.tray.answered:
            driver.await_flag(self._stream.cuda_stream, flag + self._gpu_address_offset, 1)

    def begin_step(self) -> None:
        """Starts the step's timeout, and has the CPU workers poll for requests, unless a step has begun already.

        Call it before a replay and never after, because a replay may block until its requests are answered.
        """
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout_s
            self.mailbox.expect(True)

    def end_step(self) -> None:
        """Waits for the stream and ends the step. Raises if a CPU worker died, timed out or refused a request.

        After a death or a timeout the stream went on without its answers, so every later step raises too.
        """
        self.abandon_step()
        if self._failure:
            raise RapidMoEError(self._failure)
        for port in (self.refining, self.missing):
            port.tray.check_refusal()

    def abandon_step(self) -> None:
        """Waits for the stream and ends the step, without checking how its requests fared."""
        try:
            self._stream.synchronize()
        finally:
            self.mailbox.expect(False)
            self._deadline = None

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Lets kernels run, but asks nothing of the CPU worker, which may still be loading."""
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Marks a capture, during which a post is only recorded and so begins no step."""
        self._recording = True
        try:
            yield
        finally:
            self._recording = False

    def close(self) -> None:
        """Stops the watchdog thread, and unpins the mailbox."""
        os.eventfd_write(self._closing, 1)
        self._watchdog.join()
        os.close(self._closing)
        # After a kernel's fault every call fails, and that fault is the one to report.
        with suppress(RapidMoEError):
            driver.unregister(self._address)

    def _watch(self, peer_fds: Sequence[int]) -> None:
        """Releases the stream when one of `peer_fds` closes or a step passes its deadline, until `close`.

        It runs on a thread of its own, because any kernel launch or allocation may block behind a waiting stream.
        """
        poll = select.poll()
        for fd in (self._closing, *peer_fds):
            poll.register(fd, select.POLLIN)
        while True:
            timeout_ms = 1 if self._failure else 1000
            ready_fds = [fd for fd, _ in poll.poll(timeout_ms)]
            if self._closing in ready_fds:
                return
            deadline = self._deadline
            if ready_fds:
                poll.unregister(ready_fds[0])
                self._failure = "its CPU worker died"
            elif not self._failure and deadline and time.monotonic() > deadline:
                self._failure = f"its CPU worker did not answer within {self._timeout_s:g} s"
            if self._failure:
                self._release()

    def _release(self) -> None:
        """Lets the stream finish a failed step, by raising the answered flags in the CPU workers' stead.

        It does so until the step ends, because each remaining layer lowers them and waits again. If the stream still
        does not move, it ends the process.
        """
        step_deadline = self._deadline
        began = time.monotonic()
        while step_deadline and self._deadline == step_deadline:
            for port in (self.refining, self.missing):
                port.tray.answer()
            time.sleep(1e-4)
            if time.monotonic() - began > _STUCK_S:
                log.error("The GPU's stream is stuck, and %s. RAPIDMOE_EAGER=1 does without flags.", self._failure)
                os._exit(1)
