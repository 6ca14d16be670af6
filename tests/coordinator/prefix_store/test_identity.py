"""Which servers can use each other's entries, and which requests."""

import shutil
from dataclasses import replace

from msgspec import structs

from rapidmoe.coordinator.prefix_store.identity import state_identity
from rapidmoe.coordinator.scheduling.prefix_cache import PageKey, page_name
from rapidmoe.launch.planning import Hardware, plan_for
from rapidmoe.moe.profile import Calibration
from rapidmoe.store import verified
from rapidmoe.store.gguf_store import open_store
from rapidmoe.store.manifest import Checksum

from support.ggufs import write_gguf

ON_CPU = Hardware(devices=["cpu"])


def identity(model, instruction_set="avx2", **flags):
    return state_identity(model, plan_for(model.spec, replace(ON_CPU, **flags), ON_CPU.host()), instruction_set)


def test_every_setting_that_changes_the_state_changes_the_identity_and_no_other_does(bundle, paper_bundle, tmp_path):
    model = open_store(bundle)
    copy = open_store(shutil.copytree(bundle, tmp_path / "renamed"))
    assert identity(model) == identity(copy, devices=["cpu", "cpu"], context=64, threads=1, prefix_memory=0)

    identities = [identity(model), identity(open_store(paper_bundle)), identity(model, "avx512")]
    identities += [identity(model, kv_bits=8), identity(model, expert_cache=0.5), identity(model, second_stage=2)]
    profile = structs.replace(copy.profile(), decode_factor=0.5)
    copy.store_calibration(Calibration(profile, [0.0] * len(copy.config.moe_layers), ""))
    model.config = structs.replace(model.config, max_positions=2 * model.config.max_positions)
    identities += [identity(copy), identity(model)]
    assert len(set(identities)) == len(identities)


def test_yarn_changes_the_identity(models, tmp_path):
    write_gguf(models["qwen2"], tmp_path / "model.gguf")
    model = open_store(tmp_path / "model.gguf")
    assert identity(model, context=64) != identity(model, context=64, yarn=2)


def test_a_gguf_is_known_by_all_its_bytes_and_is_read_only_once(checkpoint, tmp_path, monkeypatch):
    write_gguf(checkpoint, tmp_path / "a.gguf")
    path = shutil.copy(tmp_path / "a.gguf", tmp_path / "b.gguf")
    original = open_store(path).weights_digest()
    assert open_store(tmp_path / "a.gguf").weights_digest() == original
    with monkeypatch.context() as patch:
        patch.delattr(Checksum, "of")
        verified._checksum_of_version.cache_clear()
        assert open_store(path).weights_digest() == original
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    assert open_store(path).weights_digest() != original


def test_every_part_of_a_key_changes_an_entrys_name():
    key = PageKey(scope=("a", None), parent_id=None, refine=1, streamed=False, decode_rows=0, tokens=(1, 23))
    changes = [{"refine": 1.5}, {"streamed": True}, {"decode_rows": 1}, {"tokens": (12, 3)}]
    changes += [{"scope": scope} for scope in [(None, "a"), ("a", "null"), ("a", ""), ("a\ud800", None), ('a", null',)]]
    names = [page_name(key, b"one"), page_name(key, b"two")]
    names += [page_name(key._replace(**change), b"one") for change in changes]
    assert len(set(names)) == len(names)
    assert page_name(key._replace(refine=1.0, parent_id=7), b"one") == names[0]
