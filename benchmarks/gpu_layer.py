"""Times one MoE layer's decode on a GPU, on random weights of DeepSeek-V3's and Qwen3-235B's shapes.

PYTHONPATH=tests python benchmarks/gpu_layer.py [--device cuda:0] [--recipe neuron|paper]

It needs 12 GB of GPU memory and 20 GB of the host's. docs/cuda.md explains the figures.
"""

import argparse
import time
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl

from rapidmoe.convert.printing import table
from rapidmoe.gpu_worker.batches import empty_batch
from rapidmoe.gpu_worker.selftest import serving
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.kernels.cuda import bandwidth
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.gpu import Gpu
from rapidmoe.kernels.cuda.handoff import Handoff
from rapidmoe.kernels.device import Gating, Routing
from rapidmoe.launch.topology import discover_nodes
from rapidmoe.models.stored import load_weights
from rapidmoe.moe.split import load_split
from rapidmoe.protocols.plan import Seat, pages_for
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import Q4_K
from rapidmoe.weights.bundle import layer_file
from rapidmoe.weights.config import Latent

from support import published
from support.synthetic import SyntheticBundle, config_of

MODELS = {"DeepSeek-V3": published.DEEPSEEK_V3, "Qwen3-235B": published.QWEN3_235B}
CONTEXT = 8192
TOKENS = 32  # in a graph; each has its own experts, so that neither processor finds them in a cache
REPEATS = 10
RESIDUALS, WHOLE = 0, 1  # the refiner's layers


@triton.jit
def stamp(times):
    tl.store(times, tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1))


class Stamping(Handoff):
    """While `times` is set, the GPU notes its clock there before a request, and before and after the wait."""

    times = None

    def mark(self, moment):
        if self.times is not None:
            stamp[(1,)](self.times[moment], num_warps=1)

    def post(self, *what):
        self.mark(1)
        super().post(*what)

    def await_answer(self, *what):
        self.mark(2)
        super().await_answer(*what)
        self.mark(3)


class Bench:
    def __init__(self, gpu, handoff, bundle):
        self.gpu, self.handoff, self.config, self.device = gpu, handoff, bundle.config, CudaDevice(gpu, handoff)
        part = bundle.part(layer_file(0))
        self.weights, self.split = load_weights(self.device, part), load_split(self.device, 0, part, bundle.recipe)
        self.gating = Gating(self.weights.tensors["router"], self.weights.tensors["router_bias"], self.config.router)
        self.inputs = self.normal(TOKENS, 1, self.config.hidden)
        self.batch = empty_batch(1, 1, pages_for(CONTEXT), 1, urgent=True)
        self.batch.positions[0], self.batch.page_tables[0] = CONTEXT - 1, torch.arange(pages_for(CONTEXT))
        self.batch = self.batch.map(self.device.upload)

    def normal(self, *shape):
        return self.device.upload(torch.randn(shape))

    def microseconds(self, work, turns=None):
        """For each of `work(0)`, `work(1)` and so on, replayed from one graph."""
        turns = turns or TOKENS
        replay = self.device.capture(lambda: [work(turn) for turn in range(turns)][-1])
        seconds = bandwidth.seconds(self.gpu, replay, REPEATS)
        self.handoff.end_step()
        return 1e6 * seconds / turns

    def kernels(self):
        """Each operation's name, bytes and time. That includes the small kernels that round inputs and add parts."""
        device, config, base = self.device, self.config, self.split.base
        for name, matrix in self.weights.matrices.items():
            heads = (config.heads,) if name in ("key_up", "value_up") else ()
            x, size = self.normal(1, *heads, 32 * matrix.groups), matrix.words.nbytes
            copies = [replace(matrix, words=matrix.words.clone()) for _ in range(self.copies(size))]
            yield name, size, self.microseconds(lambda n, x=x, of=copies: device.linear(x, of[n]), len(copies))

        chosen = torch.randperm(max(TOKENS * config.top_k, config.experts))[: TOKENS * config.top_k] % config.experts
        routings = [
            Routing(device.upload(each[None].int()), self.normal(1, len(each))) for each in chosen.chunk(TOKENS)
        ]
        activations = self.normal(1, config.top_k, config.expert_width)
        for name, stack, work in (
            ("base gate and up", base.inward[0], lambda n: device.base_gate_up(self.inputs[n], routings[n], base)[0]),
            ("base down", base.down, lambda n: device.base_down(activations, routings[n], base)),
        ):
            yield name, config.top_k * stack.words[0].nbytes, self.microseconds(work)

        shape, size = config.attention, pages_for(CONTEXT) * config.page_bytes()
        caches = [device.new_cache(pages_for(CONTEXT), shape.cache_width) for _ in range(self.copies(size))]
        for cache in caches:
            cache.values.normal_()
        if isinstance(shape, Latent):
            sizes = [(*heads, n) for heads in ([config.heads], []) for n in (shape.kv_rank, shape.rope_dim)]
        else:
            sizes = [(heads, shape.head_dim) for heads in (config.heads, shape.kv_heads, shape.kv_heads)]
        attend, operands = (
            device.latent_attention if len(sizes) == 4 else device.attention,
            [self.normal(1, *n) for n in sizes],
        )
        taken = self.microseconds(lambda n: attend(*operands, caches[n], self.batch, 0.05), len(caches))
        yield f"attention at {CONTEXT} tokens", size, taken

    @staticmethod
    def copies(size_bytes):
        return min(-(-bandwidth.COPY_BYTES // size_bytes), 128)

    def shared_expert(self, x):
        device, matrices = self.device, self.weights.matrices

        def add(out):
            hidden = device.activate(*device.linear(x, matrices["mlp_gate_up"]).chunk(2, 1), 1.0)
            return device.add(out, device.linear(hidden, matrices["mlp_down"]))

        return add if self.config.shared_width else lambda out: out

    def layer(self, token, split=None):
        return (split or self.split)(
            self.inputs[token], self.gating, self.batch, self.shared_expert(self.inputs[token])
        )

    def timeline(self):
        """A row for each r. The total comes from a graph without the stamps, which take time themselves."""
        seen, top_k, times = [], self.config.top_k, self.device.upload(torch.zeros(TOKENS, 5, dtype=torch.int64))
        watched = replace(self.split, rule=lambda scores, thresholds: seen.append(scores) or thresholds)
        self.device.warm_up(lambda: [self.layer(token, watched) for token in range(TOKENS)])
        scores = np.concatenate([self.device.download(each).numpy() for each in seen])

        def stamped(token):
            self.handoff.times = times[token]
            self.handoff.mark(0)
            out = self.layer(token)
            self.handoff.mark(4)
            self.handoff.times = None
            return out

        for r in range(top_k + 1):
            self.batch.thresholds.fill_(
                np.inf if r == 0 else 0 if r == top_k else float(np.quantile(scores, 1 - r / top_k))
            )
            total = self.microseconds(self.layer)
            replay, spans = self.device.capture(lambda: [stamped(token) for token in range(TOKENS)][-1]), []
            self.batch.refined.zero_()
            for _ in range(REPEATS):
                replay()
                spans.append(np.diff(self.device.download(times).numpy()) / 1e3)
            counted = int(self.device.download(self.batch.refined)) / (REPEATS * TOKENS * self.config.expert_width)
            yield r, counted, *np.mean(spans, (0, 1)), total

    def on_the_cpu(self, layer, threshold):
        """The GPU only routes, hands over and, if anything is refined, computes the shared expert."""
        device, config = self.device, self.config
        nothing = device.upload(torch.zeros(2, 1, config.top_k, config.expert_width))
        activations, routing = torch.empty_like(nothing[0]), device.route(self.inputs[0], self.gating)
        self.batch.thresholds.fill_(threshold)

        def work(token):
            x, idle = self.inputs[token], threshold == np.inf
            routed = routing if idle else device.route(x, self.gating)
            device.select(layer, x, routed, *nothing, routed.weights[..., None], self.batch.thresholds[0], self.batch)
            if idle or not config.shared_width:
                return device.join(activations)
            return device.add(self.shared_expert(x)(x), device.join(activations))

        return self.microseconds(work)


@contextmanager
def bench_for(gpu, config, recipe):
    """The refiner has every core but one of the first node, in this process."""
    node = next(node for node in discover_nodes() if node.cpus)
    host = Host(Seat(node.id, node.cpus[1:] or node.cpus, len(node.cpus) > 1))
    shape, refiner = (config.experts, config.expert_width, config.hidden), Refiner(host.stream)
    refiner.add_layer(WHOLE, host.hold_experts(synthetic.block_experts(np.random.default_rng(1), shape, (Q4_K,) * 3)))
    bundle, mailbox = SyntheticBundle(config, recipe), private_mailbox(config.mailbox_shape(1))
    refiner.add_layer(RESIDUALS, host.hold_experts(bundle.residuals(0)))
    with serving(refiner, mailbox, host.pin), closing(Stamping(gpu, mailbox, eager=False)) as handoff:
        yield Bench(gpu, handoff, bundle), len(node.cpus[1:] or node.cpus)


def measure(gpu, config, recipe):
    with bench_for(gpu, config, recipe) as (bench, threads):
        return {
            "threads": threads,
            "kernels": list(bench.kernels()),
            "timeline": list(bench.timeline()),
            "hand_off_us": bench.on_the_cpu(RESIDUALS, np.inf),
            "on_the_cpu_us": bench.on_the_cpu(WHOLE, 0),
        }


def as_text(model, found, bytes_per_s):
    kernels = table(
        ["Operation", "MB", "us", "Share of bandwidth"],
        (
            [name, f"{size / 1e6:.1f}", f"{us:.1f}", f"{1e6 * size / us / bytes_per_s:.0%}"]
            for name, size, us in found["kernels"]
        ),
    )
    timeline = table(
        ["r", "Counted", "GPU before, us", "GPU meanwhile", "GPU waits", "GPU after", "Layer", "Against the CPU alone"],
        (
            [str(r), f"{counted:.2f}", *(f"{us:.0f}" for us in spans), f"{found['on_the_cpu_us'] / spans[-1]:.2f} x"]
            for r, counted, *spans in found["timeline"]
        ),
    )
    return (
        f"## {model}, with {found['threads']} CPU threads\n\n{kernels}\n\n{timeline}\n\n"
        f"With all routed experts on the CPU at Q4_K, the layer takes {found['on_the_cpu_us']:.0f} us. "
        f"An empty hand-off, with its select and join kernels, takes {found['hand_off_us']:.1f} us.\n"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--recipe", choices=["neuron", "paper"], default="neuron")
    args, began = parser.parse_args(), time.monotonic()
    torch.set_num_threads(1)
    gpu = Gpu(args.device)
    bytes_per_s = bandwidth.memory_bytes_per_s(gpu)
    print(f"{torch.cuda.get_device_name(args.device)} copies {bytes_per_s / 1e9:.0f} GB/s. The {args.recipe} recipe.\n")
    for model, settings in MODELS.items():
        found = measure(gpu, config_of(settings, layers=1, dense_layers=0), args.recipe)
        print(as_text(model, found, bytes_per_s), flush=True)
    print(f"That took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
