"""Neither drafting nor running ahead changes a bit of an answer, with real workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from msgspec import structs

from support import tiny
from support.floats import convert_quietly
from support.launch import Launcher, Server
from support.mtp import write_with_head

CYCLE = list(range(270, 282))
PROMPT = [*tiny.random_tokens(9), *CYCLE * 3]
SCHEMA = {"type": "string", "minLength": 40, "maxLength": 60}
REQUESTS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 1, "seed": 5},
    "logprobs": {"temperature": 1, "top_p": 0.95, "seed": 6, "logprobs": 3},
    "penalties": {"temperature": 0.8, "seed": 7, "frequency_penalty": 0.3},
    "choices": {"temperature": 1, "seed": 8, "n": 3},
    "a limit amid drafts": {"temperature": 0, "max_tokens": 37},
    "a schema": {"temperature": 1, "seed": 9, "schema": SCHEMA, "ignore_eos": False},
}


def mostly_cycling(tensors):
    """Makes the model and its MTP head likely to go round `CYCLE`, so that drafts are both right and wrong."""
    embedding = next(tensor for name, tensor in tensors.items() if name.endswith("l.embed_tokens.weight"))
    embedding *= 3
    tensors["lm_head.weight"] *= 0.2
    tensors["lm_head.weight"][CYCLE[1:] + CYCLE[:1]] += embedding[CYCLE] * 0.045
    for name, tensor in tensors.items():
        if "eh_proj" in name or name == "mtp.fc.weight":
            tensor *= 0.2
            tensor += torch.eye(*tensor.shape)


def answers(bundle, draft, at_once=False, devices="cpu,cpu"):
    """By name, each answer with only the part of its usage that drafts must leave alone; and the drafts' totals."""
    with Server(bundle, devices=devices, draft=draft, kv_tokens=4096) as server:

        def ask(options):
            with server.client() as client:
                return client.generate(**{"tokens": PROMPT, "max_tokens": 90, "ignore_eos": True} | options)

        with ThreadPoolExecutor(len(REQUESTS) if at_once else 1) as pool:
            found = dict(zip(REQUESTS, pool.map(ask, REQUESTS.values()), strict=True))
        text = found["seeded"].text
        found["a stop"] = ask(REQUESTS["seeded"] | {"stop": [text[len(text) // 2 :][:30]]})
        found["a follow-up"] = ask({"tokens": [*PROMPT, *found["greedy"].tokens, 5], "temperature": 0, "logprobs": 1})
    usages = {name: answer.usage for name, answer in found.items()}
    return {
        name: structs.replace(answer, usage=answer.usage.completion_tokens) for name, answer in found.items()
    }, usages


@pytest.fixture(scope="module", params=["deepseek_v3", "qwen3_5"], ids=["paged", "recurrent"])
def undrafted(request, tmp_path_factory, calibration):
    folder = tmp_path_factory.mktemp("drafting")
    bundle = convert_quietly(write_with_head(folder / "in", request.param, mostly_cycling), folder / "out", calibration)
    expected, usages = answers(bundle, "off")
    assert not any(usage.draft_tokens for usage in usages.values())
    assert expected["a stop"].finish_reason == "stop"
    return bundle, expected


@pytest.mark.parametrize(("draft", "at_once"), [("ngram", False), ("mtp", False), ("auto", True)])
def test_answers_are_the_same_with_drafts(undrafted, draft, at_once):
    bundle, expected = undrafted
    found, usages = answers(bundle, draft, at_once)
    for name in expected:
        assert found[name] == expected[name], name
    accepted = sum(usage.accepted_tokens for usage in usages.values())
    assert 0 < accepted < sum(usage.draft_tokens for usage in usages.values())


@pytest.mark.parametrize(("draft", "at_once"), [("off", False), ("ngram", True)])
def test_answers_are_the_same_from_a_lone_worker_which_runs_ahead(undrafted, draft, at_once):
    bundle, expected = undrafted
    found, usages = answers(bundle, draft, at_once, devices="cpu")
    assert found == expected
    assert any(usage.draft_tokens for usage in usages.values()) == (draft != "off")


def test_asking_for_an_mtp_head_that_the_model_lacks_is_refused(bundle):
    with Launcher(bundle, "--draft", "mtp", wait=False) as server:
        assert server.process.wait(60) != 0
        assert "this model has none" in server.log
