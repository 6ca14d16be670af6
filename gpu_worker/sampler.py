"""Samples a token. It keeps no state: the result depends only on the logits, the request and the position."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rapidmoe.protocols.steps import SampleRequest, SamplingParams, TokenCounts
from rapidmoe.weights.tensors import Floats

_GREEDY_BELOW_TEMPERATURE = 1e-5
_BLOCK_TOKENS = 256


class RowCandidates(NamedTuple):
    """Holds one row of `Candidates` (kernels/device.py), in ascending order of the tokens."""

    tokens: NDArray[np.int64]
    logits: Floats
    log_total: float


def temperature_of(params: SamplingParams) -> float:
    """Returns the temperature for `Candidates.log_totals`. Greedy sampling uses those only to notice a NaN."""
    return 1.0 if params.temperature < _GREEDY_BELOW_TEMPERATURE else params.temperature


def sample_candidates(candidates: RowCandidates, request: SampleRequest, position: int) -> int | None:
    """Returns the token that `sample` would, or None if that cannot be told without all the logits."""
    params = request.sampling
    changes_logits = (
        request.token_mask or params.logit_bias or request.token_counts or position < params.first_end_position
    )
    if changes_logits or not math.isfinite(candidates.log_total):
        return None
    logits = candidates.logits
    if params.temperature < _GREEDY_BELOW_TEMPERATURE or 0 < params.top_k < len(logits):
        return int(candidates.tokens[sample(logits, request, position)])
    if params.top_k:
        return None
    weights = _weights(logits, params.temperature)
    total = math.exp(candidates.log_total - float(logits.max()) / params.temperature)
    cutoff = max(_top_p_cutoff(weights, params.top_p, total), params.min_p)
    if cutoff <= weights.min():  # A token that is no candidate may be kept too.
        return None
    weights *= weights >= cutoff
    return int(candidates.tokens[_inverse_cdf(weights, _uniform(params.seed, position))])


def after_draft(request: SampleRequest, index: int, draft: int) -> SampleRequest:
    """Returns the request for the token after draft number `index`, given the one that has just sampled that draft."""
    if request.token_mask is not None:
        request = replace(request, token_mask=request.draft_masks[index])
    if request.token_counts:
        request = replace(request, token_counts=_with_token(request.token_counts, draft))
    return request


def sample(logits: Floats, request: SampleRequest, position: int) -> int:
    """Samples a token from one row of logits. Its `position` in the sequence and the seed fix the random number.

    The grammar's mask, the ban of early end tokens, the bias, the penalties, the temperature, `top_k`, `top_p` and
    `min_p` apply in that order.
    """
    params = request.sampling
    if request.token_mask is not None:
        allowed = np.unpackbits(np.frombuffer(request.token_mask, np.uint8), count=len(logits), bitorder="little")
        logits = np.where(allowed, logits, np.float32(-np.inf))
    if position < params.first_end_position:
        logits = _apply_bias(logits, np.array(params.end_tokens, np.int32), -np.inf)
    if params.logit_bias:
        tokens = np.frombuffer(params.logit_bias.tokens, np.int32)
        logits = _apply_bias(logits, tokens, np.frombuffer(params.logit_bias.biases, np.float32))
    if request.token_counts:
        logits = _apply_penalties(logits, params, request.token_counts)
    if params.temperature < _GREEDY_BELOW_TEMPERATURE:
        return int(logits.argmax())

    top_tokens = None
    if 0 < params.top_k < len(logits):
        top_tokens = np.sort(logits.argpartition(-params.top_k)[-params.top_k :])
        logits = logits[top_tokens]

    weights = _weights(logits, params.temperature)
    if params.top_p < 1 or params.min_p > 0:
        cutoff = max(_top_p_cutoff(weights, params.top_p, float(weights.sum())), params.min_p)
        weights *= weights >= cutoff  # This zeroes the rest without the branch per token that a masked store takes.
    index = _inverse_cdf(weights, _uniform(params.seed, position))
    return index if top_tokens is None else int(top_tokens[index])


def _weights(logits: Floats, temperature: float) -> Floats:
    """Returns probabilities relative to that of the top token, which is also how `min_p` is defined."""
    weights: Floats = logits - logits.max()
    if temperature != 1:
        weights /= temperature
    return np.exp(weights, out=weights)


def _with_token(token_counts: TokenCounts, token: int) -> TokenCounts:
    """Returns the counts with one more token in the answer."""
    tokens = np.frombuffer(token_counts.tokens, np.int32)
    answer_counts = np.frombuffer(token_counts.answer_counts, np.int32)
    if token not in tokens:
        tokens = np.append(tokens, np.int32(token))
        answer_counts = np.append(answer_counts, np.int32(0))
    return TokenCounts(tokens.tobytes(), (answer_counts + (tokens == token)).tobytes())


def _apply_bias(logits: Floats, tokens: NDArray[np.int32], biases: Floats | float) -> Floats:
    """Returns a copy of the logits with the biases added, or the logits as they are if that would ban every token."""
    biased = logits.copy()
    biased[tokens] += biases
    return biased if biased.max() > -np.inf else logits


def _apply_penalties(logits: Floats, params: SamplingParams, token_counts: TokenCounts) -> Floats:
    """Returns a penalized copy of the logits.

    The repetition penalty counts the prompt too, as in transformers. The presence and frequency penalties count only
    the answer, as in OpenAI's API.
    """
    tokens = np.frombuffer(token_counts.tokens, np.int32)
    answer_counts = np.frombuffer(token_counts.answer_counts, np.int32)
    values = logits[tokens]
    values = np.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
    in_answer = np.flatnonzero(answer_counts)
    values[in_answer] -= answer_counts[in_answer] * params.frequency_penalty + params.presence_penalty
    penalized = logits.copy()
    penalized[tokens] = values
    return penalized


def _top_p_cutoff(weights: Floats, top_p: float, total: float) -> float:
    """Returns the smallest weight among the fewest tokens that reach `top_p` of the `total`, or 0 if none do."""
    if top_p == 1:
        return 0.0
    # The tokens below this bound add up to less than 1 - top_p, so only the others need sorting.
    bound = min((1 - top_p) * total / len(weights), 1)
    descending = np.sort(weights[weights >= bound])[::-1]
    last = int(descending.cumsum(dtype=float).searchsorted(top_p * total))
    return float(descending[last]) if last < len(descending) else 0.0


def _inverse_cdf(weights: Floats, quantile: float) -> int:
    """Returns the index at which the running sum of the weights reaches a fraction of their total.

    A running sum over a whole vocabulary is slow, so this finds the block first, and then the index within it.
    """
    block_sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_TOKENS))
    sums_after_block = block_sums.cumsum(dtype=float)
    target = quantile * sums_after_block[-1]
    block = int(sums_after_block.searchsorted(target))

    sum_before_block = sums_after_block[block - 1] if block else 0
    quantile_in_block = (target - sum_before_block) / (sums_after_block[block] - sum_before_block)
    first = block * _BLOCK_TOKENS
    sums_in_block = weights[first : first + _BLOCK_TOKENS].cumsum(dtype=float)
    return first + int(sums_in_block.searchsorted(quantile_in_block * sums_in_block[-1]))


def _uniform(seed: int, position: int) -> float:
    """Returns a pseudorandom number in (0, 1]. It is never 0, so a token of zero weight is never sampled."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 1) / 2**48
