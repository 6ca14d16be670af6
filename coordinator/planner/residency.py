"""Decides how many of each layer's bases a device holds."""

from collections.abc import Iterable, Mapping, Sequence

from rapidmoe.coordinator.planner.footprint import Footprint


def choose_partial_layers(
    model: Footprint, layers: Sequence[int], *, room_bytes: int, includes_spares: bool, min_cached_fraction: float
) -> dict[int, int]:
    """Maps each layer that cannot be wholly resident within `room_bytes` to the number of bases that it keeps.

    Each such layer costs a hand-off to the CPU in every step, and a copy of its bases on the host. But the more layers
    bear the shortfall, the rarer are the experts that each leaves out. So the last layers bear it, as few as can each
    keep `min_cached_fraction` of their bases. If that is impossible, all layers bear it.

    With `includes_spares`, the spare slots of the chosen layers' pools must fit within `room_bytes` too.
    """
    moe_layers = model.moe_layers(layers)
    excess_bytes = model.total_base_bytes(moe_layers) - max(room_bytes, 0)
    if excess_bytes <= 0:
        return {}
    for count in range(1, len(moe_layers) + 1):
        last_layers = moe_layers[-count:]
        base_bytes = model.total_base_bytes(last_layers)
        shortfall_bytes = excess_bytes + (spare_slot_bytes(model, last_layers) if includes_spares else 0)
        if shortfall_bytes <= (1 - min_cached_fraction) * base_bytes:
            break
    return _divide_room(model, last_layers, room_bytes=max(base_bytes - shortfall_bytes, 0))


def _divide_room(model: Footprint, layers: Sequence[int], room_bytes: int) -> dict[int, int]:
    """Gives each layer the same fraction of its bases. What one layer loses to rounding passes to the next."""
    # A layer's weight in the division is the size of one of its bases.
    total_weight = sum(model.base_bytes[layer] for layer in layers)
    weight_so_far = 0
    used_bytes = 0
    partial_layers = {}
    for layer in layers:
        base_bytes = model.base_bytes[layer]
        weight_so_far += base_bytes
        available_bytes = room_bytes * weight_so_far // total_weight - used_bytes
        cached = min(available_bytes // base_bytes, model.experts)
        used_bytes += cached * base_bytes
        if cached < model.experts:
            partial_layers[layer] = cached
    return partial_layers


def cached_bytes(model: Footprint, layers: Iterable[int], partial_layers: Mapping[int, int]) -> int:
    """Returns the size of the bases that a device holds.

    `partial_layers` maps a layer to the number of its cached bases. A layer that is not in it has them all.
    """
    return sum(partial_layers.get(layer, model.experts) * model.base_bytes[layer] for layer in layers)


def spare_slot_bytes(model: Footprint, partial_layers: Iterable[int]) -> int:
    """Returns the size of the expert cache's spare slots."""
    return model.spare_slots * model.pool_slot_bytes(partial_layers)
