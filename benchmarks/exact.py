"""The `exact` recipe's perplexity beside llama.cpp's on the same token ids, and how long it takes to start.

PYTHONPATH=tests python benchmarks/exact.py --gguf granite-Q4_K_M.gguf --text wiki.test.txt --llama-perplexity PATH
"""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from support.launch import Server

WINDOW = 512


def peer(program, gguf, text, windows):
    """Its perplexity, and its windows of tokens, which it writes after a header of 20 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder) / "logits"
        command = program, "-m", gguf, "-f", text, "-c", WINDOW, "--chunks", windows, "--kl-divergence-base", record
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace", check=True)
        tokens = np.fromfile(record, np.int32, windows * WINDOW, offset=20).reshape(windows, WINDOW)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1]), tokens.tolist()


def ours(gguf, windows, *flags):
    """The perplexity of each window's second half, as llama.cpp takes it, and the seconds to a first token."""
    began = time.monotonic()
    with Server(gguf, "--recipe", "exact", *flags) as server, server.client() as client:
        client.generate(tokens=windows[0][:1], max_tokens=1)
        start_s = time.monotonic() - began
        logprobs = [client.score(window).logprobs[WINDOW // 2 :] for window in windows]
    return float(np.exp(-np.mean(logprobs))), start_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("gguf", "text", "llama-perplexity"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16)
    args = parser.parse_args()
    expected, windows = peer(args.llama_perplexity, args.gguf, args.text, args.windows)
    print(f"llama.cpp: perplexity {expected:.3f}")
    for flags in ("--gpus 0", "--gpus 0 --kv-bits 8", "--gpus 0 --expert-cache 0.25"):
        found, start_s = ours(args.gguf, windows, *flags.split())
        print(f"{flags}: {found:.3f} ({found / expected - 1:+.2%}), first token after {start_s:.1f} s")


if __name__ == "__main__":
    main()
