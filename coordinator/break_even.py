"""Finds the length from which a prompt is streamed, by timing both ways through the running workers."""

import math
import random
import time

from rapidmoe.coordinator.engine import Engine
from rapidmoe.coordinator.job import Job
from rapidmoe.coordinator.scheduling.scheduler import Sequence
from rapidmoe.protocols.plan import Plan
from rapidmoe.protocols.steps import SamplingParams

_TIMED_STEPS = 4


def break_even(split_s: float, streamed_s: dict[int, float], chunk_rows: int) -> int | None:
    """From a row's time unstreamed, and a streamed step's at two lengths. None if no chunk is long enough to gain."""
    (short, short_s), (long, long_s) = sorted(streamed_s.items())
    row_s = max(long_s - short_s, 0) / (long - short)
    if row_s >= split_s:
        return None
    rows = math.ceil((long_s - row_s * long) / (split_s - row_s))
    return max(rows, short) if rows <= chunk_rows else None


async def measure_break_even(engine: Engine, plan: Plan, vocab_size: int, refine: float) -> int | None:
    async def seconds(rows: int, streamed: bool) -> float:
        tokens = random.Random(rows).choices(range(vocab_size), k=rows)
        sequence = Sequence(tokens, refine, rows, SamplingParams(temperature=0), stream_from=1 if streamed else None)
        began = time.perf_counter()
        with engine.running(sequence, job := Job()):
            while (progress := await job.next()) and progress.segment.end < rows:
                pass
        return time.perf_counter() - began

    chunk_rows = plan.transfers.chunk_rows
    long = min(max(_TIMED_STEPS, 2 * plan.steps_in_flight) * plan.step_rows, chunk_rows)  # enough to fill the pipeline
    short = min(plan.step_rows, long // 2)
    await seconds(1, streamed=True)  # first uses touch fresh pages
    split_s = await seconds(long, streamed=False) / long
    streamed_s = {rows: await seconds(rows, streamed=True) for rows in (short, long)}
    return break_even(split_s, streamed_s, chunk_rows)
