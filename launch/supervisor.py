"""Starts the children, watches them, and ends them all when one fails."""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.lifeline import Lifeline, Ready, Start, Stop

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
    name: str
    process: subprocess.Popen[bytes]
    lifeline: Lifeline

    def fileno(self) -> int:
        return self.lifeline.socket.fileno()

    def cause_of_death(self, last_words: Stop | None) -> str:
        who = f"{self.name} (pid {self.process.pid})"
        if last_words:
            return f"{who} failed: {last_words.cause}"
        if (code := self.process.wait()) >= 0:
            return f"{who} exited with status {code}"
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        return f"{who} was killed by {name}" + (" (by hand, or for lack of memory)" if name == "SIGKILL" else "")


class Supervisor:
    def __init__(self) -> None:
        self._workers: list[Child] = []
        self._coordinator: Child | None = None

    def start_worker(self, role: str, name: str, start: Start, fds: Sequence[int | None]) -> int:
        self._workers.append(_spawn(role, name, start, fds))
        return self._workers[-1].process.pid

    def start_coordinator(self, start: Start, fds: Sequence[int]) -> None:
        self._coordinator = _spawn("coordinator", "the coordinator", start, fds)

    def await_ready(self) -> Ready:
        assert self._coordinator
        allocated_bytes: dict[int, int] = {}
        for _ in self._workers:
            allocated_bytes |= self.watch().allocated_bytes
        self._coordinator.lifeline.send(Ready(allocated_bytes))
        return self.watch()

    def watch(self, also: int | None = None) -> Ready:
        """Returns when a child is ready or `also` is readable, and raises when a child dies."""
        children = {child.fileno(): child for child in (*self._workers, self._coordinator) if child}
        poll = select.poll()
        for fd in [*children, also] if also is not None else children:
            poll.register(fd, select.POLLIN)
        if not (child := children.get(poll.poll()[0][0])):
            return Ready()
        if not isinstance(message := child.lifeline.receive(), Ready):
            raise RapidMoEError(child.cause_of_death(message if isinstance(message, Stop) else None))
        return message

    def stop(self, cause: str) -> None:
        """Workers hold nothing worth saving. The coordinator gets a moment to tell its clients the cause."""
        for worker in self._workers:
            worker.process.kill()
        if self._coordinator:
            self._coordinator.lifeline.send(Stop(cause))
            with suppress(subprocess.TimeoutExpired):
                self._coordinator.process.wait(_LAST_WORDS_S)
        for child in (*self._workers, self._coordinator):
            if child:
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
    child = Child(name, process, Lifeline(ours))
    child.lifeline.send(start)
    return child
