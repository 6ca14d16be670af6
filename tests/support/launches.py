"""Compiles, without a GPU, what a GPU worker launches for the published models: python -m support.launches SM...

The worker's own code runs on tensors that have shapes and no values, so any host read of a device value, or any shape
that depended on one, would raise. Triton's own launcher then specializes and compiles each launch. It prints JSON.
"""

import json
import os
import sys
import tempfile
from itertools import cycle
from types import SimpleNamespace
from unittest import mock

import torch
from gguf import GGMLQuantizationType as Kind
from triton.runtime.jit import JITFunction

from rapidmoe.convert.codebooks import BASE, RESIDUAL
from rapidmoe.convert.quantize import quantize
from rapidmoe.gpu_worker.devices import open_transfers
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.kernels.cuda.handoff import Port
from rapidmoe.models.stored import load_head
from rapidmoe.protocols.plan import STEP_ROWS, Transfers, pages_for
from rapidmoe.protocols.steps import Segment
from rapidmoe.shm.mailbox import private_mailbox

from support import published
from support.compiler import Compiler
from support.synthetic import SyntheticBundle, config_of

MODELS = {
    "DeepSeek-V3": published.DEEPSEEK_V3,
    "DeepSeek-V2-Lite": published.DEEPSEEK_V2_LITE,
    "Qwen3-235B": published.QWEN3_235B,
    "Qwen2-57B": published.QWEN2_57B,
    "Mixtral": published.MIXTRAL,
    "Granite": published.GRANITE,
}
META = torch.device("meta")


class ShapesOnly(CudaDevice):
    def __init__(self, config):
        mailbox = private_mailbox(config.mailbox_shape(STEP_ROWS))
        ports = {name: Port(getattr(mailbox, name), None) for name in ("refining", "missing")}
        super().__init__(SimpleNamespace(device=META), mock.MagicMock(eager=True, mailbox=mailbox, **ports))

    def fill_base(self, base, slot, planes):
        pass

    def download(self, tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype)


def launches_of(work):
    launches = []
    with mock.patch.object(
        JITFunction, "run", lambda kernel, *args, **options: launches.append((kernel, args, options))
    ):
        work()
    return launches


def model_launches(settings, recipe, kv_bits=16, **formats):
    """By phase. One dense layer, if the model has any, and two with experts, of which one is partly resident."""
    dense = min(config_of(settings).dense_layers, 1)
    config = config_of(settings, layers=dense + 2, dense_layers=dense, vocab_size=4099, tied_head=False)
    bundle, device, stages = SyntheticBundle(config, recipe, stored_experts=2, **formats), ShapesOnly(config), []
    head, layers = load_head(device, bundle).matrices["output"], range(config.layers)

    def start():
        share, transfers = SimpleNamespace(layers=layers, partial={layers[-1]: 2}), Transfers("lru", 4, 0, 2, 8192, 1)
        cache, streamer = open_transfers(device, mock.Mock(staging=[]), bundle, share, transfers, STEP_ROWS)
        cache.end_step = lambda rows: 0
        stages.append(Stage(device, bundle, layers, 1024, STEP_ROWS, kv_bits, cache, streamer))
        for rows in (*device.graph_rows, 64):
            device.linear(torch.empty(rows, config.hidden, device=META), head)

    def step(lengths, start):
        segments = [Segment([0] * n, start, list(range(pages_for(start + n))), 1, 0, None) for n in lengths]
        stages[0].run(segments, torch.empty(sum(lengths), config.hidden).numpy())

    return {
        "start": launches_of(start),
        "decode": launches_of(lambda: [step([1] * rows, 999) for rows in range(1, 9)]),
        "prefill": launches_of(lambda: [step(n, 0) for n in ([2], [7, 1], [9], [1] * 32, [100, 1], [STEP_ROWS])]),
    }


def conversion_launches():
    vectors, feedback = torch.empty(4096, 512, device=META), torch.empty(512, 512, device=META)
    return launches_of(
        lambda: [quantize(None, vectors, book, f) for book in (BASE, RESIDUAL) for f in (feedback, None)]
    )


def main(capabilities):
    work = {("conversion", "neuron", "start"): conversion_launches()}
    kinds = cycle([(Kind.Q4_K, Kind.Q4_K, Kind.Q6_K), (Kind.Q5_K, Kind.Q5_K, Kind.Q8_0)])
    for model, settings in MODELS.items():
        for recipe, options in {"neuron": {}, "paper": {}, "exact": {"kv_bits": 8, "kinds": next(kinds)}}.items():
            work |= {
                (model, recipe, phase): each for phase, each in model_launches(settings, recipe, **options).items()
            }
    found = []
    for capability in capabilities:
        compiler = Compiler(capability)
        for (model, recipe, phase), launches in work.items():
            where = {"sm": capability, "model": model, "recipe": recipe, "phase": phase}
            found += [where | compiler.describe(*launch) for launch in launches]
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:  # the assembler reports only when it runs
        main(map(int, sys.argv[1:]))
