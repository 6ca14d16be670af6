"""The expert cache, spread and streaming through the `cuda` device."""

from dataclasses import replace

import pytest
import torch

from rapidmoe.kernels.stages import NEURON_COST
from rapidmoe.weights.kinds import Kind

from support import tiny
from support.caching import COSTS, cached_stage, on_cpu, on_gpu, run_steps
from support.cuda import only_simulated
from support.synthetic import SyntheticBundle, config_of

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(600)]
SMALL = {
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
MODELS = {
    recipe: SyntheticBundle(config_of(tiny.MODELS["mixtral"], **SMALL, intermediate_size=width), recipe)
    for recipe, width in (("neuron", 64), ("paper", 288), ("exact", 288))
}
# These are a type with one-byte scales, floats, and a type with a scale for each row.
MODELS["mixed"] = SyntheticBundle(
    config_of(tiny.MODELS["mixtral"], **SMALL, intermediate_size=320), "exact", kinds=(Kind.MXFP4, Kind.F16, Kind.NVFP4)
)
X = torch.randn(13, 256, generator=torch.Generator().manual_seed(0))
STEPS, STEP_ROWS, REFINE, ROUNDING = [10, 1, 1, 1], 10, 0.75, 0.03


RESIDENT = {}


def resident(gpu, recipe, refine):
    """On the `cpu` device if there is no `gpu`."""
    if (key := (bool(gpu), recipe, refine)) not in RESIDENT:
        with cached_stage(MODELS[recipe], on_gpu(gpu) if gpu else on_cpu, STEP_ROWS, len(X)) as harness:
            RESIDENT[key] = run_steps(harness.stage, X, STEPS, refine)
    return RESIDENT[key]


def error(found, expected):
    """Of the median row of prefill or of decode, whichever is worse: rounding gives some rows another expert."""
    assert found.isfinite().all()
    return max(float(rows.median()) for rows in ((found - expected).norm(dim=1) / expected.norm(dim=1)).split(10))


@pytest.mark.parametrize("recipe", MODELS)
def test_with_every_base_resident_it_agrees_with_the_cpu_device_and_refining_matters_more(gpu, recipe):
    (found, _), (expected, _) = resident(gpu, recipe, REFINE), resident(None, recipe, REFINE)
    assert error(found, expected) < 2 * ROUNDING  # each device rounds in its own way
    assert MODELS[recipe].recipe == "exact" or error(resident(None, recipe, 0)[0], expected) > 5 * ROUNDING


@pytest.mark.parametrize(
    ("recipe", "numa", "fraction", "eviction"),
    [
        ("neuron", "local", 0, "frequency"),
        ("neuron", "spread", 0.25, "frequency"),
        ("neuron", "spread", 1, "frequency"),
        ("paper", "local", 0.25, "score"),
        ("exact", "spread", 0.5, "score"),
        ("mixed", "spread", 0.5, "score"),
        pytest.param("neuron", "local", 0.5, "lru", marks=pytest.mark.sweep),
        pytest.param("paper", "spread", 0.5, "score", marks=pytest.mark.sweep),
        pytest.param("exact", "local", 0.25, "score", marks=pytest.mark.sweep),
    ],
)
def test_outputs_agree_at_every_size_local_or_spread(gpu, recipe, numa, fraction, eviction):
    """Eviction is decided on the host, so gpu_worker/cache/test_experts.py tries every policy."""
    expected, counts = resident(gpu, recipe, REFINE)
    flags = {"expert_cache": fraction, "eviction": eviction}
    with cached_stage(MODELS[recipe], on_gpu(gpu), STEP_ROWS, len(X), numa, **flags) as harness:
        if fraction == 0:  # or else the first layer's copies take every slot
            harness.cache.costs = [replace(COSTS, copy_s=2 * COSTS.copy_s)] * 2
        found, by_row = run_steps(harness.stage, X, STEPS, REFINE)
    refined, missed, copied, prefetched = by_row.sum(0).tolist()
    assert error(found, expected) < ROUNDING
    # `paper` refines only about 14 whole experts here, and rounding can move one of them across its threshold.
    one_expert = MODELS[recipe].config.expert_width * NEURON_COST if recipe == "paper" else 0
    assert refined == pytest.approx(int(counts[:, 0].sum()), rel=0.05, abs=one_expert)
    assert missed == 0 if fraction == 1 else 0 < copied < copied + prefetched < missed


@pytest.mark.parametrize(
    ("recipe", "numa", "fraction"),
    [
        ("neuron", "local", 1),
        ("neuron", "spread", 0.25),
        ("paper", "local", 0.5),
        pytest.param("exact", "spread", 0, marks=pytest.mark.sweep),
        ("mixed", "local", 0.25),
    ],
)
def test_streamed_prefill_agrees_with_full_refinement(gpu, recipe, numa, fraction):
    flags = {"expert_cache": fraction, "stream_prefill": 1}
    everything = MODELS[recipe].spec.max_refine
    with cached_stage(MODELS[recipe], on_gpu(gpu), STEP_ROWS, len(X), numa, **flags) as harness:
        found, _ = run_steps(harness.stage, X, [12, 1], refine=everything, streamed=1)
    assert error(found, resident(None, recipe, everything)[0]) < ROUNDING


@only_simulated
def test_a_decode_step_with_misses_is_one_replay_and_costs_can_be_measured(gpu, simulation):
    with cached_stage(MODELS["neuron"], on_gpu(gpu), STEP_ROWS, len(X), expert_cache=0.25) as harness:
        harness.cache.measure()
        simulation.launches, simulation.replays = [], 0
        _, counts = run_steps(harness.stage, X[:3], [1, 1, 1], REFINE)
    assert (simulation.launches, simulation.replays) == ([], 3)
    assert counts[:, 1].sum() > 0


@only_simulated
def test_if_the_driver_will_not_pin_the_mailbox_it_is_mirrored(gpu, simulation):
    simulation.faults.add("cuMemHostRegister_v2")
    with cached_stage(MODELS["neuron"], on_gpu(gpu), STEP_ROWS, len(X), "spread", expert_cache=0.5) as harness:
        found, _ = run_steps(harness.stage, X, STEPS, REFINE)
    assert error(found, resident(gpu, "neuron", REFINE)[0]) < ROUNDING
    assert not simulation.replays
