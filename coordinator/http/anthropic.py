"""Writes the replies of Anthropic's `/v1/messages`. `anthropic_request.py` reads its requests."""

import secrets
from collections.abc import Iterator

from rapidmoe.coordinator.http.adapter import Adapter, answer_as_delta, extra_usage, json_text, server_sent_event
from rapidmoe.coordinator.http.anthropic_request import read_messages_request
from rapidmoe.coordinator.http.fields import Json, RequestFields
from rapidmoe.protocols.api import Completion, Delta, Usage
from rapidmoe.protocols.errors import RequestError

_ERROR_TYPE_BY_CODE = {
    "bad_request": "invalid_request_error",
    "too_long": "invalid_request_error",
    "unauthorized": "authentication_error",
    "overloaded": "rate_limit_error",
}
_STOP_REASON_BY_FINISH_REASON = {"length": "max_tokens", "tool_calls": "tool_use"}


def error_body(error: RequestError) -> Json:
    error_type = _ERROR_TYPE_BY_CODE.get(error.code, "api_error")
    return {"type": "error", "error": {"type": error_type, "message": error.message}}


class Messages(Adapter):
    """Adapts `/v1/messages`, whose answer is a list of content blocks.

    A stream starts each block empty, fills it by deltas, and stops it before the next one starts.
    """

    def __init__(self, fields: RequestFields, model_name: str) -> None:
        translated = read_messages_request(fields)
        self.request = translated.request
        self.user = translated.user
        self._shows_thinking = translated.shows_thinking
        self._common_fields: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }
        self._block_index = 0  # This is the index of the open block, or else of the next one.
        self._open_block_type: str | None = None

    def response_body(self, completion: Completion) -> Json:
        content = self._content_blocks(answer_as_delta(completion))
        return self._common_fields | {"content": content, **_stop_fields(completion), "usage": _usage(completion.usage)}

    def start_events(self, prompt_tokens: int) -> Iterator[bytes]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        empty_answer: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=self._common_fields | empty_answer)

    def delta_events(self, delta: Delta) -> Iterator[bytes]:
        for block in self._content_blocks(delta):
            empty_block, block_delta = _split_for_streaming(block)
            # Text and thinking continue an open block of their type, but each call is a block of its own.
            if block["type"] != self._open_block_type or block["type"] == "tool_use":
                yield from self._stop_open_block()
                yield _event("content_block_start", index=self._block_index, content_block=empty_block)
                self._open_block_type = block["type"]
            yield _event("content_block_delta", index=self._block_index, delta=block_delta)

    def end_events(self, completion: Completion) -> Iterator[bytes]:
        yield from self._stop_open_block()
        yield _event("message_delta", delta=_stop_fields(completion), usage=_usage(completion.usage))
        yield _event("message_stop")

    def error_event(self, error: RequestError) -> bytes:
        return server_sent_event(error_body(error), name="error")

    def _content_blocks(self, delta: Delta) -> list[Json]:
        """Returns a delta as content blocks. If the client asked to omit reasoning, its block is there but empty."""
        blocks: list[Json] = []
        if delta.reasoning:
            thinking = delta.reasoning if self._shows_thinking else ""
            blocks.append({"type": "thinking", "thinking": thinking, "signature": ""})
        if delta.text:
            blocks.append({"type": "text", "text": delta.text})
        for call in delta.tool_calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        return blocks

    def _stop_open_block(self) -> Iterator[bytes]:
        """Yields the event that ends the content block being streamed, if there is one."""
        if self._open_block_type:
            yield _event("content_block_stop", index=self._block_index)
            self._block_index += 1
            self._open_block_type = None


def _split_for_streaming(block: Json) -> tuple[Json, Json]:
    """Returns a content block without its content, and the delta that adds that content."""
    if block["type"] == "tool_use":
        return block | {"input": {}}, {"type": "input_json_delta", "partial_json": json_text(block["input"])}
    if block["type"] == "thinking":
        return block | {"thinking": ""}, {"type": "thinking_delta", "thinking": block["thinking"]}
    return block | {"text": ""}, {"type": "text_delta", "text": block["text"]}


def _stop_fields(completion: Completion) -> Json:
    if completion.stop is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": completion.stop}
    stop_reason = _STOP_REASON_BY_FINISH_REASON.get(completion.finish_reason, "end_turn")
    return {"stop_reason": stop_reason, "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Returns the usage in this API's terms, in which `input_tokens` leaves out those from the prefix cache."""
    return extra_usage(usage) | {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _event(event_type: str, **fields: object) -> bytes:
    return server_sent_event({"type": event_type, **fields}, name=event_type)
