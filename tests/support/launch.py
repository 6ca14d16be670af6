"""Runs real servers and the real commands."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

from rapidmoe import launch
from rapidmoe.client import Client

BIN = Path(sys.executable).parent


def run(command, *args, **options):
    return subprocess.run([BIN / command, *map(str, args)], capture_output=True, text=True, check=False, **options)


def refused(command, *args, **options):
    """The message of a command that must fail cleanly."""
    result = run(command, *args, **options)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr


def nvml_stand_in(folder):
    """Builds nvml.cpp as the driver's library. Returns the environment in which a command finds it."""
    call = ["g++", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", Path(__file__).with_name("nvml.cpp")]
    subprocess.run(call, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def wait_until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def logits(client, tokens, **options):
    scores = client.score(tokens, logits=True, **options)
    return np.frombuffer(scores.logits, np.float32).reshape(len(tokens) - 1, -1)


class HttpCalls:
    """Sends raw requests to `self.port`."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, headers=None, from_host="127.0.0.1"):
        """Over HTTP. Returns the connection, with the reply unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=90, source_address=(from_host, 0))
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None, **options):
        with closing(self.send(path, body, headers, **options)) as connection:
            reply = connection.getresponse()
            return reply.status, json.load(reply) if "json" in reply.getheader(
                "content-type"
            ) else reply.read().decode()


class Server(launch.Server, HttpCalls):
    """Drafts only if asked to, since the number of drafts in an answer's usage depends on how long steps take."""

    def __init__(self, model, **flags):
        super().__init__(model, **{"draft": "off"} | flags)

    @property
    def port(self):
        return urlsplit(self.http_url).port


class Launcher(HttpCalls):
    """`rapidmoe-launch` as a process, for tests of its log, its variables, its signals and its exit.

    It has a temporary folder of its own, so that anything it leaves there is seen. It drafts as `Server` does.
    """

    def __init__(self, model, *args, bind=None, http=False, wait=True, env=None, own_group=False):
        self._scratch = tempfile.TemporaryDirectory(prefix="rmoe")
        self.folder = Path(self._scratch.name) / "tmp"
        self.folder.mkdir()
        self._log = Path(self._scratch.name) / "log"
        self.endpoint = bind or f"ipc://{self.folder}/server"
        self.port = free_port() if http else None
        args += ("--http", self.port) if http else ()
        args += () if "--draft" in args else ("--draft", "off")
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [BIN / "rapidmoe-launch", "--model", model, "--bind", self.endpoint, *map(str, args)],
                stdin=subprocess.DEVNULL,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self.folder)} | (env or {}),
                process_group=0 if own_group else None,
            )
        if wait:
            self.wait_ready()

    def wait_ready(self):
        wait_until(lambda: "Talk to it" in self.log or self.process.poll() is not None, timeout_s=400)
        assert self.process.poll() is None, self.log
        self.endpoint = self.log.split("Ready on ")[1].splitlines()[0]

    @property
    def log(self):
        return self._log.read_text()

    def client(self, **options):
        return Client(self.endpoint, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
        self.process.wait(40)
        self._scratch.cleanup()
