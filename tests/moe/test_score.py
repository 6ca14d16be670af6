"""A neuron's three scores rank the errors that rough neurons really add, under each activation."""

from functools import cache

import pytest
import torch

from rapidmoe.convert.codebooks import BASE
from rapidmoe.convert.neuron import ROUGH_GAIN
from rapidmoe.convert.quantize import quantize
from rapidmoe.kernels.activation import SWIGLU, Activation
from rapidmoe.kernels.device import Routing
from rapidmoe.kernels.reference.activation import activate
from rapidmoe.kernels.reference.device import ReferenceDevice
from rapidmoe.kernels.reference.experts import FloatExperts

from support.kernels import make_host

NEURONS, HIDDEN, ROWS = 512, 256, 200
GPT_OSS = Activation(limit=7, alpha=1.702, up_offset=1)
DEEPSEEK_V4 = Activation(limit=10)


@cache
def expert():
    """Returns vectors [neurons, 3, hidden] of about unit length, their bases, and the bases' scales."""
    vectors = torch.randn(NEURONS * 3, HIDDEN, generator=torch.Generator().manual_seed(1)) / HIDDEN**0.5
    coded = quantize(make_host(1).stream, vectors, BASE)
    return vectors.view(NEURONS, 3, -1), coded.values.view(NEURONS, 3, -1), coded.scales.view(1, NEURONS, 3)


def errors_and_scores(activation, scored_as, spread):
    """Returns each rough neuron's squared error, the norm of its scores, and whether its rough gate or up passes 10.

    Gate and up have the standard deviation `spread`.
    """
    vectors, base, scales = expert()
    x = spread * torch.randn(ROWS, HIDDEN, generator=torch.Generator().manual_seed(2))
    exact = activate(x @ vectors[:, 0].T, x @ vectors[:, 1].T, activation)
    gate, up = x @ base[:, 0].T, x @ base[:, 1].T
    rough = activate(gate, up, activation, ROUGH_GAIN)
    down, rough_down = vectors[:, 2], base[:, 2]
    errors = exact**2 * down.square().sum(1) + rough**2 * rough_down.square().sum(1)
    errors -= 2 * exact * rough * (down * rough_down).sum(1)

    noise = spread**2 * HIDDEN / BASE.step**2  # This is what the converter measures for inputs like these.
    routing = Routing(torch.zeros(ROWS, 1, dtype=torch.int32), torch.ones(ROWS, 1))
    _, scores = ReferenceDevice().experts.score_vectors(
        gate[:, None], up[:, None], routing, FloatExperts(base[None], scales), noise, ROUGH_GAIN, scored_as
    )
    return errors, scores[:, 0].norm(dim=1), (gate > 10) | (up.abs() > 10)


def error_left(activation, scored_as, spread):
    """Returns the fraction of the squared error that is left once the best quarter of the neurons is refined."""
    errors, scores, _ = errors_and_scores(activation, scored_as, spread)
    return float(errors[scores < scores.quantile(0.75)].sum() / errors.sum())


# The offset and the sigmoid's steepness matter less as the values grow.
@pytest.mark.parametrize(("spread", "at_most"), [(0.5, 0.7), (1, 0.7), (2, 0.9), (5, 1)])
def test_gpt_osss_own_score_leaves_less_error_than_swiglus_would(spread, at_most):
    assert error_left(GPT_OSS, GPT_OSS, spread) < at_most * error_left(GPT_OSS, SWIGLU, spread)


@pytest.mark.parametrize("spread", [5, 10])
def test_a_score_stands_for_about_as_much_error_in_a_clamped_neuron_as_in_any_other(spread):
    errors, scores, clamped = errors_and_scores(DEEPSEEK_V4, DEEPSEEK_V4, spread)
    in_clamped, in_others = (errors[some].sum() / scores[some].square().sum() for some in (clamped, ~clamped))
    assert 0.6 < in_clamped / in_others < 1.5
    assert error_left(DEEPSEEK_V4, DEEPSEEK_V4, spread) < 1.01 * error_left(DEEPSEEK_V4, SWIGLU, spread)
