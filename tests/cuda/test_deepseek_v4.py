"""DeepSeek-V4 on the `cuda` device, whose kernels must take the views that its blocks pass from one to the next."""

import pytest

from rapidmoe.gpu_worker.selftest.run import self_test
from rapidmoe.store.gguf_store import open_store
from rapidmoe.store.model_store import ModelSpec

from support import recorded_ggufs, tiny
from support.cuda import refined_by_a_thread
from support.floats import source_logits
from support.stepping import Stepper, typical_kl
from support.synthetic import config_of

pytestmark = [pytest.mark.cuda, pytest.mark.sweep, pytest.mark.timeout(600)]
NAME = "deepseek_v4"


def test_prefill_and_replayed_decode_give_the_references_logits(gpu, models, tmp_path):
    chunks = [22, 1, 1, 19] + [1] * 6  # These pass the window, a group of 24 and the indexer's top-k.
    path = recorded_ggufs.write_gguf(NAME, models[NAME], tmp_path / "m.gguf")
    model = open_store(path)
    tokens = tiny.random_tokens(sum(chunks))
    with refined_by_a_thread(gpu, model.config.mailbox_shape(max(chunks)), []) as device:
        device.graph_rows = (1,)
        found = Stepper(device, model, len(tokens), max(chunks)).logits(tokens, chunks)
    assert typical_kl(source_logits(path, tokens), found) < 1e-4


def test_its_kernels_pass_the_self_test(gpu):
    assert self_test(gpu, ModelSpec(config_of(tiny.MODELS[NAME]), "paper")) is None
