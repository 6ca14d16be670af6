import hashlib
import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import Bundle
from rapidmoe.weights.codes import decode


def test_the_stock_reader_opens_every_file_and_checksums_are_plain_sha256(bundle, checkpoint):
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    assert {path.name for path in bundle.iterdir()} == {*manifest["files"], "manifest.json"}
    for name, entry in manifest["files"].items():
        assert hashlib.sha256((bundle / name).read_bytes()).hexdigest() == entry["sha256"]
        assert not name.endswith(".gguf") or gguf.GGUFReader(bundle / name).tensors
    (stored,) = [t for t in gguf.GGUFReader(bundle / "layer-002.gguf").tensors if t.name == "attention_output"]
    source = load_file(checkpoint / "model.safetensors")["model.layers.2.self_attn.o_proj.weight"].float()
    np.testing.assert_allclose(gguf.dequantize(stored.data, stored.tensor_type), source, atol=source.abs().max() / 6)
    assert stored.tensor_type == gguf.GGMLQuantizationType.Q5_0


@pytest.mark.parametrize("dims", [2, 4])
def test_codes_decode_as_the_format_page_says(dims):
    rng = np.random.default_rng(0)
    codebook, tile = rng.integers(-31, 32, (16, dims), np.int8), rng.integers(0, 256, 24 + 8 * dims, np.uint8)
    weights = decode(codebook, tile)
    for code in range(64):
        entry = tile[code % 32] >> (4 * (code // 32)) & 15
        flips = [int(tile[32 + 8 * plane + code % 8]) >> (code // 8) & 1 for plane in range(dims - 1)]
        for place, flip in enumerate([*flips, sum(flips) % 2]):
            assert weights[64 * place + code] == codebook[entry, place] * (-1) ** flip


def flip_a_bit(data):
    return data[:-100] + bytes([data[-100] ^ 1]) + data[-99:]


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        ("residual-003.gguf", None, "residual-003.gguf is missing"),
        ("layer-001.gguf", lambda data: data[:1000], "layer-001.gguf has 1,000 bytes and should have"),
        ("layer-001.gguf", flip_a_bit, "layer-001.gguf does not match its checksum"),
        ("profile.json", flip_a_bit, "profile.json does not match its checksum"),
        ("tokenizer.json", flip_a_bit, "tokenizer.json does not match its checksum"),
        ("manifest.json", lambda data: data[:200], "manifest.json cannot be read"),
        ("manifest.json", lambda data: data.replace(b'"top_k": 3', b'"top_k": 2'), "config in manifest.json"),
        ("manifest.json", lambda data: data.replace(b'"head.gguf"', b'"../x"'), "does not list head.gguf"),
        ("manifest.json", lambda data: b'{"format_version": 3}', "format version 3.*Upgrade RapidMoE"),
    ],
)
@pytest.mark.parametrize("ahead", [[], ["layer-000.gguf", "layer-001.gguf", "none.gguf"]], ids=["then", "ahead"])
def test_damage_is_named(bundle, tmp_path, name, damage, complaint, ahead):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    if damage:
        (copy / name).write_bytes(damage((copy / name).read_bytes()))
    else:
        (copy / name).unlink()

    def read_it():
        opened = Bundle(copy)
        opened.check_ahead(ahead)
        return opened.profile(), opened.tokenizer(), opened.part("layer-001.gguf")

    with pytest.raises(RapidMoEError, match=complaint):
        read_it()
