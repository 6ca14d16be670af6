"""The CPU's share of one MoE layer, on random experts of DeepSeek-V3's shape."""

import os
import statistics

import numpy as np
import torch
from peers import LAYERS, write_model

from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.protocols.plan import CpuAffinity
from rapidmoe.shm.mailbox import MailboxShape
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K

from support.refining import RandomRequests, timed

SHAPE = EXPERTS, WIDTH, HIDDEN = 64, 2048, 7168
TOP_K, REFINE, PROMPT, TOKENS = 8, 2, 512, 64
RESIDUALS, EXACT = 0, 1  # the refiner's layers
ONE = "V3 experts, one token, r = 2"
MANY = f"V3 experts, {PROMPT} tokens, r = 2"
WHOLE = "V3 experts, one token, exact Q4_K"


def requests_to(host, residuals, exact):
    refiner = _native.Refiner(host.stream)
    refiner.add_layer(RESIDUALS, residuals)
    refiner.add_layer(EXACT, None, exact)
    return RandomRequests(host, refiner, MailboxShape(PROMPT, TOP_K, WIDTH, HIDDEN), EXPERTS)


def typical(sample, count):
    """After one that is not counted."""
    return statistics.mean([sample() for _ in range(count + 1)][1:])


def peer_experts_s(peer, threads, real, hollow):
    """Of one token and of a prompt, through one layer's experts and nothing else.

    The hollow model is the real one with a 64th of the work in its experts, so the difference leaves out the rest.
    """
    decode_s = peer.decode_s(real, threads, TOKENS) - peer.decode_s(hollow, threads, TOKENS)
    prefill_s = peer.prefill_s(real, threads, PROMPT) - peer.prefill_s(hollow, threads, PROMPT)
    one_s = decode_s / LAYERS * 64 / 63
    return one_s, (prefill_s * 64 / 63 - one_s) / (LAYERS - 1)  # only the last token takes the last layer's experts


def measure(args, folder):
    torch.set_num_threads(1)
    affinity, random = CpuAffinity(None, args.cpus, own_cores=True), np.random.default_rng(0)
    host = Host(affinity)
    residuals = host.hold_experts(synthetic.coded_experts(random, SHAPE, synthetic.codebook(random, 2)))
    exact = host.hold_experts(synthetic.block_experts(random, SHAPE, (Q4_K,) * 3))
    request_bytes = sum(plane[0].nbytes for plane in residuals.planes) * REFINE
    words, hosts = exact.planes[0].ravel(), {"RapidMoE": host}
    if host.stream.instruction_set == "avx512":
        hosts["RapidMoE with AVX2 forced"] = narrow = Host(affinity)
        narrow.stream = _native.Stream("avx2", args.threads, True)
    requests = {who: requests_to(each, residuals, exact) for who, each in hosts.items()}
    if args.peers:
        real = write_model(folder / "real.gguf", SHAPE, TOP_K)
        hollow = write_model(folder / "hollow.gguf", (EXPERTS, WIDTH // 8, HIDDEN), TOP_K // 8)
        os.sync()

    for _ in range(args.rounds):
        for who, each in requests.items():
            hosts[who].stream.pin(args.cpus)
            yield ONE, who, (one_s := typical(lambda each=each: each.refine_s(RESIDUALS, 1, REFINE), 4 * TOKENS))
            if hosts[who] is host:
                rate = words.nbytes / typical(lambda: timed(lambda: _native.read_through(host.stream, words)), 10)
                yield "Reading memory", "GB/s", rate / 1e9
                yield ONE, "% of read bandwidth", 100 * request_bytes / one_s / rate
            yield MANY, who, typical(lambda each=each: each.refine_s(RESIDUALS, PROMPT, REFINE), 2)
            yield WHOLE, who, typical(lambda each=each: each.misses_s(EXACT), TOKENS)
        os.sched_setaffinity(0, args.cpus)
        for peer in args.peers:
            one_s, many_s = peer_experts_s(peer, args.threads, real, hollow)
            yield from ((ONE, peer.name, one_s), (MANY, peer.name, many_s), (WHOLE, peer.name, one_s))
