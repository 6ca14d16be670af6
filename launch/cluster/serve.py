"""Runs a cluster in the foreground: Ray, the replicas, and the gateway in this process."""

import asyncio
import logging
import signal
from dataclasses import replace
from typing import Any

import uvloop
from ray.serve.handle import DeploymentHandle

from rapidmoe.coordinator.connections import Connections, raise_descriptor_limit
from rapidmoe.coordinator.http.access_log import AccessLog
from rapidmoe.coordinator.http.guard import guarded
from rapidmoe.coordinator.http.transport import HttpTransport
from rapidmoe.coordinator.tracebacks import hide_exception_messages
from rapidmoe.launch.cluster.deployment import Deployment
from rapidmoe.launch.cluster.gateway import Gateway
from rapidmoe.launch.cluster.session import cluster_hosts, joined_ray, local_ray
from rapidmoe.launch.cluster.shares import replica_share, usable_hosts
from rapidmoe.launch.commands.serve import drain_signals, log_draining, log_http_address
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.steps import LaunchOptions
from rapidmoe.launch.supervision.listener import Listener
from rapidmoe.protocols.home import expand_user
from rapidmoe.protocols.printing import counted

log = logging.getLogger(__name__)

_STATUS_POLL_S = 1.0
_CLOSE_GRACE_S = 1.0


def serve_cluster(
    options: LaunchOptions, hardware: Hardware, listener: Listener, *, replicas: int | None, address: str | None
) -> None:
    """Serves until a signal arrives. It joins the Ray cluster at `address`, or else starts one."""
    options, hardware = _with_absolute_paths(options, hardware)
    deployment = Deployment(listener.endpoint)
    with joined_ray(address) if address else local_ray(hardware):
        hosts = usable_hosts(cluster_hosts(), hardware)
        replicas = replicas or len(hosts)
        share = replica_share(hosts, replicas, hardware)
        log.info("Starting %s, each with %s.", counted(replicas, "replica"), share)
        with deployment.running(options, hardware, replicas=replicas, share=share) as handle:
            uvloop.run(_run_gateway(options, listener, deployment, handle, replicas))


def _with_absolute_paths(options: LaunchOptions, hardware: Hardware) -> tuple[LaunchOptions, Hardware]:
    """Returns the settings as they must read in a replica, which may have another working folder."""

    def if_it_exists(name: str | None) -> str | None:
        return str(expand_user(name).absolute()) if name and expand_user(name).exists() else name

    template = options.chat_template.absolute() if options.chat_template else None
    store = str(expand_user(hardware.prefix_store).absolute()) if hardware.prefix_store else None
    return (
        replace(options, model=if_it_exists(options.model), chat_template=template),
        replace(hardware, topology=if_it_exists(hardware.topology), prefix_store=store),
    )


async def _run_gateway(
    options: LaunchOptions, listener: Listener, deployment: Deployment, handle: DeploymentHandle[Any], replicas: int
) -> None:
    """Serves HTTP until a signal arrives or the replicas cannot start. After SIGTERM or SIGHUP, it drains first."""
    hide_exception_messages()
    raise_descriptor_limit()
    connections = Connections()
    gateway = Gateway(handle, connections, options.api_key_digests)
    transport = HttpTransport(AccessLog(guarded(gateway, options.web_access(listener))), listener.socket, connections)
    following = asyncio.create_task(_follow_replicas(deployment, gateway, replicas, listener.endpoint))
    draining = asyncio.create_task(_drain_on_signal(gateway, options))
    tasks = [following, draining, asyncio.create_task(transport.run()), asyncio.create_task(connections.drop_stalled())]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in ended:
            task.result()
    finally:
        for task in tasks:
            task.cancel()
        await gateway.drain(timeout_s=0)
        await transport.close(_CLOSE_GRACE_S)


async def _drain_on_signal(gateway: Gateway, options: LaunchOptions) -> None:
    """Waits for SIGTERM or SIGHUP, and then for the open requests. A second SIGTERM ends that wait."""
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    for number in drain_signals():
        loop.add_signal_handler(number, signalled.set)
    await signalled.wait()
    log_draining(options)
    draining = asyncio.create_task(gateway.drain(options.drain_timeout))
    loop.add_signal_handler(signal.SIGTERM, draining.cancel)
    await asyncio.wait([draining])


async def _follow_replicas(deployment: Deployment, gateway: Gateway, replicas: int, http_url: str) -> None:
    """Tells the log and the gateway whenever the number of running replicas changes."""
    previous = 0
    has_been_ready = False
    while True:
        running = await asyncio.to_thread(deployment.running_replicas)
        gateway.report_replicas(running)
        if running != previous:
            log.info("Running replicas: %d of %d.", running, replicas)
        if running == replicas and not has_been_ready:
            has_been_ready = True
            log.info("Ready on %s", http_url)
            log_http_address(http_url)
        previous = running
        await asyncio.sleep(_STATUS_POLL_S)
