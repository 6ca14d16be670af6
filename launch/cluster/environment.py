"""Replaces those of Ray's defaults that are unsafe or wrong here. This must happen before Ray is imported."""

import os
import secrets

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",  # Ray would fold the replicas' request lines, since they differ only in their numbers.
    # Each of these would give the replicas a second way in, which listens on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "0",
}
_FOR_A_LOCAL_CLUSTER = {
    # Despite its name, this applies to Linux too. Without it, Ray swaps 127.0.0.1 for the host's public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # Whoever can call Ray can run code, and every user of the host can reach loopback.
    "RAY_memory_monitor_refresh_ms": "0",  # A plan may fill the host's memory, at which Ray would kill the replica.
    # Without the dashboard, nothing reads Ray's own metrics or its records of tasks.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",  # The controller shares its cores with the replicas.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray Serve warns of its own use of Ray.
    "RAY_worker_niceness": "0",  # A replica would otherwise give way to every other program.
}


def set_ray_variables(*, is_local: bool) -> None:
    """Sets the variables for a cluster that this process starts, or else for one that it joins."""
    os.environ.update(_ALWAYS)
    if is_local:
        os.environ.update(_FOR_A_LOCAL_CLUSTER)
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
