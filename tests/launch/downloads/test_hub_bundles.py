"""One person uploads a bundle with the hub's own tool, and the others name its repository."""

import json
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from msgspec.structs import replace

from rapidmoe.launch.downloads import hub as client
from rapidmoe.launch.downloads.hub_cache import CachedRepo
from rapidmoe.launch.downloads.hub_model import HubModel, choose_files
from rapidmoe.launch.model import cache, conversion, sources
from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import Bundle

from support import tiny
from support.forgery import RELEASED, forge
from support.launch import Launcher, logits, refused, run

CALIBRATED = RELEASED / "granite-neuron-calibrated"
BUNDLE_FILES = {path.name for path in CALIBRATED.iterdir()}
OLD = "0" * 40


@pytest.fixture
def repo(hub):
    """The folder behind a/b, which holds a released bundle."""
    return shutil.copytree(CALIBRATED, hub.root / "a/b")


def upload(hub, folder):
    done = run("hf", "upload", "a/b", folder, env=hub.env)
    assert done.returncode == 0, done.stderr


def download(name="a/b"):
    """What a new command would get."""
    client._snapshot.cache_clear()
    return sources.converted_bundle(name)


def stored_bytes(*folders):
    return sum(path.lstat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


def test_an_uploaded_bundle_is_planned_from_its_manifest_and_answers_as_the_original(hub, bundle, server, tmp_path):
    upload(hub, bundle)
    planned = json.loads(run("rapidmoe", "plan", "--model", "a/b", "--json", env=hub.env).stdout)
    assert (planned["recipe"], planned["fits"], planned["estimates"]["conversion_s"]) == ("neuron", True, None)
    assert list(hub.sent) == ["manifest.json"]

    tokens = tiny.random_tokens(24)
    with Launcher("a/b", env=hub.env) as launched, launched.client() as remote, server.client() as local:
        np.testing.assert_array_equal(logits(remote, tokens), logits(local, tokens))
        assert remote.status().model == "a/b"
    assert hub.sent == {path.name: path.stat().st_size for path in bundle.iterdir()}
    assert stored_bytes(tmp_path / "home", tmp_path / "downloads") < 1.1 * stored_bytes(bundle)


def test_a_released_bundle_brings_its_calibration_and_then_needs_no_network(hub, tmp_path):
    folder = shutil.copytree(CALIBRATED, tmp_path / "upload")
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG))
    upload(hub, folder)
    assert download().profile() == Bundle(CALIBRATED).calibration().profile
    assert hub.sent.keys() == BUNDLE_FILES

    hub.requests = []
    download().verify()
    assert not hub.requests


@pytest.mark.slow
def test_an_uploaded_released_bundle_scores_as_it_did_and_restarts_without_a_request(hub):
    upload(hub, CALIBRATED)
    assert run("rapidmoe-launch", "--model", "a/b", "--chat", input="", env=hub.env).returncode == 0
    hub.requests = []
    expected = json.loads(CALIBRATED.with_suffix(".json").read_text())
    with Launcher("a/b", env=hub.env) as launched, launched.client() as remote:
        for each in (each for each in expected["runs"] if each["refine"] is not None):  # These refine none, and all.
            scores = remote.score(expected["tokens"], refine=each["refine"], phase=each["phase"])
            assert np.abs(np.subtract(scores.logprobs, each["logprobs"])).mean() < 0.03
    assert not hub.requests


@pytest.mark.floors
def test_a_revision_is_a_bundle_of_its_own(hub, repo):
    hub.other_commits[OLD] = RELEASED / "qwen3-paper"
    hub.refs["v/1"] = OLD
    bundles = [download(name) for name in ("a/b@v/1", "a/b")]
    assert [(bundle.name, bundle.recipe.name) for bundle in bundles] == [("a/b@v/1", "paper"), ("a/b", "neuron")]
    assert " a/b@v/1 " in cache.listing()
    cache.remove(["a/b@v/1"], "paper")
    assert CachedRepo("a/b").commits() == [hub.commit]
    download().verify()


def test_copies_that_the_hubs_own_tool_made_open_without_a_network(hub, repo, tmp_path, monkeypatch):
    snapshot = huggingface_hub.snapshot_download("a/b")
    local_dir = huggingface_hub.snapshot_download("a/b", local_dir=tmp_path / "copy")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("a/b", snapshot, local_dir):
        bundle = download(name)
        bundle.verify()
        assert bundle.is_downloaded
        assert bundle.calibration()


def test_a_launch_checks_its_flags_and_its_plan_before_it_downloads(hub, repo):
    assert "--refine must be from 0" in refused("rapidmoe-launch", "--model", "a/b", "--refine", 99, env=hub.env)
    hub.commit = "d" * 40
    forge(repo, lambda manifest: manifest["config"].update(experts=1 << 22))
    assert "does not fit" in refused("rapidmoe-launch", "--model", "a/b", env=hub.env)
    assert list(hub.sent) == ["manifest.json"]


def test_a_full_disk_is_noticed_before_the_download(hub, repo, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(RapidMoEError, match="Make room"):
        download()
    assert list(hub.sent) == ["manifest.json"]


def test_what_needs_another_recipe_or_a_source_is_refused_before_the_download(hub, repo):
    for recipe in ("paper", "exact"):
        with pytest.raises(RapidMoEError, match=f"a/b has the neuron recipe. For {recipe}, name its source"):
            resolve_model("a/b", recipe)
    with pytest.raises(RapidMoEError, match="a/b is already a bundle"):
        conversion.convert_model("a/b", out=None, recipe="neuron")
    with pytest.raises(RapidMoEError, match="a/b holds a bundle, and no GGUF model"):
        resolve_model("a/b:layer-000")
    assert list(hub.sent) == ["manifest.json"]
    download()
    with pytest.raises(RapidMoEError, match="a/b has the neuron recipe"):
        resolve_model("a/b", "paper")


def grow(repo, name, size_bytes):
    with (repo / name).open("ab") as file:
        file.truncate(size_bytes)
    forge(repo)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda repo: (repo / "manifest.json").unlink(), "unfinished upload of a bundle: manifest.json is missing"),
        (lambda repo: (repo / "residual-001.gguf").unlink(), "unfinished upload.*residual-001.gguf is missing"),
        (lambda repo: (repo / "chat.json").write_text("{}"), "chat.json is not the file that manifest.json lists"),
        (lambda repo: shutil.copy(repo / "layer-000.gguf", repo / "layer-001.gguf"), "layer-001.gguf is not the file"),
        (lambda repo: forge(repo, lambda manifest: manifest.update(format_version=3)), "version 3.*Upgrade RapidMoE"),
        (lambda repo: grow(repo, "head.gguf", 1 << 20), "gives head.gguf more bytes than this model can have"),
        (lambda repo: grow(repo, "calibration.json", 5 << 20), "calibration.json of a/b has 5,242,880 bytes"),
    ],
    ids=["no manifest", "no layer", "other size", "other checksum", "newer", "large layer", "large calibration"],
)
def test_an_unusable_upload_is_refused_from_its_listing_and_works_once_mended(hub, repo, spoil, complaint):
    spoil(repo)
    with pytest.raises(RapidMoEError, match=complaint):
        download()
    assert hub.sent.keys() <= {"manifest.json"}
    shutil.copytree(CALIBRATED, repo, dirs_exist_ok=True)
    hub.commit = "d" * 40
    download().verify()


def test_a_manifest_cannot_choose_the_files_that_are_downloaded(hub, repo):
    extras = {name: {"size_bytes": 1, "sha256": ""} for name in ("layer-002.gguf", "run.py", "../../x")}
    forge(repo, lambda manifest: manifest["files"].update(extras))
    for name in ("layer-002.gguf", "run.py", "calibration.json.part"):
        (repo / name).write_text("x")
    assert {path.name for path in download().folder.iterdir()} == hub.sent.keys() == BUNDLE_FILES


@pytest.mark.parametrize(
    ("name", "others", "expected"),
    [
        ("a/b", ["config.json", "model.safetensors", "manifest.json"], ["config.json", "model.safetensors"]),
        ("a/b:Q8_0", ["m-Q8_0.gguf", "manifest.json"], ["m-Q8_0.gguf"]),
        ("a/b:Q8_0", ["m-Q8_0.gguf", *BUNDLE_FILES], ["m-Q8_0.gguf"]),
        ("a/b", ["m-Q8_0.gguf", *BUNDLE_FILES], BUNDLE_FILES),
    ],
)
def test_other_models_keep_their_names_beside_a_manifest_or_a_bundle(name, others, expected):
    assert choose_files(HubModel.parse(name), dict.fromkeys(others, 1)).keys() == set(expected)


def test_a_bundles_files_are_never_offered_as_models():
    in_folder = {f"neuron/{name}": 1 for name in BUNDLE_FILES}
    with pytest.raises(RapidMoEError, match="has a bundle in a folder"):
        choose_files(HubModel("a/b", None), in_folder)
    with pytest.raises(RapidMoEError, match=r"Choose one:\n  a/b:Q8_0  \(0.0 GB\)$"):
        choose_files(HubModel("a/b", None), in_folder | {"manifest.json": 1, "m-Q8_0.gguf": 1})


def test_an_interrupted_download_is_listed_and_resumes_at_its_own_commit(hub, repo, tmp_path, monkeypatch):
    fetch = CachedRepo.fetch

    def fetch_until_ctrl_c(self, commit, name):
        if name == "residual-000.gguf":
            raise KeyboardInterrupt
        fetch(self, commit, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(CachedRepo, "fetch", fetch_until_ctrl_c)
        download()
    assert re.search(r"a--b.download +\| unfinished .* a/b ", cache.listing())

    hub.other_commits[hub.commit] = shutil.move(repo, tmp_path / "old")
    shutil.copytree(RELEASED / "qwen3-paper", repo)
    hub.commit = "d" * 40
    hub.sent = {}
    download().verify()
    assert hub.sent.keys() == {"residual-000.gguf", "residual-001.gguf"}
    assert re.search(r"a--b.download +\| calibrated ", cache.listing())


def test_the_advice_for_a_damaged_download_mends_it(hub, repo):
    with (download().folder / "layer-001.gguf").open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    with pytest.raises(RapidMoEError, match=r"layer-001\.gguf does not match its checksum") as refusal:
        download().part("layer-001.gguf")
    assert "convert" not in str(refusal.value)
    hub.sent = {}
    assert run(*shlex.split(str(refusal.value).split("`")[1]), env=hub.env).returncode == 0
    assert list(hub.sent) == ["layer-001.gguf"]
    download().verify()


def test_a_calibration_leaves_the_shared_cache_alone_and_outlasts_it(hub, repo, tmp_path):
    bundle = download()
    uploaded = bundle.calibration()
    mine = replace(uploaded, profile=replace(uploaded.profile, default_refine=0.125))
    bundle.store_calibration(mine)
    assert Bundle(CachedRepo("a/b").snapshot_folder(hub.commit)).calibration() == uploaded
    shutil.rmtree(tmp_path / "downloads")
    assert download().calibration() == mine
    (bundle.folder / "calibration.json").unlink()
    assert download().calibration() is None


def test_rm_frees_a_download_once_no_name_uses_it(hub, repo):
    shutil.copytree(repo, hub.root / "a/copy")
    for name in ("a/b", f"a/b@{hub.commit}", "a/copy"):
        download(name)
    with pytest.raises(RapidMoEError, match="no such bundle"):
        cache.remove(["a/b"], "paper")
    cache.remove(["a/b"], None)
    sources.find_bundle(f"a/b@{hub.commit}").verify()
    cache.remove([f"a/b@{hub.commit}"], None)
    assert not CachedRepo("a/b").commits()
    sources.find_bundle("a/copy").verify()


def test_rm_keeps_a_gguf_model_of_the_same_commit(hub, repo):
    (repo / "m-Q8_0.gguf").write_text("weights")
    download()
    gguf = client.download(HubModel("a/b", "Q8_0"))
    cache.remove(["a/b"], None)
    assert gguf.read_text() == "weights"


def test_rm_keeps_what_else_was_downloaded_of_the_commit(hub, repo):
    shutil.copytree(RELEASED / "qwen3-paper", repo / "paper")
    snapshot = Path(huggingface_hub.snapshot_download("a/b"))
    download()
    cache.remove(["a/b"], None)
    Bundle(snapshot / "paper").verify()


def test_rm_keeps_an_unfinished_download_of_the_repository(hub, repo):
    download()
    unfinished = CachedRepo("a/b").snapshot_folder(hub.commit).parents[1] / "blobs" / f"{'e' * 64}.incomplete"
    unfinished.write_text("wei")
    cache.remove(["a/b"], None)
    assert unfinished.exists()


def test_rm_of_a_link_to_another_caches_download_deletes_only_the_link(hub, repo, tmp_path, monkeypatch):
    theirs = download().folder
    monkeypatch.setenv("RAPIDMOE_HOME", str(tmp_path / "mine"))
    cache.home().mkdir(parents=True)
    (cache.home() / theirs.name).symlink_to(theirs)
    cache.remove(["a/b"], None)
    assert not any(cache.home().iterdir())
    Bundle(theirs).verify()


def test_a_calibration_left_from_an_earlier_upload_is_not_used(hub, repo):
    shutil.copytree(RELEASED / "qwen3-paper", repo, dirs_exist_ok=True)
    for _ in ("first launch", "second launch"):
        assert download().profile() == Bundle(RELEASED / "qwen3-paper").profile()


def test_a_later_download_by_another_program_is_pointed_out(hub, repo, monkeypatch):
    download()
    hub.commit = "d" * 40
    huggingface_hub.snapshot_download("a/b")
    warnings = []
    monkeypatch.setattr(sources.log, "warning", lambda text, *values: warnings.append(text % values))
    download()
    cache.remove(["a/b"], None)
    assert hub.commit in str((download().folder / "manifest.json").readlink())
    (warning,) = warnings
    assert "rapidmoe cache rm a/b" in warning


def test_eval_downloads_the_source_that_a_manifest_names_only_when_asked(hub, repo):
    source = f"a/source@{hub.commit}"
    forge(repo, lambda manifest: manifest.update(source_location=source))
    tiny.write_folder(hub.root / "a/source", tiny.CONFIG, [{}], 1)
    (hub.root / "a/source/model.safetensors").write_text("weights")
    with pytest.raises(RapidMoEError, match=f"add: --source {source}$"):
        sources.source_of(download())
    client.download(HubModel.parse(source))
    assert sources.source_of(download()) == source


def test_calibrate_does_not_let_a_downloaded_template_exhaust_memory(hub, repo):
    chat = json.loads((repo / "chat.json").read_text())
    (repo / "chat.json").write_text(json.dumps(chat | {"chat_template": "{{ messages[0].role * 400000000 }}"}))
    forge(repo)
    assert "needed more than its limit of 1024 MiB" in refused("rapidmoe", "calibrate", "a/b", env=hub.env)


@pytest.mark.slow
def test_calibrate_and_eval_take_the_repositorys_name(hub, bundle, calibration):
    upload(hub, bundle)
    done = run("rapidmoe", "calibrate", "a/b", "--refine", 1.25, "--calibration", calibration, env=hub.env)
    assert done.returncode == 0, done.stderr
    done = run("rapidmoe", "eval", "a/b", "--text", calibration, "--windows", 1, "--json", env=hub.env)
    assert {result["refine"] for result in json.loads(done.stdout)["evaluations"][0]["results"]} == {1.25}
