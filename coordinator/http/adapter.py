"""Defines what each HTTP API must provide: a translation of its request to `Generate`, and of the answer back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import msgspec

from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.protocols.api import Completion, Delta, Generate, Usage
from rapidmoe.protocols.errors import RequestError


class Adapter(ABC):
    """Translates one request of an API, and then its answer: as one JSON body, or as server-sent events."""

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
        """Yields the events for a piece of the answer. There are none if the piece has nothing to show."""

    @abstractmethod
    def end_events(self, completion: Completion) -> Iterator[bytes]:
        """Yields the events that end a stream whose answer is complete."""

    @abstractmethod
    def error_event(self, error: RequestError) -> bytes:
        """Returns the event that ends a stream early."""


def server_sent_event(data: Json, name: str | None = None) -> bytes:
    name_line = f"event: {name}\n".encode() if name else b""
    return name_line + b"data: " + msgspec.json.encode(data) + b"\n\n"


def json_text(value: object) -> str:
    return msgspec.json.encode(value).decode()


def extra_usage(usage: Usage) -> Json:
    """Returns the fields that RapidMoE adds to each API's `usage`."""
    return {"mean_refined": usage.mean_refined, "expert_hit_rate": usage.expert_hit_rate}


def answer_as_delta(completion: Completion) -> Delta:
    """Returns a whole answer as one delta, so that the same code can format streamed and whole replies."""
    return Delta(
        text=completion.text,
        reasoning=completion.reasoning,
        tool_calls=completion.tool_calls,
        logprobs=completion.logprobs,
    )
