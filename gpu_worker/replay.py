"""Defines work that a device records once, as a CUDA graph does, and runs again on new inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.device import Device

Floats = NDArray[np.float32]


class Replay:
    """Records `work`, which takes the device's copies of `inputs` and returns its outputs.

    Before each call, the caller rewrites `inputs` in place, with numpy. That is quicker than torch, each different call
    into which costs some 50 us once a step has left the CPU's caches cold.
    """

    def __init__(
        self, device: Device, inputs: Sequence[Tensor], work: Callable[[list[Tensor]], Sequence[Tensor]]
    ) -> None:
        self._device = device
        device_inputs = [device.upload(tensor) for tensor in inputs]
        pairs = zip(device_inputs, inputs, strict=True)
        # A device that shares the host's memory reads the inputs where they are, and needs no copies.
        self._copies = [(on_device, on_host) for on_device, on_host in pairs if on_device is not on_host]
        self._replay = device.capture(lambda: work(device_inputs))

    def __call__(self) -> list[NDArray[Any]]:
        """Returns the outputs, which are valid until the next call."""
        for on_device, on_host in self._copies:
            on_device.copy_(on_host, non_blocking=True)
        return [self._device.download(output).numpy() for output in self._replay()]
