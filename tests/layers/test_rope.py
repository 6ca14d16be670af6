"""RoPE's frequencies are those of transformers."""

import pytest
import torch

from support import published, tiny
from support.synthetic import config_of


@pytest.mark.parametrize("truncate", [True, False, None])
def test_yarn_rounds_the_ends_of_its_ramp_only_if_the_config_says_so(truncate):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    def settings():
        return tiny.MODELS["qwen3"] | {"rope_scaling": published.YARN | {"truncate": truncate}}

    expected, gain = ROPE_INIT_FUNCTIONS["yarn"](AutoConfig.for_model(**settings()))
    rope = config_of(settings()).decoder_layers[0].attention.rope
    torch.testing.assert_close(rope.frequencies(), expected, rtol=1e-5, atol=0)
    assert rope.gain == pytest.approx(gain)
