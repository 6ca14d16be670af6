"""Starts the children, watches them, and ends them all when one fails."""

import logging
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from rapidmoe.launch.supervision.watchdog import Vitals, diagnose
from rapidmoe.process.lifeline import PULSE_S, Lifeline
from rapidmoe.protocols.control import Drain, Pulse, Ready, Start, Stop
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)

_LAST_WORDS_S = 2.0

CHILD_ENVIRONMENT = {
    # The C++ pool does the arithmetic; other libraries' threads would only take its cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # NVML's, by which the plan numbered the GPUs
    # Keep a step's tensors on the heap, or each layer of a prefill pays for fresh pages.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


@dataclass(eq=False)
class Child:
    role: str
    process: subprocess.Popen[bytes]
    lifeline: Lifeline
    vitals: Vitals

    def tick(self, elapsed_s: float) -> None:
        # Even a dead child has this file until it is waited for. See proc_pid_stat(5).
        state, *fields = Path(f"/proc/{self.process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        faults, resident_pages = fields[6:10], fields[20]  # with the faults of its children, which compile kernels
        self.vitals.tick(elapsed_s, state == b"T", (faults, resident_pages))

    def cause_of_death(self, last_words: Stop | None) -> str:
        who = self.vitals.name
        if last_words:
            return f"{who} failed: {last_words.cause}"
        if (code := self.process.wait()) >= 0:
            return f"{who} exited with status {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"{who} was killed by {name}" + (" (by hand, or for lack of memory)" if name == "SIGKILL" else "")


class Supervisor:
    def __init__(self, hang_s: float) -> None:
        self._hang_s = hang_s
        self._workers: list[Child] = []
        self._coordinator: Child | None = None
        self._ticked = time.monotonic()
        self._suspicious = False

    def start_worker(self, role: str, name: str, start: Start, fds: Sequence[int | None]) -> int:
        self._workers.append(_spawn(role, name, start, fds))
        return self._workers[-1].process.pid

    def start_coordinator(self, start: Start, fds: Sequence[int | None]) -> None:
        self._coordinator = _spawn("coordinator", "the coordinator", start, fds)

    def await_ready(self) -> Ready:
        assert self._coordinator
        allocated_bytes: dict[int, int] = {}
        for _ in self._workers:
            allocated_bytes |= self.watch().allocated_bytes
        self._coordinator.lifeline.send(Ready(allocated_bytes))
        return self.watch()

    def drain(self, timeout_s: float) -> None:
        """Returns once the open requests have been answered, or the time is up."""
        assert self._coordinator
        self._coordinator.lifeline.send(Drain())
        self.watch(until=time.monotonic() + timeout_s)

    def watch(self, also: int | None = None, until: float = math.inf) -> Ready:
        """Returns when a child is ready or drained, or `also` is readable. Raises when a child dies or hangs."""
        children = {child.lifeline.socket.fileno(): child for child in self._children()}
        poll = select.poll()
        for fd in [*children, also] if also is not None else children:
            poll.register(fd, select.POLLIN)
        while time.monotonic() < until:
            for fd, _ in poll.poll(1000 * max(self._ticked + PULSE_S - time.monotonic(), 0)):
                match children[fd].lifeline.receive() if fd in children else Ready():
                    case Pulse() as pulse:
                        self._hear(children[fd], pulse)
                    case Ready() as ready:
                        return ready
                    case Drain():
                        return Ready()
                    case last:
                        raise RapidMoEError(children[fd].cause_of_death(last if isinstance(last, Stop) else None))
            self._examine()
        return Ready()

    def _hear(self, child: Child, pulse: Pulse) -> None:
        """A GPU worker is busy from when the one before it has ended a step, even if it has not noticed."""
        if self._coordinator and child.role == "gpu_worker":
            line = [self._coordinator, *(worker for worker in self._workers if worker.role == child.role)]
            before = line[line.index(child) - 1].vitals.pulse or Pulse()
            pulse = replace(pulse, busy=before.steps > pulse.steps)
        child.vitals.hear(pulse)

    def _examine(self) -> None:
        if (elapsed_s := time.monotonic() - self._ticked) < PULSE_S:
            return
        self._ticked += elapsed_s
        children = sorted(self._children(), key=lambda child: child.role != "cpu_worker")
        for child in children:
            child.tick(min(elapsed_s, 2 * PULSE_S))  # time that we slept through ourselves is nobody's fault
        trouble = diagnose([child.vitals for child in children], self._hang_s)
        if trouble and trouble.fatal:
            raise RapidMoEError(trouble.cause)
        if bool(trouble) != self._suspicious:
            log.info("%s.", trouble.cause if trouble else "Every process is making progress again")
        self._suspicious = bool(trouble)
        if self._coordinator:
            self._coordinator.lifeline.send(Pulse(trouble=trouble.cause if trouble else None))

    def _children(self) -> list[Child]:
        return [child for child in (*self._workers, self._coordinator) if child]

    def stop(self, cause: str) -> None:
        """Workers hold nothing worth saving. The coordinator gets a moment to tell its clients the cause."""
        for worker in self._workers:
            worker.process.kill()
        if self._coordinator:
            self._coordinator.lifeline.send(Stop(cause))
            self._coordinator.process.send_signal(signal.SIGCONT)
            with suppress(subprocess.TimeoutExpired):
                self._coordinator.process.wait(_LAST_WORDS_S)
        for child in self._children():
            child.process.kill()
            child.process.wait()
            child.lifeline.socket.close()


def _spawn(role: str, name: str, start: Start, fds: Sequence[int | None]) -> Child:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"rapidmoe.{role}", name, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno(), *(fd for fd in fds if fd is not None)],
            env=os.environ | CHILD_ENVIRONMENT,
            start_new_session=True,  # Ctrl-C at the terminal is for the launcher alone
        )
    child = Child(role, process, Lifeline(ours), Vitals(f"{name} (pid {process.pid})"))
    child.lifeline.send(start)
    return child
