import numpy as np
import pytest
from msgspec.structs import replace

from rapidmoe.moe.arbiter import Arbiter, first_profile

from support.profiles import ONE_STAGE, SAMPLES, TABLES, TOP_K, counted


@pytest.mark.parametrize("factors", [[1, 1, 1, 1], [0.2, 5, 1, 40], [1e-6, 1, 1, 1e6]])
@pytest.mark.parametrize("refine", [0, 0.3, 2, 5.5, 8])
@pytest.mark.parametrize("has_second", [ONE_STAGE, [True, False, False, True], [True] * 4])
def test_r_is_the_mean_refined_whatever_the_layer_factors_and_the_stages_loaded(factors, refine, has_second):
    profile = replace(first_profile(TABLES, TOP_K, equal_shares=False), layer_factors=factors)
    assert counted(Arbiter(profile, has_second).thresholds(refine)[0], has_second).mean() == pytest.approx(
        refine, rel=0.02
    )


def test_with_a_second_stage_r_goes_on_past_top_k_until_everything_is_read():
    has_second = [True, False, True, True]
    arbiter = Arbiter(first_profile(TABLES, TOP_K, equal_shares=True), has_second)
    assert arbiter.full_refine == pytest.approx(TOP_K * (1 + 0.75 * 0.8))
    assert counted(arbiter.thresholds(11)[0], has_second).mean() == pytest.approx(11, rel=0.02)
    assert not arbiter.thresholds(arbiter.full_refine).any()


def test_a_threshold_is_base_times_layer_times_phase():
    profile = replace(first_profile(TABLES, TOP_K, equal_shares=False), layer_factors=[1, 2, 3, 4], decode_factor=1.25)
    thresholds = Arbiter(profile, ONE_STAGE).thresholds(2)
    np.testing.assert_allclose(thresholds / thresholds[0, 0], [[1, 2, 3, 4], [1.25, 2.5, 3.75, 5]], rtol=1e-6)


def test_before_calibration_layers_in_different_units_can_refine_equal_shares():
    assert SAMPLES[3].mean() > 3 * SAMPLES[0].mean()
    thresholds = Arbiter(first_profile(TABLES, TOP_K, equal_shares=True), ONE_STAGE).thresholds(2)
    np.testing.assert_allclose(counted(thresholds[1]), 2, rtol=0.01)


def test_a_layer_that_only_scores_zero_leaves_the_thresholds_finite_and_whole():
    arbiter = Arbiter(first_profile([[0.0] * 65, *TABLES], TOP_K, equal_shares=True), [False] * 5)
    assert np.isfinite(arbiter.thresholds(2)).all()
    assert (arbiter.thresholds(TOP_K) == 0).all()
