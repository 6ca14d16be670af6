"""Starts one of the server's processes, and reads what the kernel knows of it."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from rapidmoe.launch.supervision.watchdog import ChildHealth
from rapidmoe.process.heap import HEAP_ENVIRONMENT
from rapidmoe.process.lifeline import LOG_LEVEL_VARIABLE, Lifeline
from rapidmoe.protocols.control import Start

CHILD_ENVIRONMENT = {
    # The C++ pool does the arithmetic. Other libraries' threads would only take its cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # The plan numbered the GPUs in NVML's order.
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    **HEAP_ENVIRONMENT,
}

# These are minflt, cminflt, majflt and cmajflt, among the fields that follow the command's name. See proc_pid_stat(5).
_PAGE_FAULT_FIELDS = slice(7, 11)


@dataclass(eq=False, kw_only=True)
class Child:
    """Holds a worker or the coordinator, as the launcher sees it."""

    role: str  # It is the package that the process runs.
    process: subprocess.Popen[bytes]
    lifeline: Lifeline
    health: ChildHealth

    def update_health(self, elapsed_s: float) -> None:
        """Tells `health` that `elapsed_s` have passed, with the process's current state and memory activity."""
        # Even a dead child can be inspected until it is waited for.
        inspected = psutil.Process(self.process.pid)
        is_stopped = inspected.status() == psutil.STATUS_STOPPED
        memory_activity = (_page_faults(self.process.pid), inspected.memory_info().rss)
        self.health.tick(elapsed_s, is_stopped, memory_activity)


def spawn(role: str, name: str, start: Start, fds: Sequence[int | None], log_level: str) -> Child:
    """Runs the package `role`, passes it those `fds` that are not None, and sends it `start` over its lifeline.

    `name` is what the log and error messages call the process.
    """
    launcher_end, child_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with child_end:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"rapidmoe.{role}", name, str(child_end.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[child_end.fileno(), *(fd for fd in fds if fd is not None)],
            env=os.environ | CHILD_ENVIRONMENT | {LOG_LEVEL_VARIABLE: log_level},
            start_new_session=True,  # Ctrl-C at the terminal is for the launcher alone.
        )
    health = ChildHealth(f"{name} (pid {process.pid})")
    child = Child(role=role, process=process, lifeline=Lifeline(launcher_end), health=health)
    child.lifeline.send(start)
    return child


def describe_exit(returncode: int) -> str:
    """Says how a process ended, in words that follow its name."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    if -returncode == signal.SIGKILL:
        return "was killed by SIGKILL (by hand, or for lack of memory)"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


def _page_faults(pid: int) -> int:
    """Counts the faults of a process and of its children, which compile kernels. psutil does not report these."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return sum(int(count) for count in fields[_PAGE_FAULT_FIELDS])
