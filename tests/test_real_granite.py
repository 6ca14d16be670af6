"""The real model, downloaded and converted as a first launch would do it."""

import argparse
import inspect
import json
from datetime import datetime
from pathlib import Path
from pydoc_data.topics import topics

import anthropic
import openai
import psutil
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from rapidmoe.convert.texts import calibration_sequences
from rapidmoe.launch.model.sources import DEFAULT_MODEL
from rapidmoe.protocols.api import Message
from rapidmoe.weights.checkpoint import Checkpoint

from support.floats import kl, reference_logits, transformers_logits
from support.launch import Launcher, Server, logits, run

pytestmark = [pytest.mark.granite, pytest.mark.timeout(1800)]

# Python's own manual and library: prose and code that the calibration text does not hold.
TEXTS = [
    topics["objects"],
    topics["execmodel"],
    topics["exceptions"] + topics["booleans"],
    inspect.getsource(argparse)[9000:],
]


@pytest.fixture(scope="module")
def source():
    return Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors"]))


@pytest.fixture(scope="module")
def first_chat():
    return run("rapidmoe-launch", "--chat", input="What is the capital of France?\nAnd of Italy?\n/stats\n")


@pytest.mark.sweep
def test_the_reference_on_float_weights_match_transformers(source):
    tokens = Checkpoint(source).tokenizer().encode(TEXTS[0])[:100]
    found, expected = reference_logits(source, tokens, chunks=[64, 33, 1, 1, 1]), transformers_logits(source, tokens)
    print(f"\nlargest difference in a logit: {(found - expected).abs().max():.1e}")
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_chats_get_the_ids_that_transformers_gives_them(source):
    turns = [{"role": "user", "content": "Héllo,   7 世界"}]
    expected = AutoTokenizer.from_pretrained(source).apply_chat_template(turns, add_generation_prompt=True)
    assert (
        Checkpoint(source).tokenizer().encode_chat([Message(**turns[0])], now=datetime.now()) == expected["input_ids"]
    )


def test_the_shipped_calibration_text_is_long_enough(source):
    assert sum(map(len, calibration_sequences(Checkpoint(source).tokenizer(), None, 4096))) >= 12_000


def test_a_first_launch_fetches_converts_and_holds_a_conversation(first_chat):
    assert first_chat.returncode == 0, first_chat.stderr
    assert "Converting layers: 24 of 24" in first_chat.stderr
    assert "Paris" in first_chat.stdout
    assert "Conversation: 4 messages" in first_chat.stdout


def test_a_follow_up_question_is_understood_from_the_turns_before_it(first_chat):
    """The REPL samples without a seed and sometimes strays from the question, so this asks for the likeliest tokens."""
    turns = [
        {"role": "user", "content": "What is the capital of France?"},
        {"role": "assistant", "content": "The capital of France is Paris."},
        {"role": "user", "content": "And of Italy?"},
    ]
    with Server(DEFAULT_MODEL) as server, server.client() as client:
        assert "Rome" in client.generate(messages=turns, temperature=0, max_tokens=20).text


@pytest.mark.parametrize(
    "texts", [[TEXTS[0], TEXTS[-1]], pytest.param(TEXTS, marks=pytest.mark.sweep)], ids=["prose and code", "all"]
)
def test_served_offline_on_the_full_topology_it_stays_close_to_the_source(source, first_chat, texts):
    windows = [Checkpoint(source).tokenizer().encode(text)[:512] for text in texts]
    references = [transformers_logits(source, window[:-1]) for window in windows]
    with (
        Launcher(DEFAULT_MODEL, "--devices", "cpu,cpu", env={"HF_HUB_OFFLINE": "1"}) as server,
        server.client() as client,
    ):
        client.generate(tokens=windows[0], max_tokens=8)
        for worker in client.status().workers:  # a 16-bit copy of any worker's weights would take over 1.2 GB
            assert psutil.Process(worker.pid).memory_info().rss < worker.weight_bytes + 700e6
        # Until it is calibrated, a bundle has the same thresholds in both phases. Its narrow matrices cost KL 0.01.
        for refine, phase, most in ((2, "decode", 0.05), (14.4, "prefill", 0.025)):
            served = [logits(client, window, refine=refine, phase=phase) for window in windows]
            distance = sum(map(kl, references, served)) / len(windows)
            refined = client.score(windows[0], refine=refine, phase=phase).usage.mean_refined
            print(f"\nrefine {refine}, {phase}: KL {distance:.3f}, mean refined {refined:.2f}")
            assert distance <= most
            assert refined == pytest.approx(refine, rel=0.15)


@pytest.mark.sweep
def test_at_r_2_neuron_is_several_times_closer_than_paper_from_fewer_cpu_bytes(first_chat, tmp_path):
    assert (
        run("rapidmoe", "convert", DEFAULT_MODEL, "--recipe", "paper", "--out", tmp_path / "paper", "--yes").returncode
        == 0
    )
    (text := tmp_path / "text.txt").write_text("\n".join(TEXTS), "utf-8")
    done = run("rapidmoe", "eval", DEFAULT_MODEL, tmp_path / "paper", "--text", text, "--windows", 4, "--json")
    assert done.returncode == 0, done.stderr
    neuron, _, paper, _ = json.loads(done.stdout)["evaluations"][0]["results"]
    print(f"\nKL at R = 2: neuron {neuron['kl']:.3f}, paper {paper['kl']:.3f}")
    assert neuron["kl"] <= 0.05
    assert 3 * neuron["kl"] < paper["kl"] < 0.6
    assert neuron["cpu_bytes_per_token"] < paper["cpu_bytes_per_token"]


def test_it_calls_a_tool_and_uses_its_result_through_the_official_clients(first_chat):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_weather", "description": "Get the current weather in a city."}
    question = {"role": "user", "content": "What is the weather in Oslo right now? Use the tool."}
    weather = '{"celsius": 17, "sky": "cloudy"}'
    with Server(DEFAULT_MODEL, refine=8, http=0) as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
        asked = {"model": "any", "temperature": 0, "max_tokens": 100}
        tools = [{"type": "function", "function": tool | {"parameters": city}}]
        first = chat.create(**asked, tools=tools, messages=[question])
        message = first.choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
        turns = [question, message, {"role": "tool", "tool_call_id": call.id, "content": weather}]
        second = chat.create(**asked, tools=tools, messages=turns)
        assert "17" in second.choices[0].message.content
        # The call is written back as Granite wrote it, so every whole page of the first round is reused.
        assert second.usage.prompt_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 32 * 32

        messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
        asked = {"model": "any", "max_tokens": 100, "tools": [tool | {"input_schema": city}]}
        asked |= {"extra_body": {"temperature": 0}}
        with messages.stream(**asked, messages=[question], tool_choice={"type": "any"}) as stream:
            use = stream.get_final_message().content[0]
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": weather}]}
        reply = messages.create(**asked, messages=[question, {"role": "assistant", "content": [use]}, result])
        assert "17" in reply.content[0].text
        assert reply.usage.cache_read_input_tokens > 100
