"""A model with recurrent state, through a real launch."""

import asyncio
import json

import pytest

from rapidmoe.client import AsyncClient

from support import tiny
from support.floats import convert_quietly
from support.launch import Launcher, Server
from support.prefixes import cached_after_eviction
from support.reasoning_template import TEMPLATE

CONTEXT = 320


@pytest.fixture(scope="module")
def recurrent_bundle(tmp_path_factory, calibration):
    folder = tmp_path_factory.mktemp("recurrent")
    source = tiny.write_checkpoint(folder / "source", model="qwen3_5")
    settings = source / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATE}))
    return convert_quietly(source, folder / "bundle", calibration)


@pytest.fixture(scope="module")
def server(recurrent_bundle):
    """Its KV pool holds one context, so requests preempt each other."""
    with Server(recurrent_bundle, devices="cpu,cpu", context=CONTEXT, kv_tokens=CONTEXT) as running:
        yield running


def test_batching_preemption_and_prefix_reuse_change_no_bit(server, client):
    shared = tiny.random_tokens(135)
    prompts = [shared[:45], shared[:45], tiny.random_tokens(5, seed=9)]
    prompts += [shared + tiny.random_tokens(3 * n, seed=n) for n in range(1, 5)]
    requests = [
        {"tokens": prompt, "seed": n, "max_tokens": 130, "ignore_eos": True, "logprobs": 2}
        for n, prompt in enumerate(prompts)
    ]

    async def together():
        async with AsyncClient(server.endpoint) as client:
            return await asyncio.gather(client.score(shared), *(client.generate(**each) for each in requests))

    alone = [client.generate(**request, reuse=False) for request in requests]
    scores, *answers = asyncio.run(together())
    assert [answer.logprobs for answer in answers] == [answer.logprobs for answer in alone]
    assert scores.logprobs == client.score(shared).logprobs
    assert any(answer.usage.cached_tokens for answer in answers)
    status = client.status()
    assert status.preemptions
    assert (status.free_kv_pages, status.free_state_slots) == (status.kv_pages, status.state_slots)


def test_a_follow_up_reuses_all_before_the_last_answer_though_the_template_drops_its_reasoning(client):
    options = {"max_tokens": 8, "seed": 1, "ignore_eos": True, "logprobs": 2}
    messages = [{"role": "user", "content": tiny.noise(70, seed=1)}]
    before_last_answer = 0
    for question in ("And?", "Why is that?", "Go on."):
        cold = client.generate(messages=messages, reuse=False, **options)
        warm, repeated = (client.generate(messages=messages, **options) for _ in range(2))
        before_answer = warm.usage.prompt_tokens - len(tiny.make_tokenizer().encode("<think>\n").ids)
        assert [each.usage.cached_tokens for each in (cold, warm, repeated)] == [0, before_last_answer, before_answer]
        assert warm.logprobs == repeated.logprobs == cold.logprobs
        before_last_answer = before_answer
        messages.append({"role": "assistant", "content": "It is.", "reasoning": warm.reasoning})
        messages.append({"role": "user", "content": question})


@pytest.mark.parametrize("reuse", [True, False])
def test_choices_resume_from_the_snapshot_of_a_prompt_that_is_scored_once(client, reuse):
    prompt = tiny.random_tokens(75, seed=6)
    asked = {"tokens": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    alone = client.generate(**asked)
    before = client.status().times["prefill"]
    together = client.generate(**asked, n=3, echo=True, reuse=reuse)
    assert (client.status().times["prefill"] - before).rows <= len(prompt) + 2 * 3
    assert [choice.logprobs for choice in together.choices] == [alone.logprobs] * 3
    assert [entry.logprob for entry in together.echo.logprobs] == [None, *client.score(prompt).logprobs]


def test_a_prompt_that_repeats_an_answer_resumes_after_it(client):
    options = {"max_tokens": 20, "seed": 1, "ignore_eos": True, "logprobs": 2}
    prompt = tiny.random_tokens(50, seed=5)
    longer = prompt + client.generate(tokens=prompt, **options).tokens + [7, 8]
    warm, cold = (client.generate(tokens=longer, reuse=reuse, **options) for reuse in (True, False))
    assert warm.usage.cached_tokens == 69  # An answer's last token is never run.
    assert warm.logprobs == cold.logprobs


def test_an_evicted_snapshot_and_its_pages_come_back_from_host_memory(client):
    assert cached_after_eviction(client, tiny.random_tokens(107, seed=11)) == 106


@pytest.mark.slow
def test_a_streamed_prompt_resumes_from_its_snapshot(recurrent_bundle):
    flags = "--devices", "cpu", "--stream-prefill", 100, "--context", 1024
    request = {"tokens": tiny.random_tokens(600), "max_tokens": 4, "temperature": 0, "logprobs": 2}
    with Launcher(recurrent_bundle, *flags) as server, server.client() as client:
        first, repeated = (client.generate(**request) for _ in range(2))
    assert (first.usage.cached_tokens, repeated.usage.cached_tokens) == (0, 599)
    assert first.logprobs == repeated.logprobs


@pytest.mark.slow
def test_measuring_the_break_even_leaves_no_slot_taken_and_no_snapshot(recurrent_bundle):
    flags = "--devices", "cpu", "--stream-prefill", "auto", "--context", 128
    with Launcher(recurrent_bundle, *flags) as server, server.client() as client:
        status = client.status()
    assert (status.free_state_slots, status.state_snapshots) == (status.state_slots, 0)
