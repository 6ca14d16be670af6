"""Downloads and the cache, through the real commands and the official client."""

import os
import re
import shutil
from functools import partial

import pytest

from rapidmoe.launch.downloads.hub_model import HubModel, choose_files
from rapidmoe.launch.model import cache, conversion
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.weights.files import locked

from support import ggufs, published, tiny
from support.hub import serving
from support.launch import refused, run

LISTING = {
    "config.json": 1,
    "imatrix_unsloth.gguf": 1,
    "mmproj-F16.gguf": 1,
    "Q4_K_M/R1-Q4_K_M-00001-of-00002.gguf": 2 * 10**11,
    "Q4_K_M/R1-Q4_K_M-00002-of-00002.gguf": 2 * 10**11,
    "UD-Q4_K_XL/R1-UD-Q4_K_XL-00001-of-00001.gguf": 38 * 10**10,
    "r1.q4_k.gguf": 3,
    "r1.IQ4_XS.gguf": 3,
    "old/R1-BF16.gguf": 4,
    "new/R1-BF16.gguf": 5,
    "mtp-R1-Q4_K_M.gguf": 1,
    "drafts/dflash-R1-F16.gguf": 1,
}


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as server:
        yield server


def publish_config(hub, repo, config):
    tiny.write_folder(hub.root / repo, config, [{}], 1)


@pytest.mark.parametrize(
    ("quant", "expected"),
    [("q4_k_m", [3, 4]), ("UD-Q4_K_XL", [5]), ("Q4_K", [6]), ("IQ4_XS", [7]), ("new/R1-BF16", [9])],
)
def test_a_quant_names_one_model_and_all_its_shards(quant, expected):
    assert list(choose_files(HubModel.parse(f"a/b:{quant}"), LISTING)) == [list(LISTING)[n] for n in expected]


@pytest.mark.parametrize("name", ["a/b", "a/b:Q4", "a/b:BF16", "a/b:F16"])
def test_without_one_the_choices_are_listed(name):
    with pytest.raises(RapidMoEError, match=r"(?s)a/b:old/R1-BF16.*a/b:UD-Q4_K_XL.*a/b:Q4_K_M  \(400.0 GB\)$"):
        choose_files(HubModel.parse(name), LISTING)


def test_neither_pickles_nor_code_are_fetched():
    listing = dict.fromkeys(["config.json", "modeling.py", "pytorch_model.bin", "consolidated.safetensors"], 1)
    with pytest.raises(RapidMoEError, match="never loads pickled weights"):
        choose_files(HubModel("a/b", None), listing)
    assert list(choose_files(HubModel("a/b", None), listing | {"model.safetensors": 1})) == [
        "config.json",
        "model.safetensors",
    ]


@pytest.mark.slow
def test_a_gguf_is_planned_from_its_headers_then_fetched_converted_listed_and_removed(hub, calibration, tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "in", model="qwen3", num_hidden_layers=1, num_experts=40)
    ggufs.write_gguf(folder, hub.root / "a/b/F32/m-F32.gguf", split_max_tensors=20, small_first_shard=True)
    ggufs.write_gguf(folder, hub.root / "a/b/m-Q8_0.gguf")
    assert "a/b:F32" in refused("rapidmoe-launch", "--model", "a/b", env=hub.env)
    assert "qwen3_moe" in run("rapidmoe", "plan", "--model", "a/b:f32", env=hub.env).stdout
    assert 0 < sum(hub.sent.values()) < (hub.root / "a/b/m-Q8_0.gguf").stat().st_size / 2

    done = run("rapidmoe", "convert", "a/b:f32", "--calibration", calibration, env=hub.env)
    assert done.returncode == 0, done.stderr
    assert "m-Q8_0.gguf" not in hub.sent
    hub.commit, hub.sent = "d" * 40, {}  # a new upload does not replace the source of a conversion
    assert run("rapidmoe", "eval", "a/b:F32", "--text", calibration, "--windows", 1, env=hub.env).returncode == 0
    assert not hub.sent
    hub.shutdown()
    hub.server_close()
    assert run("rapidmoe-launch", "--model", "a/b:F32", "--chat", input="", env=hub.env).returncode == 0
    offline = run("rapidmoe", "convert", "a/b:F32", "--recipe", "paper", "--calibration", calibration, env=hub.env)
    assert offline.returncode == 0, offline.stderr

    rows = run("rapidmoe", "cache", "ls", env=hub.env).stdout.splitlines()[2:4]
    assert [row.replace(" ", "") for row in rows] == [
        f"|a--b--F32.{recipe}|ready|0.00GB|a/b:F32|0.02GB|" for recipe in ("neuron", "paper")
    ]
    assert "no such bundle of a/c" in refused("rapidmoe", "cache", "rm", "a/b:F32", "a/c", env=hub.env)
    assert "hf cache rm model/a/b" in run("rapidmoe", "cache", "rm", "a/b:f32", "--recipe", "paper", env=hub.env).stderr
    assert [path.name for path in (tmp_path / "home/bundles").iterdir()] == ["a--b--F32.neuron"]


def test_a_gguf_is_served_as_it_is_by_default_and_each_notice_is_given_once(hub, models, tmp_path):
    ggufs.write_gguf(models["deepseek_v2"], hub.root / "a/b/m-F32.gguf", keys={"deepseek2.expert_gating_func": None})
    command = "rapidmoe-launch", "--model", "a/b:F32", "--expert-cache", 0.5, "--context", 40
    done = run(*command, "--refine", 1, "--chat", input="/refine 2\nriver\n/stats\n", env=hub.env)
    assert done.returncode == 0, done.stderr
    said = "names no gating function", "--refine has no effect", "Converting"
    assert [done.stderr.count(text) for text in said] == [1, 1, 0]
    assert "R has no effect here" in done.stdout
    assert re.search(r"mean refined 5.00, \d\d% of experts cached", done.stdout)
    assert not (tmp_path / "home/bundles").exists()


def test_a_foreign_type_in_the_last_shard_is_refused_by_name_before_any_download(hub, tmp_path):
    def in_ik_llama_cpps_iq4_k(tensors):
        name = next(name for name in tensors if "down_exps" in name)
        tensors[name] = tensors.pop(name), 139

    folder = tiny.write_checkpoint(tmp_path / "in", model="qwen3", num_hidden_layers=1, num_experts=80)
    path = hub.root / "a/b/m-IQ4_K.gguf"
    ggufs.write_gguf(folder, path, edit=in_ik_llama_cpps_iq4_k, split_max_tensors=20, small_first_shard=True)
    model_bytes = sum(shard.stat().st_size for shard in path.parent.iterdir())
    for command in (["rapidmoe-launch", "--model"], ["rapidmoe", "plan", "--model"], ["rapidmoe", "convert"]):
        hub.sent = {}
        message = refused(*command, "a/b:IQ4_K", env=hub.env)
        assert re.search(r"ffn_down_exps\.weight in .*00002-of-00002\.gguf has the type IQ4_K of ik_llama", message)
        assert sum(hub.sent.values()) < model_bytes / 4  # Reading a header reads a few megabytes ahead.
    assert not list((tmp_path / "downloads").rglob("*.gguf"))


def test_a_long_conversion_offers_the_exact_recipe_only_for_a_gguf(models, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_ASK_ABOVE_S", 0)
    for source in (models["mixtral"], ggufs.write_gguf(models["mixtral"], tmp_path / "m.gguf")):
        with pytest.raises(RapidMoEError, match="Add --yes") as refusal:
            conversion.convert_model(str(source), out=tmp_path / "out", recipe="neuron")
        assert ("--recipe exact" in str(refusal.value)) == source.is_file()


def test_a_checkpoint_is_fetched_once(hub, calibration, tmp_path):
    tiny.write_checkpoint(hub.root / "a/b", shards=2, num_hidden_layers=1)
    command = "rapidmoe", "convert", "a/b", "--calibration", calibration
    assert "1 of 1" in run(*command, env=hub.env).stderr
    shutil.rmtree(tmp_path / "downloads")
    hub.sent = {}
    assert "Done" in run(*command, env=hub.env).stderr
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


def test_a_gated_missing_or_unreachable_model_gets_its_cause_and_remedy(hub):
    publish_config(hub, "a/gated", tiny.CONFIG)
    assert "it is gated. Accept its terms" in refused("rapidmoe", "convert", "a/gated", env=hub.env)
    assert "no such folder or public model. Check the name" in refused("rapidmoe", "convert", "a/none", env=hub.env)
    hub.shutdown()
    hub.server_close()
    assert "Check the name, the network" in refused("rapidmoe", "convert", "a/none", env=hub.env)


def test_no_weight_is_fetched_before_the_model_is_known_to_fit_and_the_user_agrees(hub, tmp_path):
    publish_config(hub, "a/huge", published.DEEPSEEK_V3 | {"n_routed_experts": 1 << 20})
    publish_config(hub, "a/slow", tiny.CONFIG | {"num_local_experts": 2500, "num_experts_per_tok": 2500})
    assert "does not fit: the host needs" in refused("rapidmoe-launch", "--model", "a/huge", env=hub.env)
    assert "GB are free. Make room" in refused("rapidmoe", "convert", "a/huge", "--yes", env=hub.env)
    one_core = partial(os.sched_setaffinity, 0, [min(os.sched_getaffinity(0))])
    assert "Add --yes" in refused("rapidmoe", "convert", "a/slow", input="", env=hub.env, preexec_fn=one_core)
    (tmp_path / "short.txt").write_text("a b")
    assert "other files" in refused("rapidmoe", "convert", "a/slow", "--out", tmp_path, env=hub.env)
    assert "has 3 tokens" in refused(
        "rapidmoe", "convert", "a/slow", "--calibration", tmp_path / "short.txt", env=hub.env
    )
    assert hub.sent.keys() == {"config.json", "tokenizer.json", "tokenizer_config.json"}


def test_the_cache_removes_only_its_own_and_nothing_in_use(bundle, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("RAPIDMOE_HOME", str(tmp_path))
    stale, linked, half, foreign = (cache.home() / name for name in ("old.neuron", "l.neuron", "a--b.paper", "notes"))
    shutil.copytree(bundle, stale)
    linked.symlink_to(elsewhere := shutil.copytree(bundle, tmp_path / "another disk"))
    for folder in (half, foreign):
        folder.mkdir()
        (folder / "converting.json").write_text("{}")
    assert "unfinished" in cache.listing()
    for name in ("notes", "..", "../another disk", str(elsewhere)):
        with pytest.raises(RapidMoEError, match="no such bundle"):
            cache.remove([name], None)
    with pytest.raises(RapidMoEError, match="cannot be empty"):
        cache.remove([""], None)
    with locked(half, pytest.fail), pytest.raises(RapidMoEError, match="being converted"):
        cache.remove(["a/b"], None)
    cache.remove(["a/b", str(checkpoint)], None)
    assert list(cache.home().iterdir()) == [foreign]
    assert (elsewhere / "manifest.json").exists()
    assert (checkpoint / "config.json").exists()
