"""Scores of four layers in different units, and their tables."""

import numpy as np

from rapidmoe.moe.arbiter import score_table

TOP_K = 8
SAMPLES = np.random.default_rng(0).lognormal(size=(4, 100_000)) * np.array([[1], [2], [0.7], [4]])
TABLES = [score_table(sample) for sample in SAMPLES]


def counted(thresholds):
    """The experts' worth that each layer passes."""
    return (np.asarray(thresholds)[:, None] <= SAMPLES).mean(1) * TOP_K
