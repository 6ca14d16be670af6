"""Upgrades the tables of thresholds that the first release stored for the `neuron` recipe.

It gave a neuron one score, which was the root of the summed squares of what are now its three vectors' scores. A table
of those says too little to derive the vectors' table exactly. But the three errors are of similar size in any model, so
the two tables differ by a ratio that depends mostly on the share of the scores that pass.
"""

import numpy as np
from msgspec.structs import replace

from rapidmoe.moe.profile import Profile

# These are the ratios of the vectors' threshold to the neurons' at some shares: medians over the default model's
# layers.
_SHARES = (0.0, 0.0625, 0.25, 0.5625, 0.77, 0.88, 0.97)
_RATIOS = (0.64, 0.59, 0.55, 0.53, 0.48, 0.39, 0.22)


def upgrade_scores(table: list[float], shares: list[float]) -> list[float]:
    """Returns the thresholds that these shares of a layer's vectors reach, given those that its neurons reach."""
    upgraded: list[float] = (np.interp(shares, _SHARES, _RATIOS) * table).tolist()
    return upgraded


def upgrade_profile(profile: Profile, top_k: int) -> Profile:
    """Returns a profile that reads about as many bytes at each R as this one did."""
    shares = [amount / top_k for amount in profile.refine_grid]
    return replace(profile, scores=[upgrade_scores(table, shares) for table in profile.scores])
