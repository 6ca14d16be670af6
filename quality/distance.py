"""How far some predictions are from a reference's, row by row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.models.decoder import LOGIT_ROWS
from rapidmoe.protocols.errors import RapidMoEError

Head = Callable[[Tensor], Tensor]


class Distances(NamedTuple):
    """Each is [predictor, row]."""

    kl: NDArray[np.float32]  # KL(reference || predictor), in nats
    agrees: NDArray[np.float32]  # 1 where both have the same likeliest token
    loss: NDArray[np.float32]  # minus the log-probability of the row's target


def distances(predictors: Sequence[tuple[Head, Tensor]], targets: Sequence[int]) -> Distances:
    """A predictor is a head and the hidden states that it reads. The first is the reference."""
    found = np.empty((3, len(predictors), len(targets)), np.float32)
    for first in range(0, len(targets), LOGIT_ROWS):
        rows = slice(first, first + LOGIT_ROWS)
        wanted = torch.tensor(targets[rows])[:, None]
        for number, (head, x) in enumerate(predictors):
            logprobs = head(x[rows]).log_softmax(-1)
            tops, loss = logprobs.numpy().argmax(-1), -logprobs.gather(-1, wanted)[:, 0]
            if number == 0:
                reference, probabilities, reference_tops = logprobs.clone(), logprobs.exp(), tops
            kl = -logprobs.sub_(reference).mul_(probabilities).sum(-1)
            found[:, number, rows] = kl.numpy(), tops == reference_tops, loss.numpy()
    if not np.isfinite(found).all():
        raise RapidMoEError("The model's output is not finite on this text.")
    return Distances(*found)
