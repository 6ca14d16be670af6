"""Describes the replicas to Ray Serve, reads their state back, and removes them."""

import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ApplicationStatus, LoggingConfig

from rapidmoe.coordinator.service import MAX_OPEN_REQUESTS
from rapidmoe.launch.cluster.replica import FAILURE_MARK, Replica
from rapidmoe.launch.cluster.router import AffinityRouter
from rapidmoe.launch.cluster.shares import HostResources
from rapidmoe.launch.planning import Hardware
from rapidmoe.launch.steps import LaunchOptions
from rapidmoe.protocols.errors import RapidMoEError

log = logging.getLogger(__name__)

_STOP_TIMEOUT_S = 15  # This leaves a replica the time to write its prefix store.
# Ray Serve would log a traceback for each failure, which the replica or the gateway reports in a line.
_QUIET = LoggingConfig(log_level="CRITICAL", enable_access_log=False)


class Deployment:
    """Stands for one cluster's application in Ray Serve.

    Its name comes from the gateway's address. So a cluster replaces the replicas that a killed gateway has left there,
    and leaves alone those of every other.
    """

    def __init__(self, http_endpoint: str) -> None:
        self._name = re.sub(r"\W+", "-", f"rapidmoe {socket.gethostname()} {http_endpoint}")

    @contextmanager
    def running(
        self, options: LaunchOptions, hardware: Hardware, *, replicas: int, share: HostResources
    ) -> Iterator[DeploymentHandle[Any]]:
        """Has Ray start the replicas, and yields their handle without waiting for them."""
        deployment = serve.deployment(
            Replica,
            num_replicas=replicas,
            ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus, "memory": share.memory_bytes},
            request_router_config=RequestRouterConfig(request_router_class=AffinityRouter),  # type: ignore[arg-type]
            # A full server refuses a request at once, and Ray should not make it wait instead.
            max_ongoing_requests=2 * MAX_OPEN_REQUESTS,
            max_queued_requests=MAX_OPEN_REQUESTS * replicas,
            max_constructor_retry_count=1,  # This holds until one replica has started. After that, Ray never gives up.
            health_check_period_s=1,
            health_check_timeout_s=10,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=_STOP_TIMEOUT_S,
            logging_config=_QUIET,
        )
        application = deployment.bind(replace(options, log_level=options.effective_log_level), hardware, share)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        serve.delete(self._name)
        try:
            target = serve.RunTarget(application, name=self._name, route_prefix=None)
            (handle,) = serve.run_many([target], wait_for_applications_running=False)
            yield handle
        finally:
            log.info("Stopping the replicas. One that is still loading takes %d s.", _STOP_TIMEOUT_S)
            serve.delete(self._name)

    def running_replicas(self) -> int:
        """Counts the replicas that Ray routes to. Raises if Ray has given up on starting them."""
        application = serve.status().applications.get(self._name)
        if application is None:
            raise RapidMoEError("The replicas were removed from Ray Serve.")
        deployments = application.deployments.values()
        if application.status == ApplicationStatus.DEPLOY_FAILED:
            report = "".join(deployment.message for deployment in deployments) or application.message
            _, mark, cause = report.rpartition(FAILURE_MARK)
            raise RapidMoEError(f"{mark}{cause}".strip())
        if any("to be scheduled" in deployment.message for deployment in deployments):
            log.warning("A replica is waiting for a host with room for it. `ray status` shows what is in use.")
        counts = [count for deployment in deployments for count in deployment.replica_states.items()]
        return sum(replicas for state, replicas in counts if state == "RUNNING")
