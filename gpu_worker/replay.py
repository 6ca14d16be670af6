"""Work that a device records once, and runs again on new inputs."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rapidmoe.kernels.device import Device

Floats = NDArray[np.float32]


class Replay:
    """The caller rewrites the host's `inputs` in place, with numpy.

    A step leaves the CPU's caches cold, and then each different call into torch costs some 50 us.
    """

    def __init__(self, device: Device, inputs: Sequence[Tensor], work: Callable[..., Tensor]) -> None:
        self.on_device = [device.upload(tensor) for tensor in inputs]
        self._copies = [(there, here) for there, here in zip(self.on_device, inputs, strict=True) if there is not here]
        self._device, self._replay = device, device.capture(lambda: work(*self.on_device))

    def __call__(self) -> Floats:
        """Valid until the next call."""
        for there, here in self._copies:
            there.copy_(here, non_blocking=True)
        return self._device.download(self._replay()).numpy()
