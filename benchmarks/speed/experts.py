"""Times the CPU's part of one MoE layer, on random experts of DeepSeek-V3's shape."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measurement import RAPIDMOE, Figure, Measurement, Options, Timing, warm_mean
from peers import LAYERS, Peer, write_model

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.host import HeldExperts, Host
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K

from support.refining import RandomRequests, timed

EXPERTS = 64
WIDTH = 2048
HIDDEN = 7168
SHAPE = EXPERTS, WIDTH, HIDDEN
TOP_K = 8
REFINE = 2
PROMPT_TOKENS = 512
DECODE_TOKENS = 64
HOLLOW_DIVISOR = 8  # A peer's hollow model has this many times fewer routed experts, each as many times narrower.

# The refiner holds one layer of residuals, and one of whole Q4_K experts.
RESIDUAL_LAYER = 0
EXACT_LAYER = 1

DECODE = "V3 experts, one token, r = 2"
PREFILL = f"V3 experts, {PROMPT_TOKENS} tokens, r = 2"
EXACT_DECODE = "V3 experts, one token, exact Q4_K"


def requests_to(host: Host, residuals: HeldExperts, exact: HeldExperts) -> RandomRequests:
    """Returns a source of requests to a new refiner, which runs on the host's threads."""
    refiner = _native.Refiner(host.stream)
    refiner.add_layer(RESIDUAL_LAYER, residuals=residuals)
    refiner.add_layer(EXACT_LAYER, residuals=None, bases=exact)
    shape = MailboxShape(rows=PROMPT_TOKENS, top_k=TOP_K, width=WIDTH, hidden=HIDDEN)
    return RandomRequests(host, refiner, shape, EXPERTS)


def hosts_by_engine(options: Options) -> dict[str, Host]:
    """Returns a host with the best kernels and, if those are for AVX-512, another with the kernels for AVX2."""
    affinity = CpuAffinity(node=None, cpus=options.cpus, own_cores=True)
    hosts = {RAPIDMOE: Host(affinity)}
    if hosts[RAPIDMOE].stream.instruction_set == "avx512":
        avx2_host = Host(affinity)
        avx2_host.stream = _native.Stream("avx2", threads=options.threads, own_cores=True)
        hosts["RapidMoE with AVX2 forced"] = avx2_host
    return hosts


def read_bytes_per_s(host: Host, experts: HeldExperts) -> float:
    """Measures the memory's bandwidth, by reading a plane of experts that is far larger than any cache."""
    words = experts.planes[0].ravel()
    read = partial(_native.read_through, host.stream, words)
    return words.nbytes / warm_mean(partial(timed, read), 10)


def time_peer(peer: Peer, threads: int, real: Path, hollow: Path) -> Iterator[Timing]:
    """Times one token and a prompt in a peer, through one layer's experts and nothing else.

    The hollow model is the real one with a 64th of the work in its experts, so the difference leaves out the rest.
    """
    measured_fraction = 1 - 1 / HOLLOW_DIVISOR**2
    decode_s = peer.decode_s(real, threads, DECODE_TOKENS) - peer.decode_s(hollow, threads, DECODE_TOKENS)
    prefill_s = peer.prefill_s(real, threads, PROMPT_TOKENS) - peer.prefill_s(hollow, threads, PROMPT_TOKENS)
    token_s = decode_s / measured_fraction / LAYERS
    # Only a prompt's last token goes through the last layer's experts.
    prompt_s = (prefill_s / measured_fraction - token_s) / (LAYERS - 1)
    yield Timing(DECODE, peer.name, token_s)
    yield Timing(PREFILL, peer.name, prompt_s)
    yield Timing(EXACT_DECODE, peer.name, token_s)


def measure(options: Options, folder: Path) -> Iterator[Measurement]:
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    hosts = hosts_by_engine(options)
    residuals = hosts[RAPIDMOE].hold_experts(synthetic.coded_experts(random, SHAPE, synthetic.codebook(random, 2)))
    exact = hosts[RAPIDMOE].hold_experts(synthetic.block_experts(random, SHAPE, (Q4_K,) * 3))
    request_bytes = sum(plane[0].nbytes for plane in residuals.planes) * REFINE
    requests_by_engine = {engine: requests_to(host, residuals, exact) for engine, host in hosts.items()}
    if options.peers:
        real = write_model(folder / "real.gguf", SHAPE, TOP_K)
        hollow_shape = EXPERTS, WIDTH // HOLLOW_DIVISOR, HIDDEN
        hollow = write_model(folder / "hollow.gguf", hollow_shape, TOP_K // HOLLOW_DIVISOR)
        os.sync()  # Otherwise the files would be written back during the first round.

    for _ in range(options.rounds):
        for engine, requests in requests_by_engine.items():
            hosts[engine].stream.pin(options.cpus)
            token_s = warm_mean(partial(requests.refine_s, RESIDUAL_LAYER, rows=1, refine=REFINE), 4 * DECODE_TOKENS)
            yield Timing(DECODE, engine, token_s)
            if engine == RAPIDMOE:
                bytes_per_s = read_bytes_per_s(hosts[engine], exact)
                yield Figure("Reading memory", "GB/s", bytes_per_s / 1e9)
                yield Figure(DECODE, "% of read bandwidth", 100 * request_bytes / token_s / bytes_per_s)
            prompt_s = warm_mean(partial(requests.refine_s, RESIDUAL_LAYER, rows=PROMPT_TOKENS, refine=REFINE), 2)
            yield Timing(PREFILL, engine, prompt_s)
            yield Timing(EXACT_DECODE, engine, warm_mean(partial(requests.misses_s, EXACT_LAYER), DECODE_TOKENS))
        os.sched_setaffinity(0, options.cpus)  # Pinning left this thread on one CPU, which a peer would inherit.
        for peer in options.peers:
            yield from time_peer(peer, options.threads, real, hollow)
