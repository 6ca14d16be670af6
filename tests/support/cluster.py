"""Runs `rapidmoe cluster`, and a Ray head for it to join."""

import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.launch import BIN, HttpCalls, wait_until

_HEAD = """
import os, sys
from rapidmoe.launch.cluster.environment import set_ray_variables
from rapidmoe.launch.planning import Hardware
set_ray_variables(is_local=True)
import ray
from rapidmoe.launch.cluster.session import local_ray
with local_ray(Hardware()):
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


def loopback_only(refusals):
    """Returns the variables under which no Python can reach beyond loopback. It lists its attempts in `refusals`."""
    refusals.touch()
    return {"PYTHONPATH": str(Path(__file__).with_name("loopback_only")), "REFUSALS": str(refusals)}


@contextmanager
def ray_head(refusals):
    """Yields the process of a Ray cluster on loopback, its address, and the variables that a driver needs for it."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-P", "-c", _HEAD], env=os.environ | loopback_only(refusals), **pipes) as head:
        address, token = head.stdout.readline().split()
        variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        yield head, address, variables


class Cluster(HttpCalls):
    """`rapidmoe cluster` as a process, on a free port unless `args` has one."""

    def __init__(self, model, *args, wait=True, env=None):
        self._scratch = tempfile.TemporaryDirectory(prefix="rmoe")
        self._log = Path(self._scratch.name, "log")
        self.refusals = Path(self._scratch.name, "refusals")
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [BIN / "rapidmoe", "cluster", "--model", model, "--http", "0", "--draft", "off", *map(str, args)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | loopback_only(self.refusals) | (env or {}),
            )
        if wait:
            wait_until(lambda: "Ready on" in self.log or self.process.poll() is not None, timeout_s=170)
            assert self.process.poll() is None, self.log

    @property
    def log(self):
        return self._log.read_text()

    @property
    def port(self):
        return int(re.search(r"Ready on http://.*:(\d+)", self.log)[1])

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def member(self, replica, name):
        """Returns the process of a replica's server that has this name. Its parent is Ray's actor."""
        for process in self.family():
            with suppress(psutil.Error):
                if name in process.cmdline() and process.environ().get("RAPIDMOE_REPLICA_ID") == replica:
                    return process
        raise AssertionError(f"replica {replica} has no {name}")

    def metric(self, name, headers=None):
        """Returns a metric that has no labels of its own, by replica."""
        _, page = self.ask("/metrics", headers=headers)
        return {replica: float(value) for replica, value in re.findall(rf'{name}{{replica="(\w+)"}} (\S+)', page)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
        self.process.wait(90)
        self._scratch.cleanup()
