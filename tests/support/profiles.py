"""Scores of four layers in different units, and their tables."""

import numpy as np

from rapidmoe.moe.arbiter import score_table

TOP_K = 8
ONE_STAGE = [False] * 4
SAMPLES = np.random.default_rng(0).lognormal(size=(4, 100_000)) * np.array([[1], [2], [0.7], [4]])
TABLES = [score_table(sample) for sample in SAMPLES]


def counted(thresholds, has_second_stage=ONE_STAGE):
    """The experts' worth that each layer reads: 2.5 bits a weight for the first stage, and 2 for the second."""
    thresholds = np.asarray(thresholds)[:, None]
    second = (3.7 * thresholds <= SAMPLES).mean(1) * has_second_stage
    return ((thresholds <= SAMPLES).mean(1) + second * 2 / 2.5) * TOP_K
