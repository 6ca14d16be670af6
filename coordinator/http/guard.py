"""Decides which web pages may use the server.

A browser sends some POSTs to any address without asking it first, and a page whose name is made to resolve to this
machine (DNS rebinding) can read the replies too. The first shows in the `Origin` header, and the second in `Host`.
"""

import ipaddress
import socket
from collections.abc import Awaitable, Callable, Collection
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from rapidmoe.protocols.control import WebAccess


class Guard:
    """Refuses foreign origins and hosts. A server with a key has no need of it, as no page knows the key."""

    def __init__(
        self, app: ASGIApp, access: WebAccess, refuse: Callable[[Request, Exception], Awaitable[Response]]
    ) -> None:
        self._app = app
        self._origins = access.origins
        self._hosts = {*access.hosts, socket.gethostname().lower()}
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        app = self._app
        if cause := self._objection(request):
            app = await self._refuse(request, HTTPException(403, cause))
        await app(scope, receive, send)

    def _objection(self, request: Request) -> str | None:
        host = request.headers.get("host", "localhost").lower()
        origin = request.headers.get("origin", "").lower()
        if not self._is_ours(_name_in(f"//{host}"), local_address=request.scope["server"][0]):
            return f"the host {host[:100]!r} is not allowed; name it with --allow-host, or set --api-key"
        if not origin or origin == f"http://{host}" or _is_loopback(_name_in(origin)) or _lists(self._origins, origin):
            return None
        return f"the origin {origin[:100]!r} is not allowed; name it with --allow-origin, or set --api-key"

    def _is_ours(self, name: str, local_address: str) -> bool:
        """An address cannot be rebound, and beyond loopback it may be that of a router in front of this machine."""
        if _is_loopback(name) or name == "0.0.0.0" or _lists(self._hosts, name):
            return True
        return _address(name) is not None and not _is_loopback(local_address)


def _lists(allowed: Collection[str], name: str) -> bool:
    return name in allowed or "*" in allowed


def _name_in(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return name == "localhost" or (address is not None and address.is_loopback)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
