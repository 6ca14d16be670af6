"""Builds the parts of a self-test that several kinds of block share."""

from typing import TYPE_CHECKING

import numpy as np

from rapidmoe.layers.common.spec import KernelUse, Recurrent

if TYPE_CHECKING:
    from torch import Tensor

    from rapidmoe.kernels.batch import Batch
    from rapidmoe.kernels.device import Device


def ramp(device: "Device", first: float, last: float, *shape: int) -> "Tensor":
    """Returns evenly spaced values on the device, which stand in for a block's weights."""
    return device.load_array(np.linspace(first, last, np.prod(shape), dtype=np.float32).reshape(shape))


def convolution_use(taps: int, channels: int, dilation: int = 1) -> KernelUse:
    """Describes a call of the causal convolution, with the earlier rows that it keeps as state."""

    def convolve(device: "Device", batch: "Batch", state: "Tensor", x: "Tensor") -> "Tensor":
        return device.dense.causal_conv(x, ramp(device, -1, 1, taps, channels), state, batch, dilation=dilation)

    earlier_rows = Recurrent(((taps - 1) * dilation, channels))
    return KernelUse(name="causal_conv", row_shapes=[(channels,)], state=earlier_rows, call=convolve)


def sigmoid_gate_use(width: int) -> KernelUse:
    """Describes a call of the gate on a block's output."""

    def gate(device: "Device", batch: "Batch", state: None, out: "Tensor", gates: "Tensor") -> "Tensor":
        return device.dense.sigmoid_gate(out, gates)

    return KernelUse(name="sigmoid_gate", row_shapes=[(width,), (width,)], call=gate)
