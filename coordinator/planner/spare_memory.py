"""Gives the memory that a layout leaves over to the pools of sequence state. No layer and no cached base moves."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from rapidmoe.coordinator.planner.footprint import Footprint
from rapidmoe.coordinator.planner.layout import MemoryLayout, find_shortages, host_bytes
from rapidmoe.coordinator.planner.numa import bytes_by_node
from rapidmoe.coordinator.planner.placement import DevicePlacement
from rapidmoe.coordinator.planner.pools import Budget, PoolSizes, enlarge_pools

# The pools take at most this much of what the host or a node has left, because other programs live there too.
_HOST_FRACTION = 0.5


def spend_spare_memory(layout: MemoryLayout) -> MemoryLayout:
    """Returns the layout with larger pools. One that does not fit is unchanged, so that it reports its least needs."""
    if find_shortages(layout):
        return layout
    budgets = _device_budgets(layout) + _host_budgets(layout)
    pools = enlarge_pools(layout.inputs, layout.context, budgets)
    devices = [_with_pools(layout.inputs.model, placed, pools) for placed in layout.placement.devices]
    return replace(layout, placement=replace(layout.placement, devices=devices, pools=pools))


def _device_budgets(layout: MemoryLayout) -> list[Budget]:
    """Returns what each device has left. Its safety margins count as needed, so they stay free."""
    return [
        _budget(layout.inputs.model, [placed], placed.memory.free_bytes - placed.memory.needed_bytes)
        for placed in layout.placement.devices
    ]


def _host_budgets(layout: MemoryLayout) -> list[Budget]:
    """Returns what the host, and each node that workers are bound to, can give to devices in the host's memory."""
    model = layout.inputs.model
    topology = layout.inputs.topology

    def budget(devices: Sequence[DevicePlacement], left_bytes: int) -> Budget:
        in_host_memory = [placed for placed in devices if placed.device.uses_host_memory]
        return _budget(model, in_host_memory, int(_HOST_FRACTION * left_bytes))

    devices = layout.placement.devices
    budgets = [budget(devices, topology.free_bytes - host_bytes(layout))]
    needed_bytes = bytes_by_node(model, layout.placement, layout.nodes)
    for node in topology.nodes:
        bound = [devices[index] for index, node_id in enumerate(layout.nodes.gpu_worker_nodes) if node_id == node.id]
        budgets.append(budget(bound, node.memory_bytes - needed_bytes[node.id]))
    return budgets


def _budget(model: Footprint, devices: Sequence[DevicePlacement], spare_bytes: int) -> Budget:
    """Returns a budget of `spare_bytes`, in which a page or a slot costs what it takes in these devices' layers."""
    layers = [layer for placed in devices for layer in placed.layers]
    return Budget(
        spare_bytes=max(spare_bytes, 0),
        page_bytes=model.total_page_bytes(layers),
        state_bytes=model.total_state_bytes(layers),
    )


def _with_pools(model: Footprint, placed: DevicePlacement, pools: PoolSizes) -> DevicePlacement:
    """Returns a device's placement with its memory counted again for pools of these sizes."""
    memory = structs.replace(
        placed.memory,
        kv_bytes=pools.kv_bytes(model, placed.layers),
        state_bytes=pools.state_bytes(model, placed.layers),
    )
    return replace(placed, memory=memory)
