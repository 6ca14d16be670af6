"""Starts Ray on this host or joins a running cluster, and leaves nothing of ours behind."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryDirectory

import psutil
import ray
from ray import serve

from rapidmoe.launch.cluster.ray_patches import without_api_server
from rapidmoe.launch.cluster.shares import HostResources
from rapidmoe.launch.hardware.survey import survey_host
from rapidmoe.launch.planning import Hardware
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 512 << 20  # Only large request bodies pass through it. Ray would take 30% of the host's memory.
_CONNECT_TIMEOUT_S = 5
_EXIT_TIMEOUT_S = 5


@contextmanager
def local_ray(hardware: Hardware) -> Iterator[None]:
    """Runs a Ray cluster of this host alone, on loopback, with the cores, GPUs and memory that a launch could use."""
    host = survey_host(Hardware(topology=hardware.topology, gpus=0 if hardware.gpus == 0 else None))
    with ExitStack() as stack:
        # A Unix socket's path has at most 107 bytes, and Ray's would not fit below a long TMPDIR.
        folder = stack.enter_context(TemporaryDirectory(prefix="rapidmoe-ray-", dir="/tmp", ignore_cleanup_errors=True))
        os.environ["XDG_RUNTIME_DIR"] = folder  # The sockets of a replica that was killed then go with the folder.
        stack.callback(_end_local_ray)
        with without_api_server():
            ray.init(
                address="local",
                num_cpus=sum(len(node.cpus) for node in host.topology.nodes),
                num_gpus=len(host.gpus()),
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_config=_logging_config(),
                _memory=max(host.topology.free_bytes - _OBJECT_STORE_BYTES, 1),
                _temp_dir=folder,
            )
        log.info("Started Ray on loopback. Its own logs are in %s until the cluster stops.", folder)
        yield


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    """Connects to a running cluster, of which this host must be a node."""
    if address != "auto":
        _require_listener(address)
    try:
        ray.init(address=address, logging_config=_logging_config())
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise RapidMoEError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        status = serve.status()
        if not status.applications and not status.proxies:  # Nobody else uses Ray Serve's controller.
            serve.shutdown()
        ray.shutdown()


def cluster_hosts() -> list[HostResources]:
    """Returns what each live node offers, whether or not that is in use."""
    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [
        HostResources(
            cpus=int(offer.get("CPU", 0)), gpus=int(offer.get("GPU", 0)), memory_bytes=int(offer.get("memory", 0))
        )
        for offer in offers
    ]


def _logging_config() -> ray.LoggingConfig:
    """Leaves only Ray's errors in the log. Ray then also passes the replicas' lines on without its coloured prefix."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    return ray.LoggingConfig(log_level="ERROR")


def _require_listener(address: str) -> None:
    """Raises if nothing listens at the address. Ray itself would go on trying for many minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal():
        raise RapidMoEError(
            f"--address must be auto, or the HOST:PORT that `ray start --head` printed, not {address!r}."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError) as error:
        raise RapidMoEError(f"Cannot join the Ray cluster at {address}: {error}.") from None


def _end_local_ray() -> None:
    """Stops Ray, and waits for all that it has started. Ray itself waits only for its direct children."""
    descendants = psutil.Process().children(recursive=True)
    ray.shutdown()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=_EXIT_TIMEOUT_S)
