"""The block quantizers, read back by `gguf.dequantize`."""

import numpy as np
import pytest
import torch

from rapidmoe.convert.blocks import quantize_blocks
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K

from support.kernels import make_host

each_type = pytest.mark.parametrize("kind", [IQ1_M, Q2_K, Q4_K], ids=lambda kind: kind.name)

# What llama.cpp f5e6915's ggml_quantize_chunk leaves of `sample()`, by `weighted_error`.
PEER_ERRORS = {IQ1_M: 0.1791, Q2_K: 0.06734, Q4_K: 0.005514}


def sample():
    """Heavy-tailed weights, and importance that spans two orders of magnitude."""
    rng = np.random.default_rng(0)
    return tuple(torch.tensor(x).float() for x in (rng.standard_t(6, (128, 512)) / 50, rng.lognormal(size=512)))


def round_trip(kind, matrix, importance):
    return torch.from_numpy(quantize_blocks(make_host().stream, kind, matrix, importance).dequantize())


def weighted_error(matrix, found, importance):
    return float(((found - matrix).square() * importance).sum() / (matrix.square() * importance).sum())


@each_type
def test_the_error_is_within_5_percent_of_llama_cpps_and_importance_lowers_it(kind):
    matrix, importance = sample()
    weighted, plain = (
        weighted_error(matrix, round_trip(kind, matrix, used), importance) for used in (importance, torch.ones(512))
    )
    assert weighted <= 1.05 * PEER_ERRORS[kind]
    assert weighted < 0.9 * plain


@each_type
@pytest.mark.parametrize(
    "odd",
    [
        lambda matrix, importance: (matrix[:, :300], importance[:300]),
        lambda matrix, importance: (matrix * 1e4, importance * 1e-25),
        lambda matrix, importance: (matrix, importance * 0),
        lambda matrix, importance: (matrix, importance * (torch.arange(512) % 3 == 0)),
        lambda matrix, importance: (matrix.abs(), importance),
        lambda matrix, importance: (-matrix.abs(), importance),
        lambda matrix, importance: (torch.full_like(matrix, 0.3), importance),
        lambda matrix, importance: (torch.full_like(matrix, -0.3), importance),
    ],
    ids=["padded", "far scales", "unvisited", "mostly silent", "positive", "negative", "constant", "constant negative"],
)
def test_odd_input_is_coded_about_as_well(kind, odd):
    matrix, importance = odd(*sample())
    assert weighted_error(matrix, round_trip(kind, matrix, importance), 1) < 6 * PEER_ERRORS[kind]


@each_type
@pytest.mark.parametrize("size", [0, 1e-20, 1e-38, 1e30])
def test_weights_beyond_the_reach_of_fp16_stay_finite_and_do_not_grow(kind, size):
    matrix, importance = sample()
    assert round_trip(kind, matrix * size, importance).abs().max() <= size
