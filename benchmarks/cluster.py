"""Measures what a cluster adds to the first token, and what a second one-core replica adds to the throughput.

    PYTHONPATH=tests python benchmarks/cluster.py [--model M] [--rounds N]

Each round starts every setup anew, since even an idle Ray takes time from the others. Two plain servers, each with its
own clients, show what the host would allow without Ray.
"""

import argparse
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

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


def tokens_per_second(server_of_each_client: list[HttpCalls]) -> float:
    """Has each client ask its questions one after the other, and returns the rate of all their answers."""

    def ask(server: HttpCalls) -> None:
        for _ in range(ANSWERS_PER_CLIENT):
            stream(server, ANSWER_TOKENS)

    clients = len(server_of_each_client)
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(stream, server_of_each_client, [1] * clients))
        started_s = time.perf_counter()
        list(pool.map(ask, server_of_each_client))
    return clients * ANSWERS_PER_CLIENT * ANSWER_TOKENS / (time.perf_counter() - started_s)


def measure_round(model: str) -> dict[str, float]:
    one_core = "--gpus", 0, "--cores", 1
    figures = {}
    with Server(model, gpus=0, cores=1, http=0) as first:
        with Server(model, gpus=0, cores=1, http=0) as second:
            figures["two plain servers, tokens/s"] = tokens_per_second([first, second] * CLIENTS_PER_REPLICA)
        with Cluster(model, "--replicas", 1, *one_core) as one:
            pairs = [(stream(first, 1), stream(one, 1)) for _ in range(FIRST_TOKEN_REQUESTS)]
            figures["first token of a plain server, ms"] = 1000 * statistics.median(plain for plain, _ in pairs)
            figures["added by a cluster, ms"] = 1000 * statistics.median(with_ray - plain for plain, with_ray in pairs)
            one_rate = tokens_per_second([one] * CLIENTS_PER_REPLICA)
            crowded_rate = tokens_per_second([one] * 2 * CLIENTS_PER_REPLICA)
    with Cluster(model, "--replicas", 2, *one_core) as two:
        two_rate = tokens_per_second([two] * 2 * CLIENTS_PER_REPLICA)
    return figures | {
        "one replica with 4 clients, tokens/s": one_rate,
        "one replica with 8 clients, tokens/s": crowded_rate,
        "two replicas with 8 clients, tokens/s": two_rate,
        "two replicas / one, at 4 clients a replica": two_rate / one_rate,
        "two replicas / one, at 8 clients in all": two_rate / crowded_rate,
        "two plain servers / one replica": figures["two plain servers, tokens/s"] / one_rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = [measure_round(args.model) for _ in range(args.rounds)]
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
