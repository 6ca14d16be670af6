"""Serves the web page's files and the reports that keep it up to date, for a server or a cluster's gateway."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from rapidmoe.coordinator.http import openai
from rapidmoe.coordinator.http.adapter import server_sent_event
from rapidmoe.coordinator.http.exchange import STREAM_HEADERS, json_response
from rapidmoe.protocols.errors import RequestError

REPORTS_PATH = "/web/reports"
_EVENTS_PATH = "/web/events"
_EVENT_INTERVAL_S = 1.0

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The page never turns text into markup. If it did by mistake, the browser would still run and fetch nothing for it.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_FILE_HEADERS = {
    "content-security-policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # Browsers would look up the host of every link in an answer.
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}

ReadReports: TypeAlias = Callable[[Request], Awaitable[Sequence[object]]]


class WebPage:
    """Answers a GET of any of its `paths`, as an ASGI app. The files need no API key, since they ask for it."""

    def __init__(self, read_reports: ReadReports, closed: asyncio.Future[RequestError]) -> None:
        """`read_reports` checks a request's key, and returns a `ServerReport` for each server that answers.

        `closed` gets the reason when the server stops.
        """
        self._read_reports = read_reports
        self._closed = closed
        # They are read now, so that upgrading the package cannot give a running server a page that it does not match.
        files = [file for file in _STATIC.iterdir() if file.suffix in _MEDIA_TYPES]
        self._file_by_path = {_path_of(file): (file.read_bytes(), _MEDIA_TYPES[file.suffix]) for file in files}
        self.paths = {*self._file_by_path, REPORTS_PATH, _EVENTS_PATH}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._respond(Request(scope, receive))
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> Response:
        path = request.scope["path"]
        if path in self._file_by_path:
            content, media_type = self._file_by_path[path]
            return Response(content, headers=_FILE_HEADERS, media_type=media_type)
        reports = await self._read_reports(request)
        if path == _EVENTS_PATH and request.method == "GET":
            return StreamingResponse(self._events(request, reports), headers=STREAM_HEADERS)
        return json_response({"reports": reports})

    async def _events(self, request: Request, reports: Sequence[object]) -> AsyncIterator[bytes]:
        """Yields the reports every second, and at last an error that says why there are no more.

        Polling would miss that error, because a server exits at once when one of its workers has died.
        """
        try:
            while True:
                yield server_sent_event({"reports": reports})
                await asyncio.wait([self._closed], timeout=_EVENT_INTERVAL_S)
                if self._closed.done():
                    yield server_sent_event(openai.error_body(self._closed.result()))
                    return
                reports = await self._read_reports(request)
        except RequestError as error:
            yield server_sent_event(openai.error_body(error))


def _path_of(file: Path) -> str:
    return "/" if file.name == "index.html" else f"/web/{file.name}"
