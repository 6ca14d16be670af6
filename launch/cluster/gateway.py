"""Takes a cluster's HTTP requests, and hands each to Ray Serve for one of the replicas.

The replicas check keys, validate, answer and log, as a single server does. The gateway reads a body only to see which
replica should get it. It is used instead of Ray Serve's own proxy, which cannot route by a request's body.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from rapidmoe.coordinator.connections import Connections
from rapidmoe.coordinator.http.access_log import log_entry
from rapidmoe.coordinator.http.body import parse_body, read_bytes
from rapidmoe.coordinator.http.exchange import wait_for_disconnect
from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.coordinator.http.guard import api_keys_in
from rapidmoe.coordinator.http.refusals import REFUSALS, error_response
from rapidmoe.coordinator.job import host_of
from rapidmoe.coordinator.web.app import REPORTS_PATH, WebPage
from rapidmoe.launch.cluster.affinity import AffinityTable, prompt_text
from rapidmoe.launch.cluster.messages import Arrival, HttpRequest, ReplyPart
from rapidmoe.launch.cluster.metrics import joined_metrics
from rapidmoe.launch.cluster.reply import Reply
from rapidmoe.protocols.endpoint import matching_digest
from rapidmoe.protocols.errors import RequestError

_ARRIVAL_TIMEOUT_S = 10  # Ray would hold a request until a replica has loaded, which may take many minutes.
_BROADCAST_TIMEOUT_S = 5
# The gateway has dealt with these. In particular, a client must not choose the host that it counts as.
_UNFORWARDED_HEADERS = {
    *(b"connection", b"content-length", b"expect", b"transfer-encoding", b"upgrade"),
    *(b"host", b"origin", b"x-forwarded-for", b"x-forwarded-proto"),
}


class Gateway:
    """Serves the web page and forwards every other route, as an ASGI app."""

    def __init__(self, replicas: DeploymentHandle[Any], connections: Connections, api_key_digests: list[str]) -> None:
        self._replicas = replicas
        self._streaming_replicas = replicas.options(stream=True)
        self._connections = connections
        self._api_key_digests = api_key_digests
        self._affinities = AffinityTable()
        self._has_replicas = False
        self._closed = asyncio.Future[RequestError]()  # It gets the refusal with which the cluster stops.
        self._web_page = WebPage(self._gather_reports, self._closed)
        self._forwarding_tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if request.method == "GET" and scope["path"] in self._web_page.paths:
                await self._web_page(scope, receive, send)
            else:
                await self._serve(request, Reply(request, send))
        except REFUSALS as error:
            response = await error_response(request, error)
            await response(scope, receive, send)

    def report_replicas(self, running: int) -> None:
        """Records how many replicas Ray reports. While there are none, requests are refused at once."""
        self._has_replicas = running > 0

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests, and returns when the open ones have ended. After `timeout_s`, it makes them fail."""
        if not self._closed.done():
            self._closed.set_result(_shutting_down())
        try:
            if self._forwarding_tasks:
                await asyncio.wait(self._forwarding_tasks, timeout=timeout_s)
        finally:
            for task in self._forwarding_tasks:
                task.cancel()

    async def _serve(self, request: Request, reply: Reply) -> None:
        """Forwards a request until its reply has ended, its client has left or the cluster stops."""
        key_digest = matching_digest(api_keys_in(request), self._api_key_digests)
        # A stranger's body is not read. The replica then refuses the request, unless its route needs no key.
        may_send_body = key_digest or not self._api_key_digests
        body = bytes(await read_bytes(request, self._connections)) if may_send_body else b""
        self._check_available()

        if request.scope["path"] == "/metrics" and request.method == "GET":
            work = self._gather_metrics(_for_replica(request, body), reply)
        else:
            work = self._forward(request, body, reply, owner=f"{key_digest} {host_of(request.client)}")
        forwarding = asyncio.create_task(work)
        disconnect = asyncio.create_task(wait_for_disconnect(request.receive))
        self._forwarding_tasks.add(forwarding)
        try:
            await asyncio.wait([forwarding, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._forwarding_tasks.remove(forwarding)
            forwarding.cancel()
            disconnect.cancel()
        if not forwarding.done():  # The client has left.
            return
        if forwarding.cancelled():
            await reply.fail(_shutting_down())
        elif error := forwarding.exception():
            await reply.fail(_as_request_error(error))

    def _check_available(self) -> None:
        if self._closed.done():
            raise _shutting_down()
        if not self._has_replicas:
            raise RequestError("loading", "no replica has loaded the model yet; try again shortly")

    async def _forward(self, request: Request, body: bytes, reply: Reply, *, owner: str) -> None:
        """Sends a request to a replica, and its reply to the client. It tries another only if no server has seen it."""
        fields = RequestFields({})
        if body:
            with suppress(RequestError):  # The replica will say what is wrong with it.
                fields = RequestFields(parse_body(body))
        prompt = prompt_text(fields, owner)
        affinity = self._affinities.find(request.scope["path"], fields, prompt)
        forwarded = _for_replica(request, body)

        while True:
            messages: Any = self._streaming_replicas.forward.remote(affinity, forwarded)
            try:
                async with asyncio.timeout(_ARRIVAL_TIMEOUT_S):
                    arrival: Arrival = await anext(messages)
                if arrival.is_served:
                    log_entry(request.scope).record_forwarding()
                    self._affinities.remember(prompt, arrival.replica)
                    async for part in messages:
                        await reply.send(part, replica=arrival.replica)
                        if part.is_last:
                            return
                    raise _replica_died()  # Its server has seen the request, so no other may get it.
            except BaseException:
                messages.cancel()
                raise
            affinity = replace(affinity, avoided=affinity.avoided | {arrival.replica})

    async def _gather_metrics(self, request: HttpRequest, reply: Reply) -> None:
        """Replies with the metrics of every replica that answers, or with the first one's refusal."""
        part_by_replica = await self._ask_every_replica(request)
        for part in part_by_replica.values():
            if part.status != HTTPStatus.OK:
                await reply.send(part)
                return
        page = joined_metrics({replica: part.body for replica, part in part_by_replica.items()})
        headers = [(b"content-type", CONTENT_TYPE_LATEST.encode())]
        await reply.send(ReplyPart(status=HTTPStatus.OK, headers=headers, body=page, is_last=True))

    async def _gather_reports(self, request: Request) -> list[Json]:
        """Returns the web page's report of every replica that answers."""
        self._check_available()
        for_reports = replace(_for_replica(request, b""), target=REPORTS_PATH.encode())
        reports: list[Json] = []
        for part in (await self._ask_every_replica(for_reports)).values():
            if part.status == HTTPStatus.UNAUTHORIZED:
                raise RequestError("unauthorized", msgspec.json.decode(part.body)["error"]["message"])
            if part.status == HTTPStatus.OK:
                reports += msgspec.json.decode(part.body)["reports"]
        if not reports:
            raise _no_replica()
        return reports

    async def _ask_every_replica(self, request: HttpRequest) -> dict[str, ReplyPart]:
        """Returns the whole reply of each replica that answers in time, by its id. Raises if none does."""
        calls = self._replicas.broadcast("fetch", request)
        results = await calls.results_async(timeout_s=_BROADCAST_TIMEOUT_S, return_exceptions=True)
        part_by_replica: dict[str, ReplyPart] = dict(result for result in results if isinstance(result, tuple))
        if not part_by_replica:
            raise _no_replica()
        return part_by_replica


def _for_replica(request: Request, body: bytes) -> HttpRequest:
    """Returns the request as it was sent, with a header that names the client's host."""
    headers = [(name, value) for name, value in request.headers.raw if name not in _UNFORWARDED_HEADERS]
    headers.append((b"x-forwarded-for", host_of(request.client).encode()))
    query = request.scope["query_string"]
    target = request.scope["raw_path"] + (b"?" + query if query else b"")
    return HttpRequest(method=request.method, target=target, headers=headers, body=body)


def _as_request_error(error: BaseException) -> RequestError:
    """Returns the retryable error that a client gets for a failure of Ray or of a replica. Any other is raised."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, BackPressureError):
        return RequestError("overloaded", "too many requests are waiting for a replica; try again shortly")
    if isinstance(error, TimeoutError):
        return _no_replica()
    if isinstance(error, RayError | RayServeException):
        return _replica_died()
    raise error


def _replica_died() -> RequestError:
    return RequestError("worker_died", "the replica that had this request died; try again", reason="its replica died")


def _no_replica() -> RequestError:
    return RequestError("worker_died", "no replica answers; try again shortly", reason="no replica answers")


def _shutting_down() -> RequestError:
    return RequestError("worker_died", "the server is shutting down")
