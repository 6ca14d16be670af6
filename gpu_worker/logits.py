"""Holds a step's logits where they were computed, and brings down no more of them than sampling needs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.gpu_worker.sampler import RowCandidates
from rapidmoe.kernels.device import Device
from rapidmoe.weights.tensors import Floats


class Logits(NamedTuple):
    """Gives access to logits [rows, vocabulary], which the device holds without the model's `scale`."""

    read_unscaled: Callable[[int | slice], Floats]
    scale: float
    candidate_fields: Sequence[NDArray[Any]] = ()  # These are the fields of `Candidates`, if those were brought down.

    @classmethod
    def on_device(
        cls, device: Device, unscaled: Tensor, scale: float, candidate_fields: Sequence[NDArray[Any]] = ()
    ) -> "Logits":
        return cls(lambda rows: device.download(unscaled[rows]).numpy(), scale, candidate_fields)

    def whole(self, rows: int | slice) -> Floats:
        """Returns some rows in host memory. They must not be changed."""
        return self._scaled(self.read_unscaled(rows))

    def candidates(self, row: int) -> RowCandidates | None:
        if not self.candidate_fields:
            return None
        tokens, logits, log_total = (field[row] for field in self.candidate_fields)
        order = tokens.argsort()
        return RowCandidates(tokens=tokens[order], logits=self._scaled(logits[order]), log_total=float(log_total))

    def _scaled(self, unscaled: Floats) -> Floats:
        return unscaled if self.scale == 1 else unscaled * np.float32(self.scale)
