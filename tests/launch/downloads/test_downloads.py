"""Which revision is fetched, and what a busy hub or an interruption does. Most of this runs in the test's process."""

import random
import shutil
import signal
import subprocess

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from rapidmoe.launch.downloads import hub as client
from rapidmoe.launch.downloads.hub_cache import CachedRepo
from rapidmoe.launch.downloads.hub_model import HubModel
from rapidmoe.launch.model import cache, conversion, sources
from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import Bundle, write_manifest
from rapidmoe.weights.checkpoint import Checkpoint

from support import ggufs, tiny
from support.launch import BIN, wait_until

OLD = "0" * 40


def publish(folder, weights):
    tiny.write_folder(folder, tiny.CONFIG, [{}], 1)
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def weights_of(name):
    """What a new command would get."""
    client._snapshot.cache_clear()
    return (client.download(sources.locate(name)) / "model.safetensors").read_bytes()


def parts(tmp_path):
    return list(tmp_path.glob("downloads/hub/*/blobs/*.incomplete"))


@pytest.mark.floors
def test_a_name_means_main_whatever_was_fetched_later_and_a_revision_names_another(hub, tmp_path, monkeypatch):
    publish(hub.root / "a/b", b"main")
    hub.other_commits[OLD] = publish(tmp_path / "old", b"old")
    hub.refs["refs/pr/1"] = OLD
    assert weights_of("a/b") == b"main"
    huggingface_hub.snapshot_download("a/b", revision=OLD)
    expected = {"a/b": b"main", "a/b@main": b"main", f"a/b@{OLD}": b"old", "a/b@refs/pr/1": b"old"}
    assert {name: weights_of(name) for name in expected} == expected
    with pytest.raises(RapidMoEError, match="a/b@v9: the repository has no such branch"):
        weights_of("a/b@v9")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {name: weights_of(name) for name in expected} == expected
    shutil.rmtree(CachedRepo("a/b").snapshot_folder(hub.commit))
    with pytest.raises(RapidMoEError, match=f"can be named as a/b@{OLD}"):
        weights_of("a/b")


def test_a_revision_goes_with_a_quant_in_either_order():
    assert sources.locate("a/b@v1.0:q4_k") == sources.locate("a/b:Q4_K@v1.0") == HubModel("a/b", "Q4_K", "v1.0")
    assert sources.locate("a/b:x/m.gguf") == HubModel("a/b", "X/M.GGUF")
    assert [HubModel.parse(name) for name in ("a/b@", "a/b@x/../../y", "a/b@x@y")] == [None] * 3


def test_each_revision_has_its_own_bundle_and_a_released_one_is_mains(hub, bundle, calibration, tmp_path, monkeypatch):
    released = shutil.copytree(bundle, cache.home() / "a--b.neuron")
    manifest = Bundle(released).manifest
    write_manifest(released, "a/b", "a/b", manifest.origin, manifest.config, manifest.stages)
    (hub.root / "a/b").mkdir(parents=True)
    hub.other_commits[OLD] = tiny.write_checkpoint(tmp_path / "old", num_hidden_layers=1, num_local_experts=4)
    hub.refs["v/1"] = OLD
    assert sources.find_bundle("a/b@v/1") is None
    conversion.convert_model("a/b@v/1", out=None, recipe="neuron", calibration=calibration, agreed=True)

    tagged = sources.converted_bundle("a/b@v/1")
    assert (tagged.name, tagged.config.num_layers, sources.source_of(tagged)) == ("a/b@v/1", 1, f"a/b@{OLD}")
    assert [sources.converted_bundle(name).folder for name in ("a/b", "a/b@main")] == [released] * 2
    warnings = []
    monkeypatch.setattr(sources.log, "warning", lambda text, *values: warnings.append(text % values))
    shutil.copytree(CachedRepo("a/b").snapshot_folder(OLD), CachedRepo("a/b").snapshot_folder("e" * 40))
    CachedRepo("a/b").write_ref("v/1", "e" * 40)
    assert sources.converted_bundle("a/b@v/1").folder == tagged.folder
    assert "downloaded again since" in warnings[0]
    assert " a/b@v/1 " in cache.listing()
    cache.remove(["a/b"], None)
    assert list(cache.home().iterdir()) == [tagged.folder]
    cache.remove(["a/b@v/1"], None)
    assert not tagged.folder.exists()


@pytest.mark.parametrize("status", [pytest.param(429, marks=pytest.mark.floors), 503])
def test_every_kind_of_request_is_tried_again_when_the_hub_is_busy(hub, tmp_path, status):
    publish(hub.root / "a/b", b"main")
    requests = [("GET", "revision"), ("GET", "tree"), ("HEAD", "resolve"), ("GET", "resolve")]
    hub.failures = {request: [status] for request in requests}
    assert weights_of("a/b") == b"main"
    assert not any(hub.failures.values())
    assert hub.pauses[0] == 3  # as the hub asked

    source = tiny.write_checkpoint(tmp_path / "in", model="qwen3", num_hidden_layers=1)
    ggufs.write_gguf(source, hub.root / "a/g/m-F32.gguf")
    hub.failures = {("GET", "resolve"): [status]}
    assert resolve_model("a/g:F32").spec.config.num_layers == 1
    assert not any(hub.failures.values())


def test_a_hub_that_stays_busy_is_named_as_the_cause_unless_the_model_is_downloaded(hub):
    publish(hub.root / "a/b", b"main")
    hub.failures = {("GET", "revision"): [429] * 99}
    with pytest.raises(RapidMoEError, match=r"limiting this host's requests \(429\). Try again later"):
        weights_of("a/b")
    hub.failures = {}
    weights_of("a/b")
    hub.failures = {("GET", "revision"): [500] * 99}
    assert weights_of("a/b") == b"main"


def test_ctrl_c_stops_a_download_and_a_killed_one_resumes(hub, tmp_path):
    weights = random.Random(0).randbytes(constants.DOWNLOAD_CHUNK_SIZE * 6 // 5)  # the library writes whole chunks
    publish(hub.root / "a/b", weights)
    hub.stalling = {"model.safetensors"}
    command = [BIN / "rapidmoe", "convert", "a/b", "--yes"]
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)):
        with subprocess.Popen(command, env=hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}) as process:
            try:
                wait_until(lambda: any(part.stat().st_size > len(weights) // 2 for part in parts(tmp_path)))
                process.send_signal(number)
                assert process.wait(40) == status  # the rest of the file never comes
            finally:
                process.kill()
    hub.stalling = set()
    hub.sent = {}
    assert sum(client.missing_bytes(HubModel("a/b", None)).values()) < len(weights) // 2
    assert weights_of("a/b") == weights
    assert hub.sent["model.safetensors"] < len(weights) // 2
    assert not parts(tmp_path)


@pytest.mark.floors
def test_a_damaged_part_is_not_used_and_only_a_running_download_keeps_its_part(hub, tmp_path):
    publish(hub.root / "a/b", b"the weights")
    client.read_headers(HubModel("a/b", None))
    url = huggingface_hub.hf_hub_url("a/b", "model.safetensors")
    blobs = tmp_path / "downloads/hub/models--a--b/blobs"
    for checksum in (huggingface_hub.get_hf_file_metadata(url).etag, "abandoned", "running"):
        (blobs / f"{checksum}.1234abcd.incomplete").write_bytes(b"\0\0\0")
    with huggingface_hub.utils.WeakFileLock(tmp_path / "downloads/hub/.locks/models--a--b/running.lock"):
        assert weights_of("a/b") == b"the weights"
    assert parts(tmp_path) == [blobs / "running.1234abcd.incomplete"]


def test_a_shard_with_only_the_vision_tower_is_neither_downloaded_nor_needed_offline(hub, monkeypatch):
    config = tiny.MODELS["kimi_k25"]
    text = {"language_model.lm_head.weight": torch.ones(2), "mm_projector.norm.weight": torch.ones(2)}
    tiny.write_folder(hub.root / "a/b", config, [text, {"vision_tower.norm.weight": torch.ones(2)}], 2)
    folder = client.download(HubModel("a/b", None))
    assert [name for name in hub.sent if name.endswith(".safetensors")] == ["model-00001-of-000002.safetensors"]
    assert Checkpoint(folder).tensors.keys() == text.keys()
    assert client.is_downloaded(HubModel("a/b", None))

    client._snapshot.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert client.download(HubModel("a/b", None)) == folder
