"""Says when a vector reads each stage of its residual, and what that costs (docs/internals/method.md).

A vector's *depth* is the number of stages that it reads. cpu/csrc/stages.hpp has the same constants for C++.
"""

BASE_ERROR = 0.136  # A base gets this fraction of a vector's variance wrong.

# A vector reads its first stage if its score reaches the threshold, and its second if it reaches this multiple. For
# each bit, the second stage removes about 1/14 as much squared error as the first, and a score is a root of that error.
SECOND_STAGE_FACTOR = 3.7

# What is refined is counted in these units, which are proportional to bytes: a stage's bits for every two weights.
FIRST_STAGE_COST = 5
SECOND_STAGE_COST = 4
NEURON_COST = 3 * FIRST_STAGE_COST  # R counts neurons that read the first stage of gate, up and down.

# A request gives a neuron's three depths in one byte: this many bits for gate, then for up, and then for down.
DEPTH_BITS = 2


def full_neuron_cost(stages: int) -> int:
    """Returns the cost of a neuron whose vectors all read this many stages."""
    return 3 * sum((FIRST_STAGE_COST, SECOND_STAGE_COST)[:stages])
