"""Models with recurrent layers on the `cpu` device, held to transformers."""

import random

import numpy as np
import pytest
import torch

from rapidmoe.store.gguf_store import open_store

from support import ggufs, tiny
from support.caching import cached_stage, on_cpu, run_steps, typical_error
from support.floats import transformers_logits
from support.stepping import Stepper, cpu_device, typical_kl
from support.synthetic import SyntheticBundle, config_of

TOKENS = tiny.random_tokens(100)


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_next"])
def served(request, models, tmp_path_factory):
    """A model's GGUF served as it is, and the logits that transformers gives for its checkpoint."""
    model = open_store(ggufs.write_gguf(models[request.param], tmp_path_factory.mktemp("gguf") / "model.gguf"))
    stepper = Stepper(cpu_device(model, len(TOKENS)), model, len(TOKENS))
    return stepper, transformers_logits(models[request.param], TOKENS)


def random_chunks(seed):
    ends = sorted(random.Random(seed).sample(range(1, len(TOKENS)), 3 + 5 * seed))
    return np.diff([0, *ends, len(TOKENS)]).tolist()


def test_prefill_matches_transformers(served):
    stepper, expected = served
    assert typical_kl(expected, stepper.logits(TOKENS, [100])) < 0.004


@pytest.mark.parametrize("chunks", [[1] * 100, [37] + [1] * 63, [2] * 50, *map(random_chunks, range(4))])
def test_chunks_of_any_size_and_cached_decode_change_no_bit(served, chunks):
    stepper, _ = served
    np.testing.assert_array_equal(stepper.logits(TOKENS, chunks), stepper.logits(TOKENS, [100]))


def test_losing_the_state_between_chunks_would_show(served):
    stepper, expected = served
    assert typical_kl(expected, stepper.logits(TOKENS, [5] * 20, keep_state=False)) > 0.04


@pytest.mark.parametrize("recipe", ["neuron", "paper"])
def test_a_streamed_prompt_carries_the_state_through_its_pieces_and_into_decode(recipe):
    config = config_of(tiny.MODELS["qwen3_5"])
    model, x = SyntheticBundle(config, recipe), torch.randn(50, config.hidden_size)
    with cached_stage(model, on_cpu, step_rows=8, context=64, stream_prefill=9) as harness:
        expected, _ = run_steps(harness.stage, x, [8] * 6 + [1, 1], model.spec.max_refine)
        found, _ = run_steps(harness.stage, x, [27, 21, 1, 1], model.spec.max_refine, streamed=2)
    assert typical_error(found, expected) < 0.03
    assert typical_error(found[48:], expected[48:]) < 0.03
