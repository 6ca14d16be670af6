"""A host's hardware, as data: discovered, or read from a file."""

from typing import Annotated

from msgspec import Meta, Struct

_Index = Annotated[int, Meta(ge=0, le=4095)]
_Bytes = Annotated[int, Meta(ge=1)]


class Node(Struct, frozen=True, forbid_unknown_fields=True):
    id: _Index
    cpus: tuple[_Index, ...]  # those that we may use, one a physical core
    memory_bytes: Annotated[int, Meta(ge=0)]
    read_bytes_per_s: _Bytes | None = None  # its memory's peak, if that is known


class DeviceInfo(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^(cpu|cuda:\d+)$")]
    node: _Index  # the nearest
    free_bytes: _Bytes | None = None  # None: it uses the host's memory
    read_bytes_per_s: _Bytes | None = None


class Topology(Struct, frozen=True, forbid_unknown_fields=True):
    nodes: tuple[Node, ...]
    free_bytes: _Bytes
    devices: tuple[DeviceInfo, ...] = ()  # what `--gpus` counts

    def __post_init__(self) -> None:
        ids = {node.id for node in self.nodes}
        if len(ids) < len(self.nodes) or not any(node.cpus for node in self.nodes):
            raise ValueError("the nodes must have distinct ids, and one of them a CPU")
        for device in self.devices:
            twice = sum(other.name == device.name for other in self.devices) > 1
            if device.name != "cpu" and (twice or device.free_bytes is None):
                raise ValueError(f"the device {device.name} must be listed once, with its free_bytes")
            if device.node not in ids:
                raise ValueError(f"the device {device.name} is on node {device.node}, which is not listed")
