"""How a server holds up: a soak with cancellations, overload, batching, prefix reuse and idleness.

PYTHONPATH=tests python benchmarks/serving.py --model BUNDLE --text wiki.test.txt
"""

import argparse
import itertools
import random
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from rapidmoe.protocols.text import read_text

from support.launch import Server
from support.wire import Wire

CLIENTS, CONTEXT = 8, 4096  # the pool is soon all touched, so later growth would be a leak
PATIENCE_MS = 120_000


def family(server):
    return [server.process, *server.process.children(recursive=True)]


def soak(server, client, tokens, requests):
    """A third of the prompts open with one of four prefixes. A tenth are cancelled, at once or in mid-answer."""
    ended, memory_mb = itertools.count(1), {}

    def work(number):
        rng, wire, endings = random.Random(number), Wire(server.endpoint, rcvtimeo=PATIENCE_MS), []
        for index in range(number, requests, CLIENTS):
            start, opening = rng.randrange(len(tokens) - 64), 64 * rng.randrange(4)
            prompt = tokens[opening : opening + 64] * (index % 3 == 0) + tokens[start : start + rng.randint(4, 48)]
            cancelled, at_once = index % 10 == 0, index % 20 == 0
            most = 999 if cancelled else rng.randint(2, 16)
            wire.send(str(index), op="generate", tokens=prompt, max_tokens=most, ignore_eos=True, stream=True)
            if at_once:
                wire.send(str(index), op="cancel")
            while (reply := wire.receive())["type"] == "delta" or reply["id"] != str(index):
                if reply["type"] != "delta":
                    endings.append(reply)
                elif cancelled:
                    wire.send(str(index), op="cancel")
            endings.append(reply)
            if (count := next(ended)) % (requests // 4) == 0:
                memory_mb[count] = sum(process.memory_full_info().pss for process in family(server)) / 1e6
        while wire.socket.poll(500):
            endings.append(wire.receive())
        return endings

    with ThreadPoolExecutor(CLIENTS) as pool:
        endings = [reply for each in pool.map(work, range(CLIENTS)) for reply in each]
    once = sum(count == 1 for count in Counter(reply["id"] for reply in endings).values())
    how, status = Counter(reply.get("finish_reason") or reply.get("code") for reply in endings), client.status()
    print(f"Soak: {once} of {requests} requests ended exactly once: {dict(how)}.")
    print(f"  {status.free_kv_pages} of {status.kv_pages} KV pages are free.")
    print(
        "  Proportional set size in MB, of all processes:",
        ", ".join(f"{mb:.1f} after {n}" for n, mb in memory_mb.items()),
    )


def overload(server, client, tokens):
    flooders = [Wire(server.endpoint, rcvtimeo=PATIENCE_MS) for _ in range(2)]
    for index in range(256):
        flooders[index % 2].send(str(index), op="generate", tokens=tokens[index : index + 200], ignore_eos=True)
    while (status := client.status()).running + status.waiting < 256:
        time.sleep(0.05)
    wire = Wire(server.endpoint, rcvtimeo=PATIENCE_MS)

    def over_zeromq():
        wire.send("a", op="generate", prompt="Hello")
        return wire.receive()["code"] == "overloaded"

    def over_http():
        return server.ask("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]})[0] == 429

    for name, refused in {"ZeroMQ": over_zeromq, "HTTP": over_http}.items():
        times_ms = []
        for _ in range(100):
            began = time.perf_counter()
            assert refused()
            times_ms.append(1000 * (time.perf_counter() - began))
            time.sleep(0.02)
        print(f"Overload, {name}: refused in {statistics.median(times_ms):.1f} ms, and at worst {max(times_ms):.1f}.")
    for flooder in flooders:
        flooder.socket.close()
    while (status := client.status()).running + status.waiting:
        time.sleep(0.05)
    client.generate(tokens=tokens[:1], max_tokens=1)  # after the steps that were still in flight


def batching(client, tokens):
    def rate(count, start):
        began, prompts = time.perf_counter(), (tokens[start + 100 * n :][:8] for n in range(count))
        streams = [client.stream(tokens=prompt, max_tokens=128, ignore_eos=True, seed=0) for prompt in prompts]
        return sum(len(delta.tokens) for stream in streams for delta in stream) / (time.perf_counter() - began)

    rounds = [(rate(1, 1000 * n), rate(4, 1000 * n)) for n in range(5)]
    one, four = map(statistics.median, zip(*rounds, strict=True))
    print(f"Batching: {one:.1f} tokens a second for one stream and {four:.1f} for four: {four / one:.2f} times.")


def follow_up(client, text):
    def first_token_s(messages, reuse):
        began, answer = time.perf_counter(), client.generate(messages=messages, max_tokens=1, reuse=reuse)
        return time.perf_counter() - began, answer.usage

    size = 4000
    while (
        len(client.tokenize(messages=(turns := [{"role": "user", "content": f"{text[:size]}\n\nSum this up."}]))) < 1936
    ):
        size += 20
    turns += [{"role": "assistant", "content": client.generate(messages=turns, max_tokens=64, seed=0).text}]
    turns += [{"role": "user", "content": "Thank you. Which of those facts is the most surprising, and why?"}]
    (warm_s, usage), (cold_s, _) = (first_token_s(turns, reuse) for reuse in (True, False))
    print(f"Follow-up: {usage.cached_tokens} of {usage.prompt_tokens} tokens reused.", end=" ")
    print(f"First token in {warm_s:.2f} s, and cold in {cold_s:.2f} s: {cold_s / warm_s:.1f} times.")


def idleness(server):
    def used_s():
        return sum(sum(process.cpu_times()[:2]) for process in family(server))

    before = used_s()
    time.sleep(60)
    print(f"Idle for a minute: {(used_s() - before) / 60:.2%} of one core, over {len(family(server))} processes.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=1000)
    args, flags = parser.parse_known_args()
    text = read_text(args.text)[:60_000]
    print(f"{psutil.cpu_count()} CPUs; flags: {' '.join(flags) or 'none'}")
    with Server(args.model, "--context", CONTEXT, *flags, http=True) as server, server.client() as client:
        tokens = client.tokenize(prompt=text)
        batching(client, tokens)
        follow_up(client, text)
        soak(server, client, tokens, args.requests)
        overload(server, client, tokens)
        idleness(server)


if __name__ == "__main__":
    main()
