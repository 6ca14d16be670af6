import json

import pytest
import torch

from rapidmoe.models import read_config
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint

from support import tiny
from support.floats import transformers_logits, twin_logits

TOKENS = tiny.random_tokens(80)


@pytest.mark.parametrize("tied", [False, True])
def test_the_split_model_on_float_weights_matches_transformers_in_prefill_and_decode(tmp_path, tied):
    folder = tiny.write_checkpoint(tmp_path / "model", tie_word_embeddings=tied)
    found = twin_logits(folder, TOKENS, chunks=[45, 32, 1, 1, 1])
    torch.testing.assert_close(found, transformers_logits(folder, TOKENS), atol=1e-4, rtol=0)


def test_without_its_residuals_it_does_not(checkpoint):
    found = twin_logits(checkpoint, TOKENS, chunks=[80], threshold=float("inf"))
    assert (found - transformers_logits(checkpoint, TOKENS)).abs().max() > 0.5


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "llama"}, "'llama' is not supported. Supported: granitemoe"),
        ({"rope_scaling": {"type": "yarn"}}, "rope type 'yarn' is not supported"),
        ({"rope_scaling": "linear"}, "impossible value"),
        ({"attention_bias": True}, "attention_bias True is not supported"),
        ({"hidden_size": 320}, "320, is not a multiple of 256"),
        ({"num_experts_per_tok": 9}, "routes to 9 of 5 experts"),
        ({"num_hidden_layers": -1}, "impossible value"),
        ({"num_attention_heads": 0}, "impossible value"),
        ({"vocab_size": ...}, "lacks the key 'vocab_size'"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(tmp_path, change, complaint):
    config = {key: value for key, value in (tiny.CONFIG | change).items() if value is not ...}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(RapidMoEError, match=complaint):
        read_config(Checkpoint(tmp_path))
