"""Runs the commands of one part in turn, within the part's time."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

# A step that hangs must leave this fraction of the part's remaining time to each step after it.
_RESERVED_FRACTION = 0.08
# Of the rest, it may take this much if it has a fallback.
_FIRST_ATTEMPT_FRACTION = 0.7


@dataclass(frozen=True)
class Step:
    """Holds a command, and the environment variables that it runs with."""

    title: str
    command: Sequence[str | Path]
    variables: Mapping[str, str]
    fallback: "Step | None" = None  # It runs if this step fails, so that there are figures all the same.


class Verdict(StrEnum):
    """Says how a step ended, as the report spells it."""

    PASSED = "passed"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"


@dataclass(frozen=True)
class Result:
    """Holds what one step did and printed."""

    part: str
    title: str
    verdict: Verdict
    elapsed_s: float
    output: str


def run_part(
    part: str, steps: Sequence[Step], deadline: float, record: Callable[[Result], None], stop_at_failure: bool = False
) -> None:
    """Runs the steps in order, and records each result at once. `deadline` is on the monotonic clock.

    A step that does not pass is followed by its fallback, if it has one. `stop_at_failure` skips the remaining steps if
    the last such attempt did not pass either.
    """
    for index, first_choice in enumerate(steps):
        later_steps = len(steps) - 1 - index
        reserved_s = _RESERVED_FRACTION * later_steps * (deadline - time.monotonic())
        step: Step | None = first_choice
        while step:
            limit_s = deadline - reserved_s - time.monotonic()
            if step.fallback:
                limit_s *= _FIRST_ATTEMPT_FRACTION
            result = _run_step(part, step, limit_s)
            record(result)
            step = None if result.verdict is Verdict.PASSED else step.fallback
        if stop_at_failure and result.verdict is not Verdict.PASSED:
            return


def _run_step(part: str, step: Step, limit_s: float) -> Result:
    """Runs the step's command for at most `limit_s`, then kills its whole process group and prints its output."""
    print(f"\n== {part}: {step.title}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            step.command, env=step.variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            verdict = Verdict.PASSED if process.wait(limit_s) == 0 else Verdict.FAILED
        except subprocess.TimeoutExpired:
            verdict = Verdict.TIMED_OUT
        finally:
            with suppress(ProcessLookupError):  # Whatever it left running would hold on to the GPU.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read().rstrip()
    if verdict is Verdict.FAILED:
        output += f"\nThe exit status was {process.returncode}."
    print(output, flush=True)
    return Result(part=part, title=step.title, verdict=verdict, elapsed_s=time.monotonic() - began, output=output)
