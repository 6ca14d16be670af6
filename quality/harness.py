"""The serving kernels, run in this process on a bundle's layers as they are asked for."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from rapidmoe.convert.host import local_host
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.models.decoder import head_logits
from rapidmoe.protocols.plan import pages_for
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.loading import load_head
from rapidmoe.weights.planes import ExpertSource


class Harness:
    """For one sequence at a time, of up to `rows` tokens. What it loads is freed with the last reference to it."""

    def __init__(self, bundle: Bundle, rows: int, own_cores: bool = False) -> None:
        self._bundle = bundle
        self._config = bundle.config
        self._rows = rows
        self._mailbox = private_mailbox(bundle.config.mailbox_shape(rows))
        self.host = local_host(own_cores)
        self.device = CpuDevice(self.host, self._mailbox)

    def refining(self, layer: int, residuals: ExpertSource) -> CpuDevice:
        """A device that refines this MoE layer for itself."""
        refiner = Refiner(self.host.stream)
        refiner.add_layer(layer, self.host.hold_experts(residuals))
        return CpuDevice(self.host, self._mailbox, refiner)

    def new_cache(self) -> object:
        return self.device.dense.new_cache(pages_for(self._rows), self._config.attention.cache_width)

    def head(self) -> Callable[[Tensor], Tensor]:
        """From hidden states to logits."""
        return partial(head_logits, self.device, self._config, load_head(self.device, self._bundle))
