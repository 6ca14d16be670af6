"""Takes one sequence through a stored model as a GPU worker does, in steps of any size."""

import numpy as np

from rapidmoe.gpu_worker.head import Head
from rapidmoe.gpu_worker.stage import Stage
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.layers.common.decoder import StateCapacity
from rapidmoe.protocols.plan import pages_for
from rapidmoe.protocols.steps import MAX_PRECEDING_TOKENS, NO_SLOT, ScoreRequest, Segment
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.loading import Embedding, load_head

from support.floats import kl
from support.kernels import make_host


def cpu_device(model, rows):
    """It has no refiner, so it serves only the `exact` recipe."""
    return CpuDevice(make_host(), private_mailbox(model.config.mailbox_shape(rows)))


class Stepper:
    def __init__(self, device, model, context, step_rows=None):
        self._pages = list(range(pages_for(context)))
        capacity = StateCapacity(pages=len(self._pages), slots=2)
        layers = range(model.config.num_layers)
        lm_head = load_head(device, model)
        self._stage = Stage(device, model, layers, capacity=capacity, step_rows=step_rows or context, head=lm_head)
        self._embedding, self._head = Embedding(model), Head(device, lm_head)

    def logits(self, tokens, chunks, keep_state=True):
        """A chunk of one token is a decode step. Each step reads one state slot and writes the other."""
        rows, start = [], 0
        for step, size in enumerate(chunks):
            segment = Segment(
                tokens=tokens[start : start + size],
                start=start,
                pages=self._pages,
                refine=0,
                decode_from=0,
                output=ScoreRequest([0] * size, logits=True),
                read_slot=step % 2 if step and keep_state else NO_SLOT,
                write_slot=(step + 1) % 2,
                phase="decode" if size == 1 else "prefill",
                preceding_tokens=tokens[:start][-MAX_PRECEDING_TOKENS:],
            )
            (outcome,) = self._head([segment], self._stage.run([segment], self._embedding([segment])))
            rows.append(np.frombuffer(outcome.logits, np.float32).reshape(size, -1))
            start += size
        assert start == len(tokens)
        return np.concatenate(rows)


def typical_kl(expected, found):
    """The mean over rows without the worst tenth, since rounding gives a few rows another expert."""
    distances = sorted(map(kl, expected, found))
    return np.mean(distances[: len(distances) - len(distances) // 10])
