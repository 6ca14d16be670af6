"""One test for each way to die."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from rapidmoe.client import Client, RequestError

from support.launch import BIN, Launcher, alive, refused, wait_until

ENDLESS = {"tokens": [5], "ignore_eos": True}
SOON_S = 40  # room for a machine that stalls, and less than any timeout that could pass for the right cause
HANGING = {"PYTHONPATH": str(Path(__file__).parents[2] / "support/hanging")}
NEVER_READY = HANGING | {"NEVER_LOADS": "Model worker 0"}
STOPPED = r" \(pid \d+\) was stopped by a signal"
STALLED = r" \(pid \d+\) has made no progress for \d+ s"


def member(server, name):
    if name == "the launcher":
        return server.process
    return wait_until(lambda: [child for child in server.process.children() if name in child.cmdline()])[0]


def trouble(server):
    status, body = server.ask("/health")
    assert status == (503 if "cause" in body else 200)
    return body.get("cause", "")


def assert_nothing_is_left(server, family, shared_before):
    wait_until(lambda: not any(map(alive, family)), SOON_S)
    assert list(server.folder.iterdir()) == []
    assert set(Path("/dev/shm").iterdir()) <= shared_before
    assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "told", "status"),
    [
        ("Model worker 0", signal.SIGKILL, r"Model worker 0 \(pid \d+\) was killed by SIGKILL", 1),
        pytest.param(
            "Model worker 1",
            signal.SIGSEGV,
            r"Model worker 1 \(pid \d+\) was killed by SIGSEGV",
            1,
            marks=pytest.mark.sweep,
        ),
        ("CPU worker 0", signal.SIGKILL, r"CPU worker 0 \(pid \d+\) was killed by SIGKILL", 1),
        ("the coordinator", signal.SIGKILL, "coordinator died", 1),
        ("the launcher", signal.SIGKILL, "the launcher died", -signal.SIGKILL),
        ("the launcher", signal.SIGTERM, "shutting down", 0),
        ("the launcher", signal.SIGINT, "shutting down", 130),
        ("Model worker 1", signal.SIGSTOP, "Model worker 1" + STOPPED, 1),
        pytest.param("CPU worker 0", signal.SIGSTOP, "CPU worker 0" + STOPPED, 1, marks=pytest.mark.sweep),
        ("the coordinator", signal.SIGSTOP, "the coordinator" + STOPPED, 1),
        ("Model worker 1", signal.SIGUSR2, "Model worker 1" + STALLED, 1),
        ("CPU worker 0", signal.SIGUSR2, "CPU worker 0" + STALLED, 1),
    ],
)
def test_a_death_or_hang_ends_every_request_names_its_cause_and_leaves_nothing(
    parrot_bundle, victim, number, told, status
):
    shared_before = set(Path("/dev/shm").iterdir())
    flags = "--devices", "cpu,cpu", "--drain-timeout", 0.2, "--hang-timeout", 5 if number == signal.SIGUSR2 else 60
    with (
        Launcher(parrot_bundle, *flags, "--kv-tokens", "32k", http=True, env=HANGING) as server,
        server.client() as first,
        server.client() as second,
    ):
        family = [server.process, *server.process.children()]
        streams = [iter(client.stream(**ENDLESS)) for client in (first, first, second)]
        for stream in streams:
            next(stream)
        body = {"prompt": [5], "ignore_eos": True, "max_tokens": 30_000, "stream": True}
        over_http = server.send("/v1/completions", body).getresponse()
        streams.append(iter(second.stream(tokens=[6] * 32760)))  # queued: it needs the whole KV pool
        wait_until(lambda: first.status().waiting)
        assert not trouble(server)
        member(server, victim).send_signal(number)
        if number in (signal.SIGSTOP, signal.SIGUSR2) and "worker" in victim:
            wait_until(lambda: re.match(told, trouble(server)), SOON_S)
        signalled = time.monotonic()
        for stream in streams:
            with pytest.raises(RequestError, match=told) as caught:
                list(stream)
            assert caught.value.code == "worker_died"
        assert time.monotonic() - signalled < SOON_S
        if told != "coordinator died":
            assert re.search(told, over_http.read().decode().splitlines()[-2])
        assert server.process.wait(SOON_S) == status
        assert status != 1 or f"Error: {victim} (pid" in server.log
        assert_nothing_is_left(server, family, shared_before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number"),
    [
        ("Model worker 1", signal.SIGKILL),
        ("CPU worker 0", signal.SIGSTOP),
        ("the coordinator", signal.SIGKILL),
        ("the launcher", signal.SIGKILL),
        ("the launcher", signal.SIGSTOP),
        pytest.param("Model worker 1", signal.SIGSTOP, marks=pytest.mark.sweep),
        pytest.param("CPU worker 0", signal.SIGKILL, marks=pytest.mark.sweep),
        pytest.param("the coordinator", signal.SIGSTOP, marks=pytest.mark.sweep),
    ],
)
def test_a_death_or_stop_while_loading_leaves_nothing_either(bundle, victim, number):
    shared_before = set(Path("/dev/shm").iterdir())
    with (
        Launcher(bundle, "--devices", "cpu,cpu", http=True, wait=False, env=NEVER_READY) as server,
        server.client(connect_timeout_s=60) as client,
    ):
        member(server, "the coordinator")
        assert not client.status().ready
        with pytest.raises(RequestError) as caught:
            client.generate(**ENDLESS)
        assert (caught.value.code, server.ask("/v1/completions", {"prompt": "a"})[0]) == ("loading", 503)
        assert "loading" in trouble(server)
        family = [server.process, *server.process.children()]
        member(server, victim).send_signal(number)
        if (victim, number) == ("the launcher", signal.SIGSTOP):
            wait_until(lambda: "the launcher is stopped" in trouble(server), SOON_S)
            for child in family[1:]:
                child.suspend()  # so that none could see its lifeline close
            server.process.kill()
        assert server.process.wait(SOON_S) != 0
        assert victim == "the launcher" or f"Error: {victim} (pid" in server.log
        assert_nothing_is_left(server, family, shared_before)


@pytest.mark.slow
def test_a_worker_that_hangs_while_idle_is_named_as_soon_as_it_is_needed(parrot_bundle):
    with Launcher(parrot_bundle, "--devices", "cpu,cpu", "--hang-timeout", 3, env=HANGING) as server:
        member(server, "Model worker 1").send_signal(signal.SIGUSR2)
        with server.client() as client, pytest.raises(RequestError, match="Model worker 1" + STALLED):
            client.generate(**ENDLESS)


@pytest.mark.slow
def test_a_load_that_hangs_is_given_up_and_named(parrot_bundle):
    with Launcher(parrot_bundle, "--hang-timeout", 3, wait=False, env=NEVER_READY) as server:
        assert server.process.wait(90) == 1
        assert re.search(f"Error: Model worker 0{STALLED} while loading", server.log)


@pytest.mark.slow
def test_a_stopped_launcher_fails_the_health_check_but_no_request_and_then_goes_on(parrot_bundle):
    with Launcher(parrot_bundle, "--hang-timeout", 4, http=True) as server, server.client() as client:
        next(deltas := iter(stream := client.stream(**ENDLESS)))
        server.process.suspend()
        wait_until(lambda: "the launcher is stopped" in trouble(server), SOON_S)
        assert len(client.generate(**ENDLESS, max_tokens=5).tokens) == 5
        server.process.resume()
        wait_until(lambda: not trouble(server), SOON_S)
        stream.cancel()
        list(deltas)
        assert (stream.completion.finish_reason, server.process.poll()) == ("cancelled", None)


def test_sigterm_lets_open_requests_end_and_refuses_new_ones(parrot_bundle):
    with Launcher(parrot_bundle, "--drain-timeout", 100, http=True) as server, server.client() as client:
        next(deltas := iter(stream := client.stream(**ENDLESS)))
        body = {"prompt": [5], "ignore_eos": True, "max_tokens": 2000}
        over_http = server.send("/v1/completions", body)
        wait_until(lambda: client.status().running == 2)
        server.process.terminate()
        wait_until(lambda: "shutting down" in trouble(server))
        with pytest.raises(RequestError, match="shutting down") as caught:
            client.generate(**ENDLESS)
        assert caught.value.retryable
        stream.cancel()
        list(deltas)
        assert stream.completion.finish_reason == "cancelled"
        assert json.load(over_http.getresponse())["usage"]["completion_tokens"] == 2000
        assert server.process.wait(SOON_S) == 0  # long before the drain's time is up
        assert all(line.startswith(("launcher: ", "the coordinator: ")) for line in server.log.splitlines())


def is_draining(client):
    try:
        client.generate(**ENDLESS, max_tokens=1)
    except RequestError as error:
        return "shutting down" in str(error)
    return False


def test_a_server_whose_terminal_has_closed_serves_on_and_drains_on_sighup(parrot_bundle, tmp_path):
    """Every write to the log fails from the start. The node does not exist, so the workers have warnings to write."""
    node = {"id": 4000, "cpus": [min(os.sched_getaffinity(0))], "memory_bytes": 2**34}
    (tmp_path / "host.json").write_text(json.dumps({"nodes": [node], "free_bytes": 2**34}))
    window, terminal = pty.openpty()
    os.close(window)
    endpoint = f"ipc://{tmp_path}/s"
    command = [BIN / "rapidmoe-launch", "--model", parrot_bundle, "--bind", endpoint, "--drain-timeout", "100"]
    command += ["--topology", tmp_path / "host.json"]
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    try:
        with Client(endpoint, connect_timeout_s=SOON_S) as client:
            wait_until(lambda: client.status().ready)
            assert len(client.generate(**ENDLESS, max_tokens=200).tokens) == 200
            next(deltas := iter(stream := client.stream(**ENDLESS, max_tokens=30_000)))
            process.send_signal(signal.SIGHUP)  # the shell's
            wait_until(lambda: is_draining(client))
            process.send_signal(signal.SIGHUP)  # the kernel's
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            stream.cancel()
            list(deltas)
            assert stream.completion.finish_reason == "cancelled"
        assert process.wait(SOON_S) == 0
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("name", ["layer-005.gguf", "residual-002.gguf", "tokenizer.json"])
@pytest.mark.slow
def test_a_flipped_bit_in_any_processs_file_stops_the_launch(bundle, tmp_path, name):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    data = bytearray((copy / name).read_bytes())
    data[len(data) // 2] ^= 4
    (copy / name).write_bytes(data)
    with Launcher(copy, "--devices", "cpu,cpu", wait=False) as server:
        assert server.process.wait(90) == 1
        assert f"is damaged: {name} does not match its checksum" in server.log
        assert "Traceback" not in server.log
        assert list(server.folder.iterdir()) == []


def test_a_second_launch_on_an_endpoint_is_refused_and_the_first_goes_on(server, client, bundle):
    assert "already in use" in refused("rapidmoe-launch", "--model", bundle, "--bind", server.endpoint)
    assert "Choose another --http" in refused("rapidmoe-launch", "--model", bundle, "--http", server.port)
    with server.client() as fresh:
        assert fresh.status().ready
    assert Path(server.endpoint.removeprefix("ipc://")).stat().st_mode & 0o777 == 0o600


def test_the_socket_of_a_server_that_was_killed_outright_is_reclaimed(bundle, tmp_path):
    os.mknod(tmp_path / "s", 0o140600)
    with Launcher(bundle, bind=f"ipc://{tmp_path}/s") as server, server.client() as client:
        assert client.status().ready
