"""Finds the prompt length from which streamed prefill is faster, by timing both kinds through the running workers."""

import math
import random
import time

from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.job import Job
from rapidmoe.coordinator.scheduling.sequence import Sequence
from rapidmoe.protocols.plan import Plan
from rapidmoe.protocols.steps import SamplingParams

_MIN_TIMED_STEPS = 4


def break_even(unstreamed_row_s: float, streamed_step_s: dict[int, float], chunk_rows: int) -> int | None:
    """Returns the fewest tokens for which streamed prefill is faster, or None if no chunk is long enough to gain.

    `unstreamed_row_s` is the time of ordinary prefill for one token. `streamed_step_s` maps two lengths to the time of
    a streamed step of that length, which gives a fixed cost and a cost per token. A streamed step holds at most
    `chunk_rows` tokens. The result is never below the shorter of the two lengths.
    """
    (short_rows, short_s), (long_rows, long_s) = sorted(streamed_step_s.items())
    streamed_row_s = max(long_s - short_s, 0) / (long_rows - short_rows)
    if streamed_row_s >= unstreamed_row_s:
        return None
    fixed_s = long_s - streamed_row_s * long_rows
    rows = math.ceil(fixed_s / (unstreamed_row_s - streamed_row_s))
    if rows > chunk_rows:
        return None
    return max(rows, short_rows)


async def measure_break_even(engine: Engine, plan: Plan, *, vocab_size: int, refine: float) -> int | None:
    """Returns the prompt length from which streamed prefill is faster, or None if it never is.

    It times prompts of random tokens. They stay out of the prefix cache, so no snapshot cuts them into more steps.
    """

    async def prefill_s(rows: int, *, streamed: bool) -> float:
        sequence = Sequence(
            tokens=random.Random(rows).choices(range(vocab_size), k=rows),
            refine=refine,
            decode_from=rows,
            task=SamplingParams(temperature=0),
            stream_from=1 if streamed else None,
        )
        job = Job()
        began_s = time.perf_counter()
        with engine.running(sequence, job):
            async for progress in job:
                if progress.segment.end == rows:
                    break
        return time.perf_counter() - began_s

    chunk_rows = plan.transfers.chunk_rows
    timed_steps = max(_MIN_TIMED_STEPS, 2 * plan.steps_in_flight)  # They are enough to fill the pipeline.
    long_rows = min(timed_steps * plan.step_rows, chunk_rows)
    short_rows = min(plan.step_rows, long_rows // 2)
    await prefill_s(1, streamed=True)  # The first use of the buffers takes page faults, so it is not timed.
    unstreamed_row_s = await prefill_s(long_rows, streamed=False) / long_rows
    streamed_step_s = {rows: await prefill_s(rows, streamed=True) for rows in (short_rows, long_rows)}
    return break_even(unstreamed_row_s, streamed_step_s, chunk_rows)
