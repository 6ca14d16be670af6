"""The GPU check's comparison, with a second run of the `cpu` device in the GPU's place."""

import numpy as np
import pytest

from serving import compare_with_cpu

from support import tiny
from support.launch import logits

PROMPT = tiny.random_tokens(20)


def answer(client, refine):
    return client.generate(tokens=PROMPT, max_tokens=8, seed=0, ignore_eos=True, logprobs=20, refine=refine)


def test_right_scores_pass(client, capsys):
    compare_with_cpu(client, PROMPT, logits(client, PROMPT), answer(client, refine=None))
    assert capsys.readouterr().out.count("by 0.0000 nats") == 2


def test_a_phase_that_loses_its_refinement_is_named(client):
    with pytest.raises(SystemExit, match=r"wrong in prefill\.$"):
        compare_with_cpu(client, PROMPT, logits(client, PROMPT, refine=0), answer(client, refine=None))
    with pytest.raises(SystemExit, match=r"wrong in decode\.$"):
        compare_with_cpu(client, PROMPT, logits(client, PROMPT), answer(client, refine=0))


def test_a_single_nan_fails(client):
    prefill = logits(client, PROMPT).copy()
    prefill[3, 5] = np.nan
    with pytest.raises(SystemExit, match="wrong in prefill"):
        compare_with_cpu(client, PROMPT, prefill, answer(client, refine=None))
