"""Gathers what the steps of a launch need to know about the host, so that none of them discovers it again."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rapidmoe.launch.hardware import topology
from rapidmoe.launch.hardware.preflight import missing_gpu_software
from rapidmoe.launch.planning import Hardware
from rapidmoe.protocols.errors import RapidMoEError
from rapidmoe.protocols.topology import DeviceInfo, Node, Topology

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class HostSurvey:
    """Describes the host at one moment, together with what the user asked of it."""

    hardware: Hardware  # These are the user's flags, but with `gpus=0` if they left it open and no GPU can be used.
    topology: Topology
    pinnable_nodes: Sequence[Node]  # A quota or `--cores` limits how many cores are used, but not which of these.
    usable_cores: int  # These are the real host's, even if a file gives the topology.

    def gpus(self) -> list[DeviceInfo]:
        """Returns the GPUs that the launch may use."""
        devices, _ = topology.choose_devices(self.topology, self.hardware.gpus, self.hardware.devices)
        return [device for device in devices if device.is_gpu]

    def refreshed(self) -> "HostSurvey":
        """Returns the host as it is now. The software is not checked again."""
        return _read_host(self.hardware)


def survey_host(hardware: Hardware) -> HostSurvey:
    """Discovers the host. GPUs that the software cannot drive are an error only if they were asked for."""
    host = _read_host(hardware)
    is_automatic = hardware.gpus is None and hardware.devices is None
    if host.gpus():
        problem = missing_gpu_software()
        if not problem:
            return host
        if not is_automatic:
            raise RapidMoEError(f"Cannot use the GPUs: {problem} --gpus 0 runs on the CPU.")
        log.warning("Running on the CPU: %s", problem)
    elif is_automatic and not host.topology.devices:
        log.info("Running on the CPU: no GPU was found.")
    else:
        return host
    return replace(host, hardware=replace(hardware, gpus=0))


def _read_host(hardware: Hardware) -> HostSurvey:
    """Reads the topology file that `hardware` names, or else discovers this host. It does not check the software."""
    if hardware.topology:
        described = hardware.host()
        return HostSurvey(
            hardware=hardware, topology=described, pinnable_nodes=described.nodes, usable_cores=topology.usable_cores()
        )
    allowed_nodes = topology.allowed_nodes()
    discovered = hardware.host(allowed_nodes)
    cores = sum(len(node.cpus) for node in discovered.nodes)
    return HostSurvey(hardware=hardware, topology=discovered, pinnable_nodes=allowed_nodes, usable_cores=cores)
