"""Loads a model's experts into an `ExpertStore`."""

from collections.abc import Container

from rapidmoe.cpu_worker.store import ExpertStore
from rapidmoe.kernels.cpu._native import Refiner
from rapidmoe.kernels.cpu.host import Host
from rapidmoe.moe.shape import GATE_UP_BIASES
from rapidmoe.store.model_store import ModelStore


def load_refiner(
    host: Host,
    model: ModelStore,
    layers: Container[int],
    base_layers: Container[int] = (),
    slice_index: int = 0,
    neurons: range | None = None,
) -> Refiner:
    """Returns a refiner that holds the residuals of `layers`, and also the bases of those that are in `base_layers`.

    Both count all layers, dense ones too. If several CPU workers divide each expert, `neurons` is this worker's range
    of them and `slice_index` is its number. Without `neurons`, it holds whole experts.
    """
    config = model.config
    store = ExpertStore(host, config.activation, slice_index=slice_index, neurons=neurons)

    def load(layer: int) -> None:
        moe_index = config.moe_index(layer)
        residuals = model.residuals(layer)
        if layer in base_layers:
            part = model.bases(layer)
            store.add_layer(
                moe_index,
                residuals,
                bases=part.experts["base"],
                scoring=model.spec.recipe.scoring(part),
                biases=part.arrays.get(GATE_UP_BIASES),
            )
        else:
            store.add_layer(moe_index, residuals)

    model.each_layer([layer for layer in config.moe_layers if layer in layers], load)
    return store.refiner
