"""Tells the processes of a cluster's replica which replica they belong to."""

import os

_VARIABLE = "RAPIDMOE_REPLICA_ID"


def become_replica(replica: str) -> None:
    """Makes this process, and those that it starts, part of a replica."""
    os.environ[_VARIABLE] = replica


def replica_id() -> str:
    """Returns Ray's id of the replica, or the empty string outside a cluster."""
    return os.environ.get(_VARIABLE, "")


def log_prefix() -> str:
    """Returns what the lines of a replica's log begin with, or the empty string outside a cluster."""
    return f"replica {replica_id()}: " if replica_id() else ""
