"""Shows how far a long command has come: bars on a terminal, and lines in a log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)


@contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a function of a stage's name, its steps done, and its steps in all."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(
        *columns, console=console, speed_estimate_period=3600, disable=not console.is_terminal
    ) as bars:

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage, total=total, completed=done)
            bars.update(tasks[stage], completed=done)
            if not console.is_terminal:
                log.info("%s: %d of %d.", stage, done, total)

        yield report
