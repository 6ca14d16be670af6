"""Converts and serves two random FP8 layers of DeepSeek-V3's widths: a dense one, and one of 32 experts.

PYTHONPATH=tests python benchmarks/full_width.py --work FOLDER    # needs 12 GB of disk

It fails if the conversion takes over 8 GB of memory, or if the plan is over 5% from what the server holds.
"""

import argparse
import re
import subprocess
import time
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from rapidmoe.convert.texts import calibration_sequences
from rapidmoe.launch.sources import fetch

from support import published, tiny
from support.launch import BIN, Server

CONFIG = published.DEEPSEEK_V3 | {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "n_routed_experts": 32,
    "quantization_config": published.FP8,
    "eos_token_id": 0,
}
TOKENS = 18_000  # as many as the built-in text has under a real tokenizer


def write_source(folder: Path) -> None:
    shapes, generator = published.tensor_shapes(CONFIG), torch.Generator().manual_seed(0)
    shards = (
        tiny.as_stored(name, tiny.random_tensor(name, shape, CONFIG, generator), CONFIG) for name, shape in shapes.items()
    )
    tiny.write_folder(folder, CONFIG, shards, len(shapes))


def convert(source: Path, out: Path, recipe: str) -> None:
    (text := source.with_name("calibration.txt")).write_text(tiny.noise(TOKENS))
    tokens = sum(map(len, calibration_sequences(fetch(str(source)).tokenizer(), text, 512)))
    command = [BIN / "rapidmoe", "convert", source, "--out", out, "--recipe", recipe, "--calibration", text, "--yes"]
    times, peak_gb = [time.monotonic()], 0.0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith("Converting layers"):
                times.append(time.monotonic())
                peak_gb = (
                    int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024e-9
                )
                cpu_s = sum(psutil.Process(process.pid).cpu_times()[:2])
    assert process.returncode == 0, line
    ends_s, dense_s, experts_s = (later - earlier for earlier, later in pairwise(times))
    print(
        f"{tokens} tokens. Embedding and head {ends_s:.0f} s, dense layer {dense_s:.0f} s, MoE layer {experts_s:.0f} s."
    )
    print(f"Peak memory {peak_gb:.2f} GB; {cpu_s / (times[-1] - times[0]):.2f} cores busy.")
    assert peak_gb <= 8


def serve(bundle: Path) -> None:
    with Server(bundle, "--devices", "cpu", "--context", 512) as server, server.client() as client:
        reply = client.generate(tokens=tiny.random_tokens(100), max_tokens=32, ignore_eos=True)
        print(f"Generated {len(reply.tokens)} tokens; mean refined {reply.usage.mean_refined:.2f}.")
        for worker in client.status().workers:
            sizes = worker.weight_bytes, worker.allocated_bytes, psutil.Process(worker.pid).memory_info().rss
            print(
                "{} worker: {:,} bytes of weights planned, {:,} allocated with KV, {:,} resident.".format(
                    worker.role, *sizes
                )
            )
            assert abs(worker.allocated_bytes / worker.weight_bytes - 1) <= 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--recipe", default="neuron")
    args = parser.parse_args()
    if (out := args.work / args.recipe).exists():
        parser.error(f"{out} exists, so there would be nothing to time")
    if not (source := args.work / "source").exists():
        write_source(source)
    convert(source, out, args.recipe)
    serve(out)


if __name__ == "__main__":
    main()
