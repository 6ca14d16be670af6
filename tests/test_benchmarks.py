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
    done = bench("--only", "launch", "streams", "--model", bundle, "--rounds", 1)
    assert re.search(r"launch to first token +\| RapidMoE +\| [\d.]+ m?s \(", done.stdout), done.stderr
    assert re.search(r"one device +\|.*\| [\d.]+ x", done.stdout), done.stderr


@pytest.mark.sweep
def test_sparse_attention_gets_a_column_for_each_part_and_context():
    done = bench("--only", "sparse", "--rounds", 1)
    assert re.search(r"\| GLM-5 +(\| [\d.]+ +){6}\| [\d.]+ x ", done.stdout), done.stderr


# It stands in for llama-bench, and lacks Q2_0. A layer's experts take it 1 s for a token, and 20 s for a prompt.
PEER = """
import json, sys
if "--help" not in sys.argv:
    import gguf
    flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
    model = gguf.GGUFReader(flags["-m"])  # It raises an error at Q2_0.
    layers = model.fields["qwen3moe.block_count"].contents()
    real = model.fields["qwen3moe.expert_feed_forward_length"].contents() == 2048
    prompt_s = 7 + (20 * (layers - 1) + 1 if real else 0)
    token_s = 3 + (layers if real else 0)
    print(json.dumps([{"avg_ts": int(flags["-p"]) / prompt_s}, {"avg_ts": 1 / token_s}]))
"""


@pytest.mark.slow
def test_a_peer_is_charged_only_for_one_layers_experts_and_gets_a_gap_for_a_type_that_it_lacks(tmp_path):
    (tmp_path / "peer.py").write_text(PEER)
    small = ["--rounds", 1, "--experts", 8, "--prompt-tokens", 2]
    done = bench(
        "--only", "types", "--types", "Q2_0", "Q2_K", *small, f"--peer=other={sys.executable} {tmp_path}/peer.py"
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"\| Q2_0 \| [\d.]+ +\| - +\| [\d.]+ +\| - +\|", done.stdout)
    row = re.search(r"\| Q2_K \| (\S+) +\| (\S+) x .*?\| (\S+) +\| (\S+) x ", done.stdout)
    token_ms, token_speedup, prompt_ms, prompt_speedup = map(float, row.groups())
    assert [token_ms * token_speedup, prompt_ms * prompt_speedup] == pytest.approx([1e3, 20e3], rel=0.03)


@pytest.mark.slow
def test_what_is_lacking_is_named_before_anything_is_measured():
    assert "cannot run '/no/llama-bench'" in bench("--peer", "other=/no/llama-bench").stderr
    assert "need a file for --text" in bench("--only", "granite").stderr
    assert "need a file for --gguf" in bench("--only", "gguf", "--text", __file__).stderr
    assert "rapidmoe convert" in bench("--only", "launch").stderr
