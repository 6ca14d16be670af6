"""Runs a launch's conversion in a child process, and relays its progress, its log and its error.

torch's heap and a CUDA context last as long as their process. In the launcher, they would take memory that the plan
has given to the workers. `converter.py` is the child's side.
"""

import logging
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple, NoReturn

from rapidmoe.convert.workspace import ProgressCallback
from rapidmoe.launch.model.conversion_job import ConversionJob
from rapidmoe.launch.reports.progress import showing_progress
from rapidmoe.launch.supervision.children import describe_exit
from rapidmoe.protocols.errors import RapidMoEError


class Progress(NamedTuple):
    """Says how many steps of a stage are done."""

    stage: str
    done: int
    total: int


class LogLine(NamedTuple):
    """Carries a line that the child has logged."""

    logger: str
    level: int
    text: str


class Failure(NamedTuple):
    """Carries the message of an error that the user can act on."""

    cause: str


def run_in_subprocess(job: ConversionJob) -> None:
    """Returns once the bundle is complete. However it ends, the conversion can be resumed.

    No child remains. One that was still being started exits by itself, as soon as it finds its connection closed.
    """
    connection, child_connection = Pipe()
    with connection:
        with child_connection:
            process = _start_converter(child_connection.fileno())
        try:
            with showing_progress() as report, suppress(EOFError, ConnectionError):  # Both mean that the child ended.
                connection.send(job)
                _relay_messages(connection, report)
            status = process.wait()
        finally:
            process.kill()
            process.wait()
    if status:
        raise RapidMoEError(f"The conversion {describe_exit(status)}. The same command resumes it.")


def _start_converter(connection_fd: int) -> subprocess.Popen[bytes]:
    """Starts the child in the launcher's process group, so that Ctrl-Z pauses the conversion too.

    The child inherits SIGINT as blocked, because Ctrl-C is for the launcher alone.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "rapidmoe.launch.model.converter", str(connection_fd)],
            stdin=subprocess.DEVNULL,
            pass_fds=[connection_fd],
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _relay_messages(connection: Connection, report: ProgressCallback) -> NoReturn:
    """Passes on the child's progress and log until it reports an error, or its exit raises EOFError."""
    while True:
        match connection.recv():
            case Progress(stage, done, total):
                report(stage, done, total)
            case LogLine(logger, level, text):
                logging.getLogger(logger).log(level, "%s", text)
            case Failure(cause):
                raise RapidMoEError(cause)
