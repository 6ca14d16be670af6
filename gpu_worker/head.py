"""After the last layer: from hidden states to outcomes."""

import time
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from rapidmoe.gpu_worker.batches import RowCounts
from rapidmoe.gpu_worker.replay import Floats, Replay
from rapidmoe.gpu_worker.sampler import sample
from rapidmoe.kernels.device import Device
from rapidmoe.models.decoder import LOGIT_ROWS, unscaled_logits
from rapidmoe.protocols.steps import Counts, Outcome, SampleRequest, ScoreRequest, Segment
from rapidmoe.store.loading import load_head
from rapidmoe.store.model_store import ModelStore


class Head:
    def __init__(self, device: Device, model: ModelStore) -> None:
        self.logits_s = 0.0  # the time spent on computing logits, for the caller to read and reset
        self._device = device
        self._scale = np.float32(model.config.logit_scale)
        self._compute = partial(unscaled_logits, device, model.config, load_head(device, model))
        for rows in (*device.graph_rows, LOGIT_ROWS):
            device.warm_up(partial(self._compute, device.upload(torch.zeros(rows, model.config.hidden))))
        self._one_row = np.zeros((1, model.config.hidden), np.float32)
        self._replay = Replay(device, [torch.from_numpy(self._one_row)], self._compute)

    def __call__(self, segments: list[Segment], x: Floats, by_row: RowCounts) -> list[Outcome]:
        ends = list(accumulate(len(segment.tokens) for segment in segments))
        lasts = [
            end - 1 for segment, end in zip(segments, ends, strict=True) if isinstance(segment.output, SampleRequest)
        ]
        drawing = iter(self._logits(x if len(lasts) == len(x) else x[lasts]) if lasts else ())
        outcomes = []
        for segment, end in zip(segments, ends, strict=True):
            rows = slice(end - len(segment.tokens), end)
            counts = Counts(*by_row[rows].sum(0).tolist())
            match segment.output:
                case SampleRequest() as draw:
                    outcomes.append(_draw(next(drawing), draw, segment.end, counts))
                case ScoreRequest() as targets:
                    outcomes.append(self._score(x[rows], targets, counts))
                case None:
                    outcomes.append(Outcome(counts))
        return outcomes

    def _logits(self, x: Floats) -> Floats:
        began = time.perf_counter()
        if len(x) == 1:
            self._one_row[:] = x
            unscaled = self._replay()
        else:
            unscaled = self._device.download(self._compute(self._device.upload(torch.from_numpy(x)))).numpy()
        logits = unscaled * self._scale  # a copy, which the next replay leaves alone
        self.logits_s += time.perf_counter() - began
        return logits

    def _score(self, x: Floats, targets: ScoreRequest, counts: Counts) -> Outcome:
        tops, logprobs, raw = [], [], []
        for first in range(0, len(x), LOGIT_ROWS):
            rows = slice(first, first + LOGIT_ROWS)
            logits, wanted = torch.from_numpy(self._logits(x[rows])), torch.tensor(targets.tokens[rows])
            if not logits.sum().isfinite():
                return Outcome(counts, finite=False)
            tops += logits.argmax(-1).tolist()
            logprobs += logits.log_softmax(-1).gather(-1, wanted[:, None]).flatten().tolist()
            if targets.logits:
                raw.append(logits.numpy().tobytes())
        return Outcome(counts, tokens=tops, logprobs=logprobs, logits=b"".join(raw))


def _draw(logits: Floats, draw: SampleRequest, position: int, counts: Counts) -> Outcome:
    if not np.isfinite(logits).all():
        return Outcome(counts, finite=False)
    token = sample(logits, draw, position)
    if draw.logprobs is None:
        return Outcome(counts, tokens=[token])
    logprobs = torch.from_numpy(logits).log_softmax(-1)
    values, tokens = logprobs.topk(min(draw.logprobs, len(logits)))
    likeliest = list(zip(tokens.tolist(), values.tolist(), strict=True))
    return Outcome(counts, tokens=[token], logprobs=[float(logprobs[token])], likeliest=likeliest)
