"""Finds a GPU that cannot serve, before a model is downloaded, converted or loaded for it."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import structs

from rapidmoe.launch.hardware.gpus import Driver, Version, installed_driver
from rapidmoe.launch.supervision.children import CHILD_ENVIRONMENT
from rapidmoe.protocols.checkup import GpuCheckup
from rapidmoe.protocols.plan import KvBits
from rapidmoe.store.model_store import ModelSpec

_CHECKUP_TIMEOUT_S = 600

# A driver runs every CUDA of its own major version and of earlier ones. These are the first drivers of each.
_FIRST_DRIVERS = {12: 525, 13: 580}
_BLACKWELL = (10, 0)
_FIRST_CUDA_FOR_BLACKWELL = (12, 8)
# PyPI has no later torch for CUDA 12. This one is built for 12.8, so it runs every GPU from Ampere to Blackwell.
_TORCH_FOR_CUDA_12 = "torch==2.10.0"


def missing_gpu_software() -> str | None:
    """Returns what the `cuda` device needs and this installation lacks, with the remedy, or None if nothing.

    It does not load torch.
    """
    torch_cuda = _cuda_of_torch()
    if not torch_cuda:
        return "this torch was built without CUDA. Install a CUDA build, as pytorch.org describes."
    driver = installed_driver()
    if driver and (mismatch := cuda_mismatch(torch_cuda, driver)):
        return mismatch
    if not find_spec("triton"):
        return "Triton is not installed. Run `pip install triton`."
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none. Install gcc."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers, and there are none. Install them: on Debian, python3-dev."
    return None


def cuda_mismatch(torch_cuda: Version, driver: Driver) -> str | None:
    """Returns why a torch built for this CUDA cannot use the driver's GPUs, and the remedy, or None if it can."""
    major, minor = torch_cuda
    driver_major, _ = driver.cuda
    built = f"this torch was built for CUDA {major}.{minor}"
    install = shlex.join([sys.executable, "-m", "pip", "install", "--force-reinstall", _TORCH_FOR_CUDA_12])
    if driver_major < major:
        needed = f"NVIDIA driver {_FIRST_DRIVERS[major]} or newer" if major in _FIRST_DRIVERS else "a newer driver"
        remedy = f"Upgrade the driver, or run `{install}`." if driver_major >= 12 else "Upgrade the driver."
        return f"{built}, which needs {needed}, and this host has {driver.version}. {remedy}"
    if driver.newest_capability >= _BLACKWELL and torch_cuda < _FIRST_CUDA_FOR_BLACKWELL:
        return f"{built}, and a Blackwell GPU needs 12.8 or newer. Run `{install}`."
    return None


def _cuda_of_torch() -> Version | None:
    """Returns the CUDA version that torch was built for, or None if torch is missing or has no CUDA.

    It reads torch's version.py, since importing torch takes seconds.
    """
    torch = find_spec("torch")
    if not (torch and torch.origin):
        return None
    version_file = Path(torch.origin).with_name("version.py")
    cuda = runpy.run_path(str(version_file))["cuda"]
    if not cuda:
        return None
    major, minor, *_ = map(int, cuda.split("."))
    return major, minor


def check_gpus(devices: Sequence[str], spec: ModelSpec | None = None, kv_bits: KvBits = 16) -> list[GpuCheckup]:
    """Runs the self-test on these GPUs at once. Without a model, it tries samples and measures the bandwidths.

    Each test has a process of its own. A faulty driver can crash or hang it. And once the capture of a CUDA graph has
    failed, torch's allocator can no longer free its cached blocks, so that process could not go on to be a worker.
    A test that crashes is run once more without graphs.
    """
    model_arguments = [msgspec.json.encode([spec, kv_bits]).decode()] if spec else []
    checkups = []
    with ExitStack() as stack:
        processes = [stack.enter_context(_checkup_process([device, *model_arguments], {})) for device in devices]
        for device, process in zip(devices, processes, strict=True):
            checkup = _await_checkup(device, process)
            if process.returncode:  # It crashed, perhaps only because of stream flags or graphs.
                with _checkup_process([device, *model_arguments], {"RAPIDMOE_EAGER": "1"}) as eager_process:
                    retried = _await_checkup(device, eager_process)
                if not retried.fault:
                    checkup = structs.replace(retried, eager_because="stream flags or graphs crashed the self-test")
            checkups.append(checkup)
    return checkups


@contextmanager
def _checkup_process(arguments: list[str], variables: Mapping[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a self-test, and kills it on leaving if it still runs."""
    command = [sys.executable, "-P", "-m", "rapidmoe.gpu_worker.checkup", *arguments]
    environment = {**os.environ, **CHILD_ENVIRONMENT, **variables}
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _await_checkup(device: str, process: subprocess.Popen[bytes]) -> GpuCheckup:
    """Returns a self-test's result. A crash or a hang is reported as the GPU's fault."""
    try:
        output, errors = process.communicate(timeout=_CHECKUP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return GpuCheckup(device, fault=f"The test of {device} did not end in {_CHECKUP_TIMEOUT_S} s.")
    if process.returncode == 0:
        return msgspec.json.decode(output.splitlines()[-1], type=GpuCheckup)
    fault = f"The test of {device} ended with status {process.returncode}."
    error_lines = errors.decode(errors="replace").strip().splitlines()
    if error_lines:
        fault += f" {error_lines[-1]}"
    return GpuCheckup(device, fault=fault)
