"""Implements the language-model head, which turns the last layer's hidden states into logits."""

from typing import Any

from torch import Tensor

from rapidmoe.kernels.device import Device
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.decoder import HostWeights, load_weights
from rapidmoe.layers.common.streams import HEAD_BRANCH

# No more rows than this should pass the head at once, as one row of logits takes up to 1 MB.
LOGIT_ROWS = 64


class LmHead:
    """Holds the output matrix on a device, and the weights that read its input from the residual streams."""

    def __init__(self, device: Device, config: ModelConfig, *, output: Any, weights: HostWeights) -> None:
        """`output` is the matrix [vocabulary, hidden], in the form that this device's `load_matrix` takes."""
        self._device = device
        self.ops = device.dense
        self.config = config
        self.output = device.dense.load_matrix(output)
        specs = config.residual.tensors(HEAD_BRANCH, config.hidden_size)
        self.matrices, self.tensors = load_weights(device, specs, weights)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Takes hidden states from the host, and returns their logits to it."""
        unscaled = self.unscaled_logits(self._device.upload(hidden))
        return self._device.download(unscaled) * self.config.logit_scale

    def unscaled_logits(self, hidden: Tensor) -> Tensor:
        """Does the device's part, which can be recorded. The caller multiplies by the model's `logit_scale`."""
        return self.ops.linear(self.config.residual.block_input(self, HEAD_BRANCH, hidden).x, self.output)
