"""Loads residuals into a refiner."""

from collections.abc import Iterable

from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.weights.bundle import Bundle


def load_refiner(host: Host, bundle: Bundle, layers: Iterable[int]) -> Refiner:
    refiner = Refiner(host.stream)
    for layer in layers:
        refiner.add_layer(layer, host.hold_experts(bundle.residuals(layer)))
    return refiner
