"""Draws a token. It keeps no state: the draw depends only on the logits, the seed and the position."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from rapidmoe.protocols.steps import Draw

_GREEDY_BELOW = 1e-5


def sample(logits: Tensor, draw: Draw, position: int) -> int:
    """Penalties and the grammar's mask, then temperature, `top_k`, `top_p` and `min_p`, in that order."""
    sampling = draw.sampling
    if sampling.penalises:
        logits = _penalise(logits, draw)
    if draw.allowed is not None:
        allowed = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(logits), bitorder="little")
        logits = logits.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())

    tokens = None
    if 0 < sampling.top_k < len(logits):
        logits, tokens = logits.topk(sampling.top_k)
    chances = (logits / sampling.temperature).softmax(-1)
    if sampling.top_p < 1 or sampling.min_p > 0:
        floor = max(_nucleus_floor(chances, sampling.top_p), sampling.min_p * float(chances.max()))
        chances = chances * (chances >= floor)
    totals = chances.cumsum(0, dtype=torch.float64)
    pick = int(torch.searchsorted(totals, _uniform(sampling.seed, position) * float(totals[-1])))
    return pick if tokens is None else int(tokens[pick])


def _penalise(logits: Tensor, draw: Draw) -> Tensor:
    """Repetition counts the prompt too, as in transformers; presence and frequency only the answer, as at OpenAI."""
    sampling, history = draw.sampling, torch.tensor(draw.history)
    seen = logits[history]
    lowered = torch.where(seen > 0, seen / sampling.repetition_penalty, seen * sampling.repetition_penalty)
    counts = history[draw.prompt_length :].bincount(minlength=len(logits))
    penalties = counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    return logits.index_put((history,), lowered) - penalties


def _nucleus_floor(chances: Tensor, top_p: float) -> float:
    """The least chance among the fewest tokens that together reach `top_p`."""
    if top_p == 1:
        return 0.0
    # Tokens below this add up to less than 1 - top_p, so only the others need sorting.
    ranked = chances[chances >= min((1 - top_p) / len(chances), float(chances.max()))].sort(descending=True).values
    return float(ranked[min(int(torch.searchsorted(ranked.cumsum(0), top_p)), len(ranked) - 1)])


def _uniform(seed: int | None, position: int) -> float:
    """In (0, 1], so that a token with no chance is never drawn."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 1) / 2**48
