"""Runs the end of a step on the last GPU worker: from hidden states to sampled or scored tokens."""

import math
import time
from functools import partial

import torch
from msgspec.structs import replace

from rapidmoe.gpu_worker.logits import Logits
from rapidmoe.gpu_worker.sampler import after_draft, sample, sample_candidates
from rapidmoe.gpu_worker.stage import StageOutput
from rapidmoe.kernels.device import Device
from rapidmoe.layers.common.head import LOGIT_ROWS, LmHead
from rapidmoe.protocols.steps import Counts, Outcome, SampleRequest, ScoreRequest, Segment
from rapidmoe.weights.tensors import Floats


class Head:
    """Samples or scores on the host. It has the device compute the logits, unless the step's graph has done so.

    Attributes:
        logits_s: How much of the last call's time went into computing logits.
    """

    def __init__(self, device: Device, lm_head: LmHead) -> None:
        self.logits_s = 0.0
        self._device = device
        self._lm_head = lm_head
        for rows in (*device.graph_rows, LOGIT_ROWS):
            x = device.upload(torch.zeros(rows, lm_head.config.hidden_size))
            device.warm_up(partial(lm_head.unscaled_logits, x))

    def __call__(self, segments: list[Segment], step: StageOutput) -> list[Outcome]:
        """Returns an outcome for each segment."""
        self.logits_s = 0.0
        sampled_rows = _sampled_rows(segments)
        logits = step.logits
        if logits is None and sampled_rows:
            assert step.head_inputs is not None
            logits = self._logits(step.head_inputs[sampled_rows])
            sampled_rows = list(range(len(sampled_rows)))
        outcomes = []
        first = 0
        for segment in segments:
            assert step.head_inputs is not None
            rows = slice(first, first + len(segment.tokens))
            first = rows.stop
            counts = Counts(*map(sum, zip(*step.counts[rows].tolist(), strict=True)))
            match segment.output:
                case SampleRequest() as request:
                    assert logits
                    outcome = _sample(logits, sampled_rows[0], segment, request, counts)
                    del sampled_rows[: 1 + segment.draft_count]
                case ScoreRequest() as request:
                    outcome = self._score(step.head_inputs[rows], request, counts)
                case None:
                    outcome = Outcome(counts)
            if segment.prompt_scores:
                scored_rows = step.head_inputs[rows][: len(segment.prompt_scores.tokens)]
                scores = self._score(scored_rows, segment.prompt_scores, Counts())
                outcome = replace(outcome, prompt_scores=scores, finite=outcome.finite and scores.finite)
            outcomes.append(outcome)
        return outcomes

    def _logits(self, head_inputs: Floats) -> Logits:
        began = time.perf_counter()
        unscaled = self._lm_head.unscaled_logits(self._device.upload(torch.from_numpy(head_inputs)))
        self._device.synchronize()
        self.logits_s += time.perf_counter() - began
        return Logits.on_device(self._device, unscaled, self._lm_head.config.logit_scale)

    def _score(self, head_inputs: Floats, request: ScoreRequest, counts: Counts) -> Outcome:
        """Returns, for each row, the likeliest next token and the logprob of the token that the request names."""
        top_tokens: list[int] = []
        logprobs: list[float] = []
        likeliest: list[list[tuple[int, float]]] = []
        raw_logits = []
        for first in range(0, len(head_inputs), LOGIT_ROWS):
            rows = slice(first, first + LOGIT_ROWS)
            logits = torch.from_numpy(self._logits(head_inputs[rows]).whole(slice(None)))
            if not logits.sum().isfinite():
                return Outcome(counts, finite=False)
            targets = torch.tensor(request.tokens[rows])
            top_tokens += logits.argmax(-1).tolist()
            all_logprobs = logits.log_softmax(-1)
            logprobs += all_logprobs.gather(-1, targets[:, None]).flatten().tolist()
            likeliest += _likeliest(all_logprobs, request.top)
            if request.logits:
                raw_logits.append(logits.numpy().tobytes())
        return Outcome(counts, tokens=top_tokens, logprobs=logprobs, logits=b"".join(raw_logits), likeliest=likeliest)


def _sampled_rows(segments: list[Segment]) -> list[int]:
    """Lists the rows of a step after which a token may be sampled: each draft's, and the one before the drafts."""
    rows: list[int] = []
    end = 0
    for segment in segments:
        end += len(segment.tokens)
        if isinstance(segment.output, SampleRequest):
            rows += range(end - segment.draft_count - 1, end)
    return rows


def _sample(logits: Logits, first_row: int, segment: Segment, request: SampleRequest, counts: Counts) -> Outcome:
    """Samples a segment's next token, and goes on for as long as each token is the draft that follows.

    A token's random number depends only on the seed and its position, so these are the very tokens that one step for
    each would give. Any logprobs are the model's own, before the bias, the penalties, the grammar and the temperature.
    """
    drafts = segment.tokens[len(segment.tokens) - segment.draft_count :]
    tokens: list[int] = []
    logprobs: list[float] = []
    likeliest: list[list[tuple[int, float]]] = []
    for index in range(len(drafts) + 1):
        position = segment.end - len(drafts) + index
        candidates = logits.candidates(first_row + index) if request.logprobs is None else None
        token = sample_candidates(candidates, request, position) if candidates else None
        if token is None:
            row = logits.whole(first_row + index)
            if not math.isfinite(row.sum()):
                return Outcome(counts, finite=False)
            token = sample(row, request, position)
            if request.logprobs is not None:
                all_logprobs = torch.from_numpy(row).log_softmax(-1)
                logprobs.append(float(all_logprobs[token]))
                likeliest += _likeliest(all_logprobs[None], request.logprobs)
        tokens.append(token)
        if index == len(drafts) or token != drafts[index]:
            break
        request = after_draft(request, index, token)
    return Outcome(counts, tokens=tokens, logprobs=logprobs, likeliest=likeliest)


def _likeliest(logprobs: torch.Tensor, count: int) -> list[list[tuple[int, float]]]:
    """Returns the `count` likeliest tokens of each row of [rows, vocabulary], with their logprobs."""
    top = logprobs.topk(min(count, logprobs.shape[-1]))
    rows = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return [list(zip(tokens, values, strict=True)) for tokens, values in rows]
