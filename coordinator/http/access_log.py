"""Gives every HTTP request its line in the log, whichever route answers or refuses it."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rapidmoe.coordinator.job import host_of
from rapidmoe.coordinator.request_log import LogEntry

_SCOPE_KEY = "rapidmoe.log_entry"
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_POLLED_PATHS = {"/health", "/v1/health", "/metrics"}
_WEB_PREFIX = "/web/"  # The web page loads its files and its reports from there.
# A path may hold a key or a secret id, so only these of its segments are logged. Besides our own routes, they spell
# those of other servers, to show what a client that got a 404 was looking for.
_KNOWN_SEGMENTS = {
    *("", "v1", "chat", "completions", "messages", "count_tokens", "responses", "input_items", "input_tokens"),
    *("models", "health", "metrics", "tokenize", "detokenize", "apply-template", "tokenizer_info", "web"),
    *("api", "audio", "batches", "cancel", "compact", "completion", "conversations", "embedding", "embeddings"),
    *("favicon.ico", "files", "generate", "images", "infill", "props", "rerank", "show", "slots", "tags", "version"),
}
_MAX_SEGMENTS = 6
_REASON_BY_STATUS = {
    403: "the Host or Origin is not allowed",
    404: "not found",
    405: "the route does not take this method",
    408: "the body did not arrive in time",
    413: "the body is too large",
    500: "the server failed",
    503: "unavailable",
}


class AccessLog:
    """Logs each request once it has ended, as the outermost ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        is_poll = path in _POLLED_PATHS or path.startswith(_WEB_PREFIX) or scope["method"] == "OPTIONS"
        entry = LogEntry(_route(scope), host_of(scope.get("client")), is_poll=is_poll)
        scope[_SCOPE_KEY] = entry
        has_replied = False

        async def watched_receive() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not has_replied:
                entry.record_disconnect()
            return message

        async def watched_send(message: Message) -> None:
            nonlocal has_replied
            if message["type"] == "http.response.start":
                entry.record_status(message["status"], _REASON_BY_STATUS.get(message["status"], "refused"))
            elif not message.get("more_body"):
                has_replied = True
            await send(message)

        try:
            await self._app(scope, watched_receive, watched_send)
        except Exception:
            entry.record_refusal(_REASON_BY_STATUS[500])
            raise
        finally:
            entry.write()


def log_entry(scope: Scope) -> LogEntry:
    """Returns the entry of the request that is being served."""
    entry: LogEntry = scope[_SCOPE_KEY]
    return entry


def _route(scope: Scope) -> str:
    """Returns a request's method and path, with a star for each part that is not a known word."""
    method = scope["method"] if scope["method"] in _METHODS else "*"
    segments = scope["path"].split("/", _MAX_SEGMENTS)
    path = "/".join(segment if segment in _KNOWN_SEGMENTS else "*" for segment in segments)
    return f"{method} {path}"
