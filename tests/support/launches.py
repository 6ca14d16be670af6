"""Compiles, without a GPU, what a GPU worker launches for the published models: python -m support.launches SM...

The worker's own code runs on tensors that have shapes and no values, so any host read of a device value, or any shape
that depended on one, would raise. Triton's own launcher then specializes and compiles each launch. It prints JSON.
"""

import json
import os
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from rapidmoe.convert.codebooks import BASE, RESIDUAL
from rapidmoe.convert.quantize import quantize
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cuda.device import CudaDevice
from rapidmoe.models.stored import load_head
from rapidmoe.protocols.plan import STEP_ROWS, pages_for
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
        parts = {name: torch.from_numpy(part) for name, part in mailbox.parts.items()}
        super().__init__(SimpleNamespace(device=META), mock.MagicMock(eager=True, mailbox=mailbox, parts=parts))

    def download(self, tensor):
        return tensor


def launches_of(work):
    launches = []
    with mock.patch.object(
        JITFunction, "run", lambda kernel, *args, **options: launches.append((kernel, args, options))
    ):
        work()
    return launches


def model_launches(settings, recipe):
    """By phase. One dense layer, if the model has any, and two with experts."""
    dense = min(config_of(settings).dense_layers, 1)
    config = config_of(settings, layers=dense + 2, dense_layers=dense, vocab_size=4099, tied_head=False)
    bundle, device, stages = SyntheticBundle(config, recipe, stored_experts=2), ShapesOnly(config), []
    head = load_head(device, bundle).matrices["output"]

    def start():
        stages.append(Stage(device, bundle, range(config.layers), 1024, STEP_ROWS))
        for rows in (*device.graph_rows, 64):
            device.linear(torch.empty(rows, config.hidden, device=META), head)

    def step(lengths, start):
        segments = [Segment([0] * n, start, list(range(pages_for(start + n))), 1, 0, None) for n in lengths]
        stages[0].run(segments, torch.empty(sum(lengths), config.hidden))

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
    for model, settings in MODELS.items():
        for recipe in ("neuron", "paper"):
            work |= {(model, recipe, phase): each for phase, each in model_launches(settings, recipe).items()}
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
