"""Starts the children, watches them, and ends them all when one fails."""

import logging
import math
import select
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from rapidmoe.launch.supervision.children import Child, describe_exit, spawn
from rapidmoe.launch.supervision.watchdog import diagnose
from rapidmoe.process.lifeline import HEARTBEAT_S
from rapidmoe.protocols.control import Drain, Flush, Heartbeat, Loading, Ready, Start, Stop
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)

_COORDINATOR_GRACE_S = 2.0


class Supervisor:
    """Owns a server's processes. It has no thread, so it notices a failure only while `watch` runs."""

    def __init__(self, hang_timeout_s: float, log_level: str) -> None:
        self._log_level = log_level
        self._hang_timeout_s = hang_timeout_s
        self._workers: list[Child] = []
        self._coordinator: Child | None = None
        self._loaded_by_pid: dict[int, float] = {}
        self._last_check = time.monotonic()
        self._suspects_hang = False
        self._has_flushed = False

    def start_worker(self, role: str, name: str, start: Start, fds: Sequence[int | None]) -> int:
        """Starts a worker as `spawn` does, and returns its pid. GPU workers must start in the order of their layers."""
        worker = spawn(role, name, start, fds, self._log_level)
        self._workers.append(worker)
        return worker.process.pid

    def start_coordinator(self, start: Start, fds: Sequence[int | None]) -> None:
        self._coordinator = spawn("coordinator", "the coordinator", start, fds, self._log_level)

    def await_ready(self) -> Ready:
        """Waits until every worker has loaded, tells the coordinator so, and returns its answer."""
        assert self._coordinator
        allocated_bytes: dict[int, int] = {}
        for _ in self._workers:
            allocated_bytes |= self.watch().allocated_bytes
        self._coordinator.lifeline.send(Heartbeat(loaded=self._loaded_by_pid))
        self._coordinator.lifeline.send(Ready(allocated_bytes))
        return self.watch()

    def drain(self, timeout_s: float, *, wake_fd: int) -> None:
        """Returns once the open requests have been answered, the time is up or `wake_fd` is readable."""
        assert self._coordinator
        self._coordinator.lifeline.send(Drain())
        self.watch(wake_fd=wake_fd, deadline=time.monotonic() + timeout_s)

    def flush(self, timeout_s: float) -> None:
        """Ends the open requests, and returns once the prefix store has been written or the time is up."""
        assert self._coordinator
        self._coordinator.lifeline.send(Flush())
        deadline = time.monotonic() + timeout_s
        with suppress(RapidMoEError):  # A child that dies now is about to be stopped anyway.
            while not self._has_flushed and time.monotonic() < deadline:
                self.watch(deadline=deadline)
        if not self._has_flushed:
            log.warning("The newest prefixes could not be written to the store in time.")

    def watch(self, wake_fd: int | None = None, deadline: float = math.inf) -> Ready:
        """Returns a child's `Ready` when one arrives. Raises when a child dies or hangs.

        Returns an empty `Ready` when the coordinator has drained or flushed, `wake_fd` is readable or the time is up.
        """
        children = {child.lifeline.socket.fileno(): child for child in self._children()}
        poll = select.poll()
        for fd in children:
            poll.register(fd, select.POLLIN)
        if wake_fd is not None:
            poll.register(wake_fd, select.POLLIN)
        while time.monotonic() < deadline:
            until_next_check_s = max(self._last_check + HEARTBEAT_S - time.monotonic(), 0)
            for fd, _ in poll.poll(1000 * until_next_check_s):
                if fd == wake_fd:
                    return Ready()
                ready = self._receive(children[fd])
                if ready is not None:
                    return ready
            self._check_health()
        return Ready()

    def stop(self, cause: str) -> None:
        """Kills the workers, which hold nothing worth saving. The coordinator gets a moment to tell its clients why."""
        for worker in self._workers:
            worker.process.kill()
        if self._coordinator:
            self._coordinator.lifeline.send(Stop(cause))
            self._coordinator.process.send_signal(signal.SIGCONT)  # A suspended coordinator could not read the message.
            with suppress(subprocess.TimeoutExpired):
                self._coordinator.process.wait(_COORDINATOR_GRACE_S)
        for child in self._children():
            child.process.kill()
            child.process.wait()
            child.lifeline.socket.close()

    def _receive(self, child: Child) -> Ready | None:
        """Handles one message. Returns what `watch` should return, or None if it should go on."""
        match child.lifeline.receive():
            case Heartbeat() as heartbeat:
                self._record_heartbeat(child, heartbeat)
                return None
            case Loading(share=share):
                self._loaded_by_pid[child.process.pid] = share
                return None
            case Ready() as ready:
                self._loaded_by_pid.setdefault(child.process.pid, 1)  # It had no layer to load.
                return ready
            case Drain():
                return Ready()
            case Flush():
                self._has_flushed = True
                return Ready()
            case Stop() as stop:
                raise RapidMoEError(f"{child.health.name} failed: {stop.cause}")
            case _:  # The lifeline has closed.
                raise RapidMoEError(f"{child.health.name} {describe_exit(child.process.wait())}")

    def _record_heartbeat(self, child: Child, heartbeat: Heartbeat) -> None:
        """Passes a heartbeat to the child's health record, after working out whether a GPU worker is busy."""
        if self._coordinator and child.role == "gpu_worker":
            # A GPU worker counts as busy once the process before it in the pipeline has passed on more steps than it
            # has finished. Its own report would not do, because it may hang before it notices the step.
            pipeline = [self._coordinator, *(worker for worker in self._workers if worker.role == "gpu_worker")]
            previous_stage = pipeline[pipeline.index(child) - 1]
            previous_heartbeat = previous_stage.health.heartbeat or Heartbeat()
            heartbeat = replace(heartbeat, busy=previous_heartbeat.steps > heartbeat.steps)
        child.health.record_heartbeat(heartbeat)

    def _check_health(self) -> None:
        """Looks for a hung child once every `HEARTBEAT_S`, and tells the coordinator what it found."""
        elapsed_s = time.monotonic() - self._last_check
        if elapsed_s < HEARTBEAT_S:
            return
        self._last_check += elapsed_s
        # The others wait for the CPU workers, so `diagnose` needs those first.
        children = sorted(self._children(), key=lambda child: child.role != "cpu_worker")
        for child in children:
            # Time during which the launcher itself did not run is not held against a child.
            child.update_health(min(elapsed_s, 2 * HEARTBEAT_S))
        trouble = diagnose([child.health for child in children], self._hang_timeout_s)
        if trouble and trouble.fatal:
            raise RapidMoEError(trouble.cause)
        suspects_hang = trouble is not None
        if suspects_hang != self._suspects_hang:
            log.info("%s.", trouble.cause if trouble else "Every process is making progress again")
        self._suspects_hang = suspects_hang
        if self._coordinator:
            heartbeat = Heartbeat(trouble=trouble.cause if trouble else None, loaded=self._loaded_by_pid)
            self._coordinator.lifeline.send(heartbeat)

    def _children(self) -> list[Child]:
        return [child for child in (*self._workers, self._coordinator) if child]
