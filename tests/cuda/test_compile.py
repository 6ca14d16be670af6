"""What the published models launch, compiled for each architecture. support/launches.py says how."""

import ast
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rapidmoe.kernels import cuda

from support.bounds import GRID_LIMITS

pytestmark = [pytest.mark.compile, pytest.mark.timeout(1800)]
# The most that one block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


@pytest.fixture(scope="module")
def launches():
    def compile_for(capabilities):
        path = os.pathsep.join([str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-P", "-m", "support.launches", *map(str, capabilities)]
        environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path.rstrip(os.pathsep)}
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(compile_for, [(80, 90), (89, 120)])
    return first + second


def offenders(launches, offends):
    return {(each["kernel"], each["model"], each["sm"]) for each in launches if offends(each)}


def test_every_kernel_in_the_source_compiles_for_every_architecture(launches):
    nodes = [node for path in Path(cuda.__file__).parent.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    kernels = {each.value.id for each in called if isinstance(each, ast.Subscript)}
    assert {(each["kernel"], each["sm"]) for each in launches} == {(k, sm) for k in kernels for sm in SHARED_BYTES}


def test_every_launch_fits_its_architectures_shared_memory_and_grid(launches):
    assert not offenders(launches, lambda each: each["shared_bytes"] > SHARED_BYTES[each["sm"]])
    assert not offenders(launches, lambda each: any(map(int.__gt__, each["grid"], GRID_LIMITS)))


def test_no_decode_kernel_spills_a_register(launches):
    decode = [each for each in launches if each["phase"] == "decode"]
    assert {"_stream_rows", "_stream_down", "_attend"} < {each["kernel"] for each in decode}
    assert not offenders(decode, lambda each: each["spilled_bytes"])


def test_no_step_needs_a_kernel_that_the_start_did_not_compile(launches):
    warm = {(each["model"], each["recipe"], each["binary"]) for each in launches if each["phase"] == "start"}
    assert not offenders(launches, lambda each: (each["model"], each["recipe"], each["binary"]) not in warm)
