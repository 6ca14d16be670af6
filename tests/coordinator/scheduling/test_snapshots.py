"""Prefix caching for models with recurrent state."""

import pytest

from rapidmoe.coordinator.scheduling.scheduler import Scheduler
from rapidmoe.coordinator.scheduling.sequence import Drafts
from rapidmoe.protocols.steps import NO_SLOT

from support.scheduling import commit, finish, run_alone, run_step, sequence

THINK = [9001, 9002]  # These end a prompt, and the next turn does not have them.


def recurrent(**options):
    return Scheduler(**{"kv_pages": 200, "state_slots": 3, "step_rows": 512, "max_running": 32} | options)


def cached(tokens, **options):
    return sequence(tokens, **{"prefix_caching": True, "phases_differ": False} | options)


def turn(history, **options):
    return cached([*history, *THINK], follow_up_positions=(len(history),), **options)


def spans(steps):
    return [(each.segment.start, each.segment.end, step.streamed) for step in steps for each in step.segments]


@pytest.mark.parametrize("first_length", [5, 64, 75])
def test_every_turn_resumes_exactly_before_the_last_answer_though_the_reasoning_is_dropped(first_length):
    scheduler = recurrent()
    lengths = [first_length, 100, 110, 300]
    found = [finish(scheduler, turn(range(length)), answer=[7] * 40) for length in lengths]
    assert found == [0, *lengths[:-1]]


def test_resuming_in_the_middle_of_a_page_copies_that_page_and_leaves_the_snapshot_alone():
    scheduler = recurrent()
    first = run_alone(scheduler, turn(range(75)))[0].segments[0].segment
    resumed = run_alone(scheduler, turn(range(100)))[0].segments[0].segment
    assert (first.end, first.read_slot, resumed.start) == (75, NO_SLOT, 75)
    assert resumed.read_slot == first.write_slot != resumed.write_slot
    assert resumed.pages[:2] == first.pages[:2]
    assert (resumed.page_copy.source, resumed.page_copy.target) == (first.pages[2], resumed.pages[2])
    assert resumed.pages[2] != first.pages[2]


def test_two_conversations_can_take_turns_in_three_slots():
    scheduler = recurrent()
    found = [finish(scheduler, turn(range(first, first + n)), [7]) for n in (50, 90, 130) for first in (0, 1000)]
    assert found == [0, 0, 50, 50, 90, 90]


def test_a_request_can_be_repeated_again_and_again():
    scheduler = recurrent()
    assert [finish(scheduler, turn(range(75)), answer=[n] * 9) for n in range(4)] == [0, 75, 75, 75]
    assert [finish(scheduler, cached(range(500, 600)), answer=[n] * 9) for n in range(4)] == [0, 99, 99, 99]


@pytest.mark.parametrize(("phases_differ", "expected"), [(False, 110), (True, 99)])
def test_a_prompt_that_repeats_the_answer_resumes_after_it_unless_the_phases_differ(phases_differ, expected):
    scheduler = recurrent()
    finish(scheduler, cached(range(100), phases_differ=phases_differ), answer=range(100, 110))
    assert finish(scheduler, cached(range(150), phases_differ=phases_differ)) == expected


def test_a_tool_loop_resumes_at_each_round_and_keeps_the_snapshot_that_the_users_next_message_needs():
    scheduler = recurrent(state_slots=4)
    found = []
    for length in (51, 100, 150, 200, 250, 300):
        positions = (50,) if length == 51 else (50, length - 1)
        found.append(finish(scheduler, cached(range(length), follow_up_positions=positions), answer=[7] * 5))
    assert found == [0, 50, 99, 149, 199, 249]
    assert finish(scheduler, turn([*range(50), *[8] * 200])) == 50


@pytest.mark.parametrize("lengths", [(51, 100, 5000), (5000,)], ids=["resumed", "cold"])
def test_in_three_slots_a_long_tool_result_spares_the_snapshot_that_the_users_next_message_needs(lengths):
    scheduler = recurrent()
    for length in lengths:
        finish(scheduler, cached(range(length), follow_up_positions=(50, length - 1)), answer=[7] * 5)
    assert finish(scheduler, turn([*range(50), *[8] * 200])) == 50


def test_a_shared_system_prompt_gets_a_snapshot_when_a_second_conversation_branches_from_it():
    scheduler = recurrent()
    found = [finish(scheduler, turn([*range(300), *[n] * 10]), answer=[7]) for n in range(6)]
    assert found == [0, 0, 288, 288, 288, 288]


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [([range(700)] * 3, [0, 700, 700]), ([[*range(700), *[n] * 10] for n in range(4)], [0, 0, 672, 672])],
)
def test_requests_that_come_together_wait_for_a_snapshot_that_is_being_computed(prompts, expected):
    scheduler, together = recurrent(state_slots=12), [turn(prompt) for prompt in prompts]
    for each in together:
        scheduler.add(each)
    while run_step(scheduler):
        pass
    assert [each.cached_tokens for each in together] == expected


def test_a_long_prompt_leaves_snapshots_at_intervals_in_a_quarter_of_the_slots():
    scheduler = recurrent(state_slots=12, kv_pages=2000)
    finish(scheduler, turn(range(20_000)))
    assert scheduler.blocks.cache.snapshot_count == 3 + 2  # The others are before and after the answer.
    assert finish(scheduler, turn([*range(12_000), 0])) == 10_240


@pytest.mark.parametrize(
    "options", [{"cache_scope": "another user"}, {"refine": 2}, {"prefix_caching": False}], ids=str
)
def test_a_snapshot_is_shared_only_where_a_page_would_be(options):
    scheduler = recurrent()
    finish(scheduler, turn(range(20)))
    assert finish(scheduler, turn(range(100), **options)) == 0


def test_without_prefix_caching_a_prompt_is_not_cut_and_leaves_nothing():
    scheduler = recurrent()
    assert spans(run_alone(scheduler, turn(range(100), prefix_caching=False))) == [(0, 102, False)]
    assert (scheduler.blocks.cache.snapshot_count, scheduler.blocks.slots.free) == (0, 3)


def test_a_streamed_prompt_does_not_pay_for_another_pass_after_its_snapshot():
    scheduler = recurrent(streamed_chunk_rows=200)
    steps = run_alone(scheduler, turn(range(300), stream_from=100))
    assert spans(steps) == [(0, 150, True), (150, 300, True), (300, 302, False)]
    assert finish(scheduler, turn(range(320))) == 0  # It could not have been streamed itself.
    assert finish(scheduler, turn(range(310), stream_from=100)) == 300


def test_a_page_that_was_copied_from_a_streamed_one_counts_as_streamed():
    scheduler = recurrent(streamed_chunk_rows=200, state_slots=9)
    finish(scheduler, turn(range(20), stream_from=15))
    resumed = cached(range(25), stream_from=15)
    assert not any(step.streamed for step in run_alone(scheduler, resumed, answer=range(25, 40)))
    assert resumed.cached_tokens == 20
    assert finish(scheduler, cached(range(50))) == 0
    assert finish(scheduler, cached(range(45), stream_from=15)) == 40


def test_a_snapshot_goes_with_its_page():
    scheduler = recurrent(kv_pages=5)
    finish(scheduler, turn(range(75)))
    finish(scheduler, sequence(range(96)))
    assert scheduler.blocks.cache.snapshot_count == 0
    assert finish(scheduler, turn(range(100))) == 0


def test_a_prompt_that_fills_the_pool_runs_though_there_is_no_page_to_copy_from():
    scheduler = recurrent(kv_pages=4)
    finish(scheduler, turn(range(75)))
    assert spans(run_alone(scheduler, turn(range(120))))[-1] == (120, 122, False)


def test_a_request_that_is_cancelled_with_steps_in_flight_leaves_their_work_once_they_are_back():
    scheduler, cancelled = recurrent(step_rows=50), turn(range(300))
    scheduler.add(cancelled)
    in_flight = [scheduler.schedule(), scheduler.schedule()]
    scheduler.remove(cancelled)
    for step in in_flight:
        assert scheduler.blocks.cache.snapshot_count == 0
        commit(scheduler, step)
    assert finish(scheduler, turn(range(300))) == 100


def test_one_slot_fewer_than_the_pool_has_can_run():
    scheduler = recurrent(state_slots=5)
    for token in range(9):
        scheduler.add(sequence([token]))
    assert len(run_step(scheduler)) == 4


@pytest.mark.parametrize(("kept", "start", "tokens"), [(1, 30, [30, 99]), (2, 30, [30, 31, 99]), (3, 33, [99])])
def test_after_a_rejected_draft_the_kept_tokens_run_again_from_the_state_before_them(kept, start, tokens):
    scheduler, owner = recurrent(), sequence(range(30))
    scheduler.add(owner)
    run_step(scheduler)
    owner.append(30, drafts=Drafts((31, 32)))
    (drafted,) = scheduler.schedule().segments
    scheduler.commit(drafted, kept)
    owner.append(99)
    ((_, following),) = run_step(scheduler)
    assert drafted.segment.read_slot != drafted.segment.write_slot
    assert following.read_slot == (drafted.segment.write_slot if kept == 3 else drafted.segment.read_slot)
    assert (following.start, following.tokens, following.phase) == (start, tokens, "decode")
