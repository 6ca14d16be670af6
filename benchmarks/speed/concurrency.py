"""Times the two ways in which Granite gets more tokens out of the same cores: drafts, and micro-batches."""

import inspect
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from granite import DECODE_TOKENS, start_server
from measurement import Figure, Measurement, Options, Timing

from support.launch import Launcher

FILE_LINES = 60
STREAMS = 8
# These are Python's own modules, each with a name in its first lines that the model is asked to change.
EDITS = [("bisect", "lo", "low"), ("colorsys", "ONE_THIRD", "THIRD"), ("sched", "Event", "Entry")]
TOPICS = ["a lighthouse keeper", "how bread rises", "the history of maps", "a winter journey", "why birds migrate"]


def rewrite_request(round_index: int) -> dict[str, Any]:
    module, old, new = EDITS[round_index % len(EDITS)]
    source = "".join(inspect.getsourcelines(__import__(module))[0][:FILE_LINES])
    task = f"Rename `{old}` to `{new}` in this file. Reply with the whole file, and change nothing else."
    prompt = f"```python\n{source}```\n{task}"
    return {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 900}


def prose_request(round_index: int) -> dict[str, Any]:
    prompt = f"Write four paragraphs about {TOPICS[round_index % len(TOPICS)]}."
    return {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 0.7,
        "seed": round_index,
        "max_tokens": 256,
    }


def measure_drafts(options: Options, folder: Path) -> Iterator[Measurement]:
    """Gives two servers the same requests in turn. It times an answer from its first token to its last."""
    serve = partial(start_server, options, options.model, "--refine", 2, "--draft")
    with serve("auto") as drafting, serve("off") as plain:
        for round_index in range(options.rounds):
            requests = {"rewriting a file": rewrite_request(round_index), "writing prose": prose_request(round_index)}
            for name, request in requests.items():
                work = f"Granite {name}, a token"
                drafted_s, drafted = time_answer(drafting, request)
                plain_s, expected = time_answer(plain, request)
                if drafted.tokens != expected.tokens:
                    raise SystemExit(f"Drafting changed the answer to {request}.")
                yield Timing(work, "drafting on", drafted_s)
                yield Timing(work, "drafting off", plain_s)
                yield Figure(work, "% of tokens were drafts", 100 * drafted.usage.accepted_tokens / len(drafted.tokens))


def time_answer(server: Launcher, request: dict[str, Any]) -> tuple[float, Any]:
    """Returns the time for each token after the first, and the answer."""
    with server.client() as client:
        stream = client.stream(**request)
        arrivals = [time.perf_counter() for delta in stream if delta.tokens]
    return (arrivals[-1] - arrivals[0]) / (len(stream.completion.tokens) - 1), stream.completion


def measure_streams(options: Options, folder: Path) -> Iterator[Measurement]:
    """Times whole requests that all start at once, on two devices of one thread and on one such device."""
    serve = partial(Launcher, options.model, "--threads", 1, "--refine", 2, "--no-prefix-reuse", "--draft", "off")
    with serve("--devices", "cpu,cpu") as two, serve("--gpus", 0) as one, ThreadPoolExecutor(STREAMS) as pool:
        for round_index in range(options.rounds):
            for name, server in {"two devices": two, "one device": one}.items():
                began = time.perf_counter()
                tokens = sum(pool.map(partial(generate, server), range(round_index, round_index + STREAMS)))
                yield Timing(f"Granite, {STREAMS} streams, a token", name, (time.perf_counter() - began) / tokens)


def generate(server: Launcher, seed: int) -> int:
    with server.client() as client:
        return len(client.generate(**prose_request(seed) | {"max_tokens": DECODE_TOKENS}, ignore_eos=True).tokens)
