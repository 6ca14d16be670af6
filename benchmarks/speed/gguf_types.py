"""Times whole experts of DeepSeek-V3's shape in each of GGUF's types, as a CPU worker computes them under `exact`."""

import os
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from expert_layer import DECODE_TOKENS, HIDDEN, TOP_K, WIDTH, PeerModels, repeated_expert
from measurement import RAPIDMOE, Measurement, Options, TypeTiming
from peers import PeerError

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights.kinds import Kind

from support.refining import RandomRequests

LAYER = 0


def measure_type(options: Options, folder: Path, host: Host, kind: Kind) -> Iterator[TypeTiming]:
    """Times all the rounds of one type. A peer that cannot run the type is left out of it."""
    experts = repeated_expert(kind, options.experts)
    refiner = _native.Refiner(host.stream)
    refiner.add_layer(LAYER, residuals=(), bases=host.hold_experts(experts))
    shape = MailboxShape(rows=options.prompt_tokens, top_k=TOP_K, width=WIDTH, hidden=HIDDEN)
    misses_s = partial(RandomRequests(host, refiner, shape, options.experts).misses_s, LAYER)
    peers = list(options.peers)
    if peers:
        peer_models = PeerModels(folder, experts)

    for _ in range(options.type_rounds):
        host.stream.pin(options.cpus)
        prompt_s = misses_s(rows=options.prompt_tokens)
        token_s = statistics.mean(misses_s(rows=1) for _ in range(DECODE_TOKENS))
        yield TypeTiming(kind, RAPIDMOE, token_s=token_s, prompt_s=prompt_s)
        os.sched_setaffinity(0, options.cpus)  # Pinning left this thread on one CPU, which a peer would inherit.
        for peer in peers.copy():
            try:
                times = peer_models.time(peer, options.threads, options.prompt_tokens)
            except PeerError as error:
                print(f"{peer.name} is left out of {kind.name}, because {error}", file=sys.stderr)
                peers.remove(peer)
            else:
                yield TypeTiming(kind, peer.name, token_s=times.token_s, prompt_s=times.prompt_s)


def measure(options: Options, folder: Path) -> Iterator[Measurement]:
    """Times one type after another, so that only one takes memory. Each overwrites the files of the last."""
    torch.set_num_threads(1)
    host = Host(CpuAffinity(node=None, cpus=options.cpus, own_cores=True))
    for kind in options.types:
        print(f"Measuring {kind.name}.", file=sys.stderr)
        yield from measure_type(options, folder, host, kind)
