"""Places the layers on the devices, and gives each device as many of their bases as it has room for."""

from dataclasses import dataclass

from rapidmoe.coordinator.planner.inputs import NumaMode, PlanInputs
from rapidmoe.coordinator.planner.partition import partition_layers
from rapidmoe.coordinator.planner.pools import PoolSizes
from rapidmoe.coordinator.planner.residency import cached_bytes, choose_partial_layers, spare_slot_bytes
from rapidmoe.protocols.plan import CHUNK_ROWS, STEP_ROWS, DeviceMemory
from rapidmoe.protocols.topology import DeviceInfo

# The safety margins of a GPU: one for the CUDA context, its kernels and the graphs, and one for the allocator's
# rounding and gaps, which is a fraction of the free memory up to a limit.
_CUDA_CONTEXT_BYTES = 640 << 20
_FRAGMENTATION_FRACTION = 0.03
_MAX_FRAGMENTATION_BYTES = 768 << 20

_EXPERT_ROWS = 2  # Beside its hidden states, a streamed step holds the routed experts' inputs and outputs.


@dataclass(frozen=True, kw_only=True)
class MemoryStrategy:
    """Describes one way to spend memory.

    Attributes:
        may_stream: Devices keep buffers for streamed prefill, if there is anything to stream.
        min_cached_fraction: A partly resident layer keeps this much of its bases while other layers are whole. With 0,
            the fewest layers are partial, and so the host holds the fewest bases.
    """

    may_stream: bool
    min_cached_fraction: float


@dataclass(frozen=True, kw_only=True)
class DevicePlacement:
    """Says what one device holds. `partial_layers` maps a layer to the number of its bases that are cached."""

    device: DeviceInfo
    layers: range
    partial_layers: dict[int, int]
    memory: DeviceMemory

    @property
    def host_bytes(self) -> int:
        """Returns the host memory that the device itself takes."""
        return self.memory.needed_bytes if self.device.uses_host_memory else 0


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Says what every device holds. `chunk_rows` is the most in a streamed step, or 0 if nothing is streamed."""

    devices: list[DevicePlacement]
    pools: PoolSizes
    chunk_rows: int

    @property
    def has_misses(self) -> bool:
        return any(placed.partial_layers for placed in self.devices)

    @property
    def copies_weights(self) -> bool:
        """Tells whether weights travel from the host to a device while it serves."""
        return self.chunk_rows > 0 or self.has_misses

    @property
    def overflow_bytes(self) -> int:
        """Returns the largest shortage of memory on any one device, or 0 if every device fits."""
        return max(max(placed.memory.needed_bytes - placed.memory.free_bytes, 0) for placed in self.devices)


def place_layers(
    inputs: PlanInputs, *, context: int, pools: PoolSizes, strategy: MemoryStrategy, numa: NumaMode
) -> Placement:
    """Places the layers, and keeps buffers for streamed prefill if the strategy allows it and they would be used."""
    placer = _Placer(inputs, pools, strategy.min_cached_fraction, _fixed_cached_fraction(inputs, numa))
    unstreamed = placer.place(chunk_rows=0)
    has_weights_to_stream = inputs.model.residual_bytes > 0 or unstreamed.has_misses
    has_prompts_to_stream = context > STEP_ROWS or inputs.options.stream_prefill is not None
    if strategy.may_stream and has_weights_to_stream and has_prompts_to_stream:
        return placer.place(chunk_rows=min(CHUNK_ROWS, context))
    return unstreamed


def _fixed_cached_fraction(inputs: PlanInputs, numa: NumaMode) -> float:
    """Returns the fraction of its bases that a device caches, where its free memory does not decide that.

    That is the case under `--expert-cache`, and for a device that uses the host's memory.
    """
    if inputs.options.expert_cache is not None:
        return inputs.options.expert_cache
    # Under `spread`, a device in the host's memory leaves its bases to the nodes, so that all of them work on those.
    if numa == "spread" and len(inputs.topology.nodes_with_cpus) > 1:
        return 0.0
    return 1.0


@dataclass(frozen=True)
class _Placer:
    """Holds the choices that all devices of one placement have in common."""

    inputs: PlanInputs
    pools: PoolSizes
    min_cached_fraction: float
    fixed_cached_fraction: float

    def place(self, chunk_rows: int) -> Placement:
        """Divides the layers among the devices by their whole size.

        If that leaves a device short, it also divides them by their size without bases, and keeps whichever is short by
        less. `chunk_rows` is the most tokens in a step of streamed prefill, or 0 if there is none.
        """
        model = self.inputs.model
        without_bases = tuple(self._bytes_without_bases(range(layer, layer + 1)) for layer in model.layers)
        with_bases = tuple(without_bases[layer] + model.total_base_bytes([layer]) for layer in model.layers)
        placement = self._place_by(with_bases, chunk_rows)
        if placement.overflow_bytes == 0:
            return placement
        alternative = self._place_by(without_bases, chunk_rows)
        return alternative if alternative.overflow_bytes < placement.overflow_bytes else placement

    def _place_by(self, layer_bytes: tuple[int, ...], chunk_rows: int) -> Placement:
        """Divides the layers among the devices as if they had the sizes in `layer_bytes`, and fills each device."""
        devices = self.inputs.devices
        capacities = tuple(self._capacity_bytes(device, chunk_rows) for device in devices)
        ranges = partition_layers(layer_bytes, capacities)
        return Placement(
            devices=[self._fill(device, layers, chunk_rows) for device, layers in zip(devices, ranges, strict=True)],
            pools=self.pools,
            chunk_rows=chunk_rows,
        )

    def _fill(self, device: DeviceInfo, layers: range, chunk_rows: int) -> DevicePlacement:
        """Gives a device its layers, and as many of their bases as it has room for."""
        model = self.inputs.model
        partial_layers = self._choose_partial_layers(device, layers, chunk_rows)
        memory = DeviceMemory(
            base_bytes=model.total_base_bytes(layers),
            cached_bytes=cached_bytes(model, layers, partial_layers),
            other_bytes=model.total_other_bytes(layers),
            kv_bytes=self.pools.kv_bytes(model, layers),
            state_bytes=self.pools.state_bytes(model, layers),
            slot_bytes=self._streaming_slot_bytes(chunk_rows) + spare_slot_bytes(model, partial_layers),
            buffer_bytes=self._buffer_bytes(device, chunk_rows),
            free_bytes=self.inputs.free_bytes_of(device),
        )
        return DevicePlacement(device=device, layers=layers, partial_layers=partial_layers, memory=memory)

    def _choose_partial_layers(self, device: DeviceInfo, layers: range, chunk_rows: int) -> dict[int, int]:
        """Gives the bases either a fixed fraction of their size, or all the memory that the rest leaves."""
        model = self.inputs.model
        has_fixed_fraction = self.inputs.options.expert_cache is not None or device.uses_host_memory
        if has_fixed_fraction:
            room_bytes = int(model.total_base_bytes(layers) * self.fixed_cached_fraction)
        else:
            room_bytes = self._capacity_bytes(device, chunk_rows) - self._bytes_without_bases(layers)
        return choose_partial_layers(
            model,
            layers,
            room_bytes=room_bytes,
            includes_spares=not has_fixed_fraction,
            min_cached_fraction=self.min_cached_fraction,
        )

    def _bytes_without_bases(self, layers: range) -> int:
        """Returns what some layers take even with no base cached: their other weights, KV pages and state slots."""
        model = self.inputs.model
        sequence_bytes = self.pools.kv_bytes(model, layers) + self.pools.state_bytes(model, layers)
        return model.total_other_bytes(layers) + sequence_bytes

    def _capacity_bytes(self, device: DeviceInfo, chunk_rows: int) -> int:
        """Returns the memory that a device has for its layers."""
        reserved_bytes = self._buffer_bytes(device, chunk_rows) + self._streaming_slot_bytes(chunk_rows)
        return self.inputs.free_bytes_of(device) - reserved_bytes

    def _buffer_bytes(self, device: DeviceInfo, chunk_rows: int) -> int:
        """Estimates a step's temporaries, and adds a GPU's safety margins."""
        model = self.inputs.model
        total = model.step_bytes + chunk_rows * (model.row_bytes + _EXPERT_ROWS * model.expert_row_bytes)
        if device.is_gpu:
            fragmentation_bytes = int(_FRAGMENTATION_FRACTION * self.inputs.free_bytes_of(device))
            total += _CUDA_CONTEXT_BYTES + min(fragmentation_bytes, _MAX_FRAGMENTATION_BYTES)
        return total

    def _streaming_slot_bytes(self, chunk_rows: int) -> int:
        """Returns the size of streamed prefill's two buffers for residuals. It is 0 if `chunk_rows` is 0.

        They have room for a second stage even if none is loaded, so that loading it moves nothing on a GPU.
        """
        model = self.inputs.model
        return 2 * model.group_experts * (model.residual_bytes + model.second_stage_bytes) if chunk_rows else 0
