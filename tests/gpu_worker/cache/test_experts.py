"""Whole stages on the `cpu` device, at every size of cache."""

from functools import cache
from itertools import product
from typing import get_args

import pytest
import torch

from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.protocols.plan import Eviction

from support import tiny
from support.caching import cached_stage, on_cpu, run_steps, typical_error
from support.synthetic import SyntheticBundle, config_of

CONFIG = config_of(
    tiny.MODELS["qwen2"],
    num_hidden_layers=4,
    num_experts=12,
    moe_intermediate_size=288,
    shared_expert_intermediate_size=32,
)
MODELS = {recipe: SyntheticBundle(CONFIG, recipe) for recipe in ("neuron", "paper", "exact")}
X = torch.randn(66, CONFIG.hidden_size, generator=torch.Generator().manual_seed(0))
STEPS, STEP_ROWS, REFINE = [24, 1, 1, 1, 1, 1, 1, 9, 3, 1, 1, 1, 1, 2, 18], 24, 1.5
ROUNDING = 0.03  # the resident stage is itself about that far from the reference

each_recipe = pytest.mark.parametrize("recipe", MODELS)
each_numa = pytest.mark.parametrize("numa", ["local", "spread"])


@cache
def resident(recipe, refine):
    with cached_stage(MODELS[recipe], on_cpu, STEP_ROWS, len(X)) as harness:
        assert not harness.cache
        return run_steps(harness.stage, X, STEPS, refine)


@each_recipe
def test_rounding_is_what_separates_the_resident_stage_from_the_reference_and_refining_matters_more(recipe):
    model, reference = MODELS[recipe], ReferenceDevice()
    residuals = list(map(reference.experts.load_base, model.residuals(0)))
    for layer in range(4):
        reference.cpu.add_layer(layer, residuals)
    floats, _ = run_steps(
        Stage(reference, model, range(4), capacity=StateCapacity(pages=3), step_rows=STEP_ROWS), X, STEPS, REFINE
    )
    assert typical_error(resident(recipe, REFINE)[0], floats) > ROUNDING / 5
    for other in (0, CONFIG.top_k) if recipe != "exact" else ():
        assert typical_error(resident(recipe, other)[0], resident(recipe, REFINE)[0]) > 2 * ROUNDING


def watch_uncached_choices(allocator):
    """Returns a list that is told, for each choice of an expert, whether the cache lacked it at that moment."""
    uncached, observe = [], allocator.observe

    def watching(first_layer, experts, weights):
        for layer, chosen in enumerate(experts, first_layer):
            uncached.extend(~allocator.cached[layer, chosen.ravel()])
        observe(first_layer, experts, weights)

    allocator.observe = watching
    return uncached


def cache_cases():
    """The recipe has no say in eviction, so only the sweep tries every policy under the other two."""
    for recipe in MODELS:
        yield recipe, 1, "lru"
        for fraction, eviction in product((0, 0.25, 0.5), get_args(Eviction)):
            marks = [] if (recipe == "neuron" and fraction == 0.25) or eviction == "frequency" else [pytest.mark.sweep]
            yield pytest.param(recipe, fraction, eviction, marks=marks)


@each_numa
@pytest.mark.parametrize(("recipe", "fraction", "eviction"), list(cache_cases()))
def test_outputs_agree_at_every_size_under_every_policy_local_or_spread(recipe, numa, fraction, eviction):
    expected, counts = resident(recipe, REFINE)
    flags = {"expert_cache": fraction, "eviction": eviction}
    with cached_stage(MODELS[recipe], on_cpu, STEP_ROWS, len(X), numa, **flags) as harness:
        before = harness.cache and harness.cache.allocator.cached.copy()
        uncached_choices = watch_uncached_choices(harness.cache.allocator) if harness.cache else []
        found, by_row = run_steps(harness.stage, X, STEPS, REFINE)
    refined, missed, copied, prefetched = by_row.sum(0).tolist()
    assert typical_error(found, expected) < ROUNDING
    assert refined == pytest.approx(int(counts[:, 0].sum()), rel=0.02)
    assert missed == sum(uncached_choices)
    if fraction < 1:
        assert len(uncached_choices) == len(X) * CONFIG.num_layers * CONFIG.top_k
        assert 0 < copied < copied + prefetched < missed
        assert harness.cache.allocator.cached.sum() == before.sum() == fraction * CONFIG.num_layers * CONFIG.num_experts
        assert (harness.cache.allocator.cached == before).all() == (eviction == "static" or fraction == 0)


@each_recipe
@each_numa
@pytest.mark.parametrize(
    "fraction", [0, 0.25, 1, *(pytest.param(each, marks=pytest.mark.sweep) for each in (0.5, 0.9))]
)
def test_streamed_prefill_agrees_with_full_refinement_and_decoding_goes_on_from_it(recipe, numa, fraction):
    if (recipe, fraction) == ("exact", 1):
        pytest.skip("there is nothing to stream")
    everything = MODELS[recipe].spec.max_refine
    expected, expected_counts = resident(recipe, everything)
    flags = {"expert_cache": fraction, "stream_prefill": 1}
    with cached_stage(MODELS[recipe], on_cpu, STEP_ROWS, len(X), numa, **flags) as harness:
        streamed, counts = run_steps(harness.stage, X[:64], [5, 59], refine=0, streamed=2)
        after, _ = run_steps(harness.stage, X, [64, 1, 1], everything, streamed=1)
    assert typical_error(streamed, expected[:64]) < ROUNDING
    assert typical_error(after[64:], expected[64:]) < ROUNDING
    assert torch.equal(counts[:, 0], expected_counts[:64, 0])


@each_numa
def test_with_a_second_stage_in_half_of_the_layers_hits_misses_and_streaming_read_just_those(numa):
    model = SyntheticBundle(CONFIG, "neuron")
    model.use_second_stage((0, 2))
    with cached_stage(model, on_cpu, STEP_ROWS, len(X), numa, expert_cache=0.5, stream_prefill=1) as harness:
        assert harness.plan.second_stage_layers == (0, 2)
        ordinary, counts = run_steps(harness.stage, X, STEPS, model.spec.max_refine)
        streamed, streamed_counts = run_steps(harness.stage, X[:64], [64], refine=0, streamed=1)
    bits_for_two_weights = 4 * 5 + 2 * 4
    assert {*counts[:, 0].tolist(), *streamed_counts[:, 0].tolist()} == {
        3 * CONFIG.top_k * CONFIG.expert_width * bits_for_two_weights
    }
    everywhere, _ = resident("neuron", MODELS["neuron"].spec.max_refine)
    assert typical_error(streamed, ordinary[:64]) < ROUNDING < typical_error(ordinary, everywhere)


def test_the_cache_changes_between_decode_steps_until_a_repeated_token_always_hits():
    with cached_stage(MODELS["neuron"], on_cpu, STEP_ROWS, 8, expert_cache=0.5, eviction="score") as harness:
        missed = []
        for _ in range(8):
            missed.append(int(run_steps(harness.stage, X[:1], [1], REFINE)[1][0, 1]))
            for copy in list(harness.cache.allocator._copies.values()):
                copy.result()
    assert missed[0] > 4
    assert missed[-1] == 0


def test_costs_are_measured_for_each_format_and_leave_the_cache_as_it_was():
    with cached_stage(MODELS["paper"], on_cpu, STEP_ROWS, len(X), expert_cache=0.5) as harness:
        harness.cache.costs = None
        harness.cache.measure()
        assert len(set(harness.cache.costs)) == 1
        assert all(0 < seconds < 1 for seconds in vars(harness.cache.costs[0]).values())
        assert typical_error(run_steps(harness.stage, X, STEPS, REFINE)[0], resident("paper", REFINE)[0]) < ROUNDING


def test_a_nan_stays_in_its_own_row_and_spoils_no_priority():
    x = X[:12].clone()
    x[-1, 5] = torch.nan
    with cached_stage(MODELS["neuron"], on_cpu, STEP_ROWS, 12, expert_cache=0.25, eviction="score") as harness:
        out, _ = run_steps(harness.stage, x, [11, 1], REFINE)
    assert out.isfinite().all(1).tolist() == [True] * 11 + [False]
    assert torch.from_numpy(harness.cache.allocator.policy.priorities).isfinite().all()


def test_a_copy_that_fails_ends_the_step_with_its_cause(monkeypatch):
    with (  # noqa: PT012
        pytest.raises(OSError, match="the link"),
        cached_stage(MODELS["exact"], on_cpu, 24, 24, expert_cache=0) as harness,
    ):
        monkeypatch.setattr(
            harness.cache.device.experts, "fill_base", lambda *_: (_ for _ in ()).throw(OSError("the link"))
        )
        run_steps(harness.stage, X[:24], [24], REFINE)


def test_a_small_step_outside_a_graph_sends_every_miss_to_the_cpu():
    def counts(unscheduled_rows):
        flags = {"expert_cache": 0.25, "unscheduled_rows": unscheduled_rows}
        with cached_stage(MODELS["neuron"], on_cpu, 24, 24, **flags) as harness:
            _, missed, copied, _ = run_steps(harness.stage, X[:24], [24], REFINE)[1].sum(0).tolist()
        return missed > 0, copied > 0

    assert [counts(23), counts(24)] == [(True, True), (True, False)]


def test_a_warm_up_leaves_the_cache_as_it_was():
    with cached_stage(MODELS["neuron"], on_cpu, STEP_ROWS, len(X), expert_cache=0.25, eviction="lru") as harness:
        before, harness.cache.allocator.learns = harness.cache.allocator.cached.copy(), False
        _, counts = run_steps(harness.stage, X, STEPS, REFINE)
    assert counts[:, 2].sum() > 0
    assert (harness.cache.allocator.cached == before).all()
