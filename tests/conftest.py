import gc
import os
import signal

import pytest
import torch

from rapidmoe.kernels.reference.device import ReferenceDevice

from support import parrot, tiny
from support.floats import convert_quietly
from support.launch import Launcher


def pytest_configure():
    """A background job ignores SIGINT, and one under nohup SIGHUP. So would the commands that the tests signal."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)  # Unlike ignoring it, a handler is not inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """What has been imported lasts for good, and walking it would make every full collection take 0.2 s."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory, request):
    """No test reads or writes the user's own cache, history, socket or settings. Only `cuda` tests see a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAPIDMOE_") and name != "RAPIDMOE_ISA"]:
            patch.delenv(name)
        for name in ("RAPIDMOE_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("home")))
        if not any(test.get_closest_marker("cuda") for test in request.session.items):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def reference():
    return ReferenceDevice()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("source") / "tiny")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """By name, each architecture's checkpoint in three shards. Each is written when it is first used."""
    folder = tmp_path_factory.mktemp("models")

    class Checkpoints(dict):
        def __missing__(self, name):
            return self.setdefault(name, tiny.write_checkpoint(folder / name, model=name, shards=3))

    return Checkpoints()


@pytest.fixture(scope="session")
def calibration(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(tiny.noise(1024, seed=99))
    return path


@pytest.fixture(scope="session")
def bundle(tmp_path_factory, checkpoint, calibration):
    return convert_quietly(checkpoint, tmp_path_factory.mktemp("bundle"), calibration)


@pytest.fixture(scope="session")
def paper_bundle(tmp_path_factory, checkpoint, calibration):
    return convert_quietly(checkpoint, tmp_path_factory.mktemp("paper"), calibration, "paper")


@pytest.fixture(scope="session")
def server(bundle):
    """The full topology, shared by the tests that leave it as they found it. One sequence can fill its KV pool."""
    with Launcher(bundle, "--devices", "cpu,cpu", "--kv-tokens", tiny.CONTEXT, http=True) as running:
        yield running


@pytest.fixture(scope="session")
def parrot_bundle(tmp_path_factory, calibration):
    folder = tmp_path_factory.mktemp("parrot")
    return convert_quietly(parrot.write_checkpoint(folder / "parrot"), folder / "bundle", calibration)


@pytest.fixture(scope="session")
def scripted(parrot_bundle):
    exceptions = "--allow-origin", "https://App.example:443/", "--allow-host", "llm.example"
    with Launcher(parrot_bundle, *exceptions, http=True) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as connected:
        yield connected
