"""Runs the real commands."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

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


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def logits(client, tokens, **options):
    scores = client.score(tokens, logits=True, **options)
    return np.frombuffer(scores.logits, np.float32).reshape(len(tokens) - 1, -1)


class Server:
    """`rapidmoe-launch`, with a temporary folder of its own so that anything it leaves there is seen."""

    def __init__(self, model, *args, bind=None, wait=True, env=None):
        self._scratch = tempfile.TemporaryDirectory(prefix="rmoe")
        self.folder = Path(self._scratch.name) / "tmp"
        self.folder.mkdir()
        self._log = Path(self._scratch.name) / "log"
        self.endpoint = bind or f"ipc://{self.folder}/server"
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [BIN / "rapidmoe-launch", "--model", model, "--bind", self.endpoint, *map(str, args)],
                stdin=subprocess.DEVNULL,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self.folder)} | (env or {}),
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
        self.process.wait(10)
        self._scratch.cleanup()
