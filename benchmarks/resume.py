"""Measures how soon a long conversation resumes after it has left the KV pool, and after the server has been killed.

PYTHONPATH=tests python benchmarks/resume.py MODEL [--tokens 8000] [-- FLAGS OF rapidmoe-launch]

It exits with 1 if an answer differs from the one without a cache, or if a resumed one is not ten times sooner.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from rapidmoe.client import Client
from rapidmoe.protocols.plan import PAGE_TOKENS, pages_for
from rapidmoe.protocols.printing import table

from support.launch import Launcher, wait_until

Messages = list[dict[str, str]]

REQUIRED_SPEEDUP = 10
ANSWER: dict[str, Any] = {"max_tokens": 16, "temperature": 0, "logprobs": 1}
ROOM_TOKENS = 256  # The context has this many tokens beyond the conversation's.


class Timing(NamedTuple):
    """Describes one answer to the conversation."""

    first_token_s: float
    prompt_tokens: int
    cached_tokens: int
    answer: object  # These are its tokens and their logprobs.


def conversation(client: Client, tokens: int) -> Messages:
    """Returns a conversation about an inventory, of at least so many tokens."""
    messages: Messages = []
    question = {"role": "user", "content": "How many items does crate 3 hold?"}
    while len(client.tokenize(messages=[*messages, question])) < tokens:
        crate = len(messages) // 2
        fact = f"Crate {crate} holds {crate * 37 % 101} items and stands in aisle {crate * 7 % 23}. Please note that."
        messages.append({"role": "user", "content": fact})
        messages.append({"role": "assistant", "content": f"I have noted what crate {crate} holds."})
    return [*messages, question]


def ask(client: Client, messages: Messages) -> Timing:
    began_s = time.perf_counter()
    stream = client.stream(messages=messages, **ANSWER)
    arrivals_s = [time.perf_counter() for _ in stream]
    reply = stream.completion
    assert reply
    return Timing(
        first_token_s=arrivals_s[0] - began_s,
        prompt_tokens=reply.usage.prompt_tokens,
        cached_tokens=reply.usage.cached_tokens,
        answer=(reply.tokens, reply.logprobs),
    )


def evict(client: Client) -> None:
    """Has another prompt take every page of the pool. It gets them all when it is admitted, and is then cancelled."""
    stream = client.stream(tokens=[1] * (client.status().context - 1), max_tokens=1, reuse=False)
    wait_until(lambda: client.status().reusable_kv_pages == 0)
    stream.cancel()
    client.generate(tokens=[1], max_tokens=1, reuse=False)  # This waits for the cancelled prompt's steps.


def kill(server: Launcher) -> None:
    for process in [*server.process.children(recursive=True), server.process]:
        process.kill()


def drop_from_page_cache(folder: Path) -> None:
    """Makes the next reads of a folder's files go to the disk, as they would after a reboot."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(model: str, tokens: int, store: Path, extra_flags: list[str]) -> dict[str, Timing]:
    """Times the same conversation three times, with a KV pool that holds only one such."""
    context = pages_for(tokens + ROOM_TOKENS) * PAGE_TOKENS
    flags = ["--context", context, "--kv-tokens", context, "--prefix-store", store, *extra_flags]
    timings = {}
    with Launcher(model, *flags) as server, server.client() as client:
        messages = conversation(client, tokens)
        timings["cold"] = ask(client, messages)
        wait_until(lambda: client.status().tiers.unwritten_entries == 0)
        evict(client)
        timings["after eviction"] = ask(client, messages)
        if client.status().tiers.disk_reads:
            print("Host memory was too small, so part of the evicted conversation came from the disk.")
        kill(server)
    drop_from_page_cache(store)
    with Launcher(model, *flags) as server, server.client() as client:
        timings["after a restart"] = ask(client, messages)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF or a bundle")
    parser.add_argument("--tokens", type=int, default=8000, help="the conversation's length")
    parser.add_argument("--folder", help="where the store is made and then deleted; default: the temporary folder")
    parser.add_argument("flags", nargs="*", help="further flags for rapidmoe-launch, after --")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as store:
        timings = measure(arguments.model, arguments.tokens, Path(store), arguments.flags)

    cold = timings["cold"]
    rows = []
    passed = True
    for name, timing in timings.items():
        speedup = cold.first_token_s / timing.first_token_s
        is_same = timing.answer == cold.answer
        if not is_same or (timing is not cold and speedup < REQUIRED_SPEEDUP):
            passed = False
        cached = f"{timing.cached_tokens} of {timing.prompt_tokens}"
        rows.append([name, cached, f"{timing.first_token_s:.2f} s", f"{speedup:.1f} x", "yes" if is_same else "NO"])
    print(table(["Request", "Cached tokens", "First token", "Sooner", "Same answer"], rows))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
