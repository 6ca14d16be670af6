import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint

from support import published, tiny
from support.floats import open_model

NAME = "model.norm.weight"


def test_a_stray_file_never_replaces_weights(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    save_file({NAME: torch.zeros(256)}, folder / "model_old.safetensors")
    with pytest.raises(RapidMoEError, match="both hold"):
        open_model(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NAME: "model.safetensors"}}))
    assert Checkpoint(folder).tensors[NAME].read()[0].tolist() == load_file(folder / "model.safetensors")[NAME].tolist()


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16])
def test_every_fp8_value_is_torchs_times_its_blocks_scale(tmp_path, scale_type):
    codes = torch.arange(2 * 130 * 257).remainder(256).byte().view(2, 130, 257)
    eights, scales = codes.where(codes & 127 != 127, 0).view(torch.float8_e4m3fn), torch.rand(2, 2, 3).to(scale_type)
    save_file({"w": eights, "w_scale_inv": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    expected = eights.float() * torch.kron(scales.float(), torch.ones(1, 128, 128))[:, :130, :257]
    np.testing.assert_array_equal(Checkpoint(tmp_path).tensors["w"].read(100, 160), expected.flatten(0, 1)[100:])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"_scale_inv": None}, r"is F8_E4M3, so it needs scales, such as .*_scale_inv"),
        ({"_scale_inv": torch.ones(256, 2)}, r"of shape \[2, 2\]. That is F32 \[256, 2\]"),
        ({"": torch.ones(256, 256, dtype=torch.int8)}, "is I8 with scales of F32. Supported: F32, BF16"),
    ],
)
def test_another_kind_of_quantization_is_refused(tmp_path, change, complaint):
    folder = tiny.write_checkpoint(tmp_path / "fp8", model="mixtral", quantization_config=published.FP8)
    changed = {f"model.layers.1.self_attn.q_proj.weight{suffix}": tensor for suffix, tensor in change.items()}
    tensors = load_file(folder / "model.safetensors") | changed
    save_file({name: t.clone() for name, t in tensors.items() if t is not None}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(RapidMoEError, match=complaint):
        open_model(folder)


@pytest.mark.parametrize(
    "damage",
    [
        os.remove,
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        lambda path: path.write_bytes((1 << 60).to_bytes(8, "little") + path.read_bytes()[8:]),
    ],
    ids=["missing", "truncated", "LFS pointer", "absurd header"],
)
def test_a_bad_shard_is_named_on_opening(models, tmp_path, damage):
    folder = shutil.copytree(models["mixtral"], tmp_path / "copy")
    damage(folder / "model-00003-of-000003.safetensors")
    with pytest.raises(RapidMoEError, match=r"00003-of-000003\.safetensors is not a whole"):
        open_model(folder)


def test_pickles_are_never_loaded(checkpoint, tmp_path):
    shutil.copy(checkpoint / "config.json", tmp_path)
    torch.save(load_file(checkpoint / "model.safetensors"), tmp_path / "pytorch_model.bin")
    with pytest.raises(RapidMoEError, match="never loads pickled weights"):
        open_model(tmp_path)
