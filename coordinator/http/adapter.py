"""Defines what each HTTP API must provide: a translation of its request to `Generate`, and of the answer back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import msgspec

from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.protocols.api import Generate
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.replies import Choice, Completion, Delta, Usage

_STATUS_BY_ERROR_CODE = {"bad_request": 400, "too_long": 400, "unauthorized": 401, "overloaded": 429, "internal": 500}
UNAVAILABLE_STATUS = 503  # Every other error code has this status.


class StatusError(RequestError):
    """Refuses a request with an HTTP status that no error code stands for, such as 404.

    `api_code` is the code that the API's own clients look for, and `param` names the field that is at fault.
    """

    def __init__(
        self, status: int, message: str, *, reason: str, api_code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__("bad_request", message, reason=reason)
        self.status = status
        self.api_code = api_code
        self.param = param


class Adapter(ABC):
    """Translates one request of an API, and then its answer: as one JSON body, or as server-sent events.

    A request has several choices only if its adapter asks for them. The deltas of those then interleave, each with
    its `index`, and `Completion.choices` lists them all. Any other adapter can treat the completion as the one answer.
    """

    request: Generate
    user: str | None  # This identifies the end user, if the client names one.

    @abstractmethod
    def __init__(self, fields: RequestFields, model_name: str) -> None:
        """Sets `request` and `user` from the request's body, or raises a `RequestError`."""

    @abstractmethod
    def response_body(self, completion: Completion) -> Json:
        """Returns the reply to a request that is not streamed."""

    @abstractmethod
    def start_events(self, prompt_tokens: int) -> Iterator[bytes]:
        """Yields the events that begin a stream."""

    @abstractmethod
    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        """Yields the events for a piece of one choice. There are none if the piece has nothing to show."""

    @abstractmethod
    def end_events(self, completion: Completion) -> Iterator[bytes]:
        """Yields the events that end a stream whose choices are all complete."""

    @abstractmethod
    def error_event(self, error: RequestError) -> bytes:
        """Returns the event that ends a stream early."""

    def refresh_usage(self, usage_so_far: Callable[[], Usage | None]) -> None:  # noqa: B027
        """Reads what the request has used so far, if the next events are to carry that. Most streams have no need."""

    def keep_alive_event(self) -> bytes:
        """Returns what a stream sends when it has been silent for a while. Clients skip a comment."""
        return b": working\n\n"


def error_status(error: RequestError) -> int:
    if isinstance(error, StatusError):
        return error.status
    return _STATUS_BY_ERROR_CODE.get(error.code, UNAVAILABLE_STATUS)


def server_sent_event(data: Json, name: str | None = None) -> bytes:
    name_line = f"event: {name}\n".encode() if name else b""
    return name_line + b"data: " + msgspec.json.encode(data) + b"\n\n"


def extra_usage(usage: Usage) -> Json:
    """Returns the fields that RapidMoE adds to each API's `usage`."""
    return {
        "mean_refined": usage.mean_refined,
        "expert_hit_rate": usage.expert_hit_rate,
        "draft_tokens": usage.draft_tokens,
        "accepted_tokens": usage.accepted_tokens,
    }


def answer_as_delta(choice: Choice, index: int = 0) -> Delta:
    """Returns a whole answer as one delta, so that the same code can format streamed and whole replies."""
    return Delta(
        index=index,
        echo=choice.echo,
        text=choice.text,
        reasoning=choice.reasoning,
        tool_calls=choice.tool_calls,
        logprobs=choice.logprobs,
    )
