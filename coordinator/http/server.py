"""The routes, and uvicorn inside the coordinator's event loop."""

import asyncio
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rapidmoe.coordinator.connections import Connections
from rapidmoe.coordinator.http import anthropic, openai
from rapidmoe.coordinator.http.body import read_json
from rapidmoe.coordinator.http.dialect import Dialect, Fields
from rapidmoe.coordinator.http.exchange import Exchange, cancelled_on_departure, json_response
from rapidmoe.coordinator.http.guard import Guard
from rapidmoe.coordinator.http.idle import NEXT_REQUEST_S, TimedProtocol
from rapidmoe.coordinator.job import Job, Origin, host_of
from rapidmoe.coordinator.service import Service
from rapidmoe.protocols.control import WebAccess
from rapidmoe.protocols.errors import RequestError

_STATUSES = {"bad_request": 400, "too_long": 400, "unauthorized": 401, "overloaded": 429, "internal": 500}
_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": openai.Chat,
    "/v1/completions": openai.Text,
    "/v1/messages": anthropic.Messages,
}


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the launcher decides when to stop


class _Generating:
    """The endpoint of one dialect."""

    def __init__(self, service: Service, connections: Connections, dialect: type[Dialect]) -> None:
        self.open = 0
        self._service = service
        self._connections = connections
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect, job = await _read(self._service, self._connections, Request(scope, receive), self._dialect)
        self.open += 1
        try:
            await Exchange(self._service, dialect, job).reply(scope, receive, send)
        finally:
            self.open -= 1


class HttpServer:
    def __init__(
        self, service: Service, connections: Connections, listener_fd: int, web_access: WebAccess | None
    ) -> None:
        """Without `web_access`, any page may call, as it has to know the key."""
        self._service = service
        self._connections = connections
        self._listener = socket.socket(fileno=listener_fd)
        self._created = int(time.time())
        self._generating = {path: _Generating(service, connections, dialect) for path, dialect in _DIALECTS.items()}
        routes = [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in self._generating.items()),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        app: ASGIApp = CORSMiddleware(
            Starlette(routes=routes, exception_handlers={RequestError: _refuse, HTTPException: _refuse}),
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
        )
        if web_access:
            app = Guard(app, web_access, _refuse)
        self._config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            timeout_keep_alive=NEXT_REQUEST_S,
            proxy_headers=False,  # Any client can write X-Forwarded-For, and would then share that host's prefixes.
        )
        self._config.load()
        self._server = _Uvicorn(self._config)
        self._serving = asyncio.create_task(self._server.serve(sockets=[]))

    @property
    def busy(self) -> bool:
        return any(endpoint.open for endpoint in self._generating.values())

    async def run(self) -> None:
        await self._connections.accept(
            self._listener, lambda: TimedProtocol(self._config, self._server.server_state, app_state={})
        )

    async def close(self, grace_s: float) -> None:
        """Give the last replies time to leave."""
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._serving

    async def _count_tokens(self, request: Request) -> Response:
        dialect, job = await _read(self._service, self._connections, request, anthropic.Messages)
        with cancelled_on_departure(job, request.receive):
            prompt = await self._service.tokenize(dialect.request, job)
        return json_response({"input_tokens": len(prompt.tokens)})

    async def _models(self, request: Request) -> Response:
        _check_key(self._service, request)
        status = self._service.status()
        card = openai.model_card(status.model, status.context, self._created)
        return json_response(card if request.path_params else {"object": "list", "data": [card]})

    async def _health(self, request: Request) -> Response:
        if trouble := self._service.status().trouble:
            return json_response({"status": "unavailable", "cause": trouble}, 503)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        _check_key(self._service, request)
        return Response(self._service.metrics.page(), headers={"content-type": CONTENT_TYPE_LATEST})


def _check_key(service: Service, request: Request) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    keys = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    service.check_key([key.encode("latin-1") for key in keys], "`Authorization: Bearer KEY` or `x-api-key`")


async def _read(
    service: Service, connections: Connections, request: Request, kind: type[Dialect]
) -> tuple[Dialect, Job]:
    _check_key(service, request)
    dialect = kind(Fields(await read_json(request, connections)), service.name)
    origin = Origin(host=host_of(request.client), user=dialect.user)
    return dialect, Job(client=origin, origin=origin)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, headers = error.status_code, dict(error.headers or {})
        error = RequestError("bad_request", f"{request.method} {request.url.path}: {error.detail}")
    else:
        assert isinstance(error, RequestError)
        status, headers = _STATUSES.get(error.code, 503), {"retry-after": "1"} if error.retryable else {}
    api = anthropic if request.url.path.startswith("/v1/messages") else openai
    return json_response(api.error_body(error), status, headers)
