"""Checkpoints in FP8, MXFP4, NVFP4 and INT4 give the values that were encoded, or are refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.row_table import RowTable

from support import quantized, tiny
from support.floats import source_logits

NAME = "layer.weight"
ENCODERS = [
    quantized.fp8_e8m0,
    quantized.fp8_by_row,
    quantized.fp8_by_matrix,
    quantized.fp8_by_row_modelopt,
    quantized.fp8_by_block_modelopt,
    quantized.mxfp8,
    quantized.mxfp4,
    quantized.nvfp4_modelopt,
    quantized.nvfp4_compressed,
    quantized.int4,
]


def checkpoint_of(folder, tensors, **settings):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return Checkpoint(folder)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize("encode", ENCODERS)
def test_any_rows_are_read_as_they_were_encoded(tmp_path, encode):
    original = torch.randn(300, 160) * torch.rand(300, 1).exp()
    stored, values = encode(NAME, original)
    assert 0 < (values - original).norm() < 0.15 * original.norm()
    ((name, tensor),) = checkpoint_of(tmp_path, stored).tensors.items()
    assert (name, tensor.shape) == (NAME, (300, 160))
    np.testing.assert_allclose(tensor.read(100, 170), values[100:270], rtol=1e-6)
    np.testing.assert_allclose(tensor.read_rows(np.array([299, 0, 130, 0])), values[[299, 0, 130, 0]], rtol=1e-6)


def test_a_stack_in_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, _ = quantized.mxfp4_blocks("experts.down_proj", torch.randn(3, 50, 96))
    expected = convert_moe_packed_tensors(*stored.values(), dtype=torch.float32).mT
    tensor = checkpoint_of(tmp_path, stored).tensors["experts.down_proj"]
    assert tensor.shape == (3, 50, 96)
    np.testing.assert_array_equal(tensor.read(50, 100), expected[1:].flatten(0, 1))


def test_the_shards_of_a_table_in_nvfp4_share_their_second_scale(tmp_path):
    whole, values = quantized.nvfp4_modelopt("table.weight", torch.randn(50, 160))
    stored = {"table.weight_scale_2": whole["table.weight_scale_2"]}
    for number, rows in enumerate((slice(30), slice(30, 50))):
        for part in ("weight", "weight_scale"):
            stored[f"table.shard_{number}.{part}"] = whole[f"table.{part}"][rows].clone()
    tensors = checkpoint_of(tmp_path, stored).tensors
    assert sorted(tensors) == ["table.shard_0.weight", "table.shard_1.weight"]
    rows = np.array([49, 3, 30])
    np.testing.assert_allclose(RowTable([tensors[name] for name in sorted(tensors)])[rows], values[rows], rtol=1e-6)


def test_integers_are_read_exactly(tmp_path):
    values = {"wide": torch.tensor([2**62 + 1, -3]), "narrow": torch.arange(6).int().view(2, 3)}
    for name, tensor in checkpoint_of(tmp_path, values).tensors.items():
        np.testing.assert_array_equal(tensor.read_integers(), values[name].long(), strict=True)


@pytest.mark.parametrize(
    ("model", "encode", "config"),
    [
        ("kimi_k25", quantized.int4, compressed(type="int", num_bits=4, symmetric=True, group_size=32)),
        ("glm4", quantized.nvfp4_modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        ("minimax", quantized.nvfp4_compressed, compressed(type="float", num_bits=4, group_size=16)),
    ],
)
def test_a_model_with_experts_in_4_bits_gives_the_logits_of_their_values(tmp_path, model, encode, config):
    folder = tiny.write_checkpoint(tmp_path / "packed", model=model)
    plain = shutil.copytree(folder, tmp_path / "plain")
    quantized.quantize_folder(folder, plain, lambda name: encode if ".experts." in name else None)
    settings = json.loads((folder / "config.json").read_text())
    settings.get("text_config", settings)["quantization_config"] = config
    (folder / "config.json").write_text(json.dumps(settings))
    tokens = tiny.random_tokens(20)
    torch.testing.assert_close(source_logits(folder, tokens), source_logits(plain, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "quant_algo"),
        (compressed(type="int", num_bits=8), "num_bits"),
        (compressed(type="int", num_bits=4, symmetric=False), "symmetric"),
        (compressed(type="int", num_bits=4, actorder="group"), "actorder"),
        (compressed(type="float", num_bits=4) | {"transform_config": {"type": "hadamard"}}, "transform_config"),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_scheme_that_would_be_misread_is_refused(tmp_path, config, complaint, nested):
    settings = {"quantization_config": config}
    with pytest.raises(RapidMoEError, match=complaint):
        checkpoint_of(tmp_path, {}, **{"text_config": settings} if nested else settings).check_quantization()


@pytest.mark.parametrize("encode", ENCODERS)
def test_missing_or_misshapen_scales_are_refused(tmp_path, encode):
    stored, _ = encode(NAME, torch.randn(300, 160))
    for name in [name for name in stored if "scale" in name and "input" not in name]:
        misshapen = torch.ones(7, 3).to(stored[name].dtype)
        for damaged in ({key: value for key, value in stored.items() if key != name}, stored | {name: misshapen}):
            with pytest.raises(RapidMoEError, match=r"layer\.(weight|scale)"):
                _ = checkpoint_of(tmp_path, damaged).tensors
