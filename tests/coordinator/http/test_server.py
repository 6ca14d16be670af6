"""HTTP itself: bad bytes, slow and vanished clients, health and metrics."""

import json
import socket
import time
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import parrot
from support.launch import wait_until

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
ENDLESS = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True}


@pytest.mark.floors
@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/messages/count_tokens"]
)
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"a": "\xff"}',
        b'{"a": "\\ud800"}',
        b'{"a":' * 99_999,
        b'{"messages": 5, "prompt": 5}',
    ],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_makes_no_sense_gets_an_error_in_its_apis_shape(server, path, body):
    status, reply = server.ask(path, body)
    assert (status, reply["error"]["type"], "type" in reply) == (400, "invalid_request_error", "messages" in path)


def test_wrong_routes_huge_bodies_and_garbage_end_only_their_own_connections(server):
    assert [server.ask(path)[0] for path in ("/v1/embeddings", "/v1/messages")] == [404, 405]
    post = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    for sent, status in [
        (post + b"Content-Length: 9000000\r\n\r\n{", b"413"),
        (post + b"Transfer-Encoding: chunked\r\n\r\n800001\r\n" + bytes(0x800001), b"413"),
        (b"\x00\xff garbage\r\n\r\n", b"400"),
    ]:
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as raw:
            raw.sendall(sent)
            assert raw.recv(99).split()[1] == status
    with socket.create_connection(("127.0.0.1", server.port)) as unfinished:
        unfinished.sendall(post + b"Content-Length: 99\r\n\r\n{")
        assert server.ask("/health") == (200, {"status": "ok"})
    assert server.ask("/v1/completions", {"prompt": "a"})[0] == 200
    assert "Traceback" not in server.log


def test_half_a_surrogate_pair_and_other_servers_ways_to_say_off_are_taken(scripted):
    body = {
        "messages": [{"role": "user", "content": "cut \ud83d"}],
        "top_k": -1,
        "max_tokens": -1,
        "stop": "",
        "top_p": 0,
    }
    assert scripted.ask("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == parrot.GREETING


def test_a_body_from_a_file_with_a_bom_and_crlf_is_read_like_a_clean_one(scripted):
    body = json.dumps(HELLO, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert scripted.ask("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == parrot.GREETING


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_has_its_work_cancelled(server, client, stream):
    before = client.status().times["decode"].rows
    with closing(server.send("/v1/completions", ENDLESS | {"stream": stream})):
        wait_until(lambda: client.status().running)
    wait_until(lambda: not client.status().running)
    assert client.status().times["decode"].rows - before < 2000


@pytest.mark.slow
def test_a_reader_that_stalls_holds_nobody_up_and_gets_everything(scripted):
    """Its logprobs make megabytes, far more than the sockets hold."""
    asked = HELLO | {"max_tokens": 5000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "stream": True}
    with closing(scripted.send("/v1/chat/completions", asked)) as slow, scripted.client() as neighbour:
        wait_until(lambda: neighbour.status().running)
        assert neighbour.generate(**HELLO).text == parrot.GREETING
        wait_until(lambda: time.sleep(0.2) or not neighbour.status().running)
        *chunks, done = (line.removeprefix(b"data: ") for line in slow.getresponse().read().split(b"\n\n")[:-1])
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks[1:]]
    assert (done, choices[-1]["finish_reason"]) == (b"[DONE]", "length")
    assert len(choices) < sum(len(choice["logprobs"]["content"]) for choice in choices) == 5000


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "http://[::1]:3000", "host": "LOCALHOST:80"}, 200),
        ({"origin": "https://localhost.example"}, 403),
        ({"origin": "http://localhost@page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://[bad"}, 403),
        ({"host": "page.example:8000"}, 403),
        ({"host": "page.example", "origin": "http://page.example"}, 403),
        ({"host": "203.0.113.7"}, 403),
    ],
)
def test_without_a_key_only_pages_from_this_machine_may_call(server, headers, status):
    body = {"prompt": "a", "max_tokens": 1}
    with closing(server.send("/v1/completions", body, headers | {"content-type": "text/plain"})) as connection:
        reply = connection.getresponse()
        assert reply.status == status
        assert reply.getheader("access-control-allow-origin") == (headers["origin"] if status == 200 else None)
        assert status == 200 or "--allow-" in json.load(reply)["error"]["message"]
    assert server.ask("/v1/models", headers=headers)[0] == status


def test_allow_origin_and_allow_host_name_exceptions(scripted, server):
    headers = {"origin": "https://app.example", "host": "llm.example:8000"}
    assert [each.ask("/v1/models", headers=headers)[0] for each in (scripted, server)] == [200, 403]
    assert scripted.ask("/v1/models", headers={"origin": "http://app.example"})[0] == 403


def test_a_prefix_is_shared_only_within_one_host_and_one_user_or_salt(server):
    def cached_tokens(host="127.0.0.1", headers=None, **fields):
        body = {"prompt": [31, 41, 59] * 20, "max_tokens": 1, **fields}
        _, reply = server.ask("/v1/completions", body, headers, from_host=host)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    scopes = [
        {"user": "ann"},
        {"user": "bob"},
        {},
        {"cache_salt": "ann"},
        {"user": "ann", "cache_salt": "team"},
        {"safety_identifier": "cy"},
        {"user": "ann", "host": "127.0.0.2"},
    ]
    assert [cached_tokens(**scope) for scope in scopes] == [0] * len(scopes)
    assert [cached_tokens(**scope) for scope in scopes] == [32] * len(scopes)
    assert cached_tokens(user="bob", cache_salt="team") == 32
    assert cached_tokens(user="ann", cache_prompt=False) == 0
    assert cached_tokens(user="dee", host="127.0.0.2") == 0
    assert cached_tokens(user="dee", headers={"x-forwarded-for": "127.0.0.2"}) == 0


def test_the_models_own_sampling_settings_are_the_defaults(scripted):
    """Its generation_config.json has a `top_k` of 1, under which no temperature matters."""

    def answer(**fields):
        body = HELLO | {"temperature": 100, "max_tokens": 20, "seed": 0} | fields
        return scripted.ask("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]

    assert [answer(**fields) == parrot.GREETING for fields in ({}, {"top_k": 0}, {"top_k": -1})] == [True, False, False]


def test_a_seed_of_minus_one_is_random(server):
    body = {"prompt": "a", "max_tokens": 20, "temperature": 5, "ignore_eos": True, "seed": -1}
    assert len({server.ask("/v1/completions", body)[1]["choices"][0]["text"] for _ in range(5)}) == 5


@pytest.mark.parametrize(
    ("in_message", "in_body"),
    [({"prefix": True}, {}), ({"partial": True}, {}), ({}, {"continue_final_message": True})],
)
def test_a_last_message_from_the_assistant_is_continued_on_request(scripted, in_message, in_body):
    messages = [*HELLO["messages"], {"role": "assistant", "content": "Hi ", **in_message}]
    _, reply = scripted.ask("/v1/chat/completions", {"messages": messages, **in_body})
    assert reply["choices"][0]["message"]["content"] == "there."


def test_metrics_count_requests_of_both_transports(server, client):
    def samples():
        families = text_string_to_metric_families(server.ask("/metrics")[1])
        return {(s.name.removeprefix("rapidmoe_"), *s.labels.values()): s.value for f in families for s in f.samples}

    before = samples()
    client.generate(tokens=[8] * 40, max_tokens=5, ignore_eos=True)
    server.ask("/v1/completions", ENDLESS | {"prompt": [8] * 40, "max_tokens": 7})
    server.ask("/v1/completions", {"prompt": [8] * 5000})
    after = samples()
    expected = {
        ("requests_total", "length"): 2,
        ("requests_total", "too_long"): 1,
        ("tokens_total", "prompt"): 80,
        ("tokens_total", "cached"): 32,
        ("tokens_total", "completion"): 12,
        ("ttft_seconds_count",): 2,
        ("tpot_seconds_count",): 10,
        ("steps_total", "decode"): 10,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert (after["ready",], after["running",], after["free_kv_pages",]) == (1, 0, 128)
