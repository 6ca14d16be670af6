"""Defines what the gateway and the replicas send each other through Ray."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

Headers: TypeAlias = list[tuple[bytes, bytes]]  # The names are in lower case.


@dataclass(frozen=True, kw_only=True)
class Affinity:
    """Tells the router which replica a request should go to. Replicas are named by Ray's ids."""

    replica: str | None = None
    is_required: bool = False  # That replica holds a stored response, and not merely a prefix.
    avoided: frozenset[str] = frozenset()  # The servers of these have died, although Ray may not know it yet.


@dataclass(frozen=True, kw_only=True, repr=False)
class HttpRequest:
    """Holds a client's request, as a replica's server is to receive it."""

    method: str
    target: bytes  # This is the path and the query, as the client sent them.
    headers: Headers
    body: bytes


class Arrival(NamedTuple):
    """Says which replica has a request. It is that replica's first message, and its last if the server has died."""

    replica: str
    is_served: bool


class ReplyPart(NamedTuple):
    """Holds what has arrived of a reply. In a stream, that is always whole events."""

    status: int
    headers: Headers
    body: bytes
    is_last: bool
