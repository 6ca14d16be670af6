"""`Server`, as another program uses it."""

import asyncio
import http.client
import json
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pexpect
import psutil
import pytest

from rapidmoe.client import RapidMoEError, RequestError
from rapidmoe.launch import Server

from support import ggufs, parrot, tiny
from support.launch import alive, wait_until

HELLO = [{"role": "user", "content": "Hello"}]


def processes(server):
    with server.client() as client:
        status = client.status()
    return [psutil.Process(pid) for pid in (*(worker.pid for worker in status.workers), status.pid)]


def state_of_caller():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return handlers, signal.pthread_sigmask(signal.SIG_BLOCK, []), os.sched_getaffinity(0), dict(os.environ), sys.stderr


def test_two_servers_share_a_host_and_leave_the_caller_as_it_was(parrot_bundle, monkeypatch):
    monkeypatch.setenv("RAPIDMOE_CONTEXT", "64")
    before = state_of_caller()
    first_cpu, last_cpu = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    first = Server(parrot_bundle, cpus=[first_cpu], api_key="secret", context="1k")
    second = Server(parrot_bundle, cpus=last_cpu, memory="1G", http=0)
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(second.start)
        with first, first.client() as client:
            started.result()
            pool.shutdown()  # The thread that started the second is gone.
            assert state_of_caller() == before
            assert client.generate(messages=HELLO).text == parrot.GREETING
            assert client.status().context == 1024
            assert {tuple(process.cpu_affinity()) for process in processes(first)} == {(first_cpu,)}
            family = processes(first) + processes(second)

    async def ask_second():
        async with second.async_client() as client:
            return await client.status()

    status = asyncio.run(ask_second())
    assert (status.context, status.workers[0].cpus) == (32768, [last_cpu])
    assert re.fullmatch(r"http://127.0.0.1:[1-9]\d+", second.http_url)
    assert second.wait(timeout_s=0) is False
    second.stop()
    assert (second.wait(), second.failure) == (True, None)
    assert not any(map(alive, family))
    assert not any(Path(server.endpoint.removeprefix("ipc://")).exists() for server in (first, second))
    with pytest.raises(RapidMoEError, match="already been started"):
        first.start()


def test_a_death_is_noticed_while_the_caller_does_something_else(parrot_bundle):
    with Server(parrot_bundle) as server, server.client() as client:
        family = processes(server)
        stream = iter(client.stream(tokens=[5], ignore_eos=True))
        next(stream)
        family[0].kill()
        with pytest.raises(RequestError, match="was killed by SIGKILL"):
            list(stream)
        with pytest.raises(RapidMoEError, match="was killed by SIGKILL") as caught:
            server.wait()
        assert server.failure is caught.value
        assert not any(map(alive, family))


@pytest.mark.slow
@pytest.mark.parametrize("error", [None, KeyError()])
def test_leaving_drains_unless_an_error_is_the_reason(parrot_bundle, error):
    server = Server(parrot_bundle, drain_timeout=100, draft="off")
    server.start()
    with server.client() as client, ThreadPoolExecutor(1) as pool:
        stream = client.stream(tokens=[5], ignore_eos=True, max_tokens=30_000 if error else 1000)
        deltas = iter(stream)
        next(deltas)
        rest = pool.submit(list, deltas)
        server.__exit__(error and type(error), error, None)
        if error:
            assert "shutting down" in str(rest.exception())
        else:
            assert rest.result()
            assert stream.completion.finish_reason == "length"


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        ({"contxt": 8}, TypeError, "Did you mean 'context'"),
        ({"chat": True}, TypeError, "no keyword 'chat'"),
        ({"insecure": "no"}, TypeError, "True or False"),
        ({"http": True}, TypeError, "text or numbers"),
        ({"api_key": [None]}, TypeError, "text or numbers"),
        ({"api_key": ""}, RapidMoEError, "is empty"),
        ({"threads": 0}, RapidMoEError, "--threads"),
        ({"memory": "much"}, RapidMoEError, "not a size"),
        ({"cpus": range(99_990, 99_999)}, RapidMoEError, "CPU 99990 is not among"),
        ({"gpus": 0, "devices": ["cpu"]}, RapidMoEError, "not both"),
    ],
)
def test_a_wrong_keyword_is_refused_before_anything_starts(flags, error, message):
    with pytest.raises(error, match=message):
        Server("model", **flags)


def test_a_start_that_fails_raises_its_cause_and_leaves_nothing(parrot_bundle, tmp_path):
    (tmp_path / "settings.toml").write_text('memory = "100M"\nreplicas = 2\ngpus = 1')
    children = psutil.Process().children()
    server = Server(parrot_bundle, config=tmp_path / "settings.toml", devices="cpu")
    with pytest.raises(RapidMoEError, match=r"(?s)does not fit.*Raise --memory by"), server:
        pass
    assert psutil.Process().children() == children
    with pytest.raises(RapidMoEError, match="has not been started"):
        server.client()


def test_on_a_unix_socket_a_proxy_names_the_client(parrot_bundle, tmp_path):
    def cached_tokens(client_host):
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(tmp_path / "http"))
            body = json.dumps({"prompt": [5] * 200, "max_tokens": 1})
            connection.request("POST", "/v1/completions", body, {"x-forwarded-for": client_host})
            return json.load(connection.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Server(parrot_bundle, http=f"ipc://{tmp_path}/http"):
        assert (tmp_path / "http").stat().st_mode & 0o777 == 0o600
        assert cached_tokens("192.0.2.1") == cached_tokens("192.0.2.2") == 0
        assert cached_tokens("192.0.2.1") > 0
    assert not (tmp_path / "http").exists()


@pytest.mark.slow
def test_it_neither_asks_nor_draws_in_the_terminal_and_ends_with_its_program(tmp_path):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 2}
    gguf = ggufs.write_gguf(tiny.write_checkpoint(tmp_path / "in", **sizes), tmp_path / "small.gguf")
    program = f"""
import os, rapidmoe.launch.model.conversion
from rapidmoe.client import RapidMoEError
from rapidmoe.launch import Server
rapidmoe.launch.model.conversion._ASK_ABOVE_S = -1
try:
    Server("{gguf}", recipe="neuron").start()
except RapidMoEError as error:
    print(str(error).endswith("Add --yes to agree."))
server = Server("{gguf}", recipe="neuron", yes=True)
server.start()
print(server.client().status().pid, server.endpoint)
"""
    output = pexpect.spawn(sys.executable, ["-P", "-c", program], timeout=150, encoding="utf-8").read()
    refused, *warnings, last_line = output.splitlines()
    pid, endpoint = last_line.split()
    assert warnings == ["Calibrating on about 32,768 tokens, taken evenly from the text."]
    assert refused == "True"
    assert not Path(endpoint.removeprefix("ipc://")).exists()
    with suppress(psutil.NoSuchProcess):
        coordinator = psutil.Process(int(pid))
        wait_until(lambda: not alive(coordinator))
