"""Measures what a cluster adds to the first token, and what a second one-core replica adds to the throughput.

    PYTHONPATH=tests python benchmarks/cluster.py [--model M] [--rounds N]

A single server and clusters of one and two replicas are up together, and are measured in turn in every round.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from rapidmoe.launch.model.sources import DEFAULT_MODEL

from support.cluster import Cluster
from support.launch import HttpCalls, Server

FIRST_TOKEN_REQUESTS = 20
ANSWER_TOKENS = 128
ANSWERS_PER_CLIENT = 2
CLIENTS_PER_REPLICA = 4

_numbers = itertools.count()


def stream(server: HttpCalls, max_tokens: int) -> float:
    """Streams the answer to a new question, and returns the seconds to its first token."""
    question = f"{next(_numbers)}. Tell me about the history of rivers."
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens}
    started_s = time.perf_counter()
    with closing(server.send("/v1/chat/completions", body | {"stream": True, "ignore_eos": True})) as connection:
        reply = connection.getresponse()
        next(line for line in reply if b'"delta":{"content"' in line or b'"finish_reason":"length"' in line)
        first_token_s = time.perf_counter() - started_s
        assert reply.read().endswith(b"[DONE]\n\n")
    return first_token_s


def tokens_per_second(server: HttpCalls, clients: int) -> float:
    answers = clients * ANSWERS_PER_CLIENT
    started_s = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(stream, [server] * answers, [ANSWER_TOKENS] * answers))
    return answers * ANSWER_TOKENS / (time.perf_counter() - started_s)


def report_first_token(single: HttpCalls, cluster: HttpCalls, rounds: int) -> None:
    pairs = [(stream(single, 1), stream(cluster, 1)) for _ in range(rounds * FIRST_TOKEN_REQUESTS)]
    alone_ms = 1000 * statistics.median(alone for alone, _ in pairs)
    added_ms = [1000 * (clustered - alone) for alone, clustered in pairs]
    print(f"First token: {alone_ms:.1f} ms from one server; a cluster adds {statistics.median(added_ms):.1f} ms.")


def report_throughput(single: HttpCalls, one: HttpCalls, two: HttpCalls, rounds: int) -> None:
    runs = {
        "one server, 4 clients": (single, CLIENTS_PER_REPLICA),
        "one replica, 4 clients": (one, CLIENTS_PER_REPLICA),
        "one replica, 8 clients": (one, 2 * CLIENTS_PER_REPLICA),
        "two replicas, 8 clients": (two, 2 * CLIENTS_PER_REPLICA),
    }
    rates = [{name: tokens_per_second(*run) for name, run in runs.items()} for _ in range(rounds)]
    for name in runs:
        ratios = [rate["two replicas, 8 clients"] / rate[name] for rate in rates]
        print(
            f"{name}: {statistics.median(rate[name] for rate in rates):.0f} tokens/s; two replicas give "
            f"{statistics.median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f})."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with ExitStack() as stack:
        one_core = "--gpus", 0, "--cores", 1, "--memory", "4G"
        # The two replicas start first, so that each finds an idle core.
        two = stack.enter_context(Cluster(args.model, "--replicas", 2, *one_core))
        one = stack.enter_context(Cluster(args.model, "--replicas", 1, *one_core))
        single = stack.enter_context(Server(args.model, gpus=0, cores=1, memory="4G", http=0))
        for server in (single, one, two, two):
            stream(server, 8)
        report_first_token(single, one, args.rounds)
        report_throughput(single, one, two, args.rounds)


if __name__ == "__main__":
    main()
