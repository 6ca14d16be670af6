"""A GGUF with the header that llama.cpp's converter writes is the checkpoint's model, and is served as it is."""

import msgspec
import numpy as np
import pytest

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.gguf_store import open_store

from support import recorded_ggufs, tiny
from support.floats import open_model, source_logits
from support.launch import Server, logits
from support.stepping import Stepper, cpu_device, typical_kl

TOKENS = tiny.random_tokens(80)
# These may differ between the two formats of one model.
FORMAT_FIELDS = ("architecture", "tiled_heads")


def fields_of(value, path=""):
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {path: value}
    parts = (fields_of(each, f"{path}.{key}") for key, each in value.items() if key not in FORMAT_FIELDS)
    return {key: each for part in parts for key, each in part.items()}


def config_fields(path):
    return fields_of(msgspec.to_builtins(open_model(path).config))


@pytest.mark.parametrize("name", recorded_ggufs.NAMES)
def test_it_has_the_checkpoints_config_and_the_kernels_give_the_references_logits(models, tmp_path, name):
    path = recorded_ggufs.write_gguf(name, models[name], tmp_path / "m.gguf")
    assert config_fields(path) == pytest.approx(config_fields(models[name]))
    model = open_store(path)
    stepper = Stepper(cpu_device(model, 80), model, 80)
    in_chunks = stepper.logits(TOKENS, [45, 1, 2, 20] + [1] * 12)
    # Choosing the wrong tokens gives 3e-4 or more.
    assert typical_kl(source_logits(path, TOKENS), in_chunks) < 1e-4
    assert (in_chunks == stepper.logits(TOKENS, [80])).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name if name == "glm5" else pytest.param(name, marks=pytest.mark.sweep) for name in recorded_ggufs.NAMES]
)
def test_a_worker_for_each_layer_gives_the_logits_of_one(models, tmp_path, name):
    path = recorded_ggufs.write_gguf(name, models[name], tmp_path / "m.gguf")
    model = open_store(path)
    expected = Stepper(cpu_device(model, 80), model, 80).logits(TOKENS, [80])
    with Server(path, devices=",".join(["cpu"] * model.config.num_layers)) as server, server.client() as client:
        np.testing.assert_array_equal(logits(client, TOKENS), expected[:-1])


@pytest.mark.parametrize(("theta", "beta_fast"), [(50000.0, 1), (10000.0, 32)], ids=["Kimi", "DeepSeek"])
def test_an_older_file_without_yarns_betas_gets_those_of_its_model(models, tmp_path, caplog, theta, beta_fast):
    keys = {f"deepseek2.rope.scaling.yarn_beta_{end}": None for end in ("fast", "slow")}
    keys["deepseek2.rope.freq_base"] = theta
    path = recorded_ggufs.write_gguf("kimi_k25", models["kimi_k25"], tmp_path / "m.gguf", keys)
    yarn = open_model(path).config.decoder_layers[0].attention.rope.yarn
    assert (yarn.beta_fast, yarn.beta_slow) == (beta_fast, 1)
    assert ("names no YaRN betas" in caplog.text) == (beta_fast == 1)


@pytest.mark.parametrize("name", ["glm4", "glm4_lite", "glm5", "glm5_flash", "qwen3_8"])
def test_a_file_may_count_an_mtp_block_that_it_does_not_hold(models, tmp_path, name):
    def drop_mtp_block(tensors):
        assert "blk.3.nextn.eh_proj.weight" in tensors
        for key in [key for key in tensors if key.startswith("blk.3.")]:
            del tensors[key]

    path = recorded_ggufs.write_gguf(name, models[name], tmp_path / "m.gguf", edit=drop_mtp_block)
    assert config_fields(path) == pytest.approx(config_fields(models[name]))
    assert not open_model(path).mtp


@pytest.mark.parametrize(("architecture", "title"), [("deepseek41", r"DeepSeek-V4\.1"), ("gemma4", "Gemma-4")])
def test_an_unsupported_variant_is_refused_by_name(models, tmp_path, architecture, title):
    path = recorded_ggufs.write_gguf(
        "glm4", models["glm4"], tmp_path / "m.gguf", {"general.architecture": architecture}
    )
    with pytest.raises(RapidMoEError, match=f"{title} .* is not supported"):
        open_store(path)
