"""Lays a model out in all of a host's memory for one context and one strategy, and says what does not fit."""

from dataclasses import dataclass

from rapidmoe.coordinator.planner.inputs import PlanInputs
from rapidmoe.coordinator.planner.numa import NodeAssignment, Shard, assign_nodes, explain_mode, modes_to_try
from rapidmoe.coordinator.planner.placement import DevicePlacement, MemoryStrategy, Placement, place_layers
from rapidmoe.coordinator.planner.pools import required_pools
from rapidmoe.protocols.plan import PAGE_TOKENS, STEP_ROWS, gib


@dataclass(frozen=True, kw_only=True)
class MemoryLayout:
    """Says where everything lies in memory. It is a plan in which no worker has been given cores yet."""

    inputs: PlanInputs
    context: int
    placement: Placement
    nodes: NodeAssignment
    numa_explanation: str

    @property
    def step_rows(self) -> int:
        # Decode graphs are recorded for up to a page of rows, however short the context is.
        return min(STEP_ROWS, max(self.context, PAGE_TOKENS))

    @property
    def cpu_worker_shards(self) -> list[Shard]:
        """Returns what each CPU worker holds. There are none if the GPU workers refine for themselves."""
        needs_cpu_workers = self.placement.copies_weights or self.nodes.mode == "spread"
        if self.inputs.wants_cpu_workers or needs_cpu_workers:
            return list(self.nodes.shards)
        return []

    @property
    def staging_bytes(self) -> int:
        """Returns the size of each of a mailbox's two staging trays, or 0 if no weights are copied while serving."""
        return self.inputs.model.staging_bytes if self.placement.copies_weights else 0

    @property
    def manner(self) -> tuple[object, ...]:
        """Returns the choices that decide its speed: its NUMA mode, whether it streams, and its cached bases."""
        return self.nodes.mode, self.placement.chunk_rows, [placed.partial_layers for placed in self.placement.devices]

    def base_layers_of(self, shard: Shard) -> list[int]:
        """Returns the layers whose bases a CPU worker holds, which are those that have misses."""
        return [layer for index in shard.gpu_workers for layer in self.placement.devices[index].partial_layers]

    def base_bytes_of(self, shard: Shard) -> int:
        """Returns the size of the bases that a CPU worker holds in order to compute misses."""
        model = self.inputs.model
        return shard.part_of(model.total_base_bytes(self.base_layers_of(shard)), model)


def lay_out(inputs: PlanInputs, context: int, strategy: MemoryStrategy) -> MemoryLayout:
    """Returns the layout with the smallest pools that will do, in the first NUMA mode that can work.

    If no mode can, it returns the layout of the last one, and `find_shortages` names the obstacle.
    """
    pools = required_pools(inputs, context)
    obstacles = []
    for mode in modes_to_try(inputs):
        placement = place_layers(inputs, context=context, pools=pools, strategy=strategy, numa=mode)
        nodes = assign_nodes(inputs, placement, mode)
        if nodes.obstacle is None:
            break
        obstacles.append(nodes.obstacle)
    return MemoryLayout(
        inputs=inputs,
        context=context,
        placement=placement,
        nodes=nodes,
        numa_explanation=explain_mode(inputs, nodes.mode, obstacles),
    )


def host_bytes(layout: MemoryLayout) -> int:
    """Returns all the memory that the layout takes on the host."""
    device_bytes = sum(placed.host_bytes for placed in layout.placement.devices)
    base_bytes = sum(layout.base_bytes_of(shard) for shard in layout.cpu_worker_shards)
    return layout.inputs.fixed_host_bytes + device_bytes + base_bytes + _link_bytes(layout) + _tray_bytes(layout)


def _link_bytes(layout: MemoryLayout) -> int:
    """Returns the size of the links between GPU workers. Each has room for every step that may be in flight."""
    steps_in_flight = len(layout.placement.devices)
    links = len(layout.placement.devices) - 1
    rows = max(layout.step_rows, layout.placement.chunk_rows)
    return links * steps_in_flight * rows * layout.inputs.model.row_bytes


def _tray_bytes(layout: MemoryLayout) -> int:
    """Returns what the mailboxes add to their fixed size: two staging trays, and two outputs for each extra slice.

    Under `spread`, each CPU worker holds a slice of every expert, and needs its own output in both the refining tray
    and the missing tray.
    """
    # Every GPU worker is served by the same number of CPU workers, so those of the first are counted.
    slices = sum(0 in shard.gpu_workers for shard in layout.cpu_worker_shards)
    output_bytes = max(slices - 1, 0) * layout.step_rows * layout.inputs.model.expert_row_bytes
    return len(layout.placement.devices) * 2 * (layout.staging_bytes + output_bytes)


def find_shortages(layout: MemoryLayout) -> tuple[str, ...]:
    """Returns the reasons why the layout cannot be launched, as clauses for the user."""
    needed_bytes = host_bytes(layout)
    free_bytes = layout.inputs.topology.free_bytes
    host_is_short = needed_bytes > free_bytes
    shortages = []
    for index, placed in enumerate(layout.placement.devices):
        # A device in the host's memory is not named beside the host. If it has misses, the host's total decides alone.
        left_to_host = placed.device.uses_host_memory and (host_is_short or bool(placed.partial_layers))
        if not placed.memory.fits and not left_to_host:
            shortages.append(_describe_device_shortage(index, placed))
    if host_is_short:
        shortages.append(f"the host needs {gib(needed_bytes)} and has {gib(free_bytes)} free")
    if layout.nodes.obstacle is not None:
        shortages.append(f"--numa {layout.nodes.mode} cannot work, as {layout.nodes.obstacle}")
    return tuple(shortages)


def _describe_device_shortage(index: int, placed: DevicePlacement) -> str:
    memory = placed.memory
    need = gib(memory.needed_bytes)
    if memory.base_bytes > 0 and memory.cached_bytes == 0:
        need += " with no base cached"
    return f"device {index} ({placed.device.name}) needs {need} and has {gib(memory.free_bytes)}"
