"""Compares the `exact` recipe's perplexity with llama.cpp's on the same token ids, and times the server's start.

PYTHONPATH=tests python benchmarks/exact.py --gguf granite-Q4_K_M.gguf --text wiki.test.txt --llama-perplexity PATH
"""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.launch import Server

WINDOW_TOKENS = 512
# llama-perplexity's file of logits has a header of this size, which is followed by the token ids.
LOGITS_HEADER_BYTES = 20
SERVER_FLAGS = ("--gpus 0", "--gpus 0 --kv-bits 8", "--gpus 0 --expert-cache 0.25")


class LlamaCppResult(NamedTuple):
    """Holds llama.cpp's perplexity, and the windows of token ids that it was measured on."""

    perplexity: float
    windows: list[list[int]]


class ServerResult(NamedTuple):
    """Holds a server's perplexity, and the time from its launch to its first token."""

    perplexity: float
    first_token_s: float


def run_llama_cpp(program: Path, gguf: Path, text: Path, window_count: int) -> LlamaCppResult:
    with tempfile.TemporaryDirectory() as folder:
        logits_path = Path(folder) / "logits"
        command = [program, "-m", gguf, "-f", text, "-c", str(WINDOW_TOKENS), "--chunks", str(window_count)]
        command += ["--kl-divergence-base", logits_path]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
        tokens = np.fromfile(logits_path, np.int32, count=window_count * WINDOW_TOKENS, offset=LOGITS_HEADER_BYTES)
    estimate = re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    assert estimate, f"{program} printed no perplexity"
    return LlamaCppResult(perplexity=float(estimate[1]), windows=tokens.reshape(window_count, WINDOW_TOKENS).tolist())


def run_server(gguf: Path, windows: list[list[int]], flags: list[str]) -> ServerResult:
    """Launches a server and scores the windows. As in llama.cpp, only the second half of each window counts."""
    launched_s = time.monotonic()
    with Server(gguf, "--recipe", "exact", *flags) as server, server.client() as client:
        client.generate(tokens=windows[0][:1], max_tokens=1)
        first_token_s = time.monotonic() - launched_s
        logprobs = [client.score(window).logprobs[WINDOW_TOKENS // 2 :] for window in windows]
    return ServerResult(perplexity=float(np.exp(-np.mean(logprobs))), first_token_s=first_token_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gguf", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-perplexity", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()

    llama_cpp = run_llama_cpp(args.llama_perplexity, gguf=args.gguf, text=args.text, window_count=args.windows)
    print(f"llama.cpp: perplexity {llama_cpp.perplexity:.3f}")
    for flags in SERVER_FLAGS:
        ours = run_server(args.gguf, llama_cpp.windows, flags.split())
        difference = ours.perplexity / llama_cpp.perplexity - 1
        print(f"{flags}: {ours.perplexity:.3f} ({difference:+.2%}), first token after {ours.first_token_s:.1f} s")


if __name__ == "__main__":
    main()
