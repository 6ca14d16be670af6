"""Turns a refusal into a reply in the shape of the client's API."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from rapidmoe.coordinator.http import anthropic, openai
from rapidmoe.coordinator.http.access_log import log_entry
from rapidmoe.coordinator.http.adapter import error_status
from rapidmoe.coordinator.http.exchange import json_response
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.printing import escaped

REFUSALS = (RequestError, HTTPException, RecursionError)

_MAX_SHOWN_PATH_CHARS = 100
_NO_ROUTE_ADVICE = (
    "this server has no such route. Its address ends in /v1 for OpenAI's clients, and has no path for Anthropic's"
)


async def error_response(request: Request, error: Exception) -> Response:
    """Returns the reply to one of the `REFUSALS`, in the shape of the client's API."""
    if isinstance(error, RecursionError):  # A body that could only just be parsed may be too deep for the next step.
        error = RequestError("bad_request", "the body nests too deeply")
    if isinstance(error, RequestError):
        log_entry(request.scope).record_error(error)
    if isinstance(error, HTTPException):
        status = error.status_code
        headers = dict(error.headers or {})
        details = {404: _NO_ROUTE_ADVICE, 405: f"this route takes {headers.get('Allow')}"}
        route = escaped(f"{request.method} {request.scope['path']}", _MAX_SHOWN_PATH_CHARS)
        error = RequestError("bad_request", f"{route}: {details.get(status, error.detail)}")
    else:
        assert isinstance(error, RequestError)
        status = error_status(error)
        headers = {"retry-after": "1"} if error.retryable else {}
    is_anthropic = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    body = anthropic.error_body(error, status) if is_anthropic else openai.error_body(error)
    return json_response(body, status, headers)
