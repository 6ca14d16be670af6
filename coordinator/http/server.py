"""The routes, and uvicorn inside the coordinator's event loop."""

import asyncio
import json
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rapidmoe.coordinator.engine import Job
from rapidmoe.coordinator.http import anthropic, openai
from rapidmoe.coordinator.http.dialect import Dialect, Fields, Json
from rapidmoe.coordinator.http.exchange import Exchange, json_response
from rapidmoe.coordinator.service import Service
from rapidmoe.protocols.api import MAX_FRAME_BYTES
from rapidmoe.protocols.errors import RequestError

_BODY_TIMEOUT_S = 60
_IDLE_CONNECTION_S = 75  # longer than clients keep theirs, or one may send just as we close
_LOCAL_ORIGINS = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"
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

    def __init__(self, service: Service, dialect: type[Dialect]) -> None:
        self.open = 0
        self._service, self._dialect = service, dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect, job = await _read(self._service, Request(scope, receive), self._dialect)
        self.open += 1
        try:
            await Exchange(self._service, dialect, job).reply(scope, receive, send)
        finally:
            self.open -= 1


class HttpServer:
    def __init__(self, service: Service, listener_fd: int, any_origin: bool) -> None:
        self._service, self._listener = service, socket.socket(fileno=listener_fd)
        self._created = int(time.time())
        self._generating = {path: _Generating(service, dialect) for path, dialect in _DIALECTS.items()}
        routes = [
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in self._generating.items()),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        app = CORSMiddleware(
            Starlette(routes=routes, exception_handlers={RequestError: _refuse, HTTPException: _refuse}),
            allow_origin_regex=".*" if any_origin else _LOCAL_ORIGINS,
            allow_methods=["*"],
            allow_headers=["*"],
        )
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, log_level="error", timeout_keep_alive=_IDLE_CONNECTION_S
        )
        self._server = _Uvicorn(config)
        self._serving = asyncio.create_task(self._server.serve([self._listener]))

    @property
    def busy(self) -> bool:
        return any(endpoint.open for endpoint in self._generating.values())

    async def run(self) -> None:
        await asyncio.shield(self._serving)

    async def close(self, grace_s: float) -> None:
        """Give the last replies time to leave."""
        self._server.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._serving

    async def _count_tokens(self, request: Request) -> Response:
        dialect, job = await _read(self._service, request, anthropic.Messages)
        return json_response({"input_tokens": len((await self._service.tokenize(dialect.request, job)).tokens)})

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
    keys = token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    service.check_key([key.encode("latin-1") for key in keys], "`Authorization: Bearer KEY` or `x-api-key`")


async def _read(service: Service, request: Request, kind: type[Dialect]) -> tuple[Dialect, Job]:
    _check_key(service, request)
    try:
        fields = _parse((await _body(request)).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise RequestError("bad_request", f"the body must be a JSON object in UTF-8: {error}") from None
    dialect = kind(Fields(fields), service.name)
    return dialect, Job((request.client.host if request.client else None, dialect.user))


def _parse(text: str) -> Json:
    try:
        return msgspec.json.decode(text, type=Json)
    except msgspec.DecodeError:  # JavaScript leaves half a surrogate pair when it cuts a string short
        mended = json.dumps(json.loads(text), ensure_ascii=False).encode(errors="replace")
        return msgspec.json.decode(mended, type=Json)


async def _body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            async for piece in request.stream():
                body += piece
                if max(len(body), int(request.headers.get("content-length", 0))) > MAX_FRAME_BYTES:
                    raise HTTPException(413, f"a body may have {MAX_FRAME_BYTES} bytes at most")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    return body


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, headers = error.status_code, dict(error.headers or {})
        error = RequestError("bad_request", f"{request.method} {request.url.path}: {error.detail}")
    else:
        assert isinstance(error, RequestError)
        status, headers = _STATUSES.get(error.code, 503), {"retry-after": "1"} if error.retryable else {}
    api = anthropic if request.url.path.startswith("/v1/messages") else openai
    return json_response(api.error_body(error), status, headers)
