"""Finds the API key in a request, and decides which web pages may use a server that has none.

A browser sends some POSTs to any address without asking it first, and a page whose name is made to resolve to this
machine (DNS rebinding) can read the replies too. The first shows in the `Origin` header, and the second in `Host`.
"""

import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from rapidmoe.coordinator.http.refusals import error_response
from rapidmoe.protocols.control import WebAccess

_MAX_QUOTED_CHARS = 100


def api_keys_in(request: Request) -> list[bytes]:
    """Returns what a request has in OpenAI's header for the key, and in Anthropic's."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    bearer_key = credentials if scheme.lower() == "bearer" else ""
    keys = [bearer_key, request.headers.get("x-api-key", "")]
    # Starlette decodes headers as Latin-1, so this restores the bytes that the client sent.
    return [key.encode("latin-1") for key in keys]


def guarded(app: ASGIApp, access: WebAccess | None) -> ASGIApp:
    """Lets browsers call an app. Unless `access` is None, it first checks `Host` and `Origin`."""
    # CORS allows every page, because the guard or the API key decides which may call.
    app = CORSMiddleware(app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"])
    return OriginGuard(app, access) if access else app


class OriginGuard:
    """Refuses requests with a foreign `Origin` or `Host`, as ASGI middleware.

    A server with an API key has no need of it, since no web page knows the key.
    """

    def __init__(self, app: ASGIApp, access: WebAccess) -> None:
        self._app = app
        self._allowed_origins = access.origins
        self._allowed_hosts = {*access.hosts, socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        reason = self._reason_to_refuse(request)
        if reason is None:
            await self._app(scope, receive, send)
        else:
            response = await error_response(request, HTTPException(403, reason))
            await response(scope, receive, send)

    def _reason_to_refuse(self, request: Request) -> str | None:
        """Returns the message with which to refuse a request, or None if its `Host` and `Origin` are allowed."""
        host = request.headers.get("host", "localhost").lower()
        origin = request.headers.get("origin", "").lower()
        local_address, _ = request.scope["server"] or ("", None)  # A Unix socket may have no address.
        if not self._allows_host(_hostname(f"//{host}"), local_address):
            return f"the host {host[:_MAX_QUOTED_CHARS]!r} is not allowed; name it with --allow-host, or set --api-key"
        if origin and not self._allows_origin(origin, host):
            return (
                f"the origin {origin[:_MAX_QUOTED_CHARS]!r} is not allowed; "
                "name it with --allow-origin, or set --api-key"
            )
        return None

    def _allows_host(self, hostname: str, local_address: str) -> bool:
        """Tells whether a client may call the server by this name, on a connection that reached `local_address`."""
        if _is_loopback(hostname) or hostname == "0.0.0.0" or _is_listed(hostname, self._allowed_hosts):
            return True
        # An IP address cannot be rebound, and beyond loopback it may be that of a router in front of this machine.
        return _parse_ip_address(hostname) is not None and not _is_loopback(local_address)

    def _allows_origin(self, origin: str, host: str) -> bool:
        """Tells whether a page from `origin` may call the server, which the request addresses as `host`."""
        is_own_page = origin == f"http://{host}"
        return is_own_page or _is_loopback(_hostname(origin)) or _is_listed(origin, self._allowed_origins)


def _is_listed(name: str, allowed: Collection[str]) -> bool:
    return name in allowed or "*" in allowed


def _hostname(url: str) -> str:
    """Returns a URL's host without its port or a final dot, or the empty string if it has no valid one."""
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_loopback(hostname: str) -> bool:
    address = _parse_ip_address(hostname)
    return hostname == "localhost" or (address is not None and address.is_loopback)


def _parse_ip_address(hostname: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(hostname)
    except ValueError:
        return None
