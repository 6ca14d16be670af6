"""Shows how far a long command has come: bars on a terminal, and lines in a log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rapidmoe.convert.workspace import ProgressCallback
from rapidmoe.launch.terminal import may_use_terminal

log = logging.getLogger(__name__)

_SPEED_WINDOW_S = 3600  # One step can take many minutes.


@contextmanager
def showing_progress() -> Iterator[ProgressCallback]:
    """Yields the function through which the work reports its progress."""
    # These are slow to import, and a launch that converts nothing shows no progress.
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    draws_bars = may_use_terminal() and console.is_terminal
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        speed_estimate_period=_SPEED_WINDOW_S,
        disable=not draws_bars,
    )
    tasks: dict[str, progress.TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage, total=total, completed=done)
        bars.update(tasks[stage], completed=done)
        if not draws_bars:
            log.info("%s: %d of %d.", stage, done, total)

    with bars:
        yield report
