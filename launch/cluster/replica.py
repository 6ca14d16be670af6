"""Defines the actor that Ray Serve runs for each replica."""

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace

import ray
from ray import serve

from rapidmoe.launch.cluster.messages import Affinity, Arrival, HttpRequest, ReplyPart
from rapidmoe.launch.cluster.ray_patches import keep_replica_port_on_loopback
from rapidmoe.launch.cluster.relay import relay
from rapidmoe.launch.cluster.shares import HostResources
from rapidmoe.launch.hardware.topology import usable_cores
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.server import Server
from rapidmoe.launch.steps import LaunchOptions
from rapidmoe.process.replica_id import become_replica, log_prefix, replica_id
from rapidmoe.protocols.endpoint import private_endpoint
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger("rapidmoe")

FAILURE_MARK = "A replica cannot start: "  # The gateway finds the cause by this, in the traceback that Ray reports.
# Passing a part of a stream through Ray takes over a millisecond of CPU time, so a replica's streams share a rate.
_PARTS_PER_S = 25
_MAX_PART_INTERVAL_S = 0.2


class Replica:
    """Runs a whole `Server` on its share of a host, and relays requests to that server's private HTTP socket."""

    def __init__(self, options: LaunchOptions, hardware: Hardware, share: HostResources) -> None:
        self._server: Server | None = None
        self._open_requests = 0
        keep_replica_port_on_loopback()
        become_replica(serve.get_replica_context().replica_id.unique_id)
        _set_up_log(options.log_level)
        try:
            http_endpoint = private_endpoint()
            self._socket_path = http_endpoint.removeprefix("ipc://")
            self._server = Server.from_options(replace(options, http=http_endpoint), _within(share, hardware))
            self._server.start()
        except (RapidMoEError, OSError) as error:
            log.error("Cannot start: %s", error)
            raise RapidMoEError(f"{FAILURE_MARK}{error}") from None

    def __del__(self) -> None:
        """Stops the server. Ray Serve calls this once the replica's requests have ended."""
        if self._server:
            self._server.stop(drain=False)
            if self._server.failure:
                log.error("Failed: %s", self._server.failure)

    def check_health(self) -> None:
        """Raises if the server has failed, so that Ray Serve replaces this replica."""
        if self._server and self._server.failure:
            raise RapidMoEError(str(self._server.failure))

    async def forward(self, affinity: Affinity, request: HttpRequest) -> AsyncIterator[Arrival | ReplyPart]:
        """Yields an `Arrival` and then the reply. Cancelling it cancels the request. `affinity` is for the router."""
        if not self._server or self._server.failure:
            yield Arrival(replica=replica_id(), is_served=False)
            return
        yield Arrival(replica=replica_id(), is_served=True)
        self._open_requests += 1
        try:
            async with aclosing(relay(request, self._socket_path, interval_s=self._part_interval_s)) as parts:
                async for part in parts:
                    yield part
        finally:
            self._open_requests -= 1

    async def fetch(self, request: HttpRequest) -> tuple[str, ReplyPart]:
        """Returns this replica's id, and its whole reply to a request that is not streamed."""
        (whole,) = [part async for part in relay(request, self._socket_path, interval_s=self._part_interval_s)]
        return replica_id(), whole

    def _part_interval_s(self) -> float:
        return min(self._open_requests / _PARTS_PER_S, _MAX_PART_INTERVAL_S)


def _set_up_log(level: str | None) -> None:
    """Logs to stderr, as the server's processes do. Ray passes that on to the gateway."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{log_prefix()}%(message)s"))
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False


def _within(share: HostResources, hardware: Hardware) -> Hardware:
    """Limits a launch to what Ray has given it. Ray has already hidden the other GPUs, but it only counts CPUs."""
    node_id = ray.get_runtime_context().get_node_id()
    (host_cpus,) = (node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == node_id)
    # Ray usually counts hardware threads, and a launch counts physical cores.
    cores = min(share.cpus, max(int(usable_cores() * share.cpus / host_cpus), 1))
    return replace(hardware, gpus=share.gpus, cores=hardware.cores or cores, memory=share.memory_bytes)
