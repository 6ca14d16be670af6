"""Loads residuals into a refiner."""

from collections.abc import Container

from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.weights.bundle import Bundle


def load_refiner(host: Host, bundle: Bundle, layers: Container[int]) -> Refiner:
    refiner = Refiner(host.stream)
    for index, layer in enumerate(bundle.config.moe_layers):
        if layer in layers:
            refiner.add_layer(index, host.hold_experts(bundle.residuals(layer)))
    return refiner
