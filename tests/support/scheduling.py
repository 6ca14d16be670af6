"""Drives a scheduler without workers."""

from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.protocols.steps import SamplingParams


def sequence(tokens, streamed=False, refine=1, **options):
    options = {"stream_from": 1 if streamed else None, "task": SamplingParams()} | options
    return Sequence(tokens=list(tokens), refine=refine, decode_from=len(tokens), **options)


def commit(scheduler, step):
    """Commits a whole step, and returns each of its sequences with its segment."""
    for scheduled in step.segments:
        scheduler.commit(scheduled)
    return [(scheduled.sequence, scheduled.segment) for scheduled in step.segments]


def run_step(scheduler):
    step = scheduler.schedule()
    return commit(scheduler, step) if step else []


def run_alone(scheduler, owner, answer=()):
    """Runs a sequence to its end, and returns its steps."""
    steps = []
    scheduler.add(owner)
    for token in [*answer, None]:
        while step := scheduler.schedule():
            commit(scheduler, step)
            steps.append(step)
        if token is not None:
            owner.append(token)
    scheduler.remove(owner)
    return steps


def finish(scheduler, owner, answer=()):
    """Runs a sequence to its end, and returns how many of its tokens were cached."""
    run_alone(scheduler, owner, answer)
    return owner.cached_tokens
