"""Converts and serves two random FP8 layers of DeepSeek-V3's widths: a dense one, and one of 32 experts.

PYTHONPATH=tests python benchmarks/full_width.py --work FOLDER    # needs 12 GB of disk

It fails if the conversion takes over 8 GB of memory, or if the plan is over 5% from what the server holds.
"""

import argparse
import re
import time
from itertools import pairwise
from pathlib import Path

import psutil
import torch

from rapidmoe.convert.texts import calibration_sequences
from rapidmoe.launch.model.sources import fetch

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
        tiny.as_stored(name, tiny.random_tensor(name, shape, CONFIG, generator), CONFIG)
        for name, shape in shapes.items()
    )
    tiny.write_folder(folder, CONFIG, shards, len(shapes))


def convert(source: Path, out: Path, recipe: str) -> None:
    (text := source.with_name("calibration.txt")).write_text(tiny.noise(TOKENS))
    tokens = sum(map(len, calibration_sequences(fetch(str(source)).tokenizer(), text, 512)))
    command = [BIN / "rapidmoe", "convert", source, "--out", out, "--recipe", recipe, "--calibration", text, "--yes"]
    # Each file appears as its stage starts or ends, and the residuals' grows with each expert.
    marks = {"layer-000.gguf.part": 0, "layer-000.gguf": 0, "residual-001.gguf.part": 1 << 20, "residual-001.gguf": 0}
    times, peak_gb = [time.monotonic()], 0.0
    with psutil.Popen(command) as process:
        while process.poll() is None:
            for name, size in list(marks.items())[len(times) - 1 :][:1]:
                if (out / name).exists() and (out / name).stat().st_size >= size:
                    times.append(time.monotonic())
            status, cpu_s = Path(f"/proc/{process.pid}/status").read_text(), sum(process.cpu_times()[:2])
            peak_gb = max([peak_gb, *(int(kb) * 1024e-9 for kb in re.findall(r"VmHWM:\s*(\d+)", status))])
            time.sleep(0.2)
    assert process.returncode == 0
    ends_s, dense_s, until_first_s, rest_s = (later - earlier for earlier, later in pairwise(times))
    layer_s, expert_s = until_first_s + rest_s, rest_s / 31
    print(f"{tokens} tokens. Embedding and head {ends_s:.0f} s, dense layer {dense_s:.0f} s.")
    print(f"MoE layer {layer_s:.0f} s, of which {expert_s:.2f} s for coding each expert.")
    print(f"Peak memory {peak_gb:.2f} GB; {cpu_s / (time.monotonic() - times[0]):.2f} cores busy.")
    print(f"Projected for all of V3: {(ends_s + 3 * dense_s + 58 * (layer_s + 224 * expert_s)) / 3600:.1f} hours.")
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
