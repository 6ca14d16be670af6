"""Defines the HTTP routes."""

import socket
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeAlias

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rapidmoe.coordinator.connections import Connections
from rapidmoe.coordinator.http import anthropic, openai, tokenizer_routes
from rapidmoe.coordinator.http.access_log import AccessLog, log_entry
from rapidmoe.coordinator.http.adapter import UNAVAILABLE_STATUS, Adapter
from rapidmoe.coordinator.http.body import read_json
from rapidmoe.coordinator.http.exchange import Exchange, cancel_on_disconnect, json_response
from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.coordinator.http.guard import api_keys_in, guarded
from rapidmoe.coordinator.http.refusals import REFUSALS, error_response
from rapidmoe.coordinator.http.responses import Responses
from rapidmoe.coordinator.http.responses_routes import StoredResponseRoutes
from rapidmoe.coordinator.http.responses_store import ResponseStore
from rapidmoe.coordinator.http.transport import HttpTransport
from rapidmoe.coordinator.job import Job, Origin, host_of
from rapidmoe.coordinator.service import Service
from rapidmoe.coordinator.web.app import WebPage
from rapidmoe.coordinator.web.report import ServerReport, report_on
from rapidmoe.protocols.control import WebAccess

_ADAPTER_BY_PATH: dict[str, type[Adapter]] = {
    "/v1/chat/completions": openai.ChatCompletions,
    "/v1/completions": openai.Completions,
    "/v1/messages": anthropic.Messages,
}

_NewAdapter: TypeAlias = Callable[[Request, RequestFields], Adapter]


class _GenerationEndpoint:
    """Serves one route that generates text. It is a plain ASGI app, so that it can stream and see a disconnect."""

    def __init__(self, service: Service, connections: Connections, new_adapter: _NewAdapter) -> None:
        self.open_requests = 0
        self._service = service
        self._connections = connections
        self._new_adapter = new_adapter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        fields = await _read_fields(request, self._service, self._connections)
        adapter = self._new_adapter(request, fields)
        self.open_requests += 1
        try:
            exchange = Exchange(self._service, adapter, _new_job(request, adapter.user))
            with fields.errors_in_client_terms():
                await exchange.reply(scope, receive, send)
        finally:
            self.open_requests -= 1


class HttpServer(HttpTransport):
    """Serves the HTTP APIs and the web page on a listening socket that the launcher has opened."""

    def __init__(
        self, service: Service, connections: Connections, listener_fd: int, web_access: WebAccess | None
    ) -> None:
        """`web_access` lists the hosts and origins that may call. It is None if the server has an API key."""
        self._service = service
        self._created_unix_s = int(time.time())
        self._response_store = ResponseStore()
        self._generation_endpoints = {
            path: _GenerationEndpoint(service, connections, partial(self._new_adapter, adapter_class))
            for path, adapter_class in _ADAPTER_BY_PATH.items()
        }
        self._generation_endpoints["/v1/responses"] = _GenerationEndpoint(
            service, connections, self._new_responses_adapter
        )
        app = AccessLog(self._build_app(web_access))
        super().__init__(app, socket.socket(fileno=listener_fd), connections)

    @property
    def busy(self) -> bool:
        """Tells whether any reply is still being generated or sent."""
        return any(endpoint.open_requests for endpoint in self._generation_endpoints.values())

    def _build_app(self, web_access: WebAccess | None) -> ASGIApp:
        """Returns the app with all routes. Unless `web_access` is None, it first checks `Host` and `Origin`."""
        routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in self._generation_endpoints.items()]
        routes += [Route(path, self._use_tokenizer, methods=["POST"]) for path in tokenizer_routes.READER_BY_PATH]
        web_page = WebPage(self._report_to_web_page, self._service.closed)
        routes += [Route(path, web_page, methods=["GET"]) for path in web_page.paths]
        routes += [
            Route("/tokenizer_info", self._tokenizer_info),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/responses/input_tokens", self._count_response_tokens, methods=["POST"]),
            *StoredResponseRoutes(self._response_store, self._response_owner).routes(),
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
        ]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(REFUSALS, error_response))
        return guarded(app, web_access)

    def _new_adapter(self, adapter_class: type[Adapter], request: Request, fields: RequestFields) -> Adapter:
        return adapter_class(fields, self._service.name)

    def _new_responses_adapter(self, request: Request, fields: RequestFields) -> Adapter:
        return Responses(fields, self._service.name, store=self._response_store, owner=self._response_owner(request))

    def _response_owner(self, request: Request) -> Hashable:
        """Checks a request's API key, and returns whose stored responses it may see."""
        _check_api_key(request, self._service)
        return Origin(host=host_of(request.client), key_digest=request.state.key_digest)

    async def _count_tokens(self, request: Request) -> Response:
        token_count = await self._count_prompt_tokens(request, partial(self._new_adapter, anthropic.Messages))
        return json_response({"input_tokens": token_count})

    async def _count_response_tokens(self, request: Request) -> Response:
        token_count = await self._count_prompt_tokens(request, self._new_responses_adapter)
        return json_response({"object": "response.input_tokens", "input_tokens": token_count})

    async def _count_prompt_tokens(self, request: Request, new_adapter: _NewAdapter) -> int:
        fields = await _read_fields(request, self._service, self._connections)
        adapter = new_adapter(request, fields)
        job = _new_job(request, adapter.user)
        with cancel_on_disconnect(job, request.receive), fields.errors_in_client_terms():
            return await self._service.count_tokens(adapter.request, job)

    async def _use_tokenizer(self, request: Request) -> Response:
        """Serves any of the routes that convert between text, conversations and tokens."""
        fields = await _read_fields(request, self._service, self._connections)
        job = _new_job(request, fields.take_user("user", "safety_identifier"))
        caller = tokenizer_routes.Caller(self._service.context, partial(self._service.written_calls, job=job))
        write_reply = tokenizer_routes.READER_BY_PATH[request.scope["path"]](fields, caller)
        with cancel_on_disconnect(job, request.receive), fields.errors_in_client_terms():
            return Response(await self._service.use_tokenizer(write_reply, job), media_type="application/json")

    async def _tokenizer_info(self, request: Request) -> Response:
        _check_api_key(request, self._service)
        return json_response(tokenizer_routes.tokenizer_info(self._service.tokenizer_config))

    async def _list_models(self, request: Request) -> Response:
        _check_api_key(request, self._service)
        anthropic_paging = {"has_more": False, "first_id": self._service.name, "last_id": self._service.name}
        return json_response({"object": "list", "data": [self._model_card()], **anthropic_paging})

    async def _get_model(self, request: Request) -> Response:
        """Describes the one model, under whatever name it is asked for."""
        _check_api_key(request, self._service)
        return json_response(self._model_card())

    async def _health(self, request: Request) -> Response:
        trouble = self._service.trouble
        if trouble:
            return json_response({"status": "unavailable", "cause": trouble}, UNAVAILABLE_STATUS)
        return json_response({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        _check_api_key(request, self._service)
        return Response(self._service.metrics.page(), headers={"content-type": CONTENT_TYPE_LATEST})

    async def _report_to_web_page(self, request: Request) -> list[ServerReport]:
        _check_api_key(request, self._service)
        return [report_on(self._service)]

    def _model_card(self) -> Json:
        """Returns the fields of both APIs, whose clients each pass over the other's."""
        facts = (self._service.name, self._service.context, self._created_unix_s)
        return openai.model_card(*facts) | anthropic.model_card(*facts)


def _check_api_key(request: Request, service: Service) -> None:
    """Refuses a request unless one of the server's keys, if it has any, is in OpenAI's header or in Anthropic's.

    It notes which key that was in `request.state.key_digest`.
    """
    request.state.key_digest = service.check_key(api_keys_in(request), "`Authorization: Bearer KEY` or `x-api-key`")


async def _read_fields(request: Request, service: Service, connections: Connections) -> RequestFields:
    """Checks a request's API key, and only then reads its body."""
    _check_api_key(request, service)
    return RequestFields(await read_json(request, connections))


def _new_job(request: Request, user: str | None) -> Job:
    """Returns a job for a request. Over HTTP, each combination of key, host and end user counts as one client."""
    origin = Origin(host=host_of(request.client), user=user, key_digest=request.state.key_digest)
    return Job(client=origin, origin=origin, timeline=log_entry(request.scope).timeline)
