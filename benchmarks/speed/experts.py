"""The CPU's share of one MoE layer, on random experts of DeepSeek-V3's shape."""

import os
import statistics
import time

import numpy as np
import torch
from peers import LAYERS, write_model

from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.kernels.cpu import _native
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.device import Routing
from rapidmoe.protocols.plan import Seat
from rapidmoe.shm.mailbox import MailboxShape, private_mailbox
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K

SHAPE = EXPERTS, WIDTH, HIDDEN = 64, 2048, 7168
TOP_K, REFINE, PROMPT, TOKENS = 8, 2, 512, 64
RESIDUALS, EXACT = 0, 1  # the refiner's layers
ONE = "V3 experts, one token, r = 2"
MANY = f"V3 experts, {PROMPT} tokens, r = 2"
WHOLE = "V3 experts, one token, exact Q4_K"


class Requests:
    """Each has experts and neurons of its own, so that the cache holds few of them. It is timed from post to answer."""

    def __init__(self, host, residuals, exact):
        refiner = _native.Refiner(host.stream)
        refiner.add_layer(RESIDUALS, residuals)
        refiner.add_layer(EXACT, None, exact)
        self._device = CpuDevice(host, private_mailbox(MailboxShape(PROMPT, TOP_K, WIDTH, HIDDEN)), refiner)

    def refine_s(self, rows):
        x, routing, batch = self._step(rows)
        (gate, up), scores = torch.randn(2, rows, TOP_K, WIDTH), torch.rand(rows, TOP_K, WIDTH)
        self._device.select(RESIDUALS, x, routing, gate, up, scores, torch.full((rows,), 1 - REFINE / TOP_K), batch)
        return timed(lambda: self._device.join(scores))

    def exact_s(self):
        x, routing, batch = self._step(1)
        nowhere, noted = torch.full((EXPERTS,), -1, dtype=torch.int32), Routing(*map(torch.empty_like, routing))
        self._device.send_misses(EXACT, x, routing, nowhere, torch.zeros(1), noted, True)
        return timed(lambda: self._device.join_misses(batch))

    def _step(self, rows):
        logits, experts = torch.randn(rows, EXPERTS).topk(TOP_K)
        batch = empty_batch(rows, 1, 1, 1, urgent=rows == 1)
        return torch.randn(rows, HIDDEN), Routing(experts.int(), logits.softmax(-1)), batch


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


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
    seat, random = Seat(None, args.cpus, own_cores=True), np.random.default_rng(0)
    host = Host(seat)
    residuals = host.hold_experts(synthetic.coded_experts(random, SHAPE, synthetic.codebook(random, 2)))
    exact = host.hold_experts(synthetic.block_experts(random, SHAPE, (Q4_K,) * 3))
    request_bytes = sum(plane[0].nbytes for plane in residuals.planes) * REFINE
    words, hosts = exact.planes[0].ravel(), {"RapidMoE": host}
    if host.stream.instruction_set == "avx512":
        hosts["RapidMoE with AVX2 forced"] = narrow = Host(seat)
        narrow.stream = _native.Stream("avx2", args.threads, True)
    requests = {who: Requests(each, residuals, exact) for who, each in hosts.items()}
    if args.peers:
        real = write_model(folder / "real.gguf", SHAPE, TOP_K)
        hollow = write_model(folder / "hollow.gguf", (EXPERTS, WIDTH // 8, HIDDEN), TOP_K // 8)
        os.sync()

    for _ in range(args.rounds):
        for who, each in requests.items():
            hosts[who].stream.pin(args.cpus)
            yield ONE, who, (one_s := typical(lambda each=each: each.refine_s(1), 4 * TOKENS))
            if hosts[who] is host:
                rate = words.nbytes / typical(lambda: timed(lambda: _native.read_through(host.stream, words)), 10)
                yield "Reading memory", "GB/s", rate / 1e9
                yield ONE, "% of read bandwidth", 100 * request_bytes / one_s / rate
            yield MANY, who, typical(lambda each=each: each.refine_s(PROMPT), 2)
            yield WHOLE, who, typical(each.exact_s, TOKENS)
        os.sched_setaffinity(0, args.cpus)
        for peer in args.peers:
            one_s, many_s = peer_experts_s(peer, args.threads, real, hollow)
            yield from ((ONE, peer.name, one_s), (MANY, peer.name, many_s), (WHOLE, peer.name, one_s))
