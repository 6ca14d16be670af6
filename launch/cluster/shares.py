"""Works out what each replica asks Ray for. Ray then decides where it runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rapidmoe.launch.planning import Hardware
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.plan import gib
from rapidmoe.protocols.printing import counted


@dataclass(frozen=True, kw_only=True)
class HostResources:
    """Holds amounts of Ray's resources: those of a host, or a replica's share of them."""

    cpus: int
    gpus: int
    memory_bytes: int

    def __str__(self) -> str:
        return f"{counted(self.cpus, 'CPU')}, {counted(self.gpus, 'GPU')} and {gib(self.memory_bytes)} of memory"

    def room_for(self, share: "HostResources") -> int:
        """Returns how many replicas with this share fit on the host."""
        room = min(self.cpus // share.cpus, self.memory_bytes // share.memory_bytes)
        return min(room, self.gpus // share.gpus) if share.gpus else room


def usable_hosts(hosts: Sequence[HostResources], hardware: Hardware) -> list[HostResources]:
    """Returns the hosts that replicas are meant for, largest first. If some have GPUs and may use them, it is those."""
    with_cpus = [host for host in hosts if host.cpus]
    with_gpus = [host for host in with_cpus if host.gpus and _requested_gpus(hardware) != 0]
    if not with_cpus:
        raise RapidMoEError("No node of the Ray cluster offers a CPU.")
    return sorted(with_gpus or with_cpus, key=lambda host: (host.gpus, host.memory_bytes), reverse=True)


def replica_share(hosts: Sequence[HostResources], replicas: int, hardware: Hardware) -> HostResources:
    """Returns what the flags ask for, and else an even share of the smallest host that is needed.

    `hosts` comes from `usable_hosts`. It raises if they cannot hold that many replicas with this share.
    """
    needed_hosts = hosts[:replicas]
    per_host = math.ceil(replicas / len(needed_hosts))
    gpus = _requested_gpus(hardware)
    if gpus is None:
        fewest_gpus = min(host.gpus for host in needed_hosts)
        gpus = max(fewest_gpus // per_host, 1) if fewest_gpus else 0
    share = HostResources(
        cpus=hardware.cores or max(min(host.cpus for host in needed_hosts) // per_host, 1),
        gpus=gpus,
        memory_bytes=hardware.memory or max(min(host.memory_bytes for host in needed_hosts) // per_host, 1),
    )
    room = sum(host.room_for(share) for host in hosts)
    if room < replicas:
        offers = "; ".join(map(str, hosts))
        raise RapidMoEError(
            f"The cluster has room for {counted(room, 'replica')} of {share}, and not for {replicas}. Its hosts offer "
            f"{offers}. Lower --replicas, or a replica's --gpus, --cores or --memory."
        )
    return share


def _requested_gpus(hardware: Hardware) -> int | None:
    """Returns how many GPUs the flags give a replica, or None if they leave that open."""
    if hardware.devices is None:
        return hardware.gpus
    return len(set(hardware.devices) - {"cpu"})
