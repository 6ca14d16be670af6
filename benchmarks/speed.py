"""Prefill and decode rates of a running server through the ZeroMQ API, in turn with llama.cpp if it is given.

rapidmoe-launch --threads 2 &
python benchmarks/speed.py --text wiki.test.txt --llama-bench PATH --gguf granite-Q4_K_M.gguf
"""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from rapidmoe.client import Client

PREFILL_TOKENS = 512
DECODE_TOKENS = 128


def ours(client: Client, prompt: list[int]) -> dict[str, float]:
    """Prefill is a whole request for one token. Decode starts from a short prompt, as llama-bench's does from none."""
    start = time.perf_counter()
    prefilled = client.generate(tokens=prompt, max_tokens=1)
    prefill_s = time.perf_counter() - start
    stream = client.stream(tokens=prompt[:8], max_tokens=DECODE_TOKENS + 1, ignore_eos=True, seed=0)
    arrivals = [time.perf_counter() for delta in stream if delta.tokens]
    assert stream.completion
    return {
        "prefill": len(prompt) / prefill_s,
        "decode": DECODE_TOKENS / (arrivals[-1] - arrivals[0]),
        "prefill mean refined": prefilled.usage.mean_refined,
        "decode mean refined": stream.completion.usage.mean_refined,
    }


def peer(llama_bench: Path, gguf: Path, threads: int) -> dict[str, float]:
    options = {"-m": gguf, "-t": threads, "-p": PREFILL_TOKENS, "-n": DECODE_TOKENS, "-r": 1, "-o": "json"}
    command = [llama_bench, *(str(word) for pair in options.items() for word in pair)]
    rows = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return {f"peer {'prefill' if row['n_prompt'] else 'decode'}": row["avg_ts"] for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--connect")
    parser.add_argument("--tokenizer", type=Path, help="default: the served model's tokenizer.json, from the hub")
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    samples = defaultdict(list)
    with Client(args.connect) as client:
        status = client.status()
        tokenizer = Tokenizer.from_file(str(args.tokenizer or hf_hub_download(status.model, "tokenizer.json")))
        tokens = tokenizer.encode(args.text.read_text("utf-8")[:200_000]).ids
        ours(client, tokens[-PREFILL_TOKENS:])  # warm-up, which llama-bench also has
        for index in range(args.rounds):
            figures = ours(client, tokens[index * PREFILL_TOKENS : (index + 1) * PREFILL_TOKENS])
            if args.llama_bench:
                figures |= peer(args.llama_bench, args.gguf, status.workers[0].threads)
            for name, value in figures.items():
                samples[name].append(value)

    medians = {name: statistics.median(values) for name, values in samples.items()}
    for name, values in samples.items():
        ratio = f", {medians[name] / theirs:.2f} x the peer" if (theirs := medians.get(f"peer {name}")) else ""
        print(f"{name}: median {medians[name]:.2f} ({min(values):.2f} to {max(values):.2f}){ratio}")


if __name__ == "__main__":
    main()
