import pytest
import torch

from rapidmoe.convert.codebooks import BASE

from support.kernels import TOP_K, WIDTH, make_device, random_experts, random_routing


@pytest.mark.parametrize("rows", [1, 39])
def test_scores_and_activations_match_their_reference(isa, reference, rows):
    coded, routing, (gate, up) = random_experts(BASE), random_routing(rows), 3 * torch.randn(2, rows, TOP_K, WIDTH)
    found, expected = (
        (
            *d.experts.score_vectors(gate, up, routing, d.experts.load_base(coded), 1e5, 1.15),
            d.dense.activate(gate, up, 1.15),
        )
        for d in (make_device(), reference)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


def test_a_neuron_whose_rough_gate_is_zero_still_scores(reference):
    device, gate, up = make_device(), torch.zeros(1, TOP_K, WIDTH), torch.ones(1, TOP_K, WIDTH)
    activations, scores = device.experts.score_vectors(
        gate, up, random_routing(1), device.experts.load_base(random_experts(BASE)), 1e5, 1
    )
    assert (activations == 0).all()
    assert (scores > 0).all()


def test_under_the_averaged_rule_every_row_passes_what_the_mean_sorted_row_does(reference):
    scores = torch.tensor([[0.1, 0.7, 0.2], [0.35, 0.25, 0.4], [0.5, 0.42, 0.08]])  # sorted means: .533, .323, .143
    for device in (make_device(), reference):
        for threshold, count in ((0.0, 3), (0.15, 2), (0.33, 1), (0.6, 0), (float("inf"), 0)):
            limits = device.experts.averaged_thresholds(scores, torch.full((3,), threshold))
            assert (scores >= limits[:, None]).sum(1).tolist() == [count] * 3


@pytest.mark.parametrize("rows", [1, 2, 39])
def test_the_averaged_rule_matches_its_reference_when_rows_have_their_own_thresholds(reference, rows):
    scores, thresholds = torch.rand(rows, 600) ** 3, torch.rand(rows)
    found, expected = (
        scores >= d.experts.averaged_thresholds(scores, thresholds)[:, None] for d in (make_device(), reference)
    )
    assert torch.equal(found, expected)


def test_under_the_averaged_rule_a_threshold_of_zero_still_reads_the_second_stage_of_the_lowest_score(reference):
    for device in (make_device(), reference):
        assert not device.experts.averaged_thresholds(1 + torch.rand(3, 10), torch.zeros(3)).any()


def test_a_row_of_nans_does_not_stop_the_others_being_refined():
    scores = torch.tensor([[0.9, 0.1], [float("nan")] * 2, [0.2, 0.8]])
    limits = make_device().experts.averaged_thresholds(scores, torch.full((3,), 0.3))
    assert (scores >= limits[:, None]).tolist() == [[True, False], [False, False], [False, True]]
