"""Serves GGUFs as they are, and tabulates their perplexity beside llama.cpp's, their memory and their start-up time.

PYTHONPATH=tests python benchmarks/exact.py --gguf Q4_K_M.gguf IQ2_XS.gguf --text wiki.test.txt --llama-perplexity PATH

docs/quality.md explains the columns.
"""

import argparse
import sys
import time
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import psutil

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.protocols.plan import KvBits, embedding_is_in_head
from rapidmoe.protocols.printing import table
from rapidmoe.protocols.status import ServerStatus
from rapidmoe.store.gguf_store import open_store
from rapidmoe.store.loading import Embedding
from rapidmoe.store.model_store import ModelStore
from rapidmoe.weights.gguf_model import shards_of

from support.launch import Launcher
from support.llama_cpp import Perplexity, llama_perplexity

WINDOW_TOKENS = 512
HEADINGS = [
    "File",
    "Perplexity, llama.cpp",
    "Perplexity, RapidMoE",
    "Difference",
    "File, MB",
    "Weights in memory, MB",
    "Weights / file",
    "Other resident memory, MB",
    "First token, s",
]


class ServerResult(NamedTuple):
    """Holds what one launch showed. Its workers' resident memory is that just after the first token."""

    perplexity: float
    first_token_s: float
    status: ServerStatus
    resident_bytes: int


def run_server(gguf: Path, flags: list[str], reference: Perplexity) -> ServerResult:
    """Launches a server, asks it for one token, and then scores the windows that llama.cpp scored."""
    launched_s = time.monotonic()
    with Launcher(gguf, "--recipe", "exact", "--gpus", 0, *flags) as server, server.client() as client:
        client.generate(tokens=reference.windows[0][:1], max_tokens=1)
        first_token_s = time.monotonic() - launched_s
        status = client.status()
        resident_bytes = sum(psutil.Process(worker.pid).memory_info().rss for worker in status.workers)
        perplexity = reference.of(client.score(window).logprobs for window in reference.windows)
    return ServerResult(perplexity, first_token_s=first_token_s, status=status, resident_bytes=resident_bytes)


def embedding_bytes(model: ModelStore) -> int:
    """Measures the memory that the embedding keeps. A worker's own count leaves it out, as it is not on the device."""
    tracemalloc.start()
    embedding = Embedding(model)
    held_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del embedding
    return held_bytes


def weight_bytes(gguf: Path, status: ServerStatus, kv_bits: KvBits) -> int:
    """Returns all that the workers have allocated, without their KV pool and recurrent state, plus the embedding."""
    model = open_store(gguf)
    sizes = Footprint.of(model.spec, kv_bits)
    kv_bytes = status.kv_pages * sizes.total_page_bytes(sizes.layers)
    state_bytes = status.state_slots * sizes.total_state_bytes(sizes.layers)
    allocated_bytes = sum(worker.allocated_bytes for worker in status.workers)
    devices = [worker.device for worker in status.workers if worker.device]
    if not embedding_is_in_head(model.config.tied_head, devices):
        allocated_bytes += embedding_bytes(model)
    return allocated_bytes - kv_bytes - state_bytes


def measure(gguf: Path, args: argparse.Namespace) -> list[str]:
    """Returns a file's row of the table. llama.cpp goes first, which leaves the file in the page cache."""
    theirs = llama_perplexity(args.llama_perplexity, gguf, args.text, args.windows, WINDOW_TOKENS)
    flags = ["--kv-bits", str(args.kv_bits)]
    if args.expert_cache:
        flags += ["--expert-cache", args.expert_cache]
    ours = run_server(gguf, flags, theirs)
    file_bytes = sum(shard.stat().st_size for shard in shards_of(gguf))
    held_bytes = weight_bytes(gguf, ours.status, args.kv_bits)
    return [
        gguf.stem,
        f"{theirs.value:.3f}",
        f"{ours.perplexity:.3f}",
        f"{ours.perplexity / theirs.value - 1:+.2%}",
        f"{file_bytes / 1e6:.0f}",
        f"{held_bytes / 1e6:.0f}",
        f"{held_bytes / file_bytes:.3f}",
        f"{(ours.resident_bytes - held_bytes) / 1e6:.0f}",
        f"{ours.first_token_s:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gguf", type=Path, nargs="+", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-perplexity", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW_TOKENS} tokens; default: %(default)s")
    parser.add_argument("--kv-bits", type=int, choices=(16, 8), default=16, help="as for rapidmoe-launch")
    parser.add_argument("--expert-cache", help="as for rapidmoe-launch")
    args = parser.parse_args()
    for path in (*args.gguf, args.text, args.llama_perplexity):
        if not path.is_file():
            parser.error(f"{path} is not a file")

    rows = []
    try:
        for gguf in args.gguf:
            print(f"Measuring {gguf}.", file=sys.stderr)
            rows.append(measure(gguf, args))
    finally:  # After a failure or Ctrl-C, whatever was measured is still printed.
        print(table(HEADINGS, rows))


if __name__ == "__main__":
    main()
