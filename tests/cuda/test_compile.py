"""What the published models launch, compiled for each architecture. support/launches.py says how."""

import ast
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest

from rapidmoe.kernels import cuda
from rapidmoe.weights.quant_types import QUANT_TYPES
from sizes import SIZES

from support.bounds import GRID_LIMITS
from support.launches import MODELS

pytestmark = [pytest.mark.compile, pytest.mark.timeout(3600)]
# The most that one block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
CHECKOUT = Path(__file__).parents[2]

# Between them, these launch every kernel, for every kind of attention.
SAMPLE = ["conversion", "DeepSeek-V3:neuron", "DeepSeek-V3:layer", "Qwen3.5-35B:paper"]
SAMPLE += [
    f"{model}:neuron:unseen" for model in ("DeepSeek-V4-Flash", "GLM-5.3-Flash", "Qwen3.8-Flash-Next", "gpt-oss-120b")
]
EVERYTHING = [
    "conversion",
    "DeepSeek-V3:layer",
    *(f"{model}:{recipe}" for model in MODELS for recipe in ("neuron", "paper", "exact")),
]
BENCHMARKS = [f"{model}:{recipe}:benchmark" for model in SIZES["full"].models for recipe in ("neuron", "paper")]
TYPES = [f"type:{kind.name}" for kind in QUANT_TYPES]
TYPES_BRIEFLY = [f"{subject}:briefly" for subject in TYPES]  # The four architectures take a quarter of these each.


class Job(NamedTuple):
    triton: str
    capabilities: list[int]
    subjects: list[str]


# Each torch brings its own Triton: 2.9 has 3.5, 2.10 and 2.11 have 3.6, 2.13 has 3.7, 2.14 has 3.8, and 2.15 has 3.9.
ONE_TRITON_PER_ARCHITECTURE = [
    Job("3.6.0", [90], [*SAMPLE, "Granite:exact", BENCHMARKS[0], *TYPES_BRIEFLY[0::4]]),
    Job("3.7.1", [80], SAMPLE + TYPES_BRIEFLY[1::4]),
    Job("3.8.0", [89], SAMPLE + TYPES_BRIEFLY[2::4]),
    Job("3.9.0", [120], SAMPLE + TYPES_BRIEFLY[3::4]),
]
EXHAUSTIVE = [
    Job("3.6.0", [80, 89, 90, 120], EVERYTHING),
    Job("3.9.0", [80, 89, 90, 120], EVERYTHING),
    Job("3.6.0", [90], SAMPLE + BENCHMARKS),
    Job("3.5.1", [89], SAMPLE + TYPES_BRIEFLY),
    Job("3.6.0", [80, 90], TYPES),
    Job("3.9.0", [89, 120], TYPES),
]


def compile_launches(job):
    folders = [CHECKOUT / "tests", CHECKOUT / "gpu_check"]
    if job.triton != version("triton"):
        subprocess.run(["make", f"build/triton-{job.triton}"], cwd=CHECKOUT, check=True)
        folders.append(CHECKOUT / f"build/triton-{job.triton}")
    command = [sys.executable, "-P", "-m", "support.launches", ",".join(map(str, job.capabilities)), *job.subjects]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout)
    assert {(each["triton"], each["sm"]) for each in found} == {(job.triton, sm) for sm in job.capabilities}
    return found


@pytest.fixture(
    scope="module",
    params=[ONE_TRITON_PER_ARCHITECTURE, pytest.param(EXHAUSTIVE, marks=pytest.mark.sweep)],
    ids=["sample", "all"],
)
def launches(request):
    with ThreadPoolExecutor(2) as pool:
        return [launch for found in pool.map(compile_launches, request.param) for launch in found]


def offenders(launches, offends):
    return {(each["kernel"], each["subject"], each["sm"], each["triton"]) for each in launches if offends(each)}


def test_every_kernel_in_the_source_compiles_for_every_architecture(launches):
    sources = [*Path(cuda.__file__).parent.rglob("*.py"), *CHECKOUT.glob("gpu_check/*_timings.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    kernels = {each.value.id for each in called if isinstance(each, ast.Subscript)}
    assert {each["kernel"] for each in launches if each["sm"] == 90} == kernels
    for sm in SHARED_BYTES:
        assert {each["kernel"] for each in launches if each["sm"] == sm} >= kernels - {"_stamp"}


def test_every_launch_fits_its_architectures_shared_memory_and_grid(launches):
    assert not offenders(launches, lambda each: each["shared_bytes"] > SHARED_BYTES[each["sm"]])
    assert not offenders(launches, lambda each: any(map(int.__gt__, each["grid"], GRID_LIMITS)))


def test_no_decode_kernel_spills_a_register(launches):
    decode = [each for each in launches if each["phase"] == "decode"]
    assert {"_stream_rows", "_stream_down", "_attend"} < {each["kernel"] for each in decode}
    assert not offenders(decode, lambda each: each["spilled_bytes"])


def test_no_step_needs_a_kernel_that_the_start_did_not_compile(launches):
    warm = {(each["subject"], each["binary"]) for each in launches if each["phase"] == "start"}
    assert not offenders(launches, lambda each: (each["subject"], each["binary"]) not in warm)


def test_a_decode_layer_of_deepseek_v3_is_at_most_25_kernels(launches):
    layer = [each for each in launches if (each["subject"], each["phase"]) == ("DeepSeek-V3:layer", "decode")]
    first_job = [
        each["kernel"] for each in layer if (each["triton"], each["sm"]) == (layer[0]["triton"], layer[0]["sm"])
    ]
    assert {"_attend", "_merge", "_select", "_join"} < set(first_job)
    assert len(first_job) <= 25


def test_prefill_attention_of_deepseek_v3_takes_41k_multiply_adds_for_a_query_and_a_key(launches):
    prefill = [each for each in launches if (each["subject"], each["phase"]) == ("DeepSeek-V3:neuron", "prefill")]
    tiled = [each for each in prefill if each["kernel"] == "_attend_tiles"]
    assert tiled
    for launch in tiled:
        queries, _, keys = launch["products"][0]
        _, heads = launch["grid"]
        assert heads * sum(map(math.prod, launch["products"])) / (queries * keys) == 40960
