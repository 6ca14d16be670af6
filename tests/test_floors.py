"""A short pass through each dependency. `make test-floors` runs it under the lowest versions that are declared."""

import json
import os
from importlib.metadata import requires, version

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rapidmoe.weights.checkpoint import Checkpoint
from rapidmoe.weights.gguf_model import GgufModel

from support import ggufs, parrot, published, tiny
from support.floors import declared_floors
from support.launch import run

pytestmark = pytest.mark.floors

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.skipif("build/floors" not in os.environ.get("PYTHONPATH", ""), reason="only under make test-floors")
def test_the_floors_are_installed_and_allow_each_other():
    floors = {canonicalize_name(name): Version(floor) for name, floor in declared_floors().items()}
    assert {name: Version(version(name)) for name in floors} == floors
    for name in floors:
        for needed in map(Requirement, requires(name) or []):
            floor = floors.get(canonicalize_name(needed.name))
            if floor and (not needed.marker or needed.marker.evaluate({"extra": ""})):
                assert floor in needed.specifier, f"{name} needs {needed}"


def test_http_answers_and_reports_metrics(scripted):
    status, reply = scripted.ask("/v1/chat/completions", {"messages": HELLO, "temperature": 0})
    assert (status, reply["choices"][0]["message"]["content"]) == (200, parrot.GREETING)
    assert scripted.ask("/v1/chat/completions", {"messages": 7})[0] == 400
    assert "rapidmoe_" in scripted.ask("/metrics")[1]


def test_a_schema_constrains_the_answer(scripted):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    body = {"messages": HELLO, "temperature": 0, "response_format": response_format}
    assert json.loads(scripted.ask("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]) == {"a": 1}


def test_the_chat_command_streams_over_zeromq_in_any_locale(scripted):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = run("rapidmoe", "chat", "--connect", scripted.endpoint, input="Hello", env=os.environ | ascii_locale)
    assert (done.returncode, done.stdout) == (0, parrot.GREETING + "\n")


def test_a_gguf_has_the_tokenizer_of_its_checkpoint(tmp_path):
    folder = tiny.write_checkpoint(tmp_path / "in", model="qwen3", num_hidden_layers=1)
    model = GgufModel(ggufs.write_gguf(folder, tmp_path / "m.gguf"))
    text = tiny.words(50)
    assert model.tokenizer().encode(text) == Checkpoint(folder).tokenizer().encode(text)


def test_an_fp8_checkpoint_opens(tmp_path):
    folder = tiny.write_checkpoint(
        tmp_path / "in", model="mixtral", num_hidden_layers=1, quantization_config=published.FP8
    )
    assert "F8_E4M3" in {tensor.kind for tensor in Checkpoint(folder).tensors.values()}
