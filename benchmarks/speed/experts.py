"""Times the refining that one MoE layer asks of the CPU, on random experts of DeepSeek-V3's shape."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from expert_layer import DECODE_TOKENS, HIDDEN, TOP_K, WIDTH, PeerModels, repeated_expert
from measurement import RAPIDMOE, Figure, Measurement, Options, Timing, warm_mean

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.host import HeldExperts, Host
from rapidmoe.moe.synthetic import split_experts
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import expert_bytes

from support.refining import RandomRequests, timed

EXPERTS = 64
REFINE = 2
PROMPT_TOKENS = 512
LAYER = 0

DECODE = "V3 experts, one token, r = 2"
PREFILL = f"V3 experts, {PROMPT_TOKENS} tokens, r = 2"


def requests_to(host: Host, residuals: tuple[HeldExperts, ...]) -> RandomRequests:
    """Returns a source of requests to a new refiner, which runs on the host's threads."""
    refiner = _native.Refiner(host.stream)
    refiner.add_layer(LAYER, residuals=residuals)
    shape = MailboxShape(rows=PROMPT_TOKENS, top_k=TOP_K, width=WIDTH, hidden=HIDDEN)
    return RandomRequests(host, refiner, shape, EXPERTS, stages=len(residuals))


def hosts_by_engine(options: Options) -> dict[str, Host]:
    """Returns a host with the best kernels and, if those are for AVX-512, another with the kernels for AVX2."""
    affinity = CpuAffinity(node=None, cpus=options.cpus, own_cores=True)
    hosts = {RAPIDMOE: Host(affinity)}
    if hosts[RAPIDMOE].stream.instruction_set == "avx512":
        avx2_host = Host(affinity)
        avx2_host.stream = _native.Stream("avx2", threads=options.threads, own_cores=True)
        hosts["RapidMoE with AVX2 forced"] = avx2_host
    return hosts


def read_bytes_per_s(host: Host, experts: _native.CodedExperts) -> float:
    """Measures the memory's bandwidth, by reading a plane of experts that is far larger than any cache."""
    words = experts.planes[0].ravel().view(np.uint32)
    read = partial(_native.read_through, host.stream, words)
    return words.nbytes / warm_mean(partial(timed, read), 10)


def measure(options: Options, folder: Path) -> Iterator[Measurement]:
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    hosts = hosts_by_engine(options)
    stages = split_experts(random, (EXPERTS, WIDTH, HIDDEN), "neuron")[1]
    residuals = tuple(map(hosts[RAPIDMOE].hold_experts, stages))
    request_bytes = REFINE * expert_bytes(stages[0].format)
    requests_by_engine = {engine: requests_to(host, residuals) for engine, host in hosts.items()}
    if options.peers:
        peer_models = PeerModels(folder, repeated_expert(Kind.Q4_K, EXPERTS))

    for _ in range(options.rounds):
        for engine, requests in requests_by_engine.items():
            hosts[engine].stream.pin(options.cpus)
            token_s = warm_mean(partial(requests.refine_s, LAYER, rows=1, refine=REFINE), 4 * DECODE_TOKENS)
            yield Timing(DECODE, engine, token_s)
            if engine == RAPIDMOE:
                bytes_per_s = read_bytes_per_s(hosts[engine], residuals[0])
                yield Figure("Reading memory", "GB/s", bytes_per_s / 1e9)
                yield Figure(DECODE, "% of read bandwidth", 100 * request_bytes / token_s / bytes_per_s)
            prompt_s = warm_mean(partial(requests.refine_s, LAYER, rows=PROMPT_TOKENS, refine=REFINE), 2)
            yield Timing(PREFILL, engine, prompt_s)
        os.sched_setaffinity(0, options.cpus)  # Pinning left this thread on one CPU, which a peer would inherit.
        for peer in options.peers:
            times = peer_models.time(peer, options.threads, PROMPT_TOKENS)
            yield Timing(DECODE, peer.name, times.token_s)
            yield Timing(PREFILL, peer.name, times.prompt_s)
