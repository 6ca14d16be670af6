"""Runs a bundle's layers on the serving kernels, inside this process."""

from typing import NamedTuple

import torch
from torch import Tensor

from rapidmoe.convert.host import local_host
from rapidmoe.cpu_worker.store import ExpertStore
from rapidmoe.kernels.cpu.device import CpuDevice
from rapidmoe.layers.common.decoder import Layer, StateCapacity, load_layer
from rapidmoe.layers.common.head import LmHead
from rapidmoe.layers.common.lookup import TokenRun
from rapidmoe.moe.experts import RoutedExperts
from rapidmoe.protocols.intermediates import Intermediates
from rapidmoe.protocols.plan import pages_for
from rapidmoe.shm.mailbox import private_mailbox
from rapidmoe.store.bundle import Bundle
from rapidmoe.store.layout import layer_file
from rapidmoe.store.loading import Embedding, load_head
from rapidmoe.weights.planes import ExpertSource


class LoadedLayer(NamedTuple):
    """Holds a layer that is ready to run, and its routed experts if it has any."""

    layer: Layer
    experts: RoutedExperts | None


class Harness:
    """Loads layers for one sequence of up to `rows` tokens. What it loads is freed with the last reference to it."""

    def __init__(self, bundle: Bundle, rows: int, own_cores: bool = False) -> None:
        self._bundle = bundle
        self._config = bundle.config
        self._capacity = StateCapacity(pages=pages_for(rows), slots=1)
        self._mailbox = private_mailbox(bundle.config.mailbox_shape(rows))
        self.host = local_host(own_cores)
        self.device = CpuDevice(self.host, self._mailbox)

    def embed(self, sequences: list[list[int]]) -> Intermediates[Tensor]:
        """Returns the first layer's input for each of these whole sequences in turn."""
        return Embedding(self._bundle)([TokenRun(sequence) for sequence in sequences]).map(torch.from_numpy)

    def load(self, number: int) -> LoadedLayer:
        """Loads the layer of this number in the model, with its KV cache and any bases and residuals."""
        part = self._bundle.part(layer_file(number))
        layer = load_layer(self.device, self._config, layer=number, weights=part, capacity=self._capacity)
        if number not in self._config.moe_layers:
            return LoadedLayer(layer, experts=None)
        moe_index = self._config.moe_index(number)
        device = self.refining_device(moe_index, self._bundle.residuals(number))
        experts = self._bundle.recipe.load_experts(
            device, part, shape=self._config.expert_shape, layer=moe_index, stages=self._bundle.spec.stages(number)
        )
        return LoadedLayer(layer.with_experts(experts), experts)

    def refining_device(self, moe_index: int, residuals: list[ExpertSource]) -> CpuDevice:
        """Returns a device that holds the stages of one MoE layer's residuals, and refines that layer itself."""
        store = ExpertStore(self.host, self._config.activation)
        store.add_layer(moe_index, residuals)
        return CpuDevice(self.host, self._mailbox, store.refiner)

    def head(self) -> LmHead:
        return load_head(self.device, self._bundle)
