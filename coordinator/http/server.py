"""Defines the HTTP routes, and runs uvicorn inside the coordinator's event loop."""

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
from rapidmoe.coordinator.http.adapter import Adapter
from rapidmoe.coordinator.http.body import read_json
from rapidmoe.coordinator.http.exchange import Exchange, cancel_on_disconnect, json_response
from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.coordinator.http.guard import OriginGuard
from rapidmoe.coordinator.http.idle import NEXT_REQUEST_S, IdleTimeoutProtocol
from rapidmoe.coordinator.job import Job, Origin, host_of
from rapidmoe.coordinator.service import Service
from rapidmoe.protocols.control import WebAccess
from rapidmoe.protocols.errors import RequestError

_STATUS_BY_ERROR_CODE = {"bad_request": 400, "too_long": 400, "unauthorized": 401, "overloaded": 429, "internal": 500}
_UNAVAILABLE_STATUS = 503  # Every other error code has this status.
_ADAPTER_BY_PATH: dict[str, type[Adapter]] = {
    "/v1/chat/completions": openai.ChatCompletions,
    "/v1/completions": openai.Completions,
    "/v1/messages": anthropic.Messages,
}


class _EmbeddedUvicorn(uvicorn.Server):
    """Runs uvicorn without its signal handlers, because the launcher decides when the server stops."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


class _GenerationEndpoint:
    """Serves one route that generates text. It is a plain ASGI app, so that it can stream and see a disconnect."""

    def __init__(self, service: Service, connections: Connections, adapter_class: type[Adapter]) -> None:
        self.open_requests = 0
        self._service = service
        self._connections = connections
        self._adapter_class = adapter_class

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        adapter = await _read_request(request, self._adapter_class, self._service, self._connections)
        self.open_requests += 1
        try:
            exchange = Exchange(self._service, adapter, _new_job(request, adapter))
            await exchange.reply(scope, receive, send)
        finally:
            self.open_requests -= 1


class HttpServer:
    """Serves the HTTP APIs on a listening socket that the launcher has opened."""

    def __init__(
        self, service: Service, connections: Connections, listener_fd: int, web_access: WebAccess | None
    ) -> None:
        """`web_access` lists the hosts and origins that may call. It is None if the server has an API key."""
        self._service = service
        self._connections = connections
        self._listener = socket.socket(fileno=listener_fd)
        self._created_unix_s = int(time.time())
        self._generation_endpoints = {
            path: _GenerationEndpoint(service, connections, adapter_class)
            for path, adapter_class in _ADAPTER_BY_PATH.items()
        }
        self._config = uvicorn.Config(
            self._build_app(web_access),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            timeout_keep_alive=NEXT_REQUEST_S,
            proxy_headers=False,  # Any client can write X-Forwarded-For, and would then share that host's prefixes.
        )
        self._config.load()
        self._uvicorn = _EmbeddedUvicorn(self._config)
        # uvicorn gets no socket, because `run` accepts the connections, within the limits that `connections` keeps.
        self._uvicorn_task = asyncio.create_task(self._uvicorn.serve(sockets=[]))

    @property
    def busy(self) -> bool:
        """Tells whether any reply is still being generated or sent."""
        return any(endpoint.open_requests for endpoint in self._generation_endpoints.values())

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

    def _build_app(self, web_access: WebAccess | None) -> ASGIApp:
        """Returns the app with all routes. Unless `web_access` is None, it first checks `Host` and `Origin`."""
        routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in self._generation_endpoints.items()]
        routes += [
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        # CORS allows every page, because the guard or the API key decides which may call.
        app = CORSMiddleware(
            Starlette(
                routes=routes, exception_handlers={RequestError: _error_response, HTTPException: _error_response}
            ),
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
        )
        return OriginGuard(app, web_access, _error_response) if web_access else app

    async def _count_tokens(self, request: Request) -> Response:
        adapter = await _read_request(request, anthropic.Messages, self._service, self._connections)
        job = _new_job(request, adapter)
        with cancel_on_disconnect(job, request.receive):
            prompt = await self._service.tokenize(adapter.request, job)
        return json_response({"input_tokens": len(prompt.tokens)})

    async def _list_models(self, request: Request) -> Response:
        _check_api_key(request, self._service)
        return json_response({"object": "list", "data": [self._model_card()]})

    async def _get_model(self, request: Request) -> Response:
        """Describes the one model, under whatever name it is asked for."""
        _check_api_key(request, self._service)
        return json_response(self._model_card())

    async def _health(self, request: Request) -> Response:
        trouble = self._service.trouble
        if trouble:
            return json_response({"status": "unavailable", "cause": trouble}, _UNAVAILABLE_STATUS)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        _check_api_key(request, self._service)
        return Response(self._service.metrics.page(), headers={"content-type": CONTENT_TYPE_LATEST})

    def _model_card(self) -> Json:
        return openai.model_card(
            name=self._service.name, context_tokens=self._service.context, created_unix_s=self._created_unix_s
        )


def _check_api_key(request: Request, service: Service) -> None:
    """Refuses a request unless the server's key, if it has one, is in OpenAI's header or in Anthropic's."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    bearer_key = credentials if scheme.lower() == "bearer" else ""
    keys = [bearer_key, request.headers.get("x-api-key", "")]
    # Starlette decodes headers as Latin-1, so this restores the bytes that the client sent.
    service.check_key([key.encode("latin-1") for key in keys], "`Authorization: Bearer KEY` or `x-api-key`")


async def _read_request(
    request: Request, adapter_class: type[Adapter], service: Service, connections: Connections
) -> Adapter:
    """Checks a request's API key, and only then reads and translates its body."""
    _check_api_key(request, service)
    body = await read_json(request, connections)
    return adapter_class(RequestFields(body), service.name)


def _new_job(request: Request, adapter: Adapter) -> Job:
    """Returns a job for a request. Over HTTP, each pair of host and end user counts as one client."""
    origin = Origin(host=host_of(request.client), user=adapter.user)
    return Job(client=origin, origin=origin)


async def _error_response(request: Request, error: Exception) -> Response:
    """Returns the reply to a `RequestError` or an `HTTPException`, in the shape of the route's API."""
    if isinstance(error, HTTPException):
        status = error.status_code
        headers = dict(error.headers or {})
        error = RequestError("bad_request", f"{request.method} {request.url.path}: {error.detail}")
    else:
        assert isinstance(error, RequestError)
        status = _STATUS_BY_ERROR_CODE.get(error.code, _UNAVAILABLE_STATUS)
        headers = {"retry-after": "1"} if error.retryable else {}
    is_anthropic_route = request.url.path.startswith("/v1/messages")
    body = anthropic.error_body(error) if is_anthropic_route else openai.error_body(error)
    return json_response(body, status, headers)
