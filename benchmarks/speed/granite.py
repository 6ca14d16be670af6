"""Granite 3.1 1B-A400M with no GPU, as a user meets it: through the commands and the ZeroMQ API."""

import subprocess
import time

from huggingface_hub import snapshot_download

from rapidmoe.protocols.text import read_text

from support.launch import BIN, Server

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT, TOKENS, SHORT, LONG = 512, 128, 8, 4096


def launched(args):
    return Server(args.model, "--gpus", 0, "--threads", args.threads, "--refine", 2, "--no-prefix-reuse")


def prefill(client, prompt):
    """A whole request for one token. Returns the seconds a token, and the mean refined."""
    began = time.perf_counter()
    usage = client.generate(tokens=prompt, max_tokens=1).usage
    return (time.perf_counter() - began) / len(prompt), usage.mean_refined


def decode(client, prompt):
    stream = client.stream(tokens=prompt, max_tokens=TOKENS + 1, ignore_eos=True, seed=0)
    arrivals = [time.perf_counter() for delta in stream if delta.tokens]
    return (arrivals[-1] - arrivals[0]) / TOKENS, stream.completion.usage.mean_refined


def measure_serving(args, folder):
    works = {
        "Granite prefill, a token": (prefill, PROMPT, lambda peer: peer.prefill_s(*theirs, PROMPT) / PROMPT),
        "Granite decode, a token": (decode, SHORT, lambda peer: peer.decode_s(*theirs, TOKENS)),
        f"Granite decode at {LONG:,}": (decode, LONG, lambda peer: peer.decode_s(*theirs, TOKENS, LONG)),
    }
    theirs, text = (args.gguf, args.threads), read_text(args.text)
    with launched(args) as server, server.client() as client:
        for round in range(args.rounds):
            tokens = client.tokenize(prompt=text[round * max(len(text) - 6 * LONG, 0) // args.rounds :][: 6 * LONG])
            if len(tokens) < LONG:
                raise SystemExit(f"{args.text} is too short for prompts of {LONG} tokens.")
            prefill(client, tokens[-PROMPT:])  # a warm-up, which llama-bench also has
            for work, (run, length, run_peer) in works.items():
                if length == LONG and round % 3:  # the peers take a minute over that prompt
                    continue
                seconds, refined = run(client, tokens[:length])
                yield from ((work, "RapidMoE", seconds), (work, "mean refined", refined))
                yield from ((work, peer.name, run_peer(peer)) for peer in args.peers)


def measure_launch(args, folder):
    for _ in range(args.rounds):
        began = time.perf_counter()
        with launched(args) as server, server.client() as client:
            client.generate(messages=[{"role": "user", "content": "Hello"}], max_tokens=1)
            yield "Granite launch to first token", "RapidMoE", time.perf_counter() - began


def measure_conversion(args, folder):
    """Once. The source is downloaded first."""
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    began = time.perf_counter()
    subprocess.run([BIN / "rapidmoe", "convert", MODEL, "--gpus", "0", "--out", folder / "bundle"], check=True)
    yield "Granite conversion", "RapidMoE", time.perf_counter() - began
