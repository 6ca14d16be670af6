"""Makes random experts in a recipe's formats, for the self-test, the tests and the benchmarks."""

import numpy as np

from rapidmoe.moe.recipes import RecipeName
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K
from rapidmoe.weights.files import StoredExperts
from rapidmoe.weights.synthetic import Shape, block_experts, codebook, coded_experts

_RESIDUAL_SIZE = 0.35  # This is relative to the base.


def split_experts(random: np.random.Generator, shape: Shape, recipe: RecipeName) -> tuple[StoredExperts, StoredExperts]:
    """Returns one layer's random bases and residuals. `shape` is (experts, neurons in each, hidden size)."""
    bases: StoredExperts
    residuals: StoredExperts
    if recipe == "paper":
        bases = block_experts(random, shape, (IQ1_M, IQ1_M, IQ1_M))
        residuals = block_experts(random, shape, (Q2_K, Q2_K, Q4_K))
    else:
        bases = coded_experts(random, shape, codebook(random, dims=4))
        residuals = coded_experts(random, shape, codebook(random, dims=2), size=_RESIDUAL_SIZE)
    return bases, residuals
