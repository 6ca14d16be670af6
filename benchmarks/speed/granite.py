"""Times Granite 3.1 1B-A400M with no GPU, as a user meets it: through the commands and the ZeroMQ API."""

import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from measurement import RAPIDMOE, Figure, Measurement, Options, Timing

from rapidmoe.client import Client
from rapidmoe.protocols.text import read_text

from support.launch import BIN, Launcher

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS = 512
DECODE_TOKENS = 128
SHORT_CONTEXT_TOKENS = 8
LONG_CONTEXT_TOKENS = 4096
EXCERPT_CHARACTERS = 6 * LONG_CONTEXT_TOKENS
LONG_CONTEXT_INTERVAL = 3  # Only one round in this many has the long context, as the peers take a minute over it.

BUNDLE = "Granite"
AS_IT_IS = "Granite GGUF"


def start_server(options: Options, model: str | Path, *flags: str | int) -> Launcher:
    return Launcher(model, "--gpus", 0, "--threads", options.threads, "--no-prefix-reuse", "--draft", "off", *flags)


def serve_bundle(options: Options) -> Launcher:
    return start_server(options, options.model, "--refine", 2)


def serve_gguf(options: Options) -> Launcher:
    assert options.gguf
    return start_server(options, options.gguf, "--recipe", "exact")


def time_prefill(client: Client, options: Options, prompt: list[int], *, work: str) -> Iterator[Measurement]:
    """Times a whole request for one token, and divides by the prompt's length."""
    began = time.perf_counter()
    usage = client.generate(tokens=prompt, max_tokens=1).usage
    yield Timing(work, RAPIDMOE, (time.perf_counter() - began) / len(prompt))
    yield Figure(work, "mean refined", usage.mean_refined)
    for peer in options.peers:
        assert options.gguf
        yield Timing(work, peer.name, peer.prefill_s(options.gguf, options.threads, len(prompt)) / len(prompt))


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


def time_serving(
    serve: Callable[[Options], Launcher], options: Options, *, name: str, with_long_context: bool
) -> Iterator[Measurement]:
    """Times prefill and decode. Each round takes its prompts from another part of the text."""
    assert options.text
    text = read_text(options.text)
    last_start = max(len(text) - EXCERPT_CHARACTERS, 0)
    with serve(options) as server, server.client() as client:
        for round_index in range(options.rounds):
            start = round_index * last_start // options.rounds
            tokens = client.tokenize(prompt=text[start : start + EXCERPT_CHARACTERS])
            if len(tokens) < LONG_CONTEXT_TOKENS:
                raise SystemExit(f"{options.text} is too short for prompts of {LONG_CONTEXT_TOKENS} tokens.")
            client.generate(tokens=tokens[-PROMPT_TOKENS:], max_tokens=1)  # This warms up, as llama-bench does too.
            yield from time_prefill(client, options, tokens[:PROMPT_TOKENS], work=f"{name} prefill, a token")
            prompt = tokens[:SHORT_CONTEXT_TOKENS]
            yield from time_decode(client, options, prompt, work=f"{name} decode, a token", peer_context_tokens=0)
            if with_long_context and round_index % LONG_CONTEXT_INTERVAL == 0:
                prompt = tokens[:LONG_CONTEXT_TOKENS]
                work = f"{name} decode at {LONG_CONTEXT_TOKENS:,}"
                yield from time_decode(client, options, prompt, work=work, peer_context_tokens=len(prompt))


def time_launches(serve: Callable[[Options], Launcher], options: Options, *, name: str) -> Iterator[Measurement]:
    for _ in range(options.rounds):
        began = time.perf_counter()
        with serve(options) as server, server.client() as client:
            client.generate(messages=[{"role": "user", "content": "Hello"}], max_tokens=1)
            yield Timing(f"{name} launch to first token", RAPIDMOE, time.perf_counter() - began)


def measure_serving(options: Options, folder: Path) -> Iterator[Measurement]:
    return time_serving(serve_bundle, options, name=BUNDLE, with_long_context=True)


def measure_launch(options: Options, folder: Path) -> Iterator[Measurement]:
    return time_launches(serve_bundle, options, name=BUNDLE)


def measure_gguf(options: Options, folder: Path) -> Iterator[Measurement]:
    """Times the peers' own file, served as it is. Nothing is refined, so no figure of that is passed on."""
    serving = time_serving(serve_gguf, options, name=AS_IT_IS, with_long_context=False)
    yield from (measurement for measurement in serving if isinstance(measurement, Timing))
    yield from time_launches(serve_gguf, options, name=AS_IT_IS)


def measure_conversion(options: Options, folder: Path) -> Iterator[Measurement]:
    """Times a single conversion, however many rounds there are. The download comes first, and is not counted."""
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    began = time.perf_counter()
    subprocess.run([BIN / "rapidmoe", "convert", MODEL, "--gpus", "0", "--out", folder / "bundle"], check=True)
    yield Timing("Granite conversion", RAPIDMOE, time.perf_counter() - began)
