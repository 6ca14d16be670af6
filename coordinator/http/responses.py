"""Writes the replies of OpenAI's `/v1/responses`. `responses_request.py` reads its requests."""

import time
from collections.abc import Hashable, Iterator
from itertools import count

import msgspec

from rapidmoe.coordinator.chat.lossless_json import json_text
from rapidmoe.coordinator.http.adapter import Adapter, answer_as_delta, extra_usage, server_sent_event
from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.coordinator.http.responses_output import Status
from rapidmoe.coordinator.http.responses_request import read_responses_request
from rapidmoe.coordinator.http.responses_store import ResponseStore
from rapidmoe.coordinator.http.stored_ids import new_id
from rapidmoe.protocols.errors import RequestError
from rapidmoe.protocols.replies import CallPiece, Completion, Delta, Usage

# Codex gives up at `invalid_prompt`, and tries again after the other codes. The rest of ours become `server_error`.
_FAILURE_CODES = {"bad_request": "invalid_prompt", "too_long": "invalid_prompt", "overloaded": "rate_limit_exceeded"}


class Responses(Adapter):
    """Adapts `/v1/responses`, and stores each finished response for its `owner` unless the request says not to."""

    def __init__(self, fields: RequestFields, model_name: str, store: ResponseStore, owner: Hashable) -> None:
        self._translated = read_responses_request(fields, store, owner)
        self.request = self._translated.request
        self.user = self._translated.user
        self._output = self._translated.output
        self._store = store
        self._owner = owner
        self._sequence_numbers = count()
        self._common_fields: Json = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": model_name,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._translated.settings,
        }

    def response_body(self, completion: Completion) -> Json:
        """Builds the output as a stream would, and discards the events."""
        pieces = [
            CallPiece(index=index, arguments=json_text(call.arguments), id=call.id, name=call.name, end="complete")
            for index, call in enumerate(completion.tool_calls)
        ]
        whole = msgspec.structs.replace(answer_as_delta(completion), call_pieces=pieces)
        _discard(self._output.add(whole))
        _discard(self._output.finish_item(_status(completion)))
        return self._finish(completion)

    def start_events(self, prompt_tokens: int) -> Iterator[bytes]:
        yield self._progress_event("response.created")
        yield self._progress_event("response.in_progress")

    def keep_alive_event(self) -> bytes:
        """Repeats `response.in_progress`, because a comment does not reset Codex's idle timer."""
        return self._progress_event("response.in_progress")

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        return map(self._encode, self._output.add(delta))

    def end_events(self, completion: Completion) -> Iterator[bytes]:
        status = _status(completion)
        yield from map(self._encode, self._output.finish_item(status))
        yield self._encode({"type": f"response.{status}", "response": self._finish(completion)})

    def error_event(self, error: RequestError) -> bytes:
        _discard(self._output.finish_item("incomplete"))
        return self._encode(failure_event(self._common_fields | {"output": self._output.final_items()}, error))

    def _finish(self, completion: Completion) -> Json:
        """Returns the final response. It is stored first, so that the client can continue as soon as it has it."""
        status = _status(completion)
        response = self._common_fields | {
            "status": status,
            "output": self._output.final_items(),
            "usage": _usage(completion.usage),
        }
        if status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if response["store"] and completion.finish_reason != "cancelled":
            self._store.add(
                self._owner, response, input_items=self._translated.input_items, previous=self._translated.previous
            )
        return response

    def _progress_event(self, event_type: str) -> bytes:
        response = self._common_fields | {"status": "in_progress", "output": self._output.items_so_far()}
        return self._encode({"type": event_type, "response": response})

    def _encode(self, event: Json) -> bytes:
        return server_sent_event(event | {"sequence_number": next(self._sequence_numbers)}, name=event["type"])


def failure_event(response: Json, error: RequestError) -> Json:
    """Returns the event that ends a response's stream with an error, but for its sequence number."""
    failure = {"code": _FAILURE_CODES.get(error.code, "server_error"), "message": error.message}
    return {"type": "response.failed", "response": response | {"status": "failed", "error": failure}}


def _discard(events: Iterator[Json]) -> None:
    """Makes the changes to the output that some events announce, without sending the events."""
    for _ in events:
        pass


def _status(completion: Completion) -> Status:
    return "completed" if completion.finish_reason in ("stop", "tool_calls") else "incomplete"


def _usage(usage: Usage) -> Json:
    return extra_usage(usage) | {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
