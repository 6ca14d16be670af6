"""The latency estimator and the search, without a model."""

from dataclasses import astuple

import numpy as np
import pytest

from rapidmoe.moe.arbiter import Arbiter, first_profile
from rapidmoe.quality import frontier
from rapidmoe.quality.latency import Curve, Latency, fit

from support.profiles import ONE_STAGE, TABLES, TOP_K, counted

PUBLISHED = Latency(knee=2, eta=0.15, sigma=0.2, prefill_s=1e-3, decode_s=0.01)
PROFILE = first_profile(TABLES, TOP_K, equal_shares=True)
POINTS = np.array([0, 1, 2, 3, 4, 6, 8.0])


def test_the_estimator_gives_the_papers_equation_2():
    assert PUBLISHED.relative([0, 1, 2, 6]).tolist() == pytest.approx([0.7, 0.85, 1, 3])
    assert PUBLISHED.ttft([1, 6], prompt_tokens=100) == pytest.approx(0.085 + 0.3)
    assert PUBLISHED.tpot([1, 6]) == pytest.approx(0.0088 + 0.026)


@pytest.mark.parametrize(
    "true",
    [
        PUBLISHED,
        Latency(knee=3.5, eta=0.05, sigma=0.4, prefill_s=2e-4, decode_s=1e-3),
        Latency(knee=8, eta=0.06, sigma=0.1, prefill_s=1e-4, decode_s=1e-3),
    ],
)
def test_the_fit_recovers_the_constants(true):
    prefill, decode = (
        Curve(POINTS, np.array([seconds([r]) for r in POINTS])) for seconds in (lambda r: true.ttft(r, 1), true.tpot)
    )
    assert astuple(fit(prefill, decode, TOP_K)) == pytest.approx(astuple(true), abs=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_however_noisy_the_timings_more_refinement_is_never_estimated_faster(seed):
    rng = np.random.default_rng(seed)
    found = fit(*(Curve(POINTS, rng.lognormal(size=len(POINTS))) for _ in range(2)), TOP_K)
    for times in ([found.ttft([r], 1) for r in POINTS], [found.tpot([r]) for r in POINTS]):
        assert (np.diff(times) >= -1e-12).all()


def test_decode_keeps_its_slope_when_noise_hides_prefills():
    found = fit(Curve(POINTS, 1 - POINTS / 4000), Curve(POINTS, 1 + POINTS / 8), TOP_K)
    assert [found.tpot([0]), found.tpot([6])] == pytest.approx([1, 1.75], rel=0.02)


def test_at_exponent_1_layer_factors_are_the_inverse_of_kl():
    factors = np.array(frontier.layer_factors(first_profile(TABLES, TOP_K, False), [0.1, 0.2, 0.05, 0.4], 1))
    np.testing.assert_allclose(factors / factors[0], [1, 0.5, 2, 0.25])


def test_a_budget_of_refinement_becomes_the_default_refine():
    found = frontier.search(PROFILE, TABLES, frontier.at_most(1.75), ONE_STAGE)
    assert (found.default_refine, found.decode_factor) == (1.75, 1)


@pytest.mark.parametrize(("ttft_s", "tpot_s"), [(0.6, 1), (0.6, 0.05), (9, 0.036), (0.29, 0.0306), (9, 9)])
def test_bisection_finds_the_pair_that_the_papers_scan_finds(ttft_s, tpot_s):
    target = frontier.Target(lambda r: PUBLISHED.ttft(r, 100) / ttft_s, lambda r: PUBLISHED.tpot(r) / tpot_s)
    arbiter = Arbiter(PROFILE, ONE_STAGE)

    def scan():
        for refine in np.arange(800, -1, -1) / 100:
            thresholds = arbiter.thresholds(refine)[0]
            if target.prefill(arbiter.refined_by_layer(thresholds)) <= 1:
                for factor in frontier.DECODE_FACTORS:
                    if target.decode(arbiter.refined_by_layer(thresholds * factor)) <= 1:
                        return refine, factor
        return None

    found = frontier.search(PROFILE, TABLES, target, ONE_STAGE)
    assert (found.default_refine, found.decode_factor) == scan()
    prefill, decode = map(counted, Arbiter(found, ONE_STAGE).thresholds(found.default_refine))
    assert PUBLISHED.ttft(prefill, 100) <= 1.01 * ttft_s
    assert PUBLISHED.tpot(decode) <= 1.01 * tpot_s
