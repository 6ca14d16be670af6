"""Loads a refiner."""

from collections.abc import Container

from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.store.model_store import ModelStore


def load_refiner(
    host: Host,
    model: ModelStore,
    layers: Container[int],
    base_layers: Container[int] = (),
    slice: int = 0,
    neurons: range | None = None,
) -> Refiner:
    """With the residuals of some layers and the bases of some of those: all their neurons, or a slice."""
    refiner, config = Refiner(host.stream, slice, neurons.start if neurons else 0), model.config

    def load(layer: int) -> None:
        index, source = config.moe_index(layer), model.residuals(layer)
        residuals = host.hold_experts(source, neurons) if source else None
        if layer in base_layers:
            part = model.bases(layer)
            refiner.add_layer(
                index,
                residuals,
                host.hold_experts(part.experts["base"], neurons),
                *model.spec.recipe.scoring(part),
                activation=config.expert_shape.activation,
            )
        else:
            refiner.add_layer(index, residuals, activation=config.expert_shape.activation)

    model.each_layer([layer for layer in config.moe_layers if layer in layers], load)
    return refiner
