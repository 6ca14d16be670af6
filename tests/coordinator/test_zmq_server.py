"""The wire, spoken with nothing but pyzmq and msgpack."""

import os
import random
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import psutil
import pytest
import zmq

from rapidmoe.coordinator.service import MAX_OPEN_PER_CLIENT

from support import parrot, tiny
from support.launch import Launcher, wait_until
from support.wire import Wire

EXAMPLE = Path(__file__).parents[2] / "examples/zeromq_client.py"
WITHOUT_RAPIDMOE = "import runpy, sys; sys.modules['rapidmoe'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0])"
HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"op": "generate", "tokens": [5], "ignore_eos": True, "stream": True}


@pytest.fixture
def wire(server):
    opened = Wire(server.endpoint)
    yield opened
    assert opened.ask(request_id="last", op="status")["id"] == "last", "a request had more than one ending"
    opened.socket.close()


def test_status_lists_every_worker(wire):
    reply = wire.ask(op="status")
    assert (reply["id"], reply["type"], reply["ready"], reply["model"]) == ("a", "done", True, "tiny")
    assert [worker["role"] for worker in reply["workers"]] == ["gpu", "gpu", "cpu"]
    first, second, cpu = (worker["layers"] for worker in reply["workers"])
    assert first + second == cpu == list(range(tiny.LAYERS))


def test_streamed_deltas_join_to_the_same_done_as_without_streaming(wire):
    request = {"op": "generate", "prompt": "the river", "max_tokens": 40, "seed": 3, "ignore_eos": True}
    wire.send(**request, stream=True)
    *deltas, done = wire.until_done()
    assert done == wire.ask(**request)
    assert "".join(delta["text"] for delta in deltas) == done["text"] == tiny.make_tokenizer().decode(done["tokens"])
    assert [token for delta in deltas for token in delta["tokens"]] == done["tokens"]
    assert done["finish_reason"] == "length"
    assert done["usage"] == {
        "prompt_tokens": len(tiny.make_tokenizer().encode("the river").ids),
        "completion_tokens": 40,
        "cached_tokens": 0,
        "mean_refined": pytest.approx(tiny.TOP_K / 4, rel=0.25),
        "expert_hit_rate": 1.0,
    }


@pytest.mark.parametrize(
    ("fields", "code", "complaint"),
    [
        ({"op": "dance"}, "bad_request", "dance"),
        ({}, "bad_request", "`op`"),
        ({"op": "status", "v": 2}, "bad_request", "speaks version 1"),
        ({"op": "status", "colour": 1}, "bad_request", "unknown field `colour`"),
        ({"op": "generate"}, "bad_request", "exactly one of"),
        ({"op": "generate", "prompt": "a", "tokens": [1]}, "bad_request", "exactly one of"),
        ({"op": "generate", "prompt": ""}, "bad_request", "empty"),
        ({"op": "generate", "prompt": 5}, "bad_request", "prompt"),
        ({"op": "generate", "messages": [{"role": "king", "content": ""}]}, "bad_request", "role"),
        ({"op": "generate", "tokens": [tiny.VOCAB]}, "bad_request", "outside the vocabulary of 333"),
        ({"op": "generate", "tokens": [-1]}, "bad_request", "tokens"),
        ({"op": "generate", "tokens": [1], "max_tokens": -2}, "bad_request", "max_tokens"),
        ({"op": "generate", "tokens": [1], "temperature": float("nan")}, "bad_request", "temperature"),
        ({"op": "generate", "tokens": [1], "refine": float("nan")}, "bad_request", "refine"),
        ({"op": "generate", "tokens": [1], "refine": 6.5}, "bad_request", "from 0 to 6"),
        ({"op": "generate", "tokens": [1], "stop": [""]}, "bad_request", "stop"),
        ({"op": "generate", "tokens": [1] * 4096}, "too_long", "prompt is too long: 4096 tokens > 4095 maximum"),
        ({"op": "generate", "prompt": "a b " * 5000}, "too_long", "context length is 4096"),
        ({"op": "generate", "tokens": [1], "thinking": False}, "bad_request", "go with `messages`"),
        ({"op": "generate", "messages": HELLO, "template_kwargs": {"tools": []}}, "bad_request", "sets `tools` itself"),
        ({"op": "generate", "messages": HELLO, "tools": [{"name": "a"}]}, "bad_request", "no known format"),
        ({"op": "generate", "messages": HELLO, "tool_choice": "required"}, "bad_request", "not in `tools`"),
        ({"op": "generate", "tokens": [1], "schema": {"type": "colour"}}, "bad_request", "cannot be enforced"),
        ({"op": "generate", "tokens": [1], "schema": {"const": b"x"}}, "bad_request", "plain JSON"),
        ({"op": "score", "tokens": [1] * 4097}, "too_long", "4097 tokens"),
        ({"op": "score", "tokens": [1]}, "bad_request", "tokens"),
        ({"op": "score", "tokens": [1, 2], "phase": "later"}, "bad_request", "phase"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(wire, fields, code, complaint):
    reply = wire.ask(**fields)
    assert (reply["id"], reply["type"], reply["code"]) == ("a", "error", code)
    assert complaint in reply["message"]


def test_the_largest_numbers_that_the_wire_carries_are_served(wire):
    most = 2**64 - 1
    reply = wire.ask(op="generate", tokens=[4] * 4095, seed=most, top_k=most, max_tokens=most, top_p=1e-300, min_p=1)
    assert len(reply["tokens"]) == 1


def test_malformed_frames_get_errors_and_leave_a_neighbours_answer_alone(server, wire):
    request = {**LONG, "max_tokens": 300, "seed": 1}
    expected, neighbour, rng = wire.ask(**request | {"stream": False}), Wire(server.endpoint), random.Random(0)
    neighbour.send(**request)
    valid = msgpack.packb({"v": 1, "id": "a", "op": "status"})
    frames = [
        b"",
        b"\xc1",
        b"\x91" * 5000,
        b"\xdd\xff\xff\xff\xff",
        b"\x81\x01\x02",
        b"\xa1\xff",
        valid[:-2],
        valid * 2,
    ]
    frames += [msgpack.packb({"v": 1, "id": 7, "op": "status"}), msgpack.packb({b"id": "a"})]
    frames += [rng.randbytes(rng.randint(1, 60)) for _ in range(200)]
    for message in [[frame] for frame in frames] + [[b"", valid]]:
        wire.socket.send_multipart(message)
        reply = wire.receive()
        assert (reply["id"], reply["type"], reply["code"]) == (None, "error", "bad_request")
    assert neighbour.until_done()[-1] == expected


def test_a_huge_frame_closes_only_its_own_connection(server, wire):
    greedy = Wire(server.endpoint)
    monitor = greedy.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    greedy.socket.send(bytes(9 << 20))
    assert monitor.poll(30_000)
    assert wire.ask(op="status")["ready"]


def test_cancel_ends_its_own_connections_request_and_frees_its_pages(server, wire):
    other = Wire(server.endpoint)
    other.send(**LONG, max_tokens=400)
    wire.ask(**LONG)
    wire.send(op="cancel")
    done = wire.until_done()[-1]
    wire.send(op="cancel")  # too late: no reply
    assert done["finish_reason"] == "cancelled"
    assert 0 < done["usage"]["completion_tokens"] == len(done["tokens"]) < 4000
    assert other.until_done()[-1]["finish_reason"] == "length"
    status = wire.ask(op="status")
    assert (status["running"], status["free_kv_pages"]) == (0, status["kv_pages"])


def test_a_score_can_be_cancelled(wire):
    wire.send(op="score", tokens=[4] * 4096)
    reply = wire.ask(op="cancel")
    assert reply["finish_reason"] == "cancelled"
    assert len(reply["logprobs"]) < 4095


@pytest.mark.parametrize("fields", [{"op": "status"}, {"op": "cancel", "colour": 1}])
def test_a_refusal_never_passes_for_the_end_of_an_open_request(wire, fields):
    wire.send(**LONG | {"stream": False})
    refusal = wire.ask(**fields)
    assert (refusal["id"], refusal["code"]) == (None, "bad_request")
    assert "'a' is still open" in refusal["message"]
    assert wire.ask(op="cancel")["finish_reason"] == "cancelled"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_has_its_work_cancelled(server, wire, stream):
    leaver = Wire(server.endpoint)
    leaver.send(**LONG | {"stream": stream})
    wait_until(lambda: wire.ask(op="status")["running"])
    leaver.socket.close()
    free = []
    wait_until(lambda: free.append((status := wire.ask(op="status"))["free_kv_pages"]) or not status["running"])
    assert min(free) > 64  # of 128: it never came near the end of its context


def test_requests_that_are_read_after_their_client_has_left_are_not_run(server, wire):
    before, leaver = wire.ask(op="status")["times"]["decode"]["rows"], Wire(server.endpoint, linger=5000)
    for index in range(20):
        leaver.send(str(index), **LONG | {"stream": False}, max_tokens=200)
    leaver.socket.close()
    wait_until(lambda: time.sleep(0.3) or not (status := wire.ask(op="status"))["running"] + status["waiting"])
    assert wire.ask(op="status")["times"]["decode"]["rows"] - before < 1000


def test_a_prompt_of_megabytes_is_refused_without_being_tokenized_whole(wire):
    coordinator = psutil.Process(wire.ask(op="status")["pid"])
    before = coordinator.memory_info().rss
    assert wire.ask(op="generate", prompt="1 2," * 2_000_000)["code"] == "too_long"
    assert wire.ask(op="generate", messages=[{"role": "user", "content": ""}] * 100_000)["code"] == "too_long"
    assert coordinator.memory_info().rss < before + 200e6


def test_thousands_of_requests_sent_before_any_is_read_are_all_answered(wire):
    for index in range(9000):
        wire.send(str(index), op="status")
    assert [wire.receive()["id"] for _ in range(9000)] == list(map(str, range(9000)))


def test_overload_is_refused_first_to_the_client_that_causes_it_and_every_request_ends_once(server, wire):
    other = Wire(server.endpoint)
    for flooder, count, refused in ((wire, 200, 8), (other, 70, 6)):
        for index in range(count):
            flooder.send(str(index), op="generate", tokens=[5] * 2000, ignore_eos=True)
        refusals = [flooder.receive() for _ in range(refused)]
        assert [(reply["id"], reply["code"]) for reply in refusals] == [
            (str(index), "overloaded") for index in range(count - refused, count)
        ]
    assert server.ask("/v1/completions", {"prompt": "a", "stream": True})[0] == 429
    for flooder, count in ((other, 64), (wire, 192)):
        for index in range(count):
            flooder.send(str(index), op="cancel")
        replies = [flooder.receive() for _ in range(count)]
        assert sorted(int(reply["id"]) for reply in replies) == list(range(count))
        assert {reply["finish_reason"] for reply in replies} == {"cancelled"}


@pytest.mark.slow
def test_a_reader_that_stalls_for_20000_tokens_gets_all_its_text_and_every_done(scripted):
    slow, names = Wire(scripted.endpoint, rcvhwm=1), [f"{index:0200}" for index in range(32)]
    for name in names:
        slow.send(name, **LONG, max_tokens=625)
    with scripted.client() as neighbour:
        wait_until(lambda: neighbour.status().running)
        assert neighbour.generate(messages=HELLO).text == parrot.GREETING
        wait_until(lambda: time.sleep(0.2) or not neighbour.status().running)
    replies = [reply for _ in names for reply in slow.until_done()]
    assert len(replies) < 10_000
    for name in names:
        *deltas, done = (reply for reply in replies if reply["id"] == name)
        assert [token for delta in deltas for token in delta["tokens"]] == done["tokens"]
        assert ("".join(delta["text"] for delta in deltas), len(done["tokens"])) == (done["text"], 625)


def test_a_key_guards_both_transports_and_the_example_client_works_with_it_over_tcp(parrot_bundle):
    with Launcher(
        parrot_bundle, "--api-key", "sésame", "--api-key", "other key", bind="tcp://127.0.0.1:0", http=True
    ) as server:
        wire = Wire(server.endpoint)
        assert wire.ask(op="status")["code"] == wire.ask(op="status", key="guess")["code"] == "unauthorized"
        with server.client(api_key="sésame") as client:
            assert client.status().ready

        def example(endpoint, key):
            call = [sys.executable, "-c", WITHOUT_RAPIDMOE, EXAMPLE, endpoint, "Hello"]
            return subprocess.run(call, capture_output=True, text=True, env=os.environ | {"RAPIDMOE_API_KEY": key})

        assert example(server.endpoint, "sésame").stdout == parrot.GREETING + "\n"
        assert "unauthorized" in example(server.endpoint, "guess").stderr

        body = {"messages": HELLO, "max_tokens": 1}
        for path in ("chat/completions", "completions", "messages", "messages/count_tokens"):
            assert server.ask(f"/v1/{path}", body, {"x-api-key": "guess"})[0] == 401
        assert [server.ask(path, body)[0] for path in ("/tokenize", "/detokenize", "/apply-template")] == [401] * 3
        for path in ("/v1/models", "/v1/models/a", "/tokenizer_info", "/metrics"):
            assert server.ask(path)[0] == 401
        assert server.ask("/health")[0] == 200
        assert server.ask("/v1/chat/completions", body, {"authorization": "Bearer sésame".encode()})[0] == 200
        assert server.ask("/v1/messages", body, {"x-api-key": "sésame".encode()})[0] == 200

        refusal = "from localhost: {}unauthorized (the API key is missing or wrong)"
        wait_until(lambda: f"GET /metrics {refusal.format('401 ')}" in server.log)
        assert server.log.count(f"ZeroMQ status {refusal.format('')}") == 2
        assert "guess" not in server.log

        # A stored response is private to its key.
        mine = {"x-api-key": "sésame".encode()}
        stored = "/v1/responses/" + server.ask("/v1/responses", {"input": "the", "max_tokens": 1}, mine)[1]["id"]
        statuses = [server.ask(stored, None, headers)[0] for headers in (mine, {"x-api-key": "other key"}, {})]
        assert statuses == [200, 404, 401]

        # A prefix is shared between the transports, but only within one key.
        def cached_over_http(key, tokens):
            _, reply = server.ask("/v1/completions", {"prompt": tokens, "max_tokens": 1}, {"x-api-key": key.encode()})
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        def cached_over_zeromq(key, tokens):
            return wire.ask(op="generate", tokens=tokens, max_tokens=1, key=key)["usage"]["cached_tokens"]

        for token, second in ((7, cached_over_http), (8, cached_over_zeromq)):
            assert cached_over_zeromq("sésame", [token] * 100) == 0
            assert second("other key", [token] * 100) == 0
            assert second("sésame", [token] * 100) > 0

        # One key's full quota leaves the other's alone, even on the same connection or from the same host.
        half = {"n": MAX_OPEN_PER_CLIENT // 2, "max_tokens": 30_000, "ignore_eos": True}
        flood = [server.send("/v1/completions", {"prompt": [5], **half}, mine) for _ in range(2)]
        wait_until(lambda: server.ask("/tokenize", {"content": "a"}, mine)[0] == 429)
        assert server.ask("/tokenize", {"content": "a"}, {"x-api-key": "other key"})[0] == 200
        for connection in flood:
            connection.close()
        wait_until(lambda: server.log.count("/v1/completions from localhost: disconnected") == 2)
        wait_until(lambda: not wire.ask(op="status", key="sésame")["running"])
        for request_id in ("first", "second"):
            wire.send(request_id, op="generate", tokens=[5], key="sésame", **half)
        assert wire.ask(op="tokenize", prompt="a", key="sésame")["code"] == "overloaded"
        assert wire.ask(op="tokenize", prompt="a", key="other key")["type"] == "done"
        wire.socket.close()

        children = server.process.children(recursive=True)
        for shown in [server.log, *(" ".join(child.cmdline()) for child in children)]:
            assert "sésame" not in shown
