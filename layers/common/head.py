"""Implements the language-model head, which turns the last layer's hidden states into logits."""

from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.device import Device
from rapidmoe.layers.common.config import ModelConfig

# No more rows than this should pass the head at once, as one row of logits takes up to 1 MB.
LOGIT_ROWS = 64


class LmHead:
    """Holds the final norm and the output matrix on a device."""

    def __init__(self, device: Device, config: ModelConfig, *, output: Any, norm: NDArray[Any]) -> None:
        """`output` is the matrix [vocabulary, hidden], in the form that this device's `load_matrix` takes."""
        self._device = device
        self._config = config
        self.output = device.dense.load_matrix(output)
        self._norm = device.load_array(norm)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Takes hidden states from the host, and returns their logits to it."""
        unscaled = self.unscaled_logits(self._device.upload(hidden))
        return self._device.download(unscaled) * self._config.logit_scale

    def unscaled_logits(self, hidden: Tensor) -> Tensor:
        """Does the device's part, which can be recorded. The caller multiplies by the model's `logit_scale`."""
        ops = self._device.dense
        return ops.linear(ops.rms_norm(hidden, self._norm, self._config.norm_eps), self.output)
