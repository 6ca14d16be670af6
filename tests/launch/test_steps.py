"""The steps of a launch, in the test's process. Only a conversion starts a child; the server's are never started."""

import logging
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from rapidmoe.launch import steps
from rapidmoe.launch.hardware import survey, topology
from rapidmoe.launch.model import cache
from rapidmoe.launch.model.fetch import fetch_or_convert
from rapidmoe.launch.model.resolve import resolve_model
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.steps import LaunchOptions, launched
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.topology import DeviceInfo
from rapidmoe.store import bundle as bundle_module
from rapidmoe.store.bundle import Bundle
from rapidmoe.weights import gguf_model

from support import ggufs, tiny
from support.launch import Launcher, alive, wait_until

SMALL = {"num_hidden_layers": 1, "intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return str(ggufs.write_gguf(tiny.write_checkpoint(folder / "in", **SMALL), folder / "small.gguf"))


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host with one GPU, which has room to serve but not to convert. `calls` counts what a launch does."""
    host = SimpleNamespace(gpus=(DeviceInfo("cuda:0", 0, 3 << 30),), calls=Counter(), tested=[], started=[])
    monkeypatch.setenv("RAPIDMOE_HOME", str(tmp_path))

    def count(label, owner, name, replacement=None):
        function = replacement or getattr(owner, name)

        def counted(*args, **kwargs):
            host.calls[label] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    def check_gpus(devices, spec, kv_bits):
        host.tested += devices
        return [GpuCheckup(device, eager_because="it is a stand-in") for device in devices]

    def running(model, plan, settings, eager_devices):
        host.started.append((plan.gpu_workers[0].device, eager_devices))
        return nullcontext()

    count("headers", gguf_model, "read_header")
    count("headers", bundle_module, "read_manifest")
    count("cores", topology, "allowed_nodes")
    count("gpus", topology, "visible_gpus", lambda root, node_ids: host.gpus)
    count("software", survey, "missing_gpu_software", lambda: None)
    count("plans", steps, "launchable_plan")
    count("self-tests", steps, "check_gpus", check_gpus)
    monkeypatch.setattr(steps, "running", running)
    return host


def launch(model, **options):
    with launched(LaunchOptions(model=str(model), **options), Hardware(context=64)):
        pass


def after_conversion(host, monkeypatch, bundle, gpus):
    """Replaces the conversion with one that ends at once, and changes the GPUs meanwhile."""

    def convert(model, **options):
        host.gpus = gpus
        return Bundle(bundle)

    monkeypatch.setattr(steps, "fetch_or_convert", convert)


ONCE = {"headers": 1, "cores": 1, "gpus": 1, "software": 1, "plans": 1, "self-tests": 1}


def test_a_launch_of_a_bundle_does_everything_once(host, bundle):
    launch(bundle)
    assert host.calls == ONCE
    assert host.started == [("cuda:0", {"cuda:0"})]


def test_a_launch_of_a_gguf_as_it_is_does_everything_once(host, gguf):
    launch(gguf)
    assert host.calls == ONCE


def test_a_launch_of_a_gguf_says_in_one_line_what_a_faster_conversion_would_gain(host, gguf, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rapidmoe"), "propagate", True)
    caplog.set_level(logging.INFO, "rapidmoe")
    for fixed_cost in ("_STEP_S", "_STAGE_S"):  # They are nearly all of so small a model's time.
        monkeypatch.setattr(f"rapidmoe.coordinator.planner.speed.{fixed_cost}", 0)
    launch(gguf)  # The GPU holds the whole file, so nothing could be faster.
    assert not [line for line in caplog.messages if "convert" in line]
    with launched(LaunchOptions(model=gguf), Hardware(context=64, gpus=0)):  # The CPU reads float32 slowly.
        (line,) = (line for line in caplog.messages if "convert" in line)
    assert re.fullmatch(rf"By the plan's estimates, .* To convert: rapidmoe convert {gguf} --recipe neuron", line)


def test_a_launch_that_converts_repeats_only_the_plan_and_its_look_at_the_host(host, gguf, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rapidmoe"), "propagate", True)
    caplog.set_level(logging.INFO, "rapidmoe")
    launch(gguf, recipe="neuron")
    # It reads the source's header once, and then the new bundle's manifest once.
    assert host.calls == ONCE | {"headers": 2, "cores": 2, "gpus": 2, "plans": 2}
    assert host.started == [("cuda:0", {"cuda:0"})]
    assert "Converting layers: 1 of 1." in caplog.text


def test_memory_that_was_taken_during_a_conversion_is_noticed(host, checkpoint, bundle, monkeypatch):
    after_conversion(host, monkeypatch, bundle, gpus=(DeviceInfo("cuda:0", 0, 1 << 20),))
    with pytest.raises(RapidMoEError, match="does not fit"):
        launch(checkpoint)
    assert not host.started


def test_only_a_gpu_that_appears_during_a_conversion_is_tested_after_it(host, checkpoint, bundle, monkeypatch):
    after_conversion(host, monkeypatch, bundle, gpus=(*host.gpus, DeviceInfo("cuda:1", 0, 3 << 30)))
    launch(checkpoint)
    assert host.tested == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize("cause", ["does not fit", "Cannot listen", "faulty"])
def test_what_can_be_refused_is_refused_before_a_conversion(host, gguf, monkeypatch, cause):
    monkeypatch.setattr(steps, "fetch_or_convert", lambda *args, **options: pytest.fail("It converted."))
    if cause == "does not fit":
        host.gpus = (DeviceInfo("cuda:0", 0, 1 << 20),)
    if cause == "faulty":
        monkeypatch.setattr(steps, "check_gpus", lambda *args: [GpuCheckup("cuda:0", fault="It is faulty.")])
    with pytest.raises(RapidMoEError, match=cause):
        launch(gguf, recipe="neuron", bind="ipc:///no/such/folder/socket" if cause == "Cannot listen" else None)


def test_a_conversions_error_reaches_the_launcher(host, gguf):
    model = resolve_model(gguf, "neuron")
    folder = cache.folder_for(model.source.location, "neuron")
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(RapidMoEError, match="already holds other files"):
        fetch_or_convert(model, gpus=[], cores=1, agreed=True)


def converter_of(server):
    def find():
        children = server.process.children()
        return next((child for child in children if "rapidmoe.launch.model.converter" in child.cmdline()), None)

    return wait_until(find)


def test_a_conversion_that_is_killed_is_named(gguf, tmp_path):
    with Launcher(gguf, "--recipe", "neuron", wait=False, env={"RAPIDMOE_HOME": str(tmp_path)}) as server:
        converter_of(server).kill()
        assert server.process.wait(30) == 1
        assert "The conversion was killed by SIGKILL" in server.log


@pytest.mark.parametrize("end", [psutil.Process.terminate, psutil.Process.kill])
def test_a_conversion_ends_with_its_launcher(gguf, tmp_path, end):
    with Launcher(gguf, "--recipe", "neuron", wait=False, env={"RAPIDMOE_HOME": str(tmp_path)}) as server:
        converter = converter_of(server)
        wait_until(lambda: converter.num_threads() > 1)
        end(server.process)
        wait_until(lambda: not alive(converter), timeout_s=30)
        assert "Traceback" not in server.log
    assert not list(tmp_path.rglob("manifest.json"))


def test_ctrl_z_pauses_a_conversion_and_ctrl_c_ends_it_quietly(gguf, tmp_path):
    with Launcher(
        gguf, "--recipe", "neuron", wait=False, env={"RAPIDMOE_HOME": str(tmp_path)}, own_group=True
    ) as server:
        converter = converter_of(server)
        wait_until(lambda: converter.num_threads() > 1)  # It has its job, so the launcher has finished starting it.
        os.killpg(server.process.pid, signal.SIGTSTP)
        try:
            wait_until(lambda: converter.status() == psutil.STATUS_STOPPED, timeout_s=5)
        finally:
            os.killpg(server.process.pid, signal.SIGINT)
            os.killpg(server.process.pid, signal.SIGCONT)
        assert server.process.wait(30) == 130
        assert not alive(converter)
        assert "Traceback" not in server.log


def test_a_conversion_succeeds_although_its_warning_cannot_be_written(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    script = """
import multiprocessing, sys, warnings
from rapidmoe.launch.model import converter
converter.run_job = lambda job, report: warnings.warn("from a library")
launcher_end, child_end = multiprocessing.Pipe()
launcher_end.send(None)
sys.exit(converter.main(child_end))
"""
    with Path("/dev/full").open("w") as full_disk:
        assert subprocess.run([sys.executable, "-c", script], stderr=full_disk, check=False).returncode == 0


def test_finding_a_cached_bundle_imports_none_of_the_slow_libraries(bundle):
    slow = {"torch", "huggingface_hub", "prompt_toolkit", "rich"}
    code = (
        "import sys, rapidmoe.launch.cli; from rapidmoe.launch.model.resolve import resolve_model; "
        f"resolve_model({str(bundle)!r}); print(sorted({slow!r} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "[]\n"
