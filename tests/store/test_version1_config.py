"""The configs that the first release stored. tests/released runs their bundles."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import Bundle

RELEASED = sorted((Path(__file__).parents[1] / "released/v1").glob("*/manifest.json"))


@pytest.mark.parametrize("manifest", RELEASED, ids=lambda path: path.parent.name)
def test_the_upgraded_config_declares_exactly_the_stored_tensors_and_the_file_stays_as_it_is(manifest):
    before = manifest.read_bytes()
    bundle = Bundle(manifest.parent)
    for layer in range(json.loads(before)["config"]["layers"]):
        part = bundle.bases(layer)
        stored = {name: (matrix.rows, matrix.columns) for name, matrix in part.matrices.items()}
        stored |= {name: array.shape for name, array in part.arrays.items() if not name.startswith("experts.")}
        assert {name: spec.shape for name, spec in bundle.config.layer_tensors(layer).items()} == stored
    assert manifest.read_bytes() == before


@pytest.mark.parametrize("change", [{"layers": 10**12}, {"attention": "latent"}, {"heads": 0}, {"rope": None}])
def test_an_impossible_config_with_a_matching_checksum_is_called_damaged(tmp_path, change):
    folder = shutil.copytree(RELEASED[0].parent, tmp_path / "bundle")
    manifest = json.loads(RELEASED[0].read_text())
    manifest["config"] |= change
    compact = json.dumps(manifest["config"], sort_keys=True, separators=(",", ":")).replace("e-06", "e-6")
    manifest["config_sha256"] = hashlib.sha256(compact.encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(RapidMoEError, match=r"is damaged: manifest\.json cannot be read"):
        Bundle(folder)
