"""Measures how a server holds up: batching, the prefix cache, a soak with cancellations, overload and idleness.

PYTHONPATH=tests python benchmarks/serving.py --model BUNDLE --text wiki.test.txt

Any other flag is passed to the server.
"""

import argparse
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from rapidmoe.client import Client
from rapidmoe.coordinator.service import MAX_OPEN_REQUESTS
from rapidmoe.protocols.text import read_text

from support.launch import Launcher
from support.wire import Wire

Reply = dict[str, Any]

# A KV pool this small is soon all touched, so any later growth in memory would be a leak.
KV_TOKENS = 4096
TEXT_CHARACTERS = 60_000
REPLY_TIMEOUT_MS = 120_000
SOAK_CLIENTS = 8
SHARED_PREFIXES = 4
PREFIX_TOKENS = 64
FIRST_TURN_TOKENS = 1936
IDLE_S = 60


class Soak:
    """Sends many short requests from several clients at once, and samples the server's memory meanwhile.

    A third of the prompts open with one of four prefixes. A tenth of the requests are cancelled, half of those at once
    and half in the middle of their answer.
    """

    def __init__(self, server: Launcher, tokens: list[int], requests: int) -> None:
        self._server = server
        self._tokens = tokens
        self._requests = requests
        self._ended_counter = itertools.count(1)
        self.memory_mb: dict[int, float] = {}  # This maps a number of ended requests to the memory at that moment.

    def run(self) -> list[Reply]:
        """Returns every final reply that any client received."""
        with ThreadPoolExecutor(SOAK_CLIENTS) as pool:
            return list(itertools.chain.from_iterable(pool.map(self._run_client, range(SOAK_CLIENTS))))

    def _run_client(self, client_number: int) -> list[Reply]:
        rng = random.Random(client_number)
        wire = Wire(self._server.endpoint, rcvtimeo=REPLY_TIMEOUT_MS)
        final_replies = []
        for index in range(client_number, self._requests, SOAK_CLIENTS):
            final_replies += self._run_request(wire, index, rng)
            self._count_ended_request()
        # Any reply that still comes would be a second end of some request.
        while wire.socket.poll(500):
            final_replies.append(wire.receive())
        return final_replies

    def _run_request(self, wire: Wire, index: int, rng: random.Random) -> list[Reply]:
        """Runs one request to its end. Returns its final reply, after any other request's that came meanwhile."""
        request_id = str(index)
        prompt = self._random_prompt(rng, with_prefix=index % 3 == 0)
        is_cancelled = index % 10 == 0
        is_cancelled_at_once = index % 20 == 0
        max_tokens = 999 if is_cancelled else rng.randint(2, 16)
        wire.send(request_id, op="generate", tokens=prompt, max_tokens=max_tokens, ignore_eos=True, stream=True)
        if is_cancelled_at_once:
            wire.send(request_id, op="cancel")
        final_replies = []
        while True:
            reply = wire.receive()
            if reply["type"] != "delta":
                final_replies.append(reply)
                if reply["id"] == request_id:
                    return final_replies
            elif is_cancelled:
                wire.send(request_id, op="cancel")

    def _random_prompt(self, rng: random.Random, with_prefix: bool) -> list[int]:
        start = rng.randrange(len(self._tokens) - PREFIX_TOKENS)
        prefix_start = PREFIX_TOKENS * rng.randrange(SHARED_PREFIXES)
        prefix = self._tokens[prefix_start : prefix_start + PREFIX_TOKENS] if with_prefix else []
        return prefix + self._tokens[start : start + rng.randint(4, 48)]

    def _count_ended_request(self) -> None:
        """Samples the memory after each quarter of the requests."""
        ended = next(self._ended_counter)
        if ended % (self._requests // 4) == 0:
            pss_bytes = sum(process.memory_full_info().pss for process in processes_of(self._server))
            self.memory_mb[ended] = pss_bytes / 1e6


def processes_of(server: Launcher) -> list[psutil.Process]:
    return [server.process, *server.process.children(recursive=True)]


def open_requests(client: Client) -> int:
    status = client.status()
    return status.running + status.waiting


def measure_soak(server: Launcher, client: Client, tokens: list[int], requests: int) -> None:
    """Checks that every request ends exactly once, and that neither KV pages nor memory leak."""
    soak = Soak(server, tokens, requests)
    final_replies = soak.run()
    replies_by_id = Counter(reply["id"] for reply in final_replies)
    ended_once = list(replies_by_id.values()).count(1)
    outcomes = Counter(reply.get("finish_reason") or reply.get("code") for reply in final_replies)
    status = client.status()
    memory = ", ".join(f"{megabytes:.1f} after {ended}" for ended, megabytes in soak.memory_mb.items())
    print(f"Soak: {ended_once} of {requests} requests ended exactly once: {dict(outcomes)}.")
    print(f"  {status.free_kv_pages} of {status.kv_pages} KV pages are free.")
    print(f"  Proportional set size in MB, of all processes: {memory}")


def measure_overload(server: Launcher, client: Client, tokens: list[int]) -> None:
    """Fills the server with endless requests, and times how soon each transport refuses one more."""
    # One client alone may not have that many requests open.
    flooders = [Wire(server.endpoint, rcvtimeo=REPLY_TIMEOUT_MS) for _ in range(2)]
    for index in range(MAX_OPEN_REQUESTS):
        flooders[index % 2].send(str(index), op="generate", tokens=tokens[index : index + 200], ignore_eos=True)
    while open_requests(client) < MAX_OPEN_REQUESTS:
        time.sleep(0.05)
    wire = Wire(server.endpoint, rcvtimeo=REPLY_TIMEOUT_MS)

    def is_refused_over_zeromq() -> bool:
        return wire.ask(op="generate", prompt="Hello")["code"] == "overloaded"

    def is_refused_over_http() -> bool:
        status_code, _ = server.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]})
        return status_code == 429

    time_refusals("ZeroMQ", is_refused_over_zeromq)
    time_refusals("HTTP", is_refused_over_http)

    for flooder in flooders:
        flooder.socket.close()
    while open_requests(client) > 0:
        time.sleep(0.05)
    client.generate(tokens=tokens[:1], max_tokens=1)  # This ends only after the steps that were still in flight.


def time_refusals(transport: str, is_refused: Callable[[], bool]) -> None:
    times_ms = []
    for _ in range(100):
        sent_s = time.perf_counter()
        assert is_refused()
        times_ms.append(1000 * (time.perf_counter() - sent_s))
        time.sleep(0.02)
    print(f"Overload, {transport}: refused in {statistics.median(times_ms):.1f} ms, and at worst {max(times_ms):.1f}.")


def measure_batching(client: Client, tokens: list[int]) -> None:
    """Compares the decode rate of four streams at once with that of one, as medians of five alternating rounds."""

    def tokens_per_s(stream_count: int, text_offset: int) -> float:
        starts = [text_offset + 100 * stream for stream in range(stream_count)]
        prompts = [tokens[start : start + 8] for start in starts]
        sent_s = time.perf_counter()
        streams = [client.stream(tokens=prompt, max_tokens=128, ignore_eos=True, seed=0) for prompt in prompts]
        generated = sum(len(delta.tokens) for stream in streams for delta in stream)
        return generated / (time.perf_counter() - sent_s)

    rates_of_one = []
    rates_of_four = []
    for round_number in range(5):
        rates_of_one.append(tokens_per_s(stream_count=1, text_offset=1000 * round_number))
        rates_of_four.append(tokens_per_s(stream_count=4, text_offset=1000 * round_number))
    one = statistics.median(rates_of_one)
    four = statistics.median(rates_of_four)
    print(f"Batching: {one:.1f} tokens a second for one stream and {four:.1f} for four: {four / one:.2f} times.")


def measure_follow_up(client: Client, text: str) -> None:
    """Times the first token of a conversation's second turn, with the prefix cache and without it."""
    messages = long_first_turn(client, text)
    first_answer = client.generate(messages=messages, max_tokens=64, seed=0).text
    messages.append({"role": "assistant", "content": first_answer})
    messages.append({"role": "user", "content": "Thank you. Which of those facts is the most surprising, and why?"})

    sent_s = time.perf_counter()
    usage = client.generate(messages=messages, max_tokens=1, reuse=True).usage
    warm_s = time.perf_counter() - sent_s
    sent_s = time.perf_counter()
    client.generate(messages=messages, max_tokens=1, reuse=False)
    cold_s = time.perf_counter() - sent_s
    print(f"Follow-up: {usage.cached_tokens} of {usage.prompt_tokens} tokens reused.", end=" ")
    print(f"First token in {warm_s:.2f} s, and cold in {cold_s:.2f} s: {cold_s / warm_s:.1f} times.")


def long_first_turn(client: Client, text: str) -> list[dict[str, str]]:
    """Returns a conversation of one message, which quotes just enough of the text to reach `FIRST_TURN_TOKENS`."""
    characters = 4000
    while True:
        messages = [{"role": "user", "content": f"{text[:characters]}\n\nSum this up."}]
        if len(client.tokenize(messages=messages)) >= FIRST_TURN_TOKENS:
            return messages
        characters += 20


def measure_idleness(server: Launcher) -> None:
    """Measures the CPU time that the server uses while it has no request."""

    def used_cpu_s() -> float:
        all_times = [process.cpu_times() for process in processes_of(server)]
        return sum(times.user + times.system for times in all_times)

    before_s = used_cpu_s()
    time.sleep(IDLE_S)
    busy_cores = (used_cpu_s() - before_s) / IDLE_S
    print(f"Idle for a minute: {busy_cores:.2%} of one core, over {len(processes_of(server))} processes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=1000)
    args, server_flags = parser.parse_known_args()

    text = read_text(args.text)[:TEXT_CHARACTERS]
    print(f"{psutil.cpu_count()} CPUs; flags: {' '.join(server_flags) or 'none'}")
    # Evicted prefixes would fill their share of host memory during the soak, and so hide any leak.
    memory_flags = ["--kv-tokens", KV_TOKENS, "--prefix-memory", "off"]
    with Launcher(args.model, *memory_flags, *server_flags, http=True) as server, server.client() as client:
        tokens = client.tokenize(prompt=text)
        measure_batching(client, tokens)
        measure_follow_up(client, text)
        measure_soak(server, client, tokens, args.requests)
        measure_overload(server, client, tokens)
        measure_idleness(server)


if __name__ == "__main__":
    main()
