"""No request, and no way of not reading its reply, ends the server or holds up another client."""

import asyncio
import json
import resource
import select
import socket
import time
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from rapidmoe.coordinator.connections import Connections
from rapidmoe.coordinator.http.idle import FIRST_REQUEST_S

from support import parrot
from support.launch import wait_until
from support.limits import HELLO, LOOPING, PAST_A_LIMIT, private_bytes, with_properties
from support.wire import Wire


@pytest.fixture
def wire(scripted):
    opened = Wire(scripted.endpoint)
    yield opened
    opened.socket.close()


@pytest.fixture
def coordinator(wire):
    return psutil.Process(wire.ask(op="status")["pid"])


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_while_a_neighbours_stream_goes_on(scripted, wire, coordinator, case):
    fields, complaint = PAST_A_LIMIT[case]
    with scripted.client() as neighbour:
        stream = iter(neighbour.stream(tokens=[5], ignore_eos=True))
        next(stream)
        most_bytes = before_bytes = private_bytes(coordinator)
        wire.send(**{"op": "generate", "messages": HELLO, "max_tokens": 1} | fields())
        while not wire.socket.poll(10):
            most_bytes = max(most_bytes, private_bytes(coordinator))
        refusal = wire.receive()
        assert refusal["code"] == "bad_request"
        assert complaint in refusal["message"]
        assert most_bytes < before_bytes + 200e6
        assert neighbour.status().running == 1
    assert wire.ask(op="generate", messages=HELLO)["text"] == parrot.GREETING


def test_a_body_of_too_many_arrays_is_refused_and_brackets_in_text_do_not_count(scripted):
    arrays = '{"metadata": [' + "[]," * 2_000_000 + "[]]}"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": arrays}}]}
    for body in (arrays, {"messages": [call]}):
        status, reply = scripted.ask("/v1/chat/completions", body)
        assert (status, "200000 lists and maps" in reply["error"]["message"]) == (400, True)
    assert scripted.ask("/v1/completions", {"prompt": "a", "max_tokens": 1, "metadata": '"[' * 300_000})[0] == 200


def test_bodies_that_never_finish_take_a_limited_amount_of_memory(scripted, wire):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 8000000\r\n\r\n"
    with ExitStack() as stack:
        unfinished = [stack.enter_context(socket.create_connection(("127.0.0.1", scripted.port))) for _ in range(18)]
        for connection in unfinished:
            connection.sendall(head + bytes(7_999_999))
        refused, _, _ = select.select(unfinished, [], [], 30)
        assert refused[0].recv(99).split()[1] == b"429"
        assert wire.ask(op="generate", messages=HELLO)["text"] == parrot.GREETING


def test_two_hundred_tools_with_300_kb_of_schemas_pass_every_limit_but_the_context(wire):
    parameters = with_properties(13, "It says what this parameter is for, and it does so at some length, as agents do.")
    tools = [{"name": f"tool{n}", "parameters": parameters, "strict": True} for n in range(200)]
    assert len(json.dumps(tools)) > 300_000
    assert wire.ask(op="generate", messages=HELLO, tools=tools, tool_choice="required")["code"] == "too_long"


def test_requests_that_loop_hold_up_no_other_and_stop_when_their_client_leaves(scripted, wire, coordinator):
    def busy_sandboxes():
        with suppress(psutil.NoSuchProcess):
            return sum(sandbox.status() == psutil.STATUS_RUNNING for sandbox in coordinator.children())

    looper = Wire(scripted.endpoint)
    for index in range(100):  # Run to their limits, these would take most of a minute.
        looper.send(str(index), op="generate", messages=LOOPING)
    wait_until(busy_sandboxes)
    assert wire.ask(op="generate", messages=HELLO)["text"] == parrot.GREETING
    looper.socket.close()
    wait_until(lambda: all(time.sleep(0.1) or busy_sandboxes() == 0 for _ in range(3)), timeout_s=15)


def test_a_host_that_loops_under_many_names_holds_up_no_other_host(scripted):
    path = "/v1/chat/completions"
    with ExitStack() as stack:
        bodies = [{"messages": LOOPING, "user": f"user {number}"} for number in range(80)]
        loopers = [stack.enter_context(closing(scripted.send(path, body))).sock for body in bodies]
        assert scripted.ask(path, {"messages": HELLO, "max_tokens": 1}, from_host="127.0.0.2")[0] == 200
        refused, _, _ = select.select(loopers, [], [], 0)
        assert len(refused) < len(loopers) / 2


def test_a_sandbox_that_is_killed_ends_at_most_its_own_request(wire, coordinator):
    wire.ask(op="generate", messages=HELLO, thinking=False, schema={"type": "string", "minLength": 9999}, stream=True)
    for sandbox in coordinator.children():
        sandbox.kill()
    assert wire.until_done()[-1]["code"] == "internal"
    assert wire.ask(op="generate", messages=HELLO)["text"] == parrot.GREETING


@pytest.mark.floors
@pytest.mark.parametrize("transport", ["zeromq", "http"])
def test_connections_beyond_the_descriptor_limit_are_closed_and_the_others_served(
    scripted, wire, coordinator, transport
):
    limits = coordinator.rlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        coordinator.rlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        stack.callback(coordinator.rlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(300):
            if transport == "http":
                last = stack.enter_context(socket.create_connection(("127.0.0.1", scripted.port)))
            else:
                last = stack.enter_context(socket.socket(socket.AF_UNIX))
                last.connect(scripted.endpoint.removeprefix("ipc://"))
        last.settimeout(FIRST_REQUEST_S / 2)
        assert last.recv(1) == b""
        assert wire.ask(op="generate", messages=HELLO, schema={"const": 7})["text"] == "7"
    wait_until(lambda: coordinator.num_fds() < 100)
    assert scripted.ask("/health")[0] == 200


@pytest.mark.slow
def test_connections_that_never_finish_a_greeting_time_out(scripted):
    with ExitStack() as stack:
        silent, slow = (stack.enter_context(socket.create_connection(("127.0.0.1", scripted.port))) for _ in range(2))
        slow.sendall(b"GET /health HTTP/1.1\r\n")
        zeromq = stack.enter_context(socket.socket(socket.AF_UNIX))
        zeromq.connect(scripted.endpoint.removeprefix("ipc://"))
        for connection in (silent, slow, zeromq):
            connection.settimeout(60)
        assert [len(connection.makefile("rb").read()) for connection in (silent, slow, zeromq)] == [0, 0, 64]


def test_a_web_pages_post_to_the_zeromq_endpoint_is_not_taken_for_a_message(scripted):
    with socket.socket(socket.AF_UNIX) as page:
        page.settimeout(FIRST_REQUEST_S / 2)
        page.connect(scripted.endpoint.removeprefix("ipc://"))
        page.sendall(b"POST / HTTP/1.1\r\n")
        assert len(page.makefile("rb").read()) <= 64


def test_large_replies_are_computed_only_as_fast_as_their_client_reads_them(scripted, wire):
    def scored_rows():
        return wire.ask(op="status")["times"]["prefill"]["rows"] - before

    before = wire.ask(op="status")["times"]["prefill"]["rows"]
    with closing((slow := Wire(scripted.endpoint, rcvhwm=1)).socket):
        for index in range(40):
            slow.send(str(index), op="score", tokens=[4] * 1001, logits=True)
        wait_until(lambda: (rows := scored_rows()) and (time.sleep(0.5) or scored_rows() == rows))
        assert scored_rows() <= 5000
        assert wire.ask(op="score", tokens=[4] * 1001, logits=True)["finish_reason"] == "stop"
        for index in range(8, 40):
            slow.send(str(index), op="cancel")
        replies = {reply["id"]: reply for reply in (slow.receive() for _ in range(40))}
    assert [len(replies[str(index)]["logprobs"]) for index in (*range(8), 39)] == [1000] * 8 + [0]


def test_past_the_limit_on_unread_bytes_the_largest_stalled_reader_is_dropped(tmp_path):
    sizes = [3 << 20, 9 << 20]

    class Talker(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            transport.write(bytes(sizes.pop(0)))
            talkers.append(self)

    async def stall():
        connections = Connections(max_unread_bytes=8 << 20)
        with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX) as listener, ExitStack() as stack:
            tasks = [asyncio.create_task(connections.accept(listener, Talker))]
            tasks.append(asyncio.create_task(connections.drop_stalled()))
            for _ in range(2):
                stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(tmp_path / "s"))
            while not any(closed := [talker.transport.is_closing() for talker in talkers]):
                await asyncio.sleep(0.05)
            return closed

    talkers = []
    assert asyncio.run(stall()) == [False, True]


def test_an_unread_stream_is_packed_once_and_then_costs_nothing(scripted, wire, coordinator):
    with closing((slow := Wire(scripted.endpoint, rcvhwm=1)).socket):
        slow.send(op="generate", tokens=[5], ignore_eos=True, stream=True, logprobs=20, max_tokens=1500)
        wait_until(lambda: wire.ask(op="status")["running"])
        wait_until(lambda: time.sleep(0.1) or not wire.ask(op="status")["running"])
        before_s = sum(coordinator.cpu_times()[:2])
        time.sleep(1)
        assert sum(coordinator.cpu_times()[:2]) - before_s < 0.1
        *deltas, done = slow.until_done()
    assert len(deltas) < 1500
    assert [drawn for delta in deltas for drawn in delta["logprobs"]] == done["logprobs"]
