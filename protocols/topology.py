"""Describes a host's hardware, which is either discovered or read from a file."""

from typing import Annotated

from msgspec import Meta, Struct

_Index = Annotated[int, Meta(ge=0, le=4095)]
_Bytes = Annotated[int, Meta(ge=1)]


class Node(Struct, frozen=True, forbid_unknown_fields=True):
    """Describes a NUMA node.

    Attributes:
        cpus: The CPUs that this launch may use, one for each physical core.
        read_bytes_per_s: Its memory's peak bandwidth, if that is known.
    """

    id: _Index
    cpus: tuple[_Index, ...]
    memory_bytes: Annotated[int, Meta(ge=0)]
    read_bytes_per_s: _Bytes | None = None


class DeviceInfo(Struct, frozen=True, forbid_unknown_fields=True):
    """Describes a device on which a GPU worker can run.

    Attributes:
        node: The nearest NUMA node.
        free_bytes: Its own free memory, or None if it uses the host's.
        read_bytes_per_s: Its memory's peak bandwidth, if that is known.
    """

    name: Annotated[str, Meta(pattern=r"^(cpu|cuda:\d+)$")]
    node: _Index
    free_bytes: _Bytes | None = None
    read_bytes_per_s: _Bytes | None = None

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    @property
    def uses_host_memory(self) -> bool:
        return self.free_bytes is None


class Topology(Struct, frozen=True, forbid_unknown_fields=True):
    """Describes a host: its NUMA nodes, its free memory, and the devices that `--gpus` counts."""

    nodes: tuple[Node, ...]
    free_bytes: _Bytes
    devices: tuple[DeviceInfo, ...] = ()

    def __post_init__(self) -> None:
        node_ids = {node.id for node in self.nodes}
        if len(node_ids) < len(self.nodes) or not self.nodes_with_cpus:
            raise ValueError("the nodes must have distinct ids, and one of them a CPU")
        names = [device.name for device in self.devices]
        for device in self.devices:
            if device.is_gpu and (names.count(device.name) > 1 or device.uses_host_memory):
                raise ValueError(f"the device {device.name} must be listed once, with its free_bytes")
            if device.node not in node_ids:
                raise ValueError(f"the device {device.name} is on node {device.node}, which is not listed")

    @property
    def nodes_with_cpus(self) -> list[Node]:
        return [node for node in self.nodes if node.cpus]
