"""That `make bench` runs and reports. What it measures is no test's business."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def bench(*args):
    command = [sys.executable, ROOT / "benchmarks/speed", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")})


@pytest.mark.slow
def test_it_prints_a_row_for_each_work(bundle):
    done = bench("--only", "launch", "--model", bundle, "--rounds", 1)
    assert re.search(r"launch to first token \| RapidMoE \| [\d.]+ m?s \(", done.stdout), done.stderr


@pytest.mark.slow
def test_what_is_lacking_is_named_before_anything_is_measured():
    assert "cannot run '/no/llama-bench'" in bench("--peer", "other=/no/llama-bench").stderr
    assert "need a file for --text" in bench("--only", "granite").stderr
    assert "rapidmoe convert" in bench("--only", "launch").stderr
