from dataclasses import replace

import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE
from rapidmoe.convert.quantize import error_feedback, quantize
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.device import Gating
from rapidmoe.kernels.router_config import Router, ScoreFunction
from rapidmoe.moe.neuron import NeuronExperts
from rapidmoe.weights.codes import decode

from support.kernels import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    assert_same_bits_in_any_batch,
    batch_with,
    error,
    gating_for,
    make_device,
    make_host,
    random_experts,
    random_gating,
    random_routing,
    random_stages,
    whole_numbers,
)

each_book = pytest.mark.parametrize(
    "book", [BASE, FIRST_STAGE, SECOND_STAGE], ids=["base", "first stage", "second stage"]
)
few_and_many_rows = pytest.mark.parametrize("rows", [1, 3, 39])


def split_layer(threads):
    device, vectors = make_device(*random_stages(), threads=threads), torch.eye(3, HIDDEN).repeat(2, 1, 1)
    signs, owners = torch.arange(HIDDEN).cos().sign(), torch.tensor([0, 3], dtype=torch.int32)
    return NeuronExperts(
        device=device,
        layer=0,
        base=device.experts.load_base(random_experts(BASE)),
        stages=2,
        rough_gain=1.15,
        vector_gain=1.05,
        noise=1e5,
        signs=signs,
        kept_owners=owners,
        kept_vectors=vectors,
    )


@few_and_many_rows
@pytest.mark.parametrize(
    "router",
    [
        Router(4),
        Router(4, normalize=False, groups=5, kept_groups=2),
        Router(4, ScoreFunction.SIGMOID, scale=2.5, groups=3, kept_groups=2),
        Router(4, ScoreFunction.SQRT_SOFTPLUS, scale=1.5),
        Router(4, logit_bias=True),
        Router(5, ScoreFunction.SQRT_SOFTPLUS, scale=1.5, preset=True),
    ],
    ids=["plain", "V2", "V3", "V4", "gpt-oss", "preset"],
)
def test_routing_and_kept_neurons_match_their_reference(isa, reference, rows, router):
    device, x, gating = make_device(), torch.randn(rows, HIDDEN), gating_for(router, rows, HIDDEN)
    found, expected = (d.experts.arbitrate(x, gating, torch.linspace(0.2, 0.4, rows)) for d in (device, reference))
    torch.testing.assert_close(found, expected)
    routing = found.routing
    kept = torch.randint(15, (45,), dtype=torch.int32), torch.randn(45, 3, HIDDEN) / 10
    assert (
        error(device.experts.kept_neurons(x, routing, *kept), reference.experts.kept_neurons(x, routing, *kept)) < 1e-5
    )


def test_preset_experts_keep_their_order_and_a_repeated_one_has_all_its_weight_in_its_first_place(reference):
    scores = torch.tensor([1.0, 2.0, 3.0, 0.01])
    router = Router(3, ScoreFunction.SQRT_SOFTPLUS, normalize=False, preset=True)
    preset = torch.tensor([[3, 0, 1], [1, 2, 1], [4, -1, 2]], dtype=torch.int32)
    gating = Gating(scores.square().expm1().log()[:, None] * torch.eye(1, HIDDEN), torch.zeros(4), router, preset)
    for device in (make_device(), reference):
        experts, weights = device.experts.route(torch.ones(3, HIDDEN), gating)
        assert experts.tolist() == [[3, 0, 1], [1, 2, 1], [0, 0, 2]]
        torch.testing.assert_close(weights, torch.tensor([[0.01, 1, 2], [4, 3, 0], [2, 0, 3]]))


def test_a_bias_on_the_logits_gives_the_softmax_of_the_best_biased_logits(reference):
    x, gating = torch.randn(5, HIDDEN), gating_for(Router(4, logit_bias=True), 5, HIDDEN)
    best = (x @ gating.matrix.T + gating.bias).topk(4)
    torch.testing.assert_close(tuple(reference.experts.route(x, gating)), (best.indices.int(), best.values.softmax(1)))


@each_book
@few_and_many_rows
def test_gate_and_up_match_their_reference(isa, reference, book, rows):
    device, coded, routing = make_device(), random_experts(book), random_routing(rows)
    for x, tolerance in ((whole_numbers(rows, HIDDEN, block=HIDDEN), 1e-6), (torch.randn(rows, HIDDEN), 0.015)):
        found = device.experts.base_gate_up(x, routing, device.experts.load_base(coded))
        expected = reference.experts.base_gate_up(x, routing, reference.experts.load_base(coded))
        assert error(torch.cat(found), torch.cat(expected)) < tolerance


@each_book
@few_and_many_rows
def test_down_matches_its_reference(isa, reference, book, rows):
    device, coded, routing = make_device(), random_experts(book), random_routing(rows)
    whole = whole_numbers(rows, TOP_K, 256, block=128)[..., :WIDTH] / torch.tensor(coded.down_scales)[routing.experts]
    heavy_tailed = torch.randn(rows, TOP_K, WIDTH) * torch.randn(rows, TOP_K, WIDTH)
    for activations, tolerance in ((whole, 2e-6), (heavy_tailed, 0.025)):
        found = device.experts.base_down(activations, routing, device.experts.load_base(coded))
        assert (
            error(found, reference.experts.base_down(activations, routing, reference.experts.load_base(coded)))
            < tolerance
        )


@each_book
@pytest.mark.parametrize("rows", [1, 9])
def test_the_largest_weights_and_inputs_overflow_no_sum(isa, reference, book, rows):
    blank = random_experts(book)
    coded = replace(blank, codebook=np.full_like(book.entries, 31), gate_up=blank.gate_up * 0, down=blank.down * 0)
    coded.down_scales[:] = 1
    device, routing = make_device(), random_routing(rows)
    for name, x in (
        ("base_gate_up", torch.full((rows, HIDDEN), 1e5)),
        ("base_down", torch.full((rows, TOP_K, WIDTH), 1e5)),
    ):
        found, expected = (
            getattr(d.experts, name)(x, routing, d.experts.load_base(coded)) for d in (device, reference)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)


@few_and_many_rows
@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("threshold", [0.0, 0.002, 0.03, 0.15, 1.5, float("inf")])
def test_the_refiner_matches_its_reference_at_every_density(isa, reference, rows, threshold, stages):
    residuals = random_stages()[:stages]
    device = make_device(*residuals)
    reference.cpu.add_layer(0, list(map(reference.experts.load_base, residuals)))
    x, routing = whole_numbers(rows, HIDDEN, block=HIDDEN), random_routing(rows)
    gate, up = torch.randn(2, rows, TOP_K, WIDTH)
    results, scores = [], routing.weights[..., None, None] * torch.randn(rows, TOP_K, 3, WIDTH).square()
    for runner in (device, reference):
        batch = batch_with(threshold * torch.linspace(1, 2, rows))
        activations = runner.dense.activate(gate, up, 1.15)
        refinement = runner.cpu.submit_refinement(
            0, x, routing, gate, up, scores, batch.thresholds[0], batch, stages, 1.05
        )
        results.append((refinement.join(activations), activations, batch.refined))
    (output, activations, refined), (reference_output, reference_activations, reference_refined) = results
    assert torch.equal(refined, reference_refined)
    assert error(activations, reference_activations) < 2e-6
    assert error(output, reference_output) < 0.02 * stages**0.5  # Each stage's coefficients are rounded as coarsely.


@pytest.mark.parametrize("depths", [(1, 0, 0), (0, 2, 0), (0, 0, 2), (2, 1, 0), (1, 2, 1), (2, 2, 2)], ids=str)
def test_each_vector_of_a_neuron_reads_just_the_stages_that_its_own_score_pays_for(isa, depths):
    stages, routing, neuron = random_stages(), random_routing(1), 150
    x, (gate, up), batch = whole_numbers(1, HIDDEN, block=HIDDEN), torch.randn(2, 1, TOP_K, WIDTH), batch_with([1.0])
    scores, activations = torch.zeros(1, TOP_K, 3, WIDTH), torch.zeros(1, TOP_K, WIDTH)
    scores[0, 1, :, neuron] = torch.tensor([0.99, 3.6, 3.8])[list(depths)]
    refinement = make_device(*stages).cpu.submit_refinement(
        0, x, routing, gate, up, scores, batch.thresholds[0], batch, stages=2, vector_gain=1.25
    )
    output = refinement.join(activations)

    read = torch.zeros(3, HIDDEN)
    for earlier, stage in enumerate(stages):
        gate_up, gate_up_scales, down, down_scale = (plane[neuron] for plane in stage.planes(routing.experts[0, 1]))
        vectors = decode(stage.codebook, np.vstack([gate_up, down])) * np.append(gate_up_scales, down_scale)[:, None]
        read += torch.from_numpy(vectors) * (torch.tensor(depths) > earlier)[:, None]
    a, b = gate[0, 1, neuron] + x[0] @ read[0], up[0, 1, neuron] + x[0] @ read[1]
    expected = a * a.sigmoid() * b * 1.25 ** depths.count(0)
    assert activations.nonzero().tolist() == [[0, 1, neuron]]
    torch.testing.assert_close(activations[0, 1, neuron], expected, rtol=1e-4, atol=0)
    # The second stage's coefficient is rounded with the first's scale. Leaving that stage out would be 0.25 off.
    expected_output = routing.weights[0, 1] * expected * read[2]
    assert (output[0] - expected_output).norm() <= 0.005 * expected_output.norm()
    assert batch.refined.item() == sum((0, 5, 9)[depth] for depth in depths)


def test_a_row_gets_the_same_bits_whatever_its_batch_and_thread_count(isa):
    assert_same_bits_in_any_batch(split_layer, thresholds=torch.rand(39) / 2000)


def test_a_nan_stays_in_its_own_row(isa):
    layer, x = split_layer(threads=2), torch.randn(12, HIDDEN)
    x[5, 7] = float("nan")
    out = layer(x, random_gating(), batch_with([0.0] * 12))
    assert out.isfinite().all(1).tolist() == [row != 5 for row in range(12)]


def test_an_expert_that_does_not_exist_is_refused():
    device, routing = make_device(), random_routing(1)
    routing.experts[0, 1] = EXPERTS
    with pytest.raises(IndexError):
        device.experts.base_gate_up(torch.ones(1, HIDDEN), routing, device.experts.load_base(random_experts(BASE)))


@each_book
def test_the_search_finds_the_code_that_brute_force_finds(isa, book):
    vectors = torch.randn(21, 512)
    result = quantize(make_host().stream, vectors, book)
    assert torch.equal(
        result.values, torch.from_numpy(decode(book.entries, result.codes.numpy())) * result.scales[:, None]
    )
    signs = torch.cartesian_prod(*[torch.tensor([1.0, -1.0])] * book.code.dims)
    every_code = (signs[signs.prod(1) > 0, None] * torch.from_numpy(book.entries)).flatten(0, 1)
    groups = (vectors / result.scales[:, None]).view(21, -1, book.code.dims, 64).mT.flatten(1, 2)
    least = torch.cdist(groups, every_code[None]).amin(-1).square().sum(1) * result.scales**2
    torch.testing.assert_close((vectors - result.values).square().sum(1), least, rtol=1e-4, atol=0)


@each_book
def test_error_feedback_lowers_the_error_on_correlated_inputs(isa, book):
    inputs, vectors = (
        torch.randn(4096, 512) @ (torch.randn(512, 512) * torch.logspace(0, -1.5, 512)[:, None]),
        torch.randn(50, 512),
    )
    covariance = inputs.T @ inputs / 4096
    feedback = error_feedback(covariance + 0.01 * covariance.diag().mean() * torch.eye(512), book)
    plain, fed = (
        ((vectors - quantize(make_host().stream, vectors, book, used).values) @ inputs.T).square().mean()
        for used in (None, feedback)
    )
    assert fed < 0.6 * plain


def test_experts_past_two_gigabytes_are_found():
    """As DeepSeek-V3's last residuals are. Pages of zeros that are never read take no memory."""
    few = random_experts(FIRST_STAGE)
    first = 2**31 // few.down[0].nbytes + 1
    codebook, *arrays = vars(few).values()
    many = [np.zeros((first + EXPERTS, *array.shape[1:]), array.dtype) for array in arrays]
    for whole, array in zip(many, arrays, strict=True):
        whole[first:] = array
    device, x, near = make_device(), torch.randn(9, HIDDEN), random_routing(9)
    results = []
    for routing, base in (
        (near, device.experts.load_base(few)),
        (near._replace(experts=near.experts + first), _native.CodedExperts(codebook, *many, hidden=HIDDEN)),
    ):
        results.append(
            device.experts.base_down(
                device.dense.activate(*device.experts.base_gate_up(x, routing, base), 1), routing, base
            )
        )
    assert torch.equal(*results)
