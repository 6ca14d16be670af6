"""Draws a token. It keeps no state: the draw depends only on the logits, the seed and the position."""

import hashlib

import numpy as np

from rapidmoe.gpu_worker.replay import Floats
from rapidmoe.protocols.steps import SampleRequest, SamplingParams, TokenCounts

_GREEDY_BELOW = 1e-5
_RUN = 256


def sample(logits: Floats, draw: SampleRequest, position: int) -> int:
    """Penalties and the grammar's mask, then temperature, `top_k`, `top_p` and `min_p`, in that order."""
    sampling = draw.sampling
    if draw.seen:
        logits = _penalise(logits, sampling, draw.seen)
    if draw.allowed is not None:
        allowed = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(logits), bitorder="little")
        logits = np.where(allowed, logits, np.float32(-np.inf))
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())

    tokens = None
    if 0 < sampling.top_k < len(logits):
        tokens = np.sort(logits.argpartition(-sampling.top_k)[-sampling.top_k :])
        logits = logits[tokens]
    odds = logits - logits.max()  # against the likeliest
    np.exp(np.divide(odds, sampling.temperature, out=odds), out=odds)
    if sampling.top_p < 1 or sampling.min_p > 0:
        odds *= odds >= max(_nucleus_floor(odds, sampling.top_p), sampling.min_p)
    pick = _pick(odds, _uniform(sampling.seed, position))
    return pick if tokens is None else int(tokens[pick])


def _penalise(logits: Floats, sampling: SamplingParams, seen: TokenCounts) -> Floats:
    """Repetition counts the prompt too, as in transformers; presence and frequency only the answer, as at OpenAI."""
    tokens = np.frombuffer(seen.tokens, np.int32)
    counts = np.frombuffer(seen.answer_counts, np.int32)
    values = logits[tokens]
    values = np.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
    answered = np.flatnonzero(counts)
    values[answered] -= counts[answered] * sampling.frequency_penalty + sampling.presence_penalty
    penalised = logits.copy()
    penalised[tokens] = values
    return penalised


def _nucleus_floor(odds: Floats, top_p: float) -> float:
    """The least odds among the fewest tokens that together reach `top_p`."""
    if top_p == 1:
        return 0.0
    # Tokens below this add up to less than 1 - top_p, so only the others need sorting.
    total = float(odds.sum())
    ranked = np.sort(odds[odds >= min((1 - top_p) * total / len(odds), 1)])[::-1]
    return float(ranked[min(int(ranked.cumsum(dtype=float).searchsorted(top_p * total)), len(ranked) - 1)])


def _pick(odds: Floats, share: float) -> int:
    """Where their running sum reaches that share of the whole. It is slow, so it is first taken over runs of them."""
    ends = np.add.reduceat(odds, np.arange(0, len(odds), _RUN)).cumsum(dtype=float)
    run = int(ends.searchsorted(goal := share * ends[-1]))
    before, within = ends[run - 1] if run else 0, odds[run * _RUN : (run + 1) * _RUN].cumsum(dtype=float)
    return run * _RUN + int(within.searchsorted((goal - before) / (ends[run] - before) * within[-1]))


def _uniform(seed: int, position: int) -> float:
    """In (0, 1], so that a token with no chance is never drawn."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 1) / 2**48
