"""Compiles, without a GPU, what a GPU worker launches for the published models.

    python -m support.launches SM,SM... SUBJECT...

The worker's own code runs on tensors that have shapes and no values, so any host read of a device value, or any shape
that depended on one, would raise. Triton's own launcher then specializes and compiles each launch. It prints JSON.
"""

import json
import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from msgspec import structs
from triton.runtime.jit import JITFunction

from expert_timings import ExpertBenchmark, StampingHandoff
from kernel_timings import Timer
from rapidmoe.convert.codebooks import BASE, FIRST_STAGE, SECOND_STAGE
from rapidmoe.convert.quantize import TileFeedback, quantize
from rapidmoe.gpu_worker.devices import open_transfers
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cuda import packing
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.handoff import Port
from rapidmoe.kernels.device import Routing
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.layers.ffn import MixtureOfExperts
from rapidmoe.protocols.plan import STEP_ROWS, Transfers, pages_for
from rapidmoe.protocols.steps import Segment
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.loading import load_head
from rapidmoe.store.model_store import DenseFormats
from rapidmoe.weights import synthetic
from rapidmoe.weights.blocks import MixedMatrix, QuantMatrix
from rapidmoe.weights.kinds import Kind
from rapidmoe.weights.planes import BlockFormat, MatrixFormat
from sizes import SIZES

from support import published
from support.compiler import Compiler
from support.families import publishers
from support.synthetic import SyntheticBundle, config_of

MODELS = {
    "DeepSeek-V3": published.DEEPSEEK_V3,
    "DeepSeek-V2-Lite": published.DEEPSEEK_V2_LITE,
    "Qwen3-235B": published.QWEN3_235B,
    "Qwen3.5-35B": published.QWEN3_5_35B,
    "Qwen3-Next": published.QWEN3_NEXT_80B,
    "Qwen2-57B": published.QWEN2_57B,
    "Mixtral": published.MIXTRAL,
    "Granite": published.GRANITE,
} | {name: model.config for publisher in publishers() for name, model in publisher.real.items()}
EXACT_KINDS = [(Kind.Q4_K, Kind.Q5_K, Kind.Q6_K), (Kind.MXFP4, Kind.F16, Kind.NVFP4)]
META = torch.device("meta")


class ShapesOnly(CudaDevice):
    def __init__(self, config):
        mailbox = private_mailbox(config.mailbox_shape(STEP_ROWS))
        ports = {name: Port(getattr(mailbox, name), None) for name in ("refining", "missing")}
        gpu = SimpleNamespace(device=META, pinned=partial(torch.zeros, dtype=torch.uint8))
        super().__init__(gpu, mock.MagicMock(eager=True, mailbox=mailbox, **ports))
        self.experts.fill_base = lambda base, slot, planes: None

    def download(self, tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def download_later(self, tensors):
        return [self.download(tensor).numpy() for tensor in tensors]


def launches_of(work):
    launches = []
    with mock.patch.object(
        JITFunction, "run", lambda kernel, *args, **options: launches.append((kernel, args, options))
    ):
        work()
    return launches


class MixedGguf(SyntheticBundle):
    """Its `qkv` has a quantized part and a part of floats."""

    def part(self, name):
        part = super().part(name)
        if qkv := part.matrices.get("qkv"):
            random = np.random.default_rng(0)
            floats = synthetic.matrix(random, 16, qkv.columns, Kind.BF16)
            part.matrices["qkv"] = MixedMatrix((qkv[16:], floats))
        return part


def shortened(config):
    """Keeps one layer of each kind, and repeats the last if only one of them has experts."""
    layers = list(dict.fromkeys(config.decoder_layers))
    if sum(isinstance(layer.feed_forward, MixtureOfExperts) for layer in layers) == 1:
        layers.append(layers[-1])
    return structs.replace(config, decoder_layers=tuple(layers))


def unfilled_matrix(random, outputs, inputs, kind=Kind.Q8_0):
    return QuantMatrix.empty(MatrixFormat(kind, rows=outputs, columns=inputs))


@mock.patch.object(synthetic, "matrix", unfilled_matrix)
@mock.patch.object(packing, "prefetched", lambda read, pieces, piece_bytes: [(0, 0)] * len(pieces))
def model_launches(settings, recipe, kv_bits=16, **formats):
    """By phase. The last layer's experts are partly resident."""
    config = shortened(config_of(settings, vocab_size=4099, tie_word_embeddings=False))
    store = MixedGguf if recipe == "exact" else SyntheticBundle
    bundle, device, stages = store(config, recipe, stored_experts=2, **formats), ShapesOnly(config), []
    head, layers = load_head(device, bundle), range(config.num_layers)

    def start():
        share, transfers = (
            SimpleNamespace(layers=layers, partial_layers={layers[-1]: 2}),
            Transfers(eviction="lru", spare_slots=4, staging_bytes=0, group_experts=2, chunk_rows=8192, stream_from=1),
        )
        cache, streamer = open_transfers(device, mock.Mock(staging=[]), bundle, share, transfers, STEP_ROWS)
        cache.end_step = lambda rows: 0
        capacity = StateCapacity(pages=1024, kv_bits=kv_bits, slots=3)
        stages.append(
            Stage(
                device,
                bundle,
                layers,
                capacity=capacity,
                step_rows=STEP_ROWS,
                head=head,
                cache=cache,
                streamer=streamer,
            )
        )
        for rows in (*device.graph_rows, 64):
            head.unscaled_logits(torch.empty(rows, config.hidden_size, device=META))

    def step(lengths, start, phase="prefill"):
        segments = [
            Segment([0] * n, start, list(range(pages_for(start + n))), 1, 0, None, phase=phase) for n in lengths
        ]
        stages[0].run(segments, config.intermediate_widths.map(lambda width: torch.empty(sum(lengths), width).numpy()))

    return {
        "start": launches_of(start),
        "decode": launches_of(lambda: [step([1] * rows, 999, "decode") for rows in range(1, 9)]),
        "prefill": launches_of(lambda: [step(n, 0) for n in ([2], [7, 1], [9], [1] * 32, [100, 1], [STEP_ROWS])]),
    }


@mock.patch.object(synthetic, "matrix", unfilled_matrix)
@mock.patch.object(packing, "prefetched", lambda read, pieces, piece_bytes: [(0, 0)] * len(pieces))
def layer_launches(settings):
    """What a layer of a default bundle launches for one token if all its bases are resident."""
    config = shortened(config_of(settings, vocab_size=4099)).narrowed()
    bundle = SyntheticBundle(config, "neuron", stored_experts=2)
    layers, stage = config.moe_layers[:1], []
    start = partial(Stage, ShapesOnly(config), bundle, layers, capacity=StateCapacity(pages=1024), step_rows=1)
    launches_of(lambda: stage.append(start()))
    token = Segment([0], 999, list(range(pages_for(1000))), 1, 0, None, phase="decode")
    inputs = config.intermediate_widths.map(lambda width: np.zeros((1, width), np.float32))
    launches = launches_of(lambda: stage[0].run([token], inputs))
    return {"start": launches, "decode": launches}


def type_launches(kind, briefly):
    """By phase, the products of DeepSeek-V3 if all its matrices had one type.

    `briefly` keeps only the two that need the most registers: the experts', and a dense one of eight rows.
    """
    config = config_of(published.DEEPSEEK_V3)
    device = ShapesOnly(config)
    base = device.experts.new_base(BlockFormat(config.expert_width, config.hidden_size, (kind, kind, kind)), 2)
    lengths = {part.columns for layer in DenseFormats.declared(config).layers for (part,) in layer.values()}

    def experts(rows):
        weights = torch.empty(rows, config.top_k, device=META)
        routing = Routing(weights.int(), weights)
        gate, _ = device.experts.base_gate_up(torch.empty(rows, config.hidden_size, device=META), routing, base)
        device.experts.base_down(gate, routing, base)

    def dense(rows, columns):
        matrix = device.dense.load_matrix(synthetic.matrix(np.random.default_rng(0), 16, columns, kind))
        device.dense.linear(torch.empty(rows, columns, device=META), matrix)

    def step(rows):
        return launches_of(lambda: [experts(rows), *(dense(rows, columns) for columns in lengths)])

    if briefly:
        decode = launches_of(lambda: [experts(1), dense(8, config.hidden_size)])
        return {"start": decode, "decode": decode}
    decode = [launch for rows in device.graph_rows for launch in step(rows)]
    return {"start": decode + step(STEP_ROWS), "decode": decode}


def conversion_launches():
    def feedback(code):
        return [TileFeedback(torch.empty(code.tile_weights, code.tile_weights, device=META), None)] * 4

    vectors, books = torch.empty(4096, 512, device=META), (BASE, FIRST_STAGE, SECOND_STAGE)
    return launches_of(
        lambda: [quantize(None, vectors, book, f) for book in books for f in (feedback(book.code), None)]
    )


def benchmark_launches(name, recipe):
    """The GPU check's own, at its full sizes. Its whole layer and its server launch only what a worker does."""
    sizes = replace(SIZES["full"], tokens=2, repeats=1, uncached_bytes=1)
    model = SyntheticBundle(sizes.models[name], recipe, stored_experts=2)
    device = ShapesOnly(model.config)
    handoff = device._handoff
    handoff.stamps = None
    handoff.stamp = partial(StampingHandoff.stamp, handoff)

    def run():
        benchmark = ExpertBenchmark(Timer(mock.Mock(), device, sizes), handoff, model)
        return [
            *benchmark.kernels(),
            *benchmark.timelines(),
            benchmark.empty_hand_off_us(),
            benchmark.experts_on_cpu_us(),
        ]

    return launches_of(run)


def launches_by_phase(subject):
    """A subject is `conversion`, MODEL:RECIPE, MODEL:RECIPE:benchmark, MODEL:layer, type:KIND, or type:KIND:briefly."""
    if subject == "conversion":
        return {"start": conversion_launches()}
    if subject.startswith("type:"):
        _, kind, *briefly = subject.split(":")
        return type_launches(Kind[kind], bool(briefly))
    model, recipe, *benchmark = subject.split(":")
    if recipe == "layer":
        return layer_launches(MODELS[model])
    if benchmark:
        return {"start": benchmark_launches(model, recipe)}
    if recipe != "exact":
        return model_launches(MODELS[model], recipe)
    kinds = EXACT_KINDS[list(MODELS).index(model) % len(EXACT_KINDS)]
    return model_launches(MODELS[model], recipe, kv_bits=8, kinds=kinds)


def gather_launches(subjects):
    """A subject that ends in `:unseen` keeps one launch of each kernel that no earlier subject has launched."""
    work = {}
    seen = set()
    for subject in subjects:
        phases = launches_by_phase(subject.removesuffix(":unseen"))
        if subject.endswith(":unseen"):
            in_start, in_decode = (
                {launch[0]: launch for launch in phases[phase] if launch[0] not in seen}
                for phase in ("start", "decode")
            )
            phases = {"start": list((in_start | in_decode).values()), "decode": list(in_decode.values())}
        seen |= {kernel for launches in phases.values() for kernel, _, _ in launches}
        work[subject] = phases
    return work


def main(capabilities, subjects):
    work = gather_launches(subjects)
    found = []
    for capability in capabilities:
        compiler = Compiler(capability)
        for subject, phases in work.items():
            for phase, launches in phases.items():
                where = {"triton": triton.__version__, "sm": capability, "subject": subject, "phase": phase}
                found += [where | compiler.describe(*launch) for launch in launches]
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:  # the assembler reports only when it runs
        main(map(int, sys.argv[1].split(",")), sys.argv[2:])
