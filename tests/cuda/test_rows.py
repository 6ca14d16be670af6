import numpy as np
import pytest
import torch

from rapidmoe.convert.codebooks import BASE
from rapidmoe.gpu_worker.selftest.check import worst_error
from rapidmoe.kernels.cuda import inputs
from rapidmoe.kernels.device import Gating
from rapidmoe.kernels.rope_style import RopeStyle
from rapidmoe.kernels.router_config import Router, ScoreFunction
from rapidmoe.weights import synthetic
from rapidmoe.weights.kinds import Kind

from support.cuda import results
from support.kernels import HIDDEN, gating_for, random_experts, random_routing

pytestmark = pytest.mark.cuda

ROW_KERNELS = {
    "rms_norm": lambda d, x, y, w: d.dense.rms_norm(x[:, :101], w[:101], 0.1),
    "rms_norm by head": lambda d, x, y, w: d.dense.rms_norm(x.view(-1, 8, 160)[:, 1:6], w.view(8, 160)[:5], 0.1),
    "layer_norm": lambda d, x, y, w: d.dense.layer_norm(x[:, 3:104], w[:101], w[200:301], 0.1),
    "add": lambda d, x, y, w: d.dense.add(x, y, 0.22),
    "add_rms_norm": lambda d, x, y, w: d.dense.add_rms_norm(x[:, 3:1059], y[:, :1056], 0.22, w[:1056], 0.1),
    "add a bias": lambda d, x, y, w: d.dense.add(x[:, 3:1030], w[:1027].expand(len(x), -1)),
    "gate": lambda d, x, y, w: d.dense.gate(y, x, w),
    "activate": lambda d, x, y, w: d.dense.activate(*x.chunk(2, 1), 1.15),
    "activate by head": lambda d, x, y, w: d.dense.activate(x[:, 3:483].view(-1, 5, 96), y[:, :480].view(-1, 5, 96), 1),
    "sigmoid_gate": lambda d, x, y, w: d.dense.sigmoid_gate(y[:, :1030], x[:, 3:1033]),
    "similarity_gate": lambda d, x, y, w: d.dense.similarity_gate(y[:, 3:323], x.view(-1, 4, 320), y.view(-1, 4, 320)),
    "rotate": lambda d, x, y, w: (d.experts.rotate(x, w.sign()), d.experts.rotate(x, w.sign(), inverse=True)),
}


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("run", ROW_KERNELS.values(), ids=ROW_KERNELS)
def test_row_kernels_match_their_reference(device, reference, run, rows):
    operands = *torch.randn(2, rows, 1280), torch.randn(1280) / 20
    assert worst_error(*(results(d, run, *operands) for d in (device, reference))) < 5e-6


@pytest.mark.parametrize(
    ("pairs", "style"),
    [(48, RopeStyle()), (12, RopeStyle()), (12, RopeStyle(trailing_neighbours=True, lag=3))],
    ids=["full", "partial", "trailing neighbours with a lag"],
)
def test_rope_matches_its_reference_far_into_the_context(device, reference, pairs, style):
    frequencies = 1.5e6 ** -(torch.arange(pairs) / pairs)
    operands = torch.randn(5, 13, 96), torch.randint(131072, (5,), dtype=torch.int32), frequencies
    found, expected = (
        results(d, lambda d, x, *rest: d.dense.rope(x[:, 1:12], *rest, 1.3, style), *operands)
        for d in (device, reference)
    )
    assert worst_error(found, expected) < 5e-6


@pytest.mark.parametrize(
    "router",
    [
        Router(4),
        Router(4, normalize=False, groups=5, kept_groups=2),
        Router(5, ScoreFunction.SIGMOID, scale=2.5, groups=3, kept_groups=2),
        Router(3, ScoreFunction.SIGMOID, groups=15, kept_groups=7),
        Router(4, ScoreFunction.SQRT_SOFTPLUS, scale=1.5),
        Router(4, logit_bias=True),
        Router(5, ScoreFunction.SQRT_SOFTPLUS, scale=1.5, preset=True),
    ],
    ids=["plain", "V2", "V3", "groups of one", "V4", "gpt-oss", "preset"],
)
def test_routing_arbitration_and_kept_neurons_match_their_reference(device, reference, router):
    def run(device, x, gating, thresholds, *kept):
        routing, shares, critical, rest = device.experts.arbitrate(x, gating, thresholds)
        plain = device.experts.route(x, gating)
        return *routing, *plain, shares, critical.weights, rest.weights, device.experts.kept_neurons(x, plain, *kept)

    gating = gating_for(router, 6, HIDDEN)
    kept = torch.randint(15, (21,), dtype=torch.int32), torch.randn(21, 3, HIDDEN) / 10
    operands = torch.randn(6, HIDDEN), gating, torch.linspace(0, 0.5, 6), *kept
    assert worst_error(*(results(d, run, *operands) for d in (device, reference))) < 5e-5


def test_the_square_root_of_softplus_is_precise_for_logits_far_from_zero(device, reference):
    logits = torch.tensor([-30.0, -16.0, -9.0, -3.1, -2.9, 0.0, 25.0, 200.0])
    router = Router(8, ScoreFunction.SQRT_SOFTPLUS, normalize=False)
    operands = torch.ones(1, 256), Gating(logits[:, None] * torch.eye(1, 256), torch.zeros(8), router)
    found, expected = (results(d, lambda d, *args: d.experts.route(*args), *operands) for d in (device, reference))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_ties_and_failed_rows_still_get_distinct_experts_that_exist(device, value):
    gating = Gating(torch.randn(18, 256), torch.zeros(18), Router(5, ScoreFunction.SIGMOID, groups=6, kept_groups=2))
    experts, _ = results(device, lambda d, *operands: d.experts.route(*operands), torch.full((1, 256), value), gating)
    assert experts.tolist() == [[0, 1, 2, 3, 4]]


def test_the_averaged_rule_matches_its_reference_and_ignores_a_failed_row(device, reference):
    scores, thresholds = torch.rand(5, 600) ** 3, torch.tensor([0.0, 0.1, 0.4, 2.0, 0.3])
    scores[4] = torch.nan
    (found,), (expected,) = (
        results(d, lambda d, *operands: d.experts.averaged_thresholds(*operands), each, thresholds)
        for d, each in ((device, scores), (reference, scores.nan_to_num(0)))
    )
    assert torch.equal(found, expected)


@pytest.mark.sweep
def test_routing_matches_its_reference_with_512_experts(device, reference):
    operands = torch.randn(3, 256), Gating(torch.randn(512, 256) / 16, torch.zeros(512), Router(10))
    found, expected = (results(d, lambda d, *args: d.experts.route(*args), *operands) for d in (device, reference))
    assert worst_error(found, expected) < 5e-5


@pytest.mark.parametrize("rows", [3, 37])
@pytest.mark.parametrize("hidden", [512, 320])
def test_routing_of_few_or_many_rows_rotates_them_too(device, reference, rows, hidden):
    def run(device, *operands):
        routing, rotated = device.experts.route_and_rotate(*operands)
        return *routing, rotated

    operands = torch.randn(rows, hidden), gating_for(Router(4), rows, hidden), torch.randn(hidden).sign()
    assert worst_error(*(results(d, run, *operands) for d in (device, reference))) < 1e-5


@pytest.mark.parametrize("rows", [1, 3])
def test_a_rounded_copy_gives_the_bits_that_rounding_in_a_launch_of_its_own_does(device, rows):
    random = np.random.default_rng(0)
    matrix = device.dense.load_matrix(synthetic.matrix(random, 40, HIDDEN, Kind.Q5_0))
    base = device.experts.load_base(random_experts(BASE))

    def run(device, x, weight, gating, routing):
        _, rotated = device.experts.route_and_rotate(x, gating, weight.sign())
        made = device.dense.rms_norm(x, weight, 1e-6), device.dense.activate(x, x, 1.0)
        assert all(each in inputs._rounded_copies for each in (rotated, *made))
        products = [device.dense.linear(given, matrix) for each in made for given in (each, each[:])]
        return *products, *(device.experts.base_gate_up(given, routing, base)[0] for given in (rotated, rotated[:]))

    operands = torch.randn(rows, HIDDEN), torch.randn(HIDDEN), gating_for(Router(4), rows, HIDDEN), random_routing(rows)
    found = results(device, run, *operands)
    assert all(map(torch.equal, found[0::2], found[1::2]))
