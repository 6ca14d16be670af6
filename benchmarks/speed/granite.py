"""Times Granite 3.1 1B-A400M with no GPU, as a user meets it: through the commands and the ZeroMQ API."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from measurement import RAPIDMOE, Figure, Measurement, Options, Timing

from rapidmoe.client import Client
from rapidmoe.protocols.text import read_text

from support.launch import BIN, Server

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS = 512
DECODE_TOKENS = 128
SHORT_CONTEXT_TOKENS = 8
LONG_CONTEXT_TOKENS = 4096
EXCERPT_CHARACTERS = 6 * LONG_CONTEXT_TOKENS
LONG_CONTEXT_INTERVAL = 3  # Only one round in this many has the long context, as the peers take a minute over it.

PREFILL = "Granite prefill, a token"
DECODE = "Granite decode, a token"
LONG_DECODE = f"Granite decode at {LONG_CONTEXT_TOKENS:,}"


def start_server(options: Options) -> Server:
    return Server(options.model, "--gpus", 0, "--threads", options.threads, "--refine", 2, "--no-prefix-reuse")


def time_prefill(client: Client, options: Options, prompt: list[int]) -> Iterator[Measurement]:
    """Times a whole request for one token, and divides by the prompt's length."""
    began = time.perf_counter()
    usage = client.generate(tokens=prompt, max_tokens=1).usage
    yield Timing(PREFILL, RAPIDMOE, (time.perf_counter() - began) / len(prompt))
    yield Figure(PREFILL, "mean refined", usage.mean_refined)
    for peer in options.peers:
        assert options.gguf
        yield Timing(PREFILL, peer.name, peer.prefill_s(options.gguf, options.threads, len(prompt)) / len(prompt))


def time_decode(
    client: Client, options: Options, prompt: list[int], *, work: str, peer_context_tokens: int
) -> Iterator[Measurement]:
    """Times the gaps between an answer's tokens, which leaves out its prefill."""
    stream = client.stream(tokens=prompt, max_tokens=DECODE_TOKENS + 1, ignore_eos=True, seed=0)
    arrivals = [time.perf_counter() for delta in stream if delta.tokens]
    assert stream.completion
    yield Timing(work, RAPIDMOE, (arrivals[-1] - arrivals[0]) / DECODE_TOKENS)
    yield Figure(work, "mean refined", stream.completion.usage.mean_refined)
    for peer in options.peers:
        assert options.gguf
        yield Timing(work, peer.name, peer.decode_s(options.gguf, options.threads, DECODE_TOKENS, peer_context_tokens))


def measure_serving(options: Options, folder: Path) -> Iterator[Measurement]:
    """Times prefill and decode. Each round takes its prompts from another part of the text."""
    assert options.text
    text = read_text(options.text)
    last_start = max(len(text) - EXCERPT_CHARACTERS, 0)
    with start_server(options) as server, server.client() as client:
        for round_index in range(options.rounds):
            start = round_index * last_start // options.rounds
            tokens = client.tokenize(prompt=text[start : start + EXCERPT_CHARACTERS])
            if len(tokens) < LONG_CONTEXT_TOKENS:
                raise SystemExit(f"{options.text} is too short for prompts of {LONG_CONTEXT_TOKENS} tokens.")
            client.generate(tokens=tokens[-PROMPT_TOKENS:], max_tokens=1)  # This warms up, as llama-bench does too.
            yield from time_prefill(client, options, tokens[:PROMPT_TOKENS])
            yield from time_decode(client, options, tokens[:SHORT_CONTEXT_TOKENS], work=DECODE, peer_context_tokens=0)
            if round_index % LONG_CONTEXT_INTERVAL == 0:
                prompt = tokens[:LONG_CONTEXT_TOKENS]
                yield from time_decode(client, options, prompt, work=LONG_DECODE, peer_context_tokens=len(prompt))


def measure_launch(options: Options, folder: Path) -> Iterator[Measurement]:
    for _ in range(options.rounds):
        began = time.perf_counter()
        with start_server(options) as server, server.client() as client:
            client.generate(messages=[{"role": "user", "content": "Hello"}], max_tokens=1)
            yield Timing("Granite launch to first token", RAPIDMOE, time.perf_counter() - began)


def measure_conversion(options: Options, folder: Path) -> Iterator[Measurement]:
    """Times a single conversion, however many rounds there are. The download comes first, and is not counted."""
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    began = time.perf_counter()
    subprocess.run([BIN / "rapidmoe", "convert", MODEL, "--gpus", "0", "--out", folder / "bundle"], check=True)
    yield Timing("Granite conversion", RAPIDMOE, time.perf_counter() - began)
