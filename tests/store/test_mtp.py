"""A source's head for multi-token prediction is kept in the bundle, where the `gguf` package can read it."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store import mtp
from rapidmoe.store.bundle import Bundle
from rapidmoe.weights.kinds import Kind

from support import ggufs, quantized, recorded_ggufs, tiny
from support.families import publisher_of
from support.floats import convert_quietly, open_model


def read_back(path):
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: (each.tensor_type.name, gguf.dequantize(each.data, each.tensor_type)) for each in tensors}


def written(source, path):
    model = open_model(source)
    mtp.write_mtp(path, mtp.stored_specs(model.config, model.mtp), model.mtp)
    return read_back(path)


def test_a_bundle_holds_the_head_and_checks_it_like_its_other_files(calibration, tmp_path):
    source = tiny.write_checkpoint(tmp_path / "in", model="glm4", num_hidden_layers=2)
    folder = convert_quietly(source, tmp_path / "out", calibration)
    expected = {name: tensor for name, tensor in tiny.read_tensors(source).items() if ".layers.2." in name}
    found = read_back(folder / mtp.MTP)
    assert found.keys() == expected.keys() > {"model.layers.2.eh_proj.weight"}
    for name, (kind, values) in found.items():
        is_expert = ".experts." in name
        assert (kind == "Q8_0") == is_expert
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=values.std() / 30 if is_expert else 0)
    estimate = mtp.estimated_bytes(Bundle(folder).config, mtp_layers=1)
    assert 0.5 < estimate / Bundle(folder).size_bytes(mtp.MTP) < 1

    with (folder / mtp.MTP).open("r+b") as file:
        file.write(b"?")
    with pytest.raises(RapidMoEError, match=r"mtp\.gguf does not match its checksum"):
        Bundle(folder).verify()
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][mtp.MTP]["size_bytes"] *= 100
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(RapidMoEError, match=r"mtp\.gguf more bytes than this model can have"):
        Bundle(folder)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_family_that_announces_a_head_has_it_found(models, name):
    model = open_model(models[name])
    shapes = publisher_of(tiny.MODELS[name]).tensor_shapes(tiny.MODELS[name])
    last_layer = f"layers.{model.config.num_layers}."
    assert model.mtp.keys() == {key for key in shapes if "mtp." in key or last_layer in key}
    assert model.mtp or not model.recognized.mtp_layers


def test_experts_in_mxfp4_and_a_ggufs_own_types_are_kept_exactly(models, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "packed", model="glm4", dtype=torch.float32)
    plain = shutil.copytree(folder, tmp_path / "plain")
    quantized.quantize_folder(folder, plain, lambda name: quantized.mxfp4 if "3.mlp.experts." in name else None)
    expected = tiny.read_tensors(plain)
    found = written(folder, tmp_path / "a.gguf")
    assert {kind for kind, _ in found.values()} == {"F32", "MXFP4"}
    for name, (_, values) in found.items():
        np.testing.assert_array_equal(values, expected[name])

    name = "blk.3.ffn_up_exps.weight"
    edit = ggufs.with_kinds({name.removesuffix(".weight"): Kind.Q4_K})
    source = recorded_ggufs.write_gguf("glm4", models["glm4"], tmp_path / "source.gguf", edit=edit)
    np.testing.assert_equal(written(source, tmp_path / "b.gguf")[name], read_back(source)[name])
