import random
from collections import deque
from itertools import accumulate

import msgspec
import pytest

from rapidmoe.coordinator.scheduling.scheduler import Scheduler, Sequence
from rapidmoe.protocols.plan import PAGE_TOKENS
from rapidmoe.protocols.steps import SampleRequest, SamplingParams


def sequence(tokens, streamed=False, refine=1, **options):
    options = {"stream_from": 1 if streamed else None} | options
    return Sequence(list(tokens), refine, len(tokens), SamplingParams(), **options)


def finish(scheduler, owner, answer=()):
    """Alone. Returns how many of its tokens were reused."""
    scheduler.add(owner)
    for token in [*answer, None]:
        while scheduler.next_step():
            pass
        if token is not None:
            owner.extend(token)
    scheduler.remove(owner)
    return owner.reused


def test_a_step_takes_decodes_first_and_fills_up_with_prefill_chunks():
    scheduler, long, short = Scheduler(kv_pages=9, step_rows=40, max_running=4), sequence(range(100)), sequence([7])
    scheduler.add(long)
    scheduler.add(short)
    steps = []
    for token in range(3):
        steps.append(
            [(owner, s.start, s.end, isinstance(s.output, SampleRequest)) for owner, s in scheduler.next_step()]
        )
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


def test_a_short_prompt_does_not_wait_for_a_long_one_which_still_gets_half_of_each_step():
    scheduler = Scheduler(kv_pages=99, step_rows=40, max_running=9)
    long, *short = sequence(range(500)), *(sequence(range(15)) for _ in range(3))
    for each in (long, *short):
        scheduler.add(each)
    for first in short:
        assert [(owner, len(s.tokens)) for owner, s in scheduler.next_step()] == [(first, 15), (long, 25)]


def test_a_clients_flood_does_not_keep_another_client_waiting():
    scheduler = Scheduler(kv_pages=99, step_rows=40, max_running=2)
    flood, late = [sequence([n], client="a") for n in range(9)], sequence([1], client="b")
    for each in flood:
        scheduler.add(each)
    scheduler.next_step()
    scheduler.add(late)
    scheduler.remove(flood[0])
    scheduler.next_step()
    assert scheduler.running == [flood[1], late]


def test_a_short_request_overtakes_one_that_waits_for_pages_and_costs_it_no_time():
    scheduler = Scheduler(kv_pages=128, step_rows=4096, max_running=32)
    holder = sequence(range(1150))
    long = sequence(range(3200))
    short = [sequence(range(10)) for _ in range(30)]
    for each in (holder, long, *short):
        scheduler.add(each)
    scheduler.next_step()
    assert (scheduler.running, scheduler.waiting) == ([holder, *short], [long])
    scheduler.remove(holder)
    scheduler.next_step()
    assert (scheduler.running, scheduler.waiting) == ([long, *short[:28]], [short[29], short[28]])


@pytest.mark.parametrize("shares", [False, True])
def test_an_endless_supply_of_short_requests_does_not_starve_a_long_one(shares):
    scheduler = Scheduler(kv_pages=12, step_rows=512, max_running=32)
    holder = sequence(range(100))
    long = sequence(range(1, 380))
    scheduler.add(holder)
    scheduler.add(long)
    for step in range(9):
        scheduler.add(sequence([7] * 40, shares=shares))
        scheduler.next_step()
        if step % 2:
            scheduler.remove(scheduler.running[1])
    assert len(scheduler.running) > 2
    scheduler.remove(holder)
    scheduler.next_step()
    assert scheduler.running == [long]


@pytest.mark.parametrize("seed", range(4))
def test_overtakers_that_grow_and_preempt_each_other_do_not_starve_a_long_request(seed):
    rng = random.Random(seed)
    scheduler = Scheduler(kv_pages=16, step_rows=512, max_running=32)
    holder = sequence(range(100))
    long = sequence(range(490), client="patient")
    scheduler.add(holder)
    scheduler.add(long)
    for _ in range(300):
        while len(scheduler.running) + len(scheduler.waiting) < 12:
            scheduler.add(sequence([7] * rng.randint(1, 60), client=rng.random()))
        for owner, _ in scheduler.next_step():
            if owner is not holder and rng.random() < 0.01:
                scheduler.remove(owner)
            elif owner is not holder:
                owner.extend(1)
    assert scheduler.preemptions
    scheduler.remove(holder)
    scheduler.next_step()
    assert scheduler.running[0] is long


def test_what_a_penalty_adds_to_a_step_does_not_grow_with_the_history():
    def step_bytes(length):
        tokens = [token % 100 for token in range(length)]
        penalised = Sequence(tokens, 1, length, SamplingParams(repetition_penalty=1.1))
        return len(msgspec.msgpack.encode(penalised.take(length).output))

    assert step_bytes(30_000) == step_bytes(300)


@pytest.mark.parametrize(
    ("later", "reused"),
    [
        (sequence(range(200), shares=True), 96),  # the answer was computed with decode's thresholds
        (sequence(range(96), shares=True), 64),  # the last token must be computed
        (sequence([*range(63), 0, *range(64, 100)], shares=True), 32),
        (sequence(range(32, 100), shares=True), 0),
        (sequence(range(200), shares=True, refine=2), 0),
        (sequence(range(200), shares=True, cache_scope="another user"), 0),
        (sequence(range(200)), 0),
    ],
)
def test_whole_pages_of_a_prefix_are_reused_if_they_were_computed_in_the_same_way(later, reused):
    scheduler = Scheduler(20, 40, 4)
    finish(scheduler, sequence(range(100), shares=True), answer=range(100, 170))
    assert finish(scheduler, later) == reused


def test_an_answer_is_reused_too_if_both_phases_have_the_same_thresholds():
    scheduler = Scheduler(20, 40, 4)
    finish(scheduler, sequence(range(100), shares=True, phased=False), answer=range(100, 170))
    assert finish(scheduler, sequence(range(200), shares=True, phased=False)) == 160


def test_only_a_long_prompt_reuses_streamed_pages_and_a_short_rest_is_not_streamed():
    scheduler = Scheduler(30, 40, 4, chunk_rows=100)
    asked = [sequence(range(count), shares=True, stream_from=150) for count in (200, 100, 260, 300, 460)]
    assert [(finish(scheduler, each), each.streamed) for each in asked] == [
        *[(0, True), (0, False), (192, False), (256, False), (288, True)]
    ]


def test_a_conversation_that_grows_long_enough_to_stream_keeps_its_own_longer_prefix():
    scheduler = Scheduler(30, 40, 4, chunk_rows=100)
    prompts = [*range(64), *[0] * 100], range(140), range(170)
    assert [finish(scheduler, sequence(tokens, shares=True, stream_from=150)) for tokens in prompts] == [0, 0, 128]


def test_prompts_that_come_together_share_what_the_first_has_computed():
    scheduler, both = Scheduler(20, 64, 4), [sequence(range(200), shares=True) for _ in range(2)]
    for each in both:
        scheduler.add(each)
    while scheduler.next_step():
        pass
    assert ([each.reused for each in both], scheduler.pool.free) == ([0, 192], 12)


def test_the_end_of_the_prefix_that_has_lain_longest_is_overwritten_first():
    scheduler, old, new = Scheduler(7, 40, 4), range(97), range(1, 98)
    for tokens in (old, new, range(2, 40)):
        finish(scheduler, sequence(tokens, shares=True))
    assert [finish(scheduler, sequence(tokens, shares=True)) for tokens in (new, old)] == [96, 64]


@pytest.mark.parametrize("seed", range(40))
def test_under_pressure_every_sequence_reads_its_own_tokens_ends_and_frees_its_pages(seed):
    """A slot here holds all that would decide its keys, so any page that is wrongly given or shared shows."""
    rng, pages = random.Random(seed), 8 + seed % 4
    scheduler, cache, in_flight = Scheduler(pages, step_rows=24, max_running=4, chunk_rows=60), {}, deque()

    def arrival():
        tokens = [int(rng.random() < 0.2)] + [0] * rng.randint(0, 130)
        options = {"refine": rng.randint(1, 2), "client": rng.randrange(3), "shares": rng.random() < 0.9}
        return sequence(tokens, stream_from=rng.choice([None, None, 40]), **options)

    def slot(segment, position):
        return segment.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    arriving = deque(arrival() for _ in range(30))
    goals = {waiting: rng.randint(len(waiting.tokens) + 1, 6 * PAGE_TOKENS) for waiting in arriving}
    everyone = list(arriving)
    for _ in range(20_000):
        if arriving and rng.random() < 0.3:
            scheduler.add(arriving.popleft())
        if scheduler.running and rng.random() < 0.003:
            scheduler.remove(cancelled := rng.choice(scheduler.running + scheduler.waiting))
            del goals[cancelled]
        while len(in_flight) < 3 and (step := scheduler.next_step()):
            assert sum(len(segment.tokens) for _, segment in step) <= (60 if scheduler.streaming else 24)
            assert {owner.streamed and s.start < owner.decode_from for owner, s in step} == {scheduler.streaming}
            assert not scheduler.streaming or [s.end <= owner.decode_from for owner, s in step] == [True]
            in_flight.append((step, scheduler.streaming))
        assert scheduler.pool.free == pages - len({page for owner in scheduler.running for page in owner.pages})
        step, streamed = in_flight.popleft() if in_flight else ([], False)
        for owner, segment in step:
            history = list(accumulate(owner.tokens[: segment.end], lambda before, token: hash((before, token))))
            expected = [(before, owner.refine, at < owner.decode_from) for at, before in enumerate(history)]
            cache |= {slot(segment, at): (expected[at], streamed) for at in range(segment.start, segment.end)}
            found, whole = zip(*(cache[slot(segment, at)] for at in range(segment.end)), strict=True)
            assert list(found) == expected
            assert owner.streams(owner.decode_from) or not any(whole)
            if segment.output and owner in goals:
                assert segment.end == len(owner.tokens)
                if segment.end + 1 == goals[owner]:
                    scheduler.remove(owner)
                    del goals[owner]
                else:
                    owner.extend(int(rng.random() < 0.01))
        if not goals:
            break
    assert not goals
    assert scheduler.preemptions
    assert any(owner.reused for owner in everyone)
    assert sorted(scheduler.pool.take() for _ in range(scheduler.pool.free)) == list(range(pages))
