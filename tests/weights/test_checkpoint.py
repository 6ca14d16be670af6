import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.checkpoint import Checkpoint

NAME = "model.norm.weight"


def test_a_stray_file_never_replaces_weights(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    save_file({NAME: torch.zeros(256)}, folder / "model_old.safetensors")
    with pytest.raises(RapidMoEError, match="both hold"):
        Checkpoint(folder).read(NAME, (256,))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NAME: "model.safetensors"}}))
    assert torch.equal(Checkpoint(folder).read(NAME, (256,)), load_file(folder / "model.safetensors")[NAME].float())


@pytest.mark.parametrize(("stated", "expected"), [(None, [0]), (2, [2]), ([1, 2], [1, 2])])
def test_end_tokens_come_from_the_generation_config_or_else_the_models(checkpoint, tmp_path, stated, expected):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stated}))
    assert Checkpoint(folder).tokenizer().config.stop_tokens == expected
