"""Implements the language-model head, which turns the last layer's hidden states into logits."""

from torch import Tensor

from rapidmoe.kernels.device import Device, Matrix
from rapidmoe.layers.common.config import ModelConfig
from rapidmoe.layers.common.decoder import HostWeights, load_weights
from rapidmoe.layers.common.streams import HEAD_BRANCH

# No more rows than this should pass the head at once, as one row of logits takes up to 1 MB.
LOGIT_ROWS = 64


class LmHead:
    """Holds the output matrix on a device, and the weights that read its input from the residual streams."""

    def __init__(self, device: Device, config: ModelConfig, *, output: Matrix, weights: HostWeights) -> None:
        """`output` is the matrix [vocabulary, hidden], which the device has loaded."""
        self._device = device
        self.ops = device.dense
        self.config = config
        self.output = output
        specs = config.residual.tensors(HEAD_BRANCH, config.hidden_size)
        self.matrices, self.tensors = load_weights(device, specs, weights)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Takes hidden states from the host, and returns their logits to it."""
        unscaled = self.unscaled_logits(self.read(self._device.upload(hidden)))
        return self._device.download(unscaled) * self.config.logit_scale

    def read(self, hidden: Tensor) -> Tensor:
        """Returns the matrix's input [T, hidden size], which is the final norm of the hidden states."""
        return self.config.residual.block_input(self, HEAD_BRANCH, hidden).x

    def unscaled_logits(self, x: Tensor) -> Tensor:
        """Multiplies what `read` gave by the matrix. The caller multiplies by the model's `logit_scale`."""
        return self.ops.linear(x, self.output)
