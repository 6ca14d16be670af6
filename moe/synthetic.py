"""Makes random experts in a recipe's formats, for the self-test, the tests and the benchmarks."""

import numpy as np

from rapidmoe.moe.recipes import RecipeName
from rapidmoe.weights.blocks import IQ1_M, Q2_K, Q4_K
from rapidmoe.weights.files import StoredExperts
from rapidmoe.weights.planes import BASE_CODE, FIRST_STAGE_CODE, SECOND_STAGE_CODE
from rapidmoe.weights.synthetic import Shape, block_experts, codebook, coded_experts

# These are relative to the base.
_FIRST_STAGE_SIZE = 0.35
_SECOND_STAGE_SIZE = 0.1


def split_experts(
    random: np.random.Generator, shape: Shape, recipe: RecipeName
) -> tuple[StoredExperts, list[StoredExperts]]:
    """Returns one layer's random bases, and every stage of residuals that the recipe can have.

    `shape` is (experts, neurons in each, hidden size).
    """
    if recipe == "paper":
        return block_experts(random, shape, (IQ1_M, IQ1_M, IQ1_M)), [block_experts(random, shape, (Q2_K, Q2_K, Q4_K))]
    bases = coded_experts(random, shape, codebook(random, BASE_CODE))
    first_stage = coded_experts(random, shape, codebook(random, FIRST_STAGE_CODE), size=_FIRST_STAGE_SIZE)
    second_stage = coded_experts(random, shape, codebook(random, SECOND_STAGE_CODE), size=_SECOND_STAGE_SIZE)
    return bases, [first_stage, second_stage]
