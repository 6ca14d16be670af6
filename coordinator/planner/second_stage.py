"""Loads the residuals' second stage for as many layers as the host has room for. Nothing else gives way to it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from rapidmoe.coordinator.planner.inputs import PlanInputs
from rapidmoe.coordinator.planner.layout import MemoryLayout, find_shortages, host_bytes
from rapidmoe.coordinator.planner.numa import bytes_by_node

# It takes at most this much of what the host or a node has left, because the pools and other programs need some too.
_SPARE_FRACTION = 0.75
# The rest of their memory does not count as left, so that an optional stage never fills a host to the brim.
_USABLE_FRACTION = 0.95


def add_second_stage(layout: MemoryLayout, lay_out: Callable[[PlanInputs], MemoryLayout]) -> MemoryLayout:
    """Returns the layout with the second stage in the most layers that fit. `lay_out` made it from its inputs."""
    inputs = layout.inputs
    model = inputs.model
    if inputs.options.second_stage is not None or not model.second_stage_bytes or find_shortages(layout):
        return layout

    def with_layers(count: int) -> MemoryLayout:
        return lay_out(replace(inputs, model=model.with_second_stage(count)))

    counts = range(1, len(model.moe_layers(model.layers)) + 1)
    return with_layers(bisect_left(counts, True, key=lambda count: not _has_room(layout, with_layers(count))))


def _has_room(before: MemoryLayout, after: MemoryLayout) -> bool:
    """Tells whether the larger layout `after` fits into the spare memory of `before`, and serves in the same way."""
    if find_shortages(after) or after.manner != before.manner:
        return False
    topology = before.inputs.topology
    if not _is_spare(topology.free_bytes, before=host_bytes(before), after=host_bytes(after)):
        return False
    old, new = (bytes_by_node(layout.inputs.model, layout.placement, layout.nodes) for layout in (before, after))
    return all(_is_spare(node.memory_bytes, before=old[node.id], after=new[node.id]) for node in topology.nodes)


def _is_spare(size_bytes: int, *, before: int, after: int) -> bool:
    spare_bytes = max(_USABLE_FRACTION * size_bytes - before, 0)
    return after - before <= _SPARE_FRACTION * spare_bytes
