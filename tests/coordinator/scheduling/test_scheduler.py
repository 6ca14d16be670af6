import random

import msgspec
import pytest

from rapidmoe.coordinator.scheduling.scheduler import Scheduler
from rapidmoe.coordinator.scheduling.sequence import Drafts, Sequence
from rapidmoe.protocols.steps import SampleRequest, SamplingParams

from support.scheduling import commit, finish, run_alone, run_step, sequence


def test_a_step_takes_decodes_first_and_fills_up_with_prefill_chunks():
    scheduler, long, short = Scheduler(kv_pages=9, step_rows=40, max_running=4), sequence(range(100)), sequence([7])
    scheduler.add(long)
    scheduler.add(short)
    steps = []
    for token in range(3):
        steps.append([(owner, s.start, s.end, isinstance(s.output, SampleRequest)) for owner, s in run_step(scheduler)])
        short.append(token)
    assert steps == [
        [(short, 0, 1, True), (long, 0, 39, False)],
        [(short, 1, 2, True), (long, 39, 78, False)],
        [(short, 2, 3, True), (long, 78, 100, True)],
    ]


def test_a_streamed_prompt_goes_in_even_chunks_that_take_turns_with_the_other_requests():
    scheduler, long, short = (
        Scheduler(kv_pages=9, step_rows=40, max_running=4, streamed_chunk_rows=100),
        sequence(range(210), streamed=True),
        sequence([7]),
    )
    scheduler.add(long)
    scheduler.add(short)
    steps = []
    for token in range(6):
        step = scheduler.schedule()
        steps.append(([(owner, s.start, s.end) for owner, s in commit(scheduler, step)], step.streamed))
        for owner in (owner for owner in (long, short) if owner.awaits_token):
            owner.append(token)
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
        assert [(owner, len(s.tokens)) for owner, s in run_step(scheduler)] == [(first, 15), (long, 25)]


def test_a_clients_flood_does_not_keep_another_client_waiting():
    scheduler = Scheduler(kv_pages=99, step_rows=40, max_running=2)
    flood, late = [sequence([n], client="a") for n in range(9)], sequence([1], client="b")
    for each in flood:
        scheduler.add(each)
    run_step(scheduler)
    scheduler.add(late)
    scheduler.remove(flood[0])
    run_step(scheduler)
    assert scheduler.running == [flood[1], late]


def test_a_short_request_overtakes_one_that_waits_for_pages_and_costs_it_no_time():
    scheduler = Scheduler(kv_pages=128, step_rows=4096, max_running=32)
    holder = sequence(range(1150))
    long = sequence(range(3200))
    short = [sequence(range(10)) for _ in range(30)]
    for each in (holder, long, *short):
        scheduler.add(each)
    run_step(scheduler)
    assert (scheduler.running, scheduler.waiting) == ([holder, *short], [long])
    scheduler.remove(holder)
    run_step(scheduler)
    assert (scheduler.running, scheduler.waiting) == ([long, *short[:28]], [short[29], short[28]])


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_an_endless_supply_of_short_requests_does_not_starve_a_long_one(prefix_caching):
    scheduler = Scheduler(kv_pages=12, step_rows=512, max_running=32)
    holder = sequence(range(100))
    long = sequence(range(1, 380))
    scheduler.add(holder)
    scheduler.add(long)
    for step in range(9):
        scheduler.add(sequence([7] * 40, prefix_caching=prefix_caching))
        run_step(scheduler)
        if step % 2:
            scheduler.remove(scheduler.running[1])
    assert len(scheduler.running) > 2
    scheduler.remove(holder)
    run_step(scheduler)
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
        for owner, _ in run_step(scheduler):
            if owner is not holder and rng.random() < 0.01:
                scheduler.remove(owner)
            elif owner is not holder:
                owner.append(1)
    assert scheduler.preemptions
    scheduler.remove(holder)
    run_step(scheduler)
    assert scheduler.running[0] is long


def test_what_a_penalty_adds_to_a_step_does_not_grow_with_the_history():
    def step_bytes(length):
        tokens = [token % 100 for token in range(length)]
        penalised = Sequence(tokens=tokens, refine=1, decode_from=length, task=SamplingParams(repetition_penalty=1.1))
        return len(msgspec.msgpack.encode(penalised.advance(length)))

    assert step_bytes(30_000) == step_bytes(300)


@pytest.mark.parametrize(
    ("later", "reused"),
    [
        (sequence(range(200), prefix_caching=True), 96),  # the answer was computed with decode's thresholds
        (sequence(range(96), prefix_caching=True), 64),  # the last token must be computed
        (sequence([*range(63), 0, *range(64, 100)], prefix_caching=True), 32),
        (sequence(range(32, 100), prefix_caching=True), 0),
        (sequence(range(200), prefix_caching=True, refine=2), 0),
        (sequence(range(200), prefix_caching=True, cache_scope="another user"), 0),
        (sequence(range(200)), 0),
    ],
)
def test_whole_pages_of_a_prefix_are_reused_if_they_were_computed_in_the_same_way(later, reused):
    scheduler = Scheduler(kv_pages=20, step_rows=40, max_running=4)
    finish(scheduler, sequence(range(100), prefix_caching=True), answer=range(100, 170))
    assert finish(scheduler, later) == reused


def test_an_answer_is_reused_too_if_both_phases_have_the_same_thresholds():
    scheduler = Scheduler(kv_pages=20, step_rows=40, max_running=4)
    finish(scheduler, sequence(range(100), prefix_caching=True, phases_differ=False), answer=range(100, 170))
    assert finish(scheduler, sequence(range(200), prefix_caching=True, phases_differ=False)) == 160


def test_only_a_long_prompt_reuses_streamed_pages_and_a_short_rest_is_not_streamed():
    scheduler = Scheduler(kv_pages=30, step_rows=40, max_running=4, streamed_chunk_rows=100)
    asked = [sequence(range(count), prefix_caching=True, stream_from=150) for count in (200, 100, 260, 300, 460)]
    streamed = [any(step.streamed for step in run_alone(scheduler, each)) for each in asked]
    assert [each.cached_tokens for each in asked] == [0, 0, 192, 256, 288]
    assert streamed == [True, False, False, False, True]


def test_a_conversation_that_grows_long_enough_to_stream_keeps_its_own_longer_prefix():
    scheduler = Scheduler(kv_pages=30, step_rows=40, max_running=4, streamed_chunk_rows=100)
    prompts = [*range(64), *[0] * 100], range(140), range(170)
    assert [finish(scheduler, sequence(tokens, prefix_caching=True, stream_from=150)) for tokens in prompts] == [
        0,
        0,
        128,
    ]


def test_prompts_that_come_together_share_what_the_first_has_computed():
    scheduler, both = (
        Scheduler(kv_pages=20, step_rows=64, max_running=4),
        [sequence(range(200), prefix_caching=True) for _ in range(2)],
    )
    for each in both:
        scheduler.add(each)
    while run_step(scheduler):
        pass
    assert ([each.cached_tokens for each in both], scheduler.blocks.pages.free) == ([0, 192], 12)


def test_the_end_of_the_prefix_that_has_lain_longest_is_overwritten_first():
    scheduler, old, new = Scheduler(kv_pages=7, step_rows=40, max_running=4), range(97), range(1, 98)
    for tokens in (old, new, range(2, 40)):
        finish(scheduler, sequence(tokens, prefix_caching=True))
    assert [finish(scheduler, sequence(tokens, prefix_caching=True)) for tokens in (new, old)] == [96, 64]


def test_short_prompts_that_would_fit_one_step_together_are_computed_once_too():
    scheduler = Scheduler(kv_pages=20, step_rows=512, max_running=4)
    all_three = [sequence(range(100), prefix_caching=True) for _ in range(3)]
    for each in all_three:
        scheduler.add(each)
    while run_step(scheduler):
        pass
    assert [each.cached_tokens for each in all_three] == [0, 96, 96]


def test_pages_enter_the_cache_when_they_are_committed_even_if_their_sequence_has_left():
    scheduler = Scheduler(kv_pages=7, step_rows=64, max_running=4)
    cancelled, later = (sequence(range(200), prefix_caching=True) for _ in range(2))
    scheduler.add(cancelled)
    in_flight = [scheduler.schedule(), scheduler.schedule()]
    scheduler.remove(cancelled)
    scheduler.add(later)
    for committed_pages, step in zip((0, 2), in_flight, strict=True):
        assert scheduler.blocks.cache.page_count == committed_pages
        assert scheduler.schedule() is None
        commit(scheduler, step)
    assert run_step(scheduler)[0][1].start == 128


def test_a_segments_phase_does_not_follow_from_its_length():
    scheduler, owner = Scheduler(kv_pages=9, step_rows=40, max_running=4), sequence(range(41))
    scheduler.add(owner)
    segments = [run_step(scheduler)[0][1], run_step(scheduler)[0][1]]
    owner.append(1, drafts=Drafts((2, 3)))
    segments.append(run_step(scheduler)[0][1])
    assert [(len(each.tokens), each.phase) for each in segments] == [(40, "prefill"), (1, "prefill"), (3, "decode")]


@pytest.mark.parametrize(("kept", "cached_pages"), [(1, 0), (2, 1), (4, 1)])
def test_a_commit_keeps_only_the_accepted_drafts_and_caches_only_their_pages(kept, cached_pages):
    scheduler, owner = Scheduler(kv_pages=9, step_rows=40, max_running=4), sequence(range(30), prefix_caching=True)
    scheduler.add(owner)
    run_step(scheduler)
    owner.append(30, drafts=Drafts((31, 32, 33)))
    (scheduled,) = scheduler.schedule().segments
    assert scheduled.segment.tokens == [30, 31, 32, 33]
    for impossible in (0, 5):
        with pytest.raises(ValueError, match="from 1 to 4"):
            scheduler.commit(scheduled, impossible)
    scheduler.commit(scheduled, kept)
    assert (owner.tokens, scheduler.blocks.cache.page_count) == (list(range(30 + kept)), cached_pages)
    owner.append(99)
    ((_, following),) = run_step(scheduler)
    assert (following.start, following.tokens) == (30 + kept, [99])


def test_decodes_are_dealt_into_one_step_for_each_stage_and_none_waits_twice():
    scheduler = Scheduler(kv_pages=9, step_rows=40, max_running=8, micro_batches=3)
    owners = [sequence([n]) for n in range(7)]
    for owner in owners:
        scheduler.add(owner)
    run_step(scheduler)
    for owner in owners:
        owner.append(1)
    first = [each for each, _ in run_step(scheduler)]
    for owner in first:
        owner.append(1)
    later = [[each for each, _ in run_step(scheduler)] for _ in range(2)]
    assert [first, later[0]] == [owners[:3], owners[3:6]]
    assert owners[6] in later[1]


@pytest.mark.parametrize(("efficient_rows", "expected"), [(64, [150, 75, 64, 11]), (512, [300])])
def test_a_prompt_is_dealt_to_the_stages_only_in_pieces_that_are_efficient(efficient_rows, expected):
    scheduler = Scheduler(kv_pages=20, step_rows=512, max_running=4, micro_batches=2, efficient_rows=efficient_rows)
    scheduler.add(sequence(range(300)))
    assert [len(step.segments[0].segment.tokens) for step in iter(scheduler.schedule, None)] == expected


@pytest.mark.parametrize(
    ("mask", "drafts", "newcomer", "expected"),
    [
        (None, Drafts(room=9), False, [4, 4]),
        (None, Drafts(room=1), False, [2, 2]),
        (None, Drafts(room=9), True, None),
        (None, Drafts((5,), room=9), False, None),
        (b"\1", Drafts(room=9), False, None),
    ],
)
def test_a_step_runs_ahead_only_as_far_as_every_sequence_can_wait(mask, drafts, newcomer, expected):
    scheduler, first, second = Scheduler(kv_pages=9, step_rows=40, max_running=4), sequence([1]), sequence([2])
    scheduler.add(first)
    scheduler.add(second)
    run_step(scheduler)
    first.append(3, drafts=Drafts(room=9))
    second.append(4, mask, drafts)
    if newcomer:
        scheduler.add(sequence([7]))
    segments = [scheduled.segment for scheduled in scheduler.schedule(most_passes=4).segments]
    assert ([len(each.tokens) for each in segments if each.runs_ahead] or None) == expected
