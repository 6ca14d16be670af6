"""One test for each way to die."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

from rapidmoe.client import RequestError

from support.launch import Server, alive, refused, wait_until

ENDLESS = {"tokens": [5], "ignore_eos": True}


def member(server, name):
    if name == "the launcher":
        return server.process
    return wait_until(lambda: [child for child in server.process.children() if name in child.cmdline()])[0]


def assert_nothing_is_left(server, family, shared_before):
    wait_until(lambda: not any(map(alive, family)), 5)
    assert list(server.folder.iterdir()) == []
    assert set(Path("/dev/shm").iterdir()) <= shared_before
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("victim", "number", "told", "status"),
    [
        ("GPU worker 0", signal.SIGKILL, r"GPU worker 0 \(pid \d+\) was killed by SIGKILL", 1),
        ("GPU worker 1", signal.SIGSEGV, r"GPU worker 1 \(pid \d+\) was killed by SIGSEGV", 1),
        ("CPU worker 0", signal.SIGKILL, r"CPU worker 0 \(pid \d+\) was killed by SIGKILL", 1),
        ("the coordinator", signal.SIGKILL, "coordinator died", 1),
        ("the launcher", signal.SIGKILL, "the launcher died", -signal.SIGKILL),
        ("the launcher", signal.SIGTERM, "shutting down", 0),
        ("the launcher", signal.SIGINT, "shutting down", 130),
    ],
)
def test_a_death_ends_every_open_request_names_its_cause_and_leaves_nothing(bundle, victim, number, told, status):
    shared_before = set(Path("/dev/shm").iterdir())
    with Server(bundle, "--devices", "cpu,cpu") as server, server.client() as first, server.client() as second:
        family = [server.process, *server.process.children()]
        streams = [iter(client.stream(**ENDLESS)) for client in (first, first, second)]
        for stream in streams:
            next(stream)
        streams.append(iter(second.stream(tokens=[5] * 4090)))  # queued: it needs the whole KV pool
        wait_until(lambda: first.status().waiting)
        member(server, victim).send_signal(number)
        killed = time.monotonic()
        for stream in streams:
            with pytest.raises(RequestError, match=told) as caught:
                list(stream)
            assert caught.value.code == "worker_died"
        assert time.monotonic() - killed < 5
        assert server.process.wait(5) == status
        assert status != 1 or f"Error: {victim} (pid" in server.log
        assert_nothing_is_left(server, family, shared_before)


@pytest.mark.parametrize("victim", ["GPU worker 1", "CPU worker 0", "the coordinator", "the launcher"])
def test_a_death_while_loading_leaves_nothing_either(bundle, victim):
    shared_before = set(Path("/dev/shm").iterdir())
    with Server(bundle, "--devices", "cpu,cpu", wait=False) as server, server.client(connect_timeout_s=60) as client:
        (slow := member(server, "GPU worker 0")).suspend()
        assert not client.status().ready
        with pytest.raises(RequestError) as caught:
            client.generate(**ENDLESS)
        assert caught.value.code == "loading"
        family = [server.process, *server.process.children()]
        member(server, victim).kill()
        assert server.process.wait(5) != 0
        if alive(slow):
            slow.resume()
        assert victim == "the launcher" or f"Error: {victim} (pid" in server.log
        assert_nothing_is_left(server, family, shared_before)


@pytest.mark.parametrize("name", ["layer-005.gguf", "residual-002.gguf", "tokenizer.json"])
def test_a_flipped_bit_in_any_processs_file_stops_the_launch(bundle, tmp_path, name):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    data = bytearray((copy / name).read_bytes())
    data[len(data) // 2] ^= 4
    (copy / name).write_bytes(data)
    with Server(copy, "--devices", "cpu,cpu", wait=False) as server:
        assert server.process.wait(90) == 1
        assert f"is damaged: {name} does not match its checksum" in server.log
        assert "Traceback" not in server.log
        assert list(server.folder.iterdir()) == []


def test_a_second_launch_on_an_endpoint_is_refused_and_the_first_goes_on(server, client, bundle):
    assert "already in use" in refused("rapidmoe-launch", "--model", bundle, "--bind", server.endpoint)
    with server.client() as fresh:
        assert fresh.status().ready
    assert Path(server.endpoint.removeprefix("ipc://")).stat().st_mode & 0o777 == 0o600


def test_the_socket_of_a_server_that_was_killed_outright_is_reclaimed(bundle, tmp_path):
    os.mknod(tmp_path / "s", 0o140600)
    with Server(bundle, bind=f"ipc://{tmp_path}/s") as server, server.client() as client:
        assert client.status().ready
