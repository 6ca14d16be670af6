"""What requests mean, through a real launch."""

import asyncio
import json
import shutil

import gguf
import numpy as np
import pytest
import torch

from rapidmoe.client import AsyncClient, RequestError
from rapidmoe.weights.bundle import Bundle, write_manifest

from support import tiny
from support.floats import kl, transformers_logits
from support.launch import Server, logits

TOKENS = tiny.make_tokenizer().encode(tiny.noise(700)).ids[:600]  # more than one chunk


def test_more_refinement_comes_closer_to_the_source_and_is_counted_as_asked(client, checkpoint):
    source = transformers_logits(checkpoint, TOKENS[:-1])
    distances = [kl(source, logits(client, TOKENS, refine=refine)) for refine in (0, 0.5, 3)]
    assert distances[0] > 2 * distances[1] > 3 * distances[2]
    assert distances[2] < 0.03
    for refine in (0, 0.2, 0.75, 2, 3):
        for phase in ("prefill", "decode"):
            assert client.score(TOKENS, refine=refine, phase=phase).usage.mean_refined == pytest.approx(
                refine, rel=0.15
            )


def test_scores_follow_from_the_logits(client):
    scores, rows = client.score(TOKENS), torch.tensor(logits(client, TOKENS)).log_softmax(-1)
    assert scores.logits is None
    assert scores.top_tokens == rows.argmax(-1).tolist()
    np.testing.assert_allclose(scores.logprobs, rows[range(599), TOKENS[1:]], atol=1e-5)


def test_decoding_from_the_pages_picks_what_one_parallel_pass_picks(client):
    answer = client.generate(tokens=TOKENS[:500], max_tokens=60, temperature=0, ignore_eos=True).tokens
    assert client.score(TOKENS[:500] + answer).top_tokens[499:] == answer


def test_an_answer_ends_at_a_stop_string_or_the_end_token(client):
    request = {"tokens": [9], "seed": 5, "temperature": 3}
    whole = client.generate(**request, max_tokens=3000, ignore_eos=True)
    ended = client.generate(**request)
    assert (ended.tokens, ended.finish_reason) == (whole.tokens[: whole.tokens.index(0) + 1], "stop")
    stopped = client.generate(**request, ignore_eos=True, stop=whole.text[30:36])
    assert (stopped.text, stopped.finish_reason) == (whole.text[:30], "stop")


def test_a_seed_repeats_an_answer_and_no_seed_does_not(client):
    def answer(**options):
        return client.generate(tokens=[9], max_tokens=20, ignore_eos=True, **options).tokens

    assert answer(seed=1) == answer(seed=1) != answer(seed=2)
    assert answer() != answer()


def test_a_presence_penalty_reaches_the_sampler(client):
    def distinct(**options):
        return len(set(client.generate(tokens=[9], max_tokens=80, temperature=0, ignore_eos=True, **options).tokens))

    assert distinct(presence_penalty=2, frequency_penalty=2) > distinct() + 10


def test_neighbours_and_preemption_change_no_token(bundle):
    """Each request fills the whole KV pool, so they take each other's pages."""
    requests = [
        {"tokens": tiny.random_tokens(5 + 7 * n, n), "seed": n, "refine": n / 4, "ignore_eos": True} for n in range(11)
    ]

    async def together(endpoint):
        async with AsyncClient(endpoint) as client:
            return await asyncio.gather(
                client.score(TOKENS[:150]), *(client.generate(**request) for request in requests)
            )

    with Server(bundle, "--devices", "cpu,cpu", "--context", 320) as server, server.client() as client:
        alone = [client.generate(**request) for request in requests]
        scores, *answers = asyncio.run(together(server.endpoint))
        assert [answer.tokens for answer in answers] == [answer.tokens for answer in alone]
        assert {answer.usage.prompt_tokens + answer.usage.completion_tokens for answer in answers} == {320}
        assert scores.logprobs == client.score(TOKENS[:150]).logprobs
        assert client.status().free_kv_pages == 10


@pytest.fixture(scope="module")
def odd_client(bundle, tmp_path_factory):
    """Its decode phase refines nothing, and token 7's embedding is NaN."""
    copy = shutil.copytree(bundle, tmp_path_factory.mktemp("odd") / "bundle")
    manifest, profile = Bundle(copy).manifest, json.loads((copy / "profile.json").read_text())
    (copy / "profile.json").write_text(json.dumps(profile | {"decode_factor": 1e30}))
    gguf.GGUFReader(copy / "embedding.gguf", "r+").tensors[0].data[7, :2] = 0xFF
    write_manifest(copy, manifest.source, manifest.source_location, manifest.origin, manifest.config)
    with Server(copy, "--refine", 2) as server, server.client() as client:
        yield client


def test_each_row_takes_its_own_phases_thresholds(odd_client):
    prefill = odd_client.score([4, 5, 6, 8], phase="prefill").usage.mean_refined
    assert prefill == pytest.approx(2, rel=0.15)
    assert odd_client.score([4, 5, 6], phase="decode").usage.mean_refined == 0
    mixed = odd_client.generate(tokens=[4, 5, 6], max_tokens=4, temperature=0, ignore_eos=True)
    assert mixed.usage.mean_refined == pytest.approx(prefill / 2)  # three rows of each


def test_a_nan_ends_its_own_request_only(odd_client):
    before = odd_client.score([4] * 40)
    for ask in (lambda: odd_client.generate(tokens=[7] * 64), lambda: odd_client.score([7] * 64)):
        with pytest.raises(RequestError, match="NaN") as caught:
            ask()
        assert caught.value.code == "internal"
    assert odd_client.score([4] * 40) == before
