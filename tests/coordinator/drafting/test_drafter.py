import random

import pytest

from rapidmoe.coordinator.drafting.drafter import MAX_DRAFTS, Drafter, DraftSettings, Load
from rapidmoe.coordinator.drafting.lookup import PromptLookup
from rapidmoe.coordinator.drafting.step_cost import StepCost

ALONE = Load(sequences=1, cost_exponent=0.5)
LOOKUP = DraftSettings(by_lookup=True)


def drafts_along(drafter, tokens, load=ALONE, from_mtp=()):
    counts = []
    for token in tokens:
        drafter.follow([token], from_mtp)
        counts.append(len(drafter.propose(load, most=99)))
    return counts


def test_a_lookup_always_continues_a_true_earlier_match_of_the_end():
    rng = random.Random(0)
    tokens = rng.choices([0, 1, 2, 0xD800, 200_000], k=400)
    lookup, matches = PromptLookup(tokens[:9]), 0
    for end in range(10, len(tokens)):
        lookup.append(tokens[end - 1])
        seen, size, following = tokens[:end], lookup.matched, lookup.continuation(3)
        places = [at for at in range(size or 2, end) if seen[at - (size or 2) : at] == seen[-(size or 2) :]]
        assert following in [seen[at : at + 3] for at in places] if size else not places
        matches += size > 0
    assert matches > 300


def test_drafts_grow_while_a_text_is_copied_and_stop_when_it_is_not():
    counts = drafts_along(Drafter(range(500), LOOKUP), [*range(100), *range(1000, 1010)])
    assert counts[:100] == sorted(counts[:100])
    assert MAX_DRAFTS >= counts[99] >= 8
    assert not any(counts[100:])


def test_it_backs_off_from_matches_that_keep_failing_and_returns_when_they_hold():
    rng = random.Random(0)
    drafter = Drafter(range(100, 200), LOOKUP)
    assert sum(drafts_along(drafter, rng.choices(range(8), k=600))[300:]) < 10
    assert drafts_along(drafter, range(100, 160))[-1] > 3


def test_it_backs_off_from_an_mtp_head_that_is_wrong_but_goes_on_scoring_it():
    drafter = Drafter([], DraftSettings(by_mtp=True))
    counts = drafts_along(drafter, [1] * 50, from_mtp=[7, 7])
    assert (counts[0] > 0, counts[-1], drafter.wanted_from_mtp(ALONE)) == (True, 0, 1)
    assert drafts_along(drafter, [7] * 200, from_mtp=[7])[-1] == 1


@pytest.mark.parametrize("load", [Load(1, cost_exponent=1.0), Load(32, cost_exponent=0.2)])
def test_nothing_is_drafted_if_a_row_costs_a_step_or_the_graph_is_full(load):
    assert not any(drafts_along(Drafter(range(500), LOOKUP), range(100), load))


@pytest.mark.parametrize("exponent", [0.2, 0.9])
def test_the_cost_of_rows_is_learned_while_the_context_slows_every_step(exponent):
    cost, rng = StepCost(), random.Random(0)
    for step in range(300):
        rows = rng.choice([1, 1, 2, 8])
        cost.observe(rows, rows**exponent * (1 + step / 50) * rng.uniform(0.9, 1.1))
    assert cost.exponent == pytest.approx(exponent, abs=0.05)
