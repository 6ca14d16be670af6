"""Converts and serves two random FP8 layers of DeepSeek-V3's widths: a dense one, and one with 32 experts.

PYTHONPATH=tests python benchmarks/full_width.py --work FOLDER    # needs 12 GB of disk

It fails if the conversion takes over 8 GB of memory, or if the plan is over 5% from what the server holds.
"""

import argparse
import re
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from rapidmoe.convert.texts import WINDOW_TOKENS, calibration_sequences
from rapidmoe.launch.model.sources import fetch

from support import published, tiny
from support.launch import BIN, Launcher
from support.publisher import Publisher

EXPERTS = 32
CONFIG = published.DEEPSEEK_V3 | {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "n_routed_experts": EXPERTS,
    "quantization_config": published.FP8,
    "eos_token_id": 0,
}
# The built-in text has this many tokens under a real tokenizer.
CALIBRATION_TOKENS = 18_000
MAX_PEAK_GB = 8
MAX_PLAN_ERROR = 0.05
POLL_S = 0.2


class Milestone(NamedTuple):
    """Marks the moment at which one of the bundle's files exists and has reached some size."""

    file_name: str
    min_bytes: int = 0

    def is_reached(self, bundle: Path) -> bool:
        path = bundle / self.file_name
        return path.exists() and path.stat().st_size >= self.min_bytes


# The conversion's stages are timed by its files. A file has the suffix .part while it is being written.
MILESTONES = (
    Milestone("layer-000.gguf.part"),  # The embedding and the head are done.
    Milestone("layer-000.gguf"),  # The dense layer is done.
    Milestone("residual-001.gguf.part", min_bytes=1 << 20),  # The MoE layer's first expert is done.
    Milestone("residual-001.gguf"),  # The MoE layer is done.
)


class ConversionCost(NamedTuple):
    """Holds what was observed of a conversion from outside."""

    stages_s: list[float]  # Each of these is the time from one milestone to the next.
    peak_gb: float
    busy_cores: float


def write_source(folder: Path) -> None:
    """Writes a checkpoint of random weights, with each tensor in a shard of its own."""
    shapes = published.tensor_shapes(CONFIG)
    generator = torch.Generator().manual_seed(0)
    shards = (
        tiny.as_stored(name, Publisher().random_tensor(name, shape, CONFIG, generator), CONFIG)
        for name, shape in shapes.items()
    )
    tiny.write_folder(folder, CONFIG, shards, len(shapes))


def peak_resident_gb(pid: int) -> float:
    """Returns the kernel's high-water mark, which psutil does not report. It is 0 once the process has exited."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e9 if match else 0.0


def watch_conversion(command: list[str | Path], bundle: Path) -> ConversionCost:
    """Runs the command, and polls its files, its memory and its CPU time."""
    start_s = time.monotonic()
    reached_s: list[float] = []
    peak_gb = 0.0
    cpu_s = 0.0
    with psutil.Popen(command) as process:
        while process.poll() is None:
            if len(reached_s) < len(MILESTONES) and MILESTONES[len(reached_s)].is_reached(bundle):
                reached_s.append(time.monotonic())
            peak_gb = max(peak_gb, peak_resident_gb(process.pid))
            cpu_times = process.cpu_times()
            cpu_s = cpu_times.user + cpu_times.system
            time.sleep(POLL_S)
    assert process.returncode == 0
    return ConversionCost(
        stages_s=[later - earlier for earlier, later in pairwise([start_s, *reached_s])],
        peak_gb=peak_gb,
        busy_cores=cpu_s / (time.monotonic() - start_s),
    )


def convert(source: Path, bundle: Path, recipe: str) -> None:
    """Times a conversion, and projects the time for the whole model from it."""
    text = source.with_name("calibration.txt")
    text.write_text(tiny.noise(CALIBRATION_TOKENS))
    sequences = calibration_sequences(fetch(str(source)).tokenizer(), text, max_positions=WINDOW_TOKENS)
    tokens = sum(len(sequence) for sequence in sequences)
    command = [BIN / "rapidmoe", "convert", source, "--out", bundle, "--recipe", recipe, "--calibration", text, "--yes"]
    cost = watch_conversion(command, bundle)

    embedding_and_head_s, dense_layer_s, until_first_expert_s, other_experts_s = cost.stages_s
    moe_layer_s = until_first_expert_s + other_experts_s
    expert_s = other_experts_s / (EXPERTS - 1)
    whole = published.DEEPSEEK_V3
    dense_layers = whole["first_k_dense_replace"]
    moe_layers = whole["num_hidden_layers"] - dense_layers
    whole_moe_layer_s = moe_layer_s + (whole["n_routed_experts"] - EXPERTS) * expert_s
    projected_s = embedding_and_head_s + dense_layers * dense_layer_s + moe_layers * whole_moe_layer_s
    print(f"{tokens} tokens. Embedding and head {embedding_and_head_s:.0f} s, dense layer {dense_layer_s:.0f} s.")
    print(f"MoE layer {moe_layer_s:.0f} s, of which {expert_s:.2f} s for coding each expert.")
    print(f"Peak memory {cost.peak_gb:.2f} GB; {cost.busy_cores:.2f} cores busy.")
    print(f"Projected for all of V3: {projected_s / 3600:.1f} hours.")
    assert cost.peak_gb <= MAX_PEAK_GB


def serve(bundle: Path) -> None:
    """Generates some tokens, and compares each worker's memory with the plan."""
    with Launcher(bundle, "--devices", "cpu", "--context", 512) as server, server.client() as client:
        reply = client.generate(tokens=tiny.random_tokens(100), max_tokens=32, ignore_eos=True)
        print(f"Generated {len(reply.tokens)} tokens; mean refined {reply.usage.mean_refined:.2f}.")
        for worker in client.status().workers:
            resident_bytes = psutil.Process(worker.pid).memory_info().rss
            print(
                f"{worker.role} worker: {worker.weight_bytes:,} bytes of weights planned, "
                f"{worker.allocated_bytes:,} allocated with KV, {resident_bytes:,} resident."
            )
            assert abs(worker.allocated_bytes / worker.weight_bytes - 1) <= MAX_PLAN_ERROR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--recipe", default="neuron")
    args = parser.parse_args()

    source = args.work / "source"
    bundle = args.work / args.recipe
    if bundle.exists():
        parser.error(f"{bundle} exists, so there would be nothing to time")
    if not source.exists():
        write_source(source)
    convert(source, bundle, args.recipe)
    serve(bundle)


if __name__ == "__main__":
    main()
