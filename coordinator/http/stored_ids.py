"""Makes the ids of stored responses and their items. In a cluster, an id also names the replica that holds it."""

import re
import secrets

from rapidmoe.process.replica_id import replica_id


def new_id(prefix: str) -> str:
    return f"{prefix}_{replica_id()}{secrets.token_hex(16)}"


def holder_of(stored_id: str) -> str | None:
    """Returns the replica whose `new_id` made an id, or None if the id has another form."""
    match = re.fullmatch(r"[a-z]+_(?P<replica>[a-z0-9]{1,32})[0-9a-f]{32}", stored_id)
    return match["replica"] if match else None
