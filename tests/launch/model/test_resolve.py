"""What `--recipe auto` makes of a GGUF, a checkpoint and a bundle, given what the cache holds."""

import logging
import os
import shutil

import pytest

from rapidmoe.launch.model import cache
from rapidmoe.launch.model.resolve import PendingModel, resolve_model
from rapidmoe.launch.model.sources import converted_bundle, locate
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.store.bundle import HEAD, UNFINISHED
from rapidmoe.store.gguf_store import GgufStore

from support import ggufs, tiny
from support.floats import convert_quietly


@pytest.fixture(autouse=True)
def _empty_cache_and_captured_log(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RAPIDMOE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(logging.getLogger("rapidmoe"), "propagate", True)
    caplog.set_level(logging.INFO, "rapidmoe")


@pytest.fixture
def gguf(tmp_path):
    small = tiny.write_checkpoint(tmp_path / "in", num_hidden_layers=1, intermediate_size=32)
    return str(ggufs.write_gguf(small, tmp_path / "my [model].gguf"))


def folder_of(model, recipe="neuron"):
    return cache.folder_for(locate(str(model)), recipe)


def test_a_gguf_is_served_as_it_is_until_the_cache_holds_its_neuron_bundle(gguf, bundle, paper_bundle, caplog):
    shutil.copytree(paper_bundle, folder_of(gguf, "paper"))
    assert isinstance(resolve_model(gguf), GgufStore)
    assert not caplog.text
    with pytest.raises(RapidMoEError, match=r"First run: rapidmoe convert '.*\.gguf' --recipe neuron"):
        converted_bundle(gguf)

    shutil.copytree(bundle, folder_of(gguf))
    assert resolve_model(gguf).path == converted_bundle(gguf).path == folder_of(gguf)
    assert "Using the cached neuron bundle" in caplog.text
    assert isinstance(resolve_model(gguf, "exact"), GgufStore)
    assert resolve_model(gguf, "paper").path == folder_of(gguf, "paper")


def test_a_checkpoint_is_converted_with_neuron_even_beside_its_paper_bundle(checkpoint, paper_bundle):
    shutil.copytree(paper_bundle, folder_of(checkpoint, "paper"))
    model = resolve_model(str(checkpoint))
    assert (type(model), model.spec.recipe_name) == (PendingModel, "neuron")


def test_a_named_bundle_keeps_its_recipe(paper_bundle):
    assert resolve_model(str(paper_bundle)).spec.recipe_name == "paper"


def test_an_unfinished_conversion_is_left_alone_and_named_with_the_command_that_finishes_it(gguf, caplog):
    folder_of(gguf).mkdir(parents=True)
    (folder_of(gguf) / UNFINISHED).write_text("{}")
    assert isinstance(resolve_model(gguf), GgufStore)
    assert f"To finish it: rapidmoe convert '{gguf}' --recipe neuron" in caplog.text


def test_a_damaged_bundle_is_refused_with_the_way_around_it(gguf, bundle):
    (shutil.copytree(bundle, folder_of(gguf)) / HEAD).unlink()
    with pytest.raises(RapidMoEError, match=r"head\.gguf is missing.*--recipe exact` serves the GGUF without it"):
        resolve_model(gguf)
    assert isinstance(resolve_model(gguf, "exact"), GgufStore)


def test_a_gguf_that_was_replaced_is_served_instead_of_its_old_bundle_which_is_named(gguf, calibration, caplog):
    old = convert_quietly(locate(gguf), folder_of(gguf), calibration)
    assert resolve_model(gguf).path == old
    os.utime(gguf, (0, 0))
    assert isinstance(resolve_model(gguf), GgufStore)
    assert f"--model '{old}'. To delete it: rapidmoe cache rm '{old.name}'" in caplog.text
