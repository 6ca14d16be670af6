"""Measures how far some predictions of the next token are from a reference's, for each token."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.layers.common.head import LOGIT_ROWS
from rapidmoe.protocols.errors import RapidMoEError

# A head turns the last layer's hidden states into logits.
Head = Callable[[Tensor], Tensor]


class Predictor(NamedTuple):
    """Stands for the logits of one run, which would be too large to hold for all tokens at once."""

    head: Head
    hidden: Tensor


class Distances(NamedTuple):
    """Holds three measures, each with the shape [predictor, token]."""

    kl: NDArray[np.float32]  # This is KL(reference || predictor), in nats.
    agrees: NDArray[np.float32]  # This is 1 where both have the same likeliest token, and otherwise 0.
    loss: NDArray[np.float32]  # This is the negative log-probability of the target token.


def distances(predictors: Sequence[Predictor], targets: Sequence[int]) -> Distances:
    """Compares every predictor with the first, which is the reference, and with the tokens that really came next."""
    shape = (len(predictors), len(targets))
    result = Distances(
        kl=np.empty(shape, np.float32), agrees=np.empty(shape, np.float32), loss=np.empty(shape, np.float32)
    )
    for first_row in range(0, len(targets), LOGIT_ROWS):
        rows = slice(first_row, first_row + LOGIT_ROWS)
        target_tokens = torch.tensor(targets[rows])[:, None]
        for index, predictor in enumerate(predictors):
            logprobs = predictor.head(predictor.hidden[rows]).log_softmax(-1)
            top_tokens = logprobs.numpy().argmax(-1)
            if index == 0:
                reference_logprobs = logprobs.clone()
                reference_probabilities = logprobs.exp()
                reference_top_tokens = top_tokens
            result.agrees[index, rows] = top_tokens == reference_top_tokens
            result.loss[index, rows] = -logprobs.gather(-1, target_tokens).squeeze(-1).numpy()
            # This overwrites `logprobs`, which is large.
            kl = -logprobs.sub_(reference_logprobs).mul_(reference_probabilities).sum(-1)
            result.kl[index, rows] = kl.numpy()
    if not all(np.isfinite(measure).all() for measure in result):
        raise RapidMoEError("The model's output is not finite on this text.")
    return result
