"""Decides how many of each layer's bases a device holds."""

from collections.abc import Sequence
from itertools import accumulate

from rapidmoe.coordinator.planner.footprint import Footprint


def share_out(model: Footprint, layers: Sequence[int], room_bytes: int, least_share: float) -> dict[int, int]:
    """The layers that are not wholly resident, and how many bases each has.

    Every such layer costs a hand-off and a copy of its bases on the host, but the more there are, the rarer the experts
    that are left out. So they are the fewest that can each keep `least_share`, and else all.
    """
    layers = model.routed(layers)
    if (lacking := model.all_bases(layers) - max(room_bytes, 0)) <= 0:
        return {}
    tails = (layers[first:] for first in reversed(range(len(layers))))
    partial = next((tail for tail in tails if lacking <= (1 - least_share) * model.all_bases(tail)), layers)
    sizes = [model.base_bytes[layer] for layer in partial]
    room_bytes, used, counts = model.all_bases(partial) - lacking, 0, {}
    for layer, size, so_far in zip(partial, sizes, accumulate(sizes), strict=True):
        counts[layer] = min((room_bytes * so_far // sum(sizes) - used) // size, model.experts)
        used += counts[layer] * size
    return {layer: count for layer, count in counts.items() if count < model.experts}


def cached_bytes(model: Footprint, layers: Sequence[int], partial: dict[int, int]) -> int:
    return sum(partial.get(layer, model.experts) * model.base_bytes[layer] for layer in layers)


def spare_bytes(model: Footprint, partial: Sequence[int]) -> int:
    """Each format has a pool."""
    return model.spare_slots * sum({model.formats[layer]: model.base_bytes[layer] for layer in partial}.values())
