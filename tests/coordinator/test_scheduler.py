import random
from collections import deque

import pytest

from rapidmoe.coordinator.scheduler import Scheduler, Sequence
from rapidmoe.protocols.api import Sampling
from rapidmoe.protocols.plan import PAGE_TOKENS
from rapidmoe.protocols.steps import Draw


def sequence(tokens, streamed=False):
    return Sequence(list(tokens), refine=1, decode_from=len(tokens), task=Sampling(), streamed=streamed)


def test_a_step_takes_decodes_first_and_fills_up_with_prefill_chunks():
    scheduler, long, short = Scheduler(kv_pages=9, step_rows=40, max_running=4), sequence(range(100)), sequence([7])
    scheduler.add(long)
    scheduler.add(short)
    steps = []
    for token in range(3):
        steps.append([(owner, s.start, s.end, isinstance(s.wants, Draw)) for owner, s in scheduler.next_step()])
        short.extend(token)
    assert steps == [
        [(short, 0, 1, True), (long, 0, 39, False)],
        [(short, 1, 2, True), (long, 39, 78, False)],
        [(short, 2, 3, True), (long, 78, 100, True)],
    ]


def test_a_streamed_prompt_goes_in_even_chunks_that_take_turns_with_the_other_requests():
    scheduler, long, short = Scheduler(9, 40, 4, chunk_rows=100), sequence(range(210), streamed=True), sequence([7])
    scheduler.add(long)
    scheduler.add(short)
    steps = []
    for token in range(6):
        steps.append(([(owner, s.start, s.end) for owner, s in scheduler.next_step()], scheduler.streaming))
        for owner in (owner for owner in (long, short) if owner.awaiting):
            owner.extend(token)
    assert steps == [
        ([(long, 0, 70)], True),
        ([(short, 0, 1)], False),
        ([(long, 70, 140)], True),
        ([(short, 1, 2)], False),
        ([(long, 140, 210)], True),
        ([(long, 210, 211), (short, 2, 3)], False),
    ]


@pytest.mark.parametrize("seed", range(25))
def test_under_pressure_every_sequence_reads_its_own_tokens_ends_and_frees_its_pages(seed):
    """The "cache" here holds the tokens themselves, so any page given to two sequences shows."""
    rng, pages = random.Random(seed), 6
    scheduler, cache, in_flight = Scheduler(pages, step_rows=24, max_running=4, chunk_rows=60), {}, deque()
    arriving = deque(sequence(rng.choices(range(10**6), k=rng.randint(1, 100)), rng.random() < 0.3) for _ in range(12))
    goals = {waiting: rng.randint(len(waiting.tokens) + 1, pages * PAGE_TOKENS) for waiting in arriving}

    def slot(segment, position):
        return segment.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    for _ in range(20_000):
        if arriving and rng.random() < 0.3:
            scheduler.add(arriving.popleft())
        if scheduler.running and rng.random() < 0.003:
            scheduler.remove(cancelled := rng.choice(scheduler.running))
            del goals[cancelled]
        while len(in_flight) < 3 and (step := scheduler.next_step()):
            assert sum(len(segment.tokens) for _, segment in step) <= (60 if scheduler.streaming else 24)
            assert {owner.streamed and s.start < owner.decode_from for owner, s in step} == {scheduler.streaming}
            assert not scheduler.streaming or [s.end <= owner.decode_from for owner, s in step] == [True]
            in_flight.append(step)
        for owner, segment in in_flight.popleft() if in_flight else ():
            cache |= {slot(segment, position): token for position, token in enumerate(segment.tokens, segment.start)}
            assert [cache[slot(segment, position)] for position in range(segment.end)] == owner.tokens[: segment.end]
            if segment.wants and owner in goals:
                assert segment.end == len(owner.tokens)
                if segment.end + 1 == goals[owner]:
                    scheduler.remove(owner)
                    del goals[owner]
                else:
                    owner.extend(rng.randrange(10**6))
        if not goals:
            break
    assert not goals
    assert sorted(scheduler.free_pages) == list(range(pages))
