"""The embedding, on its own and within a tied head."""

import gguf
import numpy as np
import pytest
from msgspec import structs

from rapidmoe.launch.planning import Hardware, plan_for
from rapidmoe.layers.common.lookup import TokenRun
from rapidmoe.store.gguf_store import open_store
from rapidmoe.store.loading import Embedding, load_head
from rapidmoe.weights.kinds import Kind

from support import ggufs, tiny
from support.stepping import cpu_device


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tied") / "source", model="granite", tie_word_embeddings=True)


@pytest.mark.parametrize("kind", [Kind.Q6_K, Kind.MXFP4, Kind.BF16], ids=lambda kind: kind.name)
@pytest.mark.parametrize("tokens", [[], [5], [tiny.VOCAB - 1, 0, 17, 17]])
def test_a_tied_head_gives_the_rows_of_the_files_embedding(tied, tmp_path, kind, tokens):
    path = ggufs.write_gguf(tied, tmp_path / "model.gguf", edit=ggufs.with_kinds({"token_embd": kind}))
    (tensor,) = (each for each in gguf.GGUFReader(path).tensors if each.name == "token_embd.weight")
    model = open_store(path)
    expected = gguf.dequantize(tensor.data, tensor.tensor_type)[tokens] * np.float32(model.config.embedding_scale)
    in_head = Embedding(model, tied_head=load_head(cpu_device(model, 8), model))
    np.testing.assert_array_equal(in_head([TokenRun(tokens)]).hidden, expected)
    np.testing.assert_array_equal(Embedding(model)([TokenRun(tokens)]).hidden, expected)


@pytest.mark.parametrize(("devices", "copies_saved"), [(["cpu"], 1), (["cpu", "cpu"], 0)])
def test_the_plan_counts_a_tied_embedding_once_only_on_a_single_cpu_device(tied, tmp_path, devices, copies_saved):
    spec = open_store(ggufs.write_gguf(tied, tmp_path / "model.gguf")).spec
    untied = spec._replace(config=structs.replace(spec.config, tied_head=False))
    hardware = Hardware(devices=devices, context=64, kv_tokens=64)
    host = hardware.host()
    saved_bytes = plan_for(untied, hardware, host).host_bytes - plan_for(spec, hardware, host).host_bytes
    assert saved_bytes == copies_saved * 4 * tiny.VOCAB * spec.config.hidden_size
