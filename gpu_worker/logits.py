"""Holds a step's logits on their device, and brings down no more of them than sampling needs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.gpu_worker.sampler import RowCandidates
from rapidmoe.kernels.device import Device
from rapidmoe.weights.tensors import Floats


class Logits:
    """Holds logits [rows, vocabulary] before the model's `scale`, and the fields of any `Candidates` on the host."""

    def __init__(self, device: Device, unscaled: Tensor, scale: float, candidates: Sequence[NDArray[Any]] = ()) -> None:
        self._device = device
        self._unscaled = unscaled
        self._scale = np.float32(scale)
        self._candidates = candidates

    def whole(self, rows: int | slice) -> Floats:
        """Returns a copy of some rows, in host memory."""
        logits: Floats = self._device.download(self._unscaled[rows]).numpy() * self._scale
        return logits

    def candidates(self, row: int) -> RowCandidates | None:
        if not self._candidates:
            return None
        tokens, logits, log_total = (field[row] for field in self._candidates)
        order = tokens.argsort()
        return RowCandidates(tokens=tokens[order], logits=logits[order] * self._scale, log_total=float(log_total))
