"""Runs an ASGI app under uvicorn, inside the caller's event loop and on a socket that is already listening."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from rapidmoe.coordinator.connections import Connections
from rapidmoe.coordinator.http.idle import NEXT_REQUEST_S, IdleTimeoutProtocol


class _EmbeddedUvicorn(uvicorn.Server):
    """Runs uvicorn without its signal handlers, because the launcher decides when the server stops."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class HttpTransport:
    """Accepts HTTP connections within the limits that `connections` keeps, and passes their requests to an app."""

    def __init__(self, app: ASGIApp, listener: socket.socket, connections: Connections) -> None:
        self._listener = listener
        self._connections = connections
        self._config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            timeout_keep_alive=NEXT_REQUEST_S,
            # Over TCP, any client could write X-Forwarded-For, and would then share that host's prefixes. Only the
            # server's own user can connect to a Unix socket, so a proxy there is believed.
            proxy_headers=listener.family == socket.AF_UNIX,
            forwarded_allow_ips="*",
        )
        self._config.load()
        self._uvicorn = _EmbeddedUvicorn(self._config)
        # uvicorn gets no socket, because `run` accepts the connections.
        self._uvicorn_task = asyncio.create_task(self._uvicorn.serve(sockets=[]))

    async def run(self) -> None:
        """Accepts connections until it is cancelled."""

        def new_protocol() -> IdleTimeoutProtocol:
            return IdleTimeoutProtocol(self._config, self._uvicorn.server_state, app_state={})

        await self._connections.accept(self._listener, new_protocol)

    async def close(self, grace_s: float) -> None:
        """Gives the last replies `grace_s` to leave, and then drops the connections that remain."""
        self._uvicorn.should_exit = True
        await asyncio.wait([self._uvicorn_task], timeout=grace_s)
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()
        await self._uvicorn_task
