"""Sampling from the best logits alone gives the token that sampling from all of them does, or declines."""

import numpy as np
import pytest
import torch

from rapidmoe.gpu_worker.sampler import RowCandidates, sample, sample_candidates, temperature_of
from rapidmoe.protocols.steps import SampleRequest, SamplingParams


def from_candidates(logits, request, position):
    tokens = np.sort(logits.argsort()[-64:])
    log_total = float(torch.from_numpy(logits / temperature_of(request.sampling)).logsumexp(0))
    return sample_candidates(RowCandidates(tokens, logits[tokens], log_total), request, position)


@pytest.mark.parametrize(
    ("options", "answers"),
    [
        ({"temperature": 0}, {True}),
        ({"temperature": 1.3, "top_k": 40, "top_p": 0.9}, {True}),
        ({"temperature": 0.7, "top_p": 0.9}, {True, False}),
        ({"temperature": 1, "min_p": 0.05}, {True, False}),
        ({"temperature": 1}, {False}),
        ({"temperature": 1, "top_k": 100}, {False}),
    ],
)
def test_it_agrees_whenever_it_answers(options, answers):
    random, request, seen = np.random.default_rng(0), SampleRequest(SamplingParams(seed=3, **options)), set()
    for position in range(200):
        logits = random.normal(0, random.uniform(0.5, 5), 3000).astype(np.float32)
        token = from_candidates(logits, request, position)
        assert token in (None, sample(logits, request, position))
        seen.add(token is not None)
    assert seen == answers


def test_it_declines_a_row_with_a_nan_and_a_request_with_a_mask():
    logits, greedy = np.arange(96, dtype=np.float32), SamplingParams(temperature=0)
    assert from_candidates(logits, SampleRequest(greedy, token_mask=b"\1" * 12), 0) is None
    logits[0] = np.nan
    assert from_candidates(logits, SampleRequest(greedy), 0) is None
